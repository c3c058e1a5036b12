"""Turn a configuration and a product into the launches of one call, for any M."""

import functools
import struct
from collections.abc import Callable

import torch

from mxfp4_mm.backends.hopper.builds import builds_of, is_prepared, runnable, survey_rows
from mxfp4_mm.backends.hopper.config import (
    DirectConfig,
    HopperConfig,
    PipelinedConfig,
    TiledConfig,
)
from mxfp4_mm.backends.hopper.driver import (
    KEPT_SIZES,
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
from mxfp4_mm.internals import (
    allocate_on_gpu,
    borrow_on_gpu,
    current_stream_handle,
    give_back_on_gpu,
)
from mxfp4_mm.layouts import ceil_div, round_up
from mxfp4_mm.problem import Gemm

# (stream, M, and the addresses of x, the codes, the scales, the bias or 0, the output, and a
# stack's ends or 0)
Multiply = Callable[[int, int, int, int, int, int, int, int], None]

# The `Arguments` of each kernel.
_ARGUMENTS = {
    "direct": struct.Struct("5N2INI4x"),
    "pipelined": struct.Struct("128s4N2I24x"),
    "tiled": struct.Struct("128s128s4N16sNI4x64s"),
    "quantize_a": struct.Struct("3N"),
    "narrow": struct.Struct("7N2INI4x"),
}
# The last fields of `tiled.cu`'s, which belong to the 8-bit path.
_WORKSPACE = struct.Struct("5NI")


def _column_grid(n: int, tile_n: int) -> tuple[int, int]:
    """Tiles along N take a grid's y and z, because its y alone would stop at 65,535."""
    columns = ceil_div(n, tile_n)
    return min(columns, 32768), ceil_div(columns, 32768)


def _most_row_tiles(m: int, tile_m: int, groups: int) -> int:
    """Each group may end in a tile that is partly empty, and so may the rows of no group."""
    return (m + min(groups + 1, m) * (tile_m - 1)) // tile_m


def _direct(config: DirectConfig, product: Product, launch: Launch) -> Multiply:
    n, tile_m, split, pack = product.n, config.tile_m, config.split, _ARGUMENTS["direct"].pack
    groups, (y, z) = product.groups, _column_grid(n, config.tile_n)
    if groups:  # whose tiles are numbered along x alone
        split, y, z = split * ceil_div(n, config.tile_n), 1, 1

    def multiply(
        stream: int, m: int, x: int, codes: int, scales: int, bias: int, out: int, ends: int
    ) -> None:
        rows = _most_row_tiles(m, tile_m, groups) if groups else -(-m // tile_m)
        launch(stream, pack(x, codes, scales, bias, out, m, n, ends, groups), rows * split, y, z)

    return multiply


def _pipelined(config: PipelinedConfig, product: Product, launch: Launch) -> Multiply:
    n, k, tile_m, split = product.n, product.k, config.tile_m, config.split
    pack, (y, z) = _ARGUMENTS["pipelined"].pack, _column_grid(n, config.tile_n)

    @functools.lru_cache(maxsize=KEPT_SIZES)
    def sizes_at(m: int) -> tuple[int, Callable[[int], bytes]]:
        """The grid's x, and the map of x."""
        panels = TensorMap((128, m, k // 64), (2 * k, 128), (128, tile_m, config.step // 64))
        return ceil_div(m, tile_m) * split, map_encoder(panels)

    def multiply(
        stream: int, m: int, x: int, codes: int, scales: int, bias: int, out: int, ends: int
    ) -> None:
        grid, x_map = sizes_at(m)
        launch(stream, pack(x_map(x), x, codes, scales, out, m, n), grid, y, z)

    return multiply


def _code_panels(config: TiledConfig, product: Product) -> TensorMap:
    """In either layout, a box is 128 values of each of the tile's weight rows."""
    n, k = product.n, product.k
    if product.shuffled:
        return TensorMap((128, k // 16, n // 16), (128, 8 * k), (128, 8, config.tile_n // 16))
    if product.groups:
        return TensorMap((k // 2, n, product.groups), (k // 2, n * k // 2), (64, config.tile_n, 1))
    return TensorMap((k // 2, n), (k // 2,), (64, config.tile_n))


def _even_height(config: TiledConfig, m: int) -> int:
    """The rows of each tile. Row factors and the halves of a multicast begin at multiples of 8."""
    tiles = ceil_div(m, config.tile_m)
    if config.multicast == 1 and (tiles == 1 or config.bits == 16):
        return ceil_div(m, tiles)
    return round_up(ceil_div(m, tiles), 8 * config.multicast)


def _eight_bit_row_bytes(k: int) -> int:
    """A row of the temporary has room for 16 bits a value, in case of a misfit."""
    return round_up(2 * k, 128)


def _tiled(config: TiledConfig, product: Product, launch: Launch, sms: int) -> Callable[..., None]:
    """A `Multiply` that can also take the fields of `Arguments` that belong to the 8-bit path."""
    n, k, groups, tile_m = product.n, product.k, product.groups, config.tile_m
    row_bytes = 2 * k if config.bits == 16 else _eight_bit_row_bytes(k)
    codes_map, pack = map_encoder(_code_panels(config, product)), _ARGUMENTS["tiled"].pack
    columns = ceil_div(n, config.tile_n * config.multicast)
    most_clusters = 2**31 if config.exchanges else max(sms // config.cluster, 1)

    @functools.lru_cache(maxsize=KEPT_SIZES)
    def sizes_at(m: int) -> tuple[int, Callable[[int], bytes], bytes]:
        """The grid, the map of x, and the sizes in `Arguments`."""
        rows = _most_row_tiles(m, tile_m, groups)
        height = tile_m if groups else _even_height(config, m)
        grid = min(rows * columns, most_clusters) * config.cluster
        x_map = TensorMap((row_bytes, m), (row_bytes,), (128, height // config.multicast))
        return grid, map_encoder(x_map), struct.pack("4I", m, n, k // 32, height)

    def multiply(
        stream: int,
        m: int,
        x: int,
        codes: int,
        scales: int,
        bias: int,
        out: int,
        ends: int,
        workspace: bytes = b"",
    ) -> None:
        grid, x_map, sizes = sizes_at(m)
        of_x, of_codes = x_map(x), codes_map(codes)
        arguments = pack(of_x, of_codes, codes, scales, bias, out, sizes, ends, groups, workspace)
        launch(stream, arguments, grid, 1, 1)

    return multiply


def _after_quantizing(product: Product, quantize: Launch, then: Multiply) -> Multiply:
    k, by_rows, pack = product.k, product.activations == "fp8", _ARGUMENTS["quantize_a"].pack

    def multiply(
        stream: int, m: int, x: int, codes: int, scales: int, bias: int, out: int, ends: int
    ) -> None:
        words = m * k // 8
        quantized = borrow_on_gpu(16 * words, stream)
        try:
            quantize(stream, pack(x, quantized, words), m if by_rows else -(-words // 256), 1, 1)
            then(stream, m, quantized, codes, scales, bias, out, ends)
        finally:
            give_back_on_gpu(quantized)

    return multiply


def _eight_bit(product: Product, narrow: Launch, then: Callable[..., None]) -> Multiply:
    """`narrow.cu` describes the path. One temporary holds x, in either width, and the rest."""
    n, groups, row_bytes = product.n, product.groups, _eight_bit_row_bytes(product.k)
    surveys = max(groups, 1) * ceil_div(n, survey_rows(product))
    base_bytes = round_up(max(groups, 1) * n, 16)
    pack, pack_workspace = _ARGUMENTS["narrow"].pack, _WORKSPACE.pack

    @functools.lru_cache(maxsize=KEPT_SIZES)
    def sizes_at(m: int) -> tuple[int, ...]:
        """The grid, the offsets and the size of the temporary, and its words of misfits."""
        grid, factors = surveys + m, m * row_bytes
        bases = factors + (m // 8 + 33) * 16  # with room for a ragged tile
        survey, misfit_words = bases + base_bytes, ceil_div(grid, 16)
        return grid, factors, bases, survey, survey + 16 + 16 * misfit_words, misfit_words

    def multiply(
        stream: int, m: int, x: int, codes: int, scales: int, bias: int, out: int, ends: int
    ) -> None:
        grid, factors, bases, survey, size, misfit_words = sizes_at(m)
        start = borrow_on_gpu(size, stream)
        factors, bases, survey = start + factors, start + bases, start + survey
        try:
            arguments = pack(x, codes, scales, start, factors, bases, survey, m, n, ends, groups)
            narrow(stream, arguments, grid, 1, 1)
            workspace = pack_workspace(x, start, factors, bases, survey, misfit_words)
            then(stream, m, start, codes, scales, bias, out, ends, workspace)
        finally:
            give_back_on_gpu(start)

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
    launches = [launcher(build, device, _ARGUMENTS[build.name].size) for build in builds]
    sms = torch.cuda.get_device_properties(device).multi_processor_count
    if isinstance(config, DirectConfig):
        multiply = _direct(config, product, launches[-1])
    elif isinstance(config, PipelinedConfig):
        multiply = _pipelined(config, product, launches[-1])
    elif config.bits == 16:
        multiply = _tiled(config, product, launches[-1], sms)
    else:
        return _eight_bit(product, launches[0], _tiled(config, product, launches[1], sms))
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
        multiply(
            current_stream_handle(device), m, a.data_ptr(), codes, scales, 0, out.data_ptr(), 0
        )
        return out

    return run
