"""The Triton kernels as a family. Importing this needs no Triton."""

import shutil
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch

from mxfp4_mm.backends.base import Family, is_installed
from mxfp4_mm.backends.checks import multiplies_rightly
from mxfp4_mm.backends.triton.candidates import fused_candidates, linear_candidates
from mxfp4_mm.backends.triton.config import (
    FusedConfig,
    default_fused_config,
    default_linear_config,
)
from mxfp4_mm.layouts import shuffled_scale_shape
from mxfp4_mm.problem import TASK_OPERATION, Problem, Run
from mxfp4_mm.shapes import TASK_SHAPES
from mxfp4_mm.target import Target


@cache
def has_c_compiler() -> bool:
    """Triton needs one, which a machine that runs only the CUDA kernels may lack."""
    return any(map(shutil.which, ("gcc", "clang")))


def triton_serves(target: Target) -> bool:
    return target.capabilities.vendor is not None


def triton_refusal(problem: Problem) -> str | None:
    if not triton_serves(problem.target):
        return (
            "the triton backend needs a gfx950, a gfx942 or an NVIDIA GPU from sm_80 on, "
            f"got {problem.target.arch}; MXFP4_BACKEND=torch runs anywhere, slowly"
        )
    if not is_installed("triton"):
        return "Triton is not installed; GPU builds of torch for Linux include it"
    return None


def task_default(problem: Problem) -> FusedConfig:
    return default_fused_config(problem.shape, problem.target.capabilities)


def _default(problem: Problem) -> FusedConfig:
    return (task_default if problem.operation == TASK_OPERATION else default_linear_config)(problem)


def _candidates(problem: Problem) -> Sequence[Any]:
    if problem.operation == TASK_OPERATION:
        return fused_candidates(problem.shape, problem.target.capabilities)
    return linear_candidates(problem)


def _tile_name(config: FusedConfig) -> str:
    return f"{config.block_m}x{config.block_n}x{config.block_k}"


def build_unchecked(problem: Problem, config: FusedConfig) -> tuple[str, Run]:
    """The task's call alone, as a bundle has it."""
    from mxfp4_mm.backends.triton.fused import bind_fused

    return _tile_name(config), bind_fused(problem, config)


def bind(problem: Problem, config: FusedConfig) -> Run:
    from mxfp4_mm.backends.triton.fused import bind_fused
    from mxfp4_mm.backends.triton.linear import bind_linear

    return (bind_fused if problem.operation == TASK_OPERATION else bind_linear)(problem, config)


def build_triton(problem: Problem, config: FusedConfig) -> tuple[str, Run]:
    from mxfp4_mm.backends.triton.launch import checked

    has_fixed_m = problem.shape in TASK_SHAPES
    small = problem if has_fixed_m else problem.at(config.block_m + 3)
    trial = partial(multiplies_rightly, small)
    return _tile_name(config), checked(bind(problem, config), problem.target, trial)


def meta_operands(problem: Problem) -> list[torch.Tensor | None]:
    """What the problem's `run` takes, without memory."""
    (m, n, k), operation = problem.shape, problem.operation
    x = torch.empty((m, k), dtype=getattr(torch, operation.dtype), device="meta")
    rows = (operation.groups, n) if operation.grouped else (n,)
    scales = shuffled_scale_shape(n, k) if operation.layout == "shuffled" else (*rows, k // 32)
    weight = (x.new_empty(size, dtype=torch.uint8) for size in ((*rows, k // 2), scales))
    ends = x.new_empty(operation.groups, dtype=torch.int32) if operation.grouped else None
    return [x, *weight, x.new_empty(rows) if operation.bias else None, None, ends]


def _compile(jobs: Sequence[tuple[Problem, Any]]) -> None:
    from mxfp4_mm.backends.triton.launch import compile_all

    def compile_one(problem: Problem, config: Any) -> None:
        with torch.cuda.device(problem.target.device):
            build_triton(problem, config)[1](*meta_operands(problem))

    compile_all(compile_one, jobs)


# Entries are written under the first name. Tables may hold those for `linear` under the second.
_CONFIGS = {"triton": FusedConfig, "triton-linear": FusedConfig}
TRITON = Family(
    "triton", _CONFIGS, triton_serves, triton_refusal, _default, build_triton, _candidates, _compile
)
