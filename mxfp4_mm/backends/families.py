"""The families of our kernels, which `fused`, the tuner, the tuning table and the commands read."""

from mxfp4_mm.backends.base import Family
from mxfp4_mm.backends.cuda.family import CUDA
from mxfp4_mm.backends.torch.family import TORCH
from mxfp4_mm.backends.triton.family import TRITON
from mxfp4_mm.problem import Problem

# A problem gets the first that suits it, or else the last, whose refusal says what is needed.
FAMILIES: tuple[Family, ...] = (TORCH, CUDA, TRITON)


def family_for(problem: Problem) -> Family | None:
    """None if the user has named a backend that has no family."""
    if named := problem.settings.backend:
        return next((family for family in FAMILIES if family.backend == named), None)
    suited = (each for each in FAMILIES if each.serves(problem.target) and each.suits(problem))
    return next(suited, FAMILIES[-1])
