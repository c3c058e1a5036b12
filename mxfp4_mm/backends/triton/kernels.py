"""The Triton kernels as entries of the package's lists. Importing this needs no Triton."""

from collections.abc import Sequence

from mxfp4_mm.backends.base import Kernel, LinearKernel, is_installed
from mxfp4_mm.backends.triton.candidates import fused_candidates
from mxfp4_mm.backends.triton.config import FusedConfig, default_fused_config
from mxfp4_mm.problem import Gemm, Linear, LinearProblem, Problem
from mxfp4_mm.target import Target


def triton_serves(target: Target) -> bool:
    return target.capabilities.vendor is not None


def triton_refusal(problem: Problem) -> str | None:
    return _target_refusal(problem.target)


def _target_refusal(target: Target) -> str | None:
    if not triton_serves(target):
        return (
            "the triton backend needs a gfx950, a gfx942 or an NVIDIA GPU from sm_80 on, "
            f"got {target.arch}; MXFP4_BACKEND=torch runs anywhere, slowly"
        )
    if not is_installed("triton"):
        return "Triton is not installed; GPU builds of torch for Linux include it"
    return None


def triton_default(problem: Problem) -> FusedConfig:
    return default_fused_config(problem.shape, problem.target.capabilities)


def triton_candidates(problem: Problem) -> list[FusedConfig]:
    return fused_candidates(problem.shape, problem.target.capabilities)


def build_triton(problem: Problem, config: FusedConfig) -> tuple[str, Gemm]:
    from mxfp4_mm.backends.triton.launch import describe_fused

    plan = describe_fused(problem.shape, config, problem.target.capabilities)
    name = f"{config.block_m}x{config.block_n}x{config.block_k}"
    return name, lambda a, b_shuffle, b_scale_sh: plan.run(a, b_shuffle, b_scale_sh)["out"]


def precompile_triton(problem: Problem, config: FusedConfig) -> None:
    from mxfp4_mm.backends.triton.launch import describe_fused

    describe_fused(problem.shape, config, problem.target.capabilities).precompile()


TRITON_KERNEL = Kernel(
    "triton",
    "triton",
    FusedConfig,
    triton_serves,
    triton_refusal,
    triton_default,
    build_triton,
    candidates=triton_candidates,
    precompile=precompile_triton,
)


def _bind_linear(problem: LinearProblem) -> Linear:
    from mxfp4_mm.backends.triton.linear import TritonLinear

    return TritonLinear(problem)


def _precompile_linears(problems: Sequence[LinearProblem]) -> None:
    from mxfp4_mm.backends.triton.linear import precompile_triton_linears

    precompile_triton_linears(problems)


TRITON_LINEAR = LinearKernel(
    "triton",
    lambda problem: triton_serves(problem.target),
    lambda problem: _target_refusal(problem.target),
    _bind_linear,
    _precompile_linears,
)
