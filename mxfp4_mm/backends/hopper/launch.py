"""Turn a configuration and a product into the launches of one call, for any M."""

import struct
from collections.abc import Callable

import torch

from mxfp4_mm.backends.hopper.builds import builds_of, fallback_of, is_prepared, runnable
from mxfp4_mm.backends.hopper.config import (
    DirectConfig,
    HopperConfig,
    PipelinedConfig,
    TiledConfig,
)
from mxfp4_mm.backends.hopper.driver import (
    Launch,
    TensorMap,
    launcher,
    load_kernels,
    map_encoder,
    use_context,
)
from mxfp4_mm.backends.hopper.product import Product
from mxfp4_mm.backends.hopper.selection import refusal_of
from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.internals import allocate_on_gpu, current_stream_handle
from mxfp4_mm.layouts import ceil_div, round_up
from mxfp4_mm.problem import Gemm

# (stream, M, and the addresses of x, the codes, the scales, the bias or 0, and the output)
Multiply = Callable[[int, int, int, int, int, int, int], None]

# The `Arguments` of each kernel.
_DIRECT = struct.Struct("5Q2I")
_PIPELINED = struct.Struct("128s3Q2I32x")
_TILED = struct.Struct("128s128s8Q4I48x")
_QUANTIZE = struct.Struct("3Q")
_NARROW = struct.Struct("7QI4x")

_NO_WORKSPACE = (0,) * 6


def _column_grid(n: int, tile_n: int) -> tuple[int, int]:
    """Tiles along N take a grid's y and z, because its y alone would stop at 65,535."""
    columns = ceil_div(n, tile_n)
    return min(columns, 32768), ceil_div(columns, 32768)


