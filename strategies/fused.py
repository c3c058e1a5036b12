"""Our own kernels, which quantize A inside the GEMM."""

from typing import Any

from mxfp4_mm.backends.kernels import default_config, fused_backend, kernel_of, kernels_for
from mxfp4_mm.problem import Plan, Problem
from mxfp4_mm.strategies.base import Strategy


def fused_refusal(problem: Problem) -> str | None:
    if problem.target.kind == "cpu":
        return "the fused kernels need a GPU, got cpu"
    if not (kernels := kernels_for(problem)):
        return f"the {fused_backend(problem)} backend has no fused kernel; unset MXFP4_BACKEND"
    reasons = [kernel.refusal(problem) for kernel in kernels]
    return reasons[0] if all(reasons) else None


def plan_fused(problem: Problem, config: Any = None) -> Plan:
    """Plan with `config`, or else the shape's tuned configuration, or else the built-in one."""
    backend = fused_backend(problem)
    tuned = problem.settings.tuned.get(problem.tuning_key(backend))
    config = config or tuned or default_config(problem)
    return Plan("fused", backend, *kernel_of(config).build(problem, config))


FUSED = Strategy("fused", "our kernels, which quantize inside the GEMM", fused_refusal, plan_fused)
