"""The Hopper kernels as entries of the package's list. Importing this needs no CUDA."""

from functools import partial

from mxfp4_mm.backends.base import Kernel, is_installed
from mxfp4_mm.backends.hopper.config import DirectConfig, HopperConfig, PipelinedConfig
from mxfp4_mm.backends.hopper.selection import hopper_candidates
from mxfp4_mm.problem import Gemm, Problem
from mxfp4_mm.target import Target


def _serves(target: Target) -> bool:
    return target.capabilities.warpgroup_matrix


def _refusal(problem: Problem) -> str | None:
    if not _serves(problem.target):
        return f"the hopper backend needs an sm_90 GPU, got {problem.target.arch}"
    if not is_installed("cuda", "bindings"):
        return "cuda-bindings is not installed; install it, or set MXFP4_BACKEND=triton"
    return None


def _candidates(kind: type, problem: Problem) -> list[HopperConfig]:
    ranked = hopper_candidates(problem.shape, problem.target.compute_units)
    return [config for config in ranked if type(config) is kind]


def _default(kind: type, problem: Problem) -> HopperConfig | None:
    best = hopper_candidates(problem.shape, problem.target.compute_units)[0]
    return best if type(best) is kind else None


def _build(problem: Problem, config: HopperConfig) -> tuple[str, Gemm]:
    from mxfp4_mm.backends.hopper.launch import plan_hopper

    shape, target, settings = problem
    return str(config), plan_hopper(shape, config, target.device, settings.cache_dir)


def _precompile(problem: Problem, config: HopperConfig) -> None:
    from mxfp4_mm.backends.hopper.compiler import cached_cubin
    from mxfp4_mm.backends.hopper.launch import builds_of

    for build in builds_of(config, problem.shape.k):
        cached_cubin(build, problem.settings.cache_dir)


HOPPER_KERNELS = tuple(
    Kernel(
        name,
        "hopper",
        kind,
        _serves,
        _refusal,
        partial(_default, kind),
        _build,
        candidates=partial(_candidates, kind),
        precompile=_precompile,
    )
    for name, kind in (("hopper-direct", DirectConfig), ("hopper-pipelined", PipelinedConfig))
)
