"""Our own kernels, which quantize A inside the GEMM."""

from typing import Any

from mxfp4_mm.backends.base import Family
from mxfp4_mm.backends.families import family_for
from mxfp4_mm.problem import TASK_OPERATION, Operation, Plan, Problem
from mxfp4_mm.strategies.base import Strategy


def fused_accepts(operation: Operation) -> bool:
    return operation == TASK_OPERATION or operation.layout == "standard"


def fused_refusal(problem: Problem) -> str | None:
    if family := family_for(problem):
        return family.refusal(problem)
    lack = "no fused kernel" if problem.operation == TASK_OPERATION else "only the task's call"
    return f"the {problem.settings.backend} backend has {lack}; unset MXFP4_BACKEND"


def fused_choice(problem: Problem) -> tuple[Family, Any]:
    """The family, and its tuned configuration or else its built-in one."""
    family = family_for(problem)
    assert family is not None
    tuned = problem.settings.tuned.get(problem.tuning_key(family.backend))
    return family, tuned or family.default(problem)


def plan_fused(problem: Problem) -> Plan:
    family, config = fused_choice(problem)
    return Plan("fused", family.backend, *family.build(problem, config))


FUSED = Strategy("fused", "our own kernels", fused_refusal, plan_fused, accepts=fused_accepts)