def _direct(config: DirectConfig, product: Product, launch: Launch) -> Multiply:
    n, tile_m, split, pack = product.n, config.tile_m, config.split, _DIRECT.pack
    y, z = _column_grid(n, config.tile_n)

    def multiply(stream: int, m: int, x: int, codes: int, scales: int, bias: int, out: int) -> None:
        launch(stream, pack(x, codes, scales, bias, out, m, n), -(-m // tile_m) * split, y, z)

    return multiply


def _pipelined(config: PipelinedConfig, product: Product, launch: Launch) -> Multiply:
    n, k, tile_m, split, pack = product.n, product.k, config.tile_m, config.split, _PIPELINED.pack
    panels = TensorMap((128, 1, k // 64), (2 * k, 128), (128, tile_m, config.step // 64))
    x_map, (y, z) = map_encoder(panels), _column_grid(n, config.tile_n)

    def multiply(stream: int, m: int, x: int, codes: int, scales: int, bias: int, out: int) -> None:
        launch(stream, pack(x_map(x, m), codes, scales, out, m, n), -(-m // tile_m) * split, y, z)

    return multiply


def _code_panels(config: TiledConfig, product: Product) -> TensorMap:
    """In either layout, a box is 128 values of each of the tile's weight rows."""
    n, k = product.n, product.k
    if product.shuffled:
        return TensorMap((128, k // 16, n // 16), (128, 8 * k), (128, 8, config.tile_n // 16))
    return TensorMap((k // 2, n), (k // 2,), (64, config.tile_n))


def _tiled(config: TiledConfig, product: Product, launch: Launch, sms: int) -> Callable[..., None]:
    """A `Multiply` that can also take the fields of `Arguments` that belong to the 8-bit path."""
    n, k, tile_m, cluster, pack = product.n, product.k, config.tile_m, config.cluster, _TILED.pack
    row_bytes = 2 * k if config.bits == 16 else round_up(k, 128)
    x_map = map_encoder(TensorMap((row_bytes, 1), (row_bytes,), (128, tile_m // config.multicast)))
    panels = _code_panels(config, product)
    codes_map, codes_size = map_encoder(panels), panels.shape[1]
    blocks, columns = k // 32, ceil_div(n, config.tile_n * config.multicast)
    most_clusters = 2**31 if config.exchanges else max(sms // cluster, 1)

    def multiply(
        stream: int,
        m: int,
        x: int,
        codes: int,
        scales: int,
        bias: int,
        out: int,
        workspace: tuple[int, ...] = _NO_WORKSPACE,
    ) -> None:
        arguments = pack(
            x_map(x, m), codes_map(codes, codes_size), scales, bias, out, *workspace, m, n, blocks
        )
        launch(stream, arguments, min(-(-m // tile_m) * columns, most_clusters) * cluster, 1, 1)

    return multiply


def _after_quantizing(product: Product, quantize: Launch, then: Multiply) -> Multiply:
    k, by_rows, pack = product.k, product.activations == "fp8", _QUANTIZE.pack

    def multiply(stream: int, m: int, x: int, codes: int, scales: int, bias: int, out: int) -> None:
        temporary, words = allocate_on_gpu((m * k,), (1,), torch.bfloat16), m * k // 8
        quantized = temporary.data_ptr()
        quantize(stream, pack(x, quantized, words), m if by_rows else -(-words // 256), 1, 1)
        then(stream, m, quantized, codes, scales, bias, out)

    return multiply


def _eight_bit(
    product: Product,
    narrow: Launch,
    in_8_bits: Callable[..., None],
    in_16_bits: Callable[..., None],
) -> Multiply:
    """`narrow.cu` describes the path. One temporary holds x, in either width, and the rest."""
    n, pack = product.n, _NARROW.pack
    row_bytes, surveys, base_bytes = max(2 * product.k, 128), ceil_div(n, 32), round_up(n, 16)

    def multiply(stream: int, m: int, x: int, codes: int, scales: int, bias: int, out: int) -> None:
        x_bytes, factor_bytes = m * row_bytes, (m // 8 + 33) * 16  # with room for a ragged tile
        misfit_words = -(-(surveys + m) // 16)
        size = x_bytes + factor_bytes + base_bytes + 16 * misfit_words
        temporary = allocate_on_gpu((size,), (1,), torch.uint8)
        quantized = temporary.data_ptr()
        factors = quantized + x_bytes
        bases = factors + factor_bytes
        misfits = bases + base_bytes
        arguments = pack(x, codes, scales, quantized, factors, bases, misfits, n)
        narrow(stream, arguments, surveys + m, 1, 1)
        workspace = x, quantized, factors, bases, misfits, misfit_words
        in_8_bits(stream, m, quantized, codes, scales, bias, out, workspace)
        in_16_bits(stream, m, quantized, codes, scales, bias, out, workspace)

    return multiply


def bind_multiply(
    config: HopperConfig, product: Product, device: int, cache_dir: str | None = None
) -> Multiply:
    """Compile and load what `config` needs.

    `device` must be torch's current one, now and at each call, and a call needs `use_context`.
    """
    if reason := refusal_of(config, product):
        raise UnsupportedError(f"{config!r} cannot run: {reason}")
    config, builds = runnable(config), builds_of(config, product)
    load_kernels(builds, device, cache_dir)
    launches = [launcher(build, device) for build in builds]
    sms = torch.cuda.get_device_properties(device).multi_processor_count
    if isinstance(config, DirectConfig):
        multiply = _direct(config, product, launches[-1])
    elif isinstance(config, PipelinedConfig):
        multiply = _pipelined(config, product, launches[-1])
    elif config.bits == 16:
        multiply = _tiled(config, product, launches[-1], sms)
    else:
        in_8_bits = _tiled(config, product, launches[1], sms)
        in_16_bits = _tiled(fallback_of(config), product, launches[2], sms)
        return _eight_bit(product, launches[0], in_8_bits, in_16_bits)
    if is_prepared(config, product):
        return _after_quantizing(product, launches[0], multiply)
    return multiply


def bind_gemm(
    config: HopperConfig, n: int, k: int, device: int, cache_dir: str | None = None
) -> Gemm:
    """The task's call with `config`, for any M."""
    multiply, strides = bind_multiply(config, Product(n, k), device, cache_dir), (n, 1)

    def run(a: torch.Tensor, b_shuffle: torch.Tensor, b_scale_sh: torch.Tensor) -> torch.Tensor:
        m = a.shape[0]
        out = allocate_on_gpu((m, n), strides, torch.bfloat16)
        use_context(device)
        codes, scales = b_shuffle.data_ptr(), b_scale_sh.data_ptr()
        multiply(current_stream_handle(device), m, a.data_ptr(), codes, scales, 0, out.data_ptr())
        return out

    return run
