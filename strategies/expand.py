"""For many rows: expand the weight to bf16 in each call, and leave the product to the BLAS."""

from mxfp4_mm.backends.triton.family import has_c_compiler, triton_refusal
from mxfp4_mm.problem import Operation, Plan, Problem
from mxfp4_mm.strategies.base import Strategy


def expand_accepts(operation: Operation) -> bool:
    """fp16 cannot hold every weight, and the rows of a stack are not known on the host."""
    is_matrix = operation.layout == "standard" and not operation.grouped
    return is_matrix and operation.dtype == "bfloat16"


def expand_refusal(problem: Problem) -> str | None:
    if problem.settings.backend not in (None, "triton"):
        return f"it expands with Triton, and MXFP4_BACKEND is {problem.settings.backend}"
    return triton_refusal(problem) or (None if has_c_compiler() else "Triton needs a C compiler")


def plan_expand(problem: Problem) -> Plan:
    from mxfp4_mm.backends.triton.blas import bind_blas

    return Plan("expand-blas", "triton", "bf16 BLAS", bind_blas(problem))


EXPAND = Strategy(
    "expand-blas",
    "expand the weight in each call, for the vendor's BLAS",
    expand_refusal,
    plan_expand,
    accepts=expand_accepts,
)
