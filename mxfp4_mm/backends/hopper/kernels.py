"""The Hopper kernels as entries of the package's list. Importing this needs no CUDA."""

import functools
from collections.abc import Sequence

import torch

from mxfp4_mm.backends.base import Kernel, LinearKernel, is_installed
from mxfp4_mm.backends.hopper.config import (
    DirectConfig,
    HopperConfig,
    PipelinedConfig,
    TiledConfig,
)
from mxfp4_mm.backends.hopper.product import Product
from mxfp4_mm.backends.hopper.selection import best_config, bucket_of, ranked_configs
from mxfp4_mm.problem import Gemm, Linear, LinearProblem, Problem, Settings
from mxfp4_mm.target import Target


def _serves(target: Target) -> bool:
    return target.capabilities.warpgroup_matrix


@functools.lru_cache(maxsize=8)
def _has_bindings(settings: Settings) -> bool:
    """Every new M asks, and the search outlasts a call, so it is made once for each `settings`."""
    return is_installed("cuda", "bindings")


def _refusal(problem: Problem | LinearProblem) -> str | None:
    if not _serves(problem.target):
        return f"the hopper backend needs an sm_90 GPU, got {problem.target.arch}"
    if not _has_bindings(problem.settings):
        # torch brings it from 2.10 on. It must match torch's CUDA, whose NVRTC it then uses.
        major = (torch.version.cuda or "13").split(".")[0]
        return f"cuda-bindings is not installed; run `pip install 'cuda-bindings=={major}.*'`"
    return None


def _candidates(kind: type, problem: Problem) -> list[HopperConfig]:
    m, n, k = problem.shape
    ranked = ranked_configs(Product(n, k), bucket_of(m), problem.target.compute_units)
    return [config for config in ranked if type(config) is kind]


def _default(kind: type, problem: Problem) -> HopperConfig | None:
    m, n, k = problem.shape
    best = best_config(Product(n, k), bucket_of(m), problem.target.compute_units)
    return best if type(best) is kind else None


@functools.lru_cache(maxsize=4096)
def _bind(
    config: HopperConfig, n: int, k: int, device: int, cache_dir: str | None
) -> tuple[str, Gemm]:
    """One call serves every M, so planning a new M binds nothing."""
    from mxfp4_mm.backends.hopper.launch import bind_gemm

    return str(config), bind_gemm(config, n, k, device, cache_dir)


def _build(problem: Problem, config: HopperConfig) -> tuple[str, Gemm]:
    _, n, k = problem.shape
    return _bind(config, n, k, problem.target.device.index, problem.settings.cache_dir)


def _precompile(problem: Problem, config: HopperConfig) -> None:
    from mxfp4_mm.backends.hopper.builds import builds_of
    from mxfp4_mm.backends.hopper.compiler import cached_cubin

    for build in builds_of(config, Product(problem.shape.n, problem.shape.k)):
        cached_cubin(build, problem.settings.cache_dir)


HOPPER_KERNELS = tuple(
    Kernel(
        name,
        "hopper",
        kind,
        _serves,
        _refusal,
        functools.partial(_default, kind),
        _build,
        candidates=functools.partial(_candidates, kind),
        precompile=_precompile,
    )
    for name, kind in (
        ("hopper-direct", DirectConfig),
        ("hopper-pipelined", PipelinedConfig),
        ("hopper-tiled", TiledConfig),
    )
)


def _bind_linear(problem: LinearProblem) -> Linear:
    from mxfp4_mm.backends.hopper.linear import bind_linear, product_of

    return bind_linear(product_of(problem), problem.target, problem.settings.cache_dir)


def _precompile_linears(problems: Sequence[LinearProblem]) -> None:
    from mxfp4_mm.backends.hopper.linear import precompile_linears

    precompile_linears(problems)


HOPPER_LINEAR = LinearKernel(
    "hopper", lambda problem: _serves(problem.target), _refusal, _bind_linear, _precompile_linears
)
