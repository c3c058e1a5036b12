"""Turn a shape and its configuration into launches of the Hopper kernels."""

from dataclasses import asdict

import torch

from mxfp4_mm.backends.hopper.compiler import Build
from mxfp4_mm.backends.hopper.config import DirectConfig, HopperConfig, PipelinedConfig
from mxfp4_mm.backends.hopper.driver import TensorMap, bind_kernel
from mxfp4_mm.internals import allocate_on_gpu
from mxfp4_mm.layouts import ceil_div, shuffled_scale_shape
from mxfp4_mm.problem import Gemm
from mxfp4_mm.shapes import Shape


def builds_of(config: HopperConfig, k: int) -> list[Build]:
    """What `config` compiles: its GEMM, then the kernel that quantizes A if it has one."""
    fields = {"k": k, **asdict(config), "shared_bytes": config.shared_bytes}
    macros = tuple((name.upper(), value) for name, value in fields.items())
    if isinstance(config, DirectConfig):
        return [Build("direct", macros)]
    return [Build("pipelined", macros)] + ([] if config.round_warps else [Build("quantize_a", ())])


def _grid(x: int, y: int) -> tuple[int, int, int]:
    """Fold `y` into two dimensions, as `n_tile_index` expects."""
    return x, min(y, 32768), ceil_div(y, 32768)


def _tensor_maps(shape: Shape, config: PipelinedConfig) -> tuple[TensorMap, TensorMap, TensorMap]:
    """A as panels of 64 along K, the weights in groups of 16 rows, and the scales in 32."""
    m, n, k = shape
    scale_bytes = 32 * shuffled_scale_shape(n, k)[1]
    return (
        TensorMap(2, (64, m, k // 64), (2 * k, 128), (64, config.tile_m, config.step // 64), True),
        TensorMap(8, (k, n // 16), (8 * k,), (config.step, config.tile_n // 16)),
        TensorMap(
            8, (scale_bytes // 8, ceil_div(n, 32)), (scale_bytes,), (32, config.tile_n // 32)
        ),
    )


def plan_hopper(
    shape: Shape, config: HopperConfig, device: torch.device, cache_dir: str | None = None
) -> Gemm:
    m, n, k = shape
    gemm_build, *quantize_builds = builds_of(config, k)
    inputs = _tensor_maps(shape, config) if isinstance(config, PipelinedConfig) else (None,) * 3
    multiply = bind_kernel(
        gemm_build,
        device.index,
        _grid(ceil_div(m, config.tile_m) * config.split, ceil_div(n, config.tile_n)),
        config.threads(k),
        config.shared_bytes,
        pointers=(*inputs, None),
        sizes=(m, n),
        overlap=bool(quantize_builds),
        cache_dir=cache_dir,
    )

    def run(a: torch.Tensor, b_shuffle: torch.Tensor, b_scale_sh: torch.Tensor) -> torch.Tensor:
        out = allocate_on_gpu((m, n), (n, 1), torch.bfloat16)
        multiply(a.data_ptr(), b_shuffle.data_ptr(), b_scale_sh.data_ptr(), out.data_ptr())
        return out

    if not quantize_builds:
        return run

    blocks = m * k // 32
    quantize_a = bind_kernel(
        quantize_builds[0],
        device.index,
        (ceil_div(blocks, 64), 1, 1),
        threads=256,
        shared_bytes=0,
        pointers=(None, None),
        sizes=(blocks,),
        cache_dir=cache_dir,
    )

    def quantize_and_run(
        a: torch.Tensor, b_shuffle: torch.Tensor, b_scale_sh: torch.Tensor
    ) -> torch.Tensor:
        quantized = allocate_on_gpu((m, k), (k, 1), torch.bfloat16)
        quantize_a(a.data_ptr(), quantized.data_ptr())
        return run(quantized, b_shuffle, b_scale_sh)

    return quantize_and_run
