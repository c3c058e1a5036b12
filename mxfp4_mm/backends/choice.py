"""Which backend runs the two-stage strategies."""

from mxfp4_mm.backends.aiter.backend import AiterBackend, aiter_is_installed
from mxfp4_mm.backends.base import Backend
from mxfp4_mm.backends.torch.backend import TorchBackend
from mxfp4_mm.backends.triton.backend import TritonBackend
from mxfp4_mm.problem import Problem

BACKENDS: dict[str, Backend] = {
    "aiter": AiterBackend(),
    "triton": TritonBackend(),
    "torch": TorchBackend(),
}


def two_stage_backend(problem: Problem) -> str:
    if problem.settings.backend:
        return problem.settings.backend
    if problem.target.device.type != "cuda" and problem.target.capabilities.vendor is None:
        return "torch"
    return "aiter" if problem.target.arch == "gfx950" and aiter_is_installed() else "triton"


def two_stage_refusal(problem: Problem) -> str | None:
    name = two_stage_backend(problem)
    if name not in BACKENDS:
        return f"the {name} backend has only the fused strategy"
    return BACKENDS[name].refusal(problem)
