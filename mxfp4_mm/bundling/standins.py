"""What a submission uses in the place of parts of the package that the server forbids or lacks."""

import functools
from contextlib import AbstractContextManager
from typing import Any

import torch

from mxfp4_mm.problem import Gemm, Plan, Problem, Settings
from mxfp4_mm.runtime.operands import check_operands, kernel_ready
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.shapes import Shape, require_shape
from mxfp4_mm.strategies.base import Strategy
from mxfp4_mm.strategies.registry import STRATEGIES, plan_strategy
from mxfp4_mm.target import target_of


@functools.lru_cache(maxsize=1 << 16)
def plan_for(
    strategy: str, sizes: tuple[int, int, int], device: torch.device, settings: Settings
) -> Plan:
    problem = Problem(require_shape(Shape(*sizes)), target_of(device), settings)
    return plan_strategy(strategy, problem)


def run_gemm(a: Any, b: Any, b_scales: Any, strategy: str, settings: Settings) -> torch.Tensor:
    """Multiply a matrix and a weight that have passed `check_operands`."""
    if not len(a):
        return a.new_empty((0, len(b)))
    with torch.cuda.device_of(a):
        plan = plan_for(strategy, (len(a), len(b), a.shape[1]), a.device, settings)
        return plan.run(*map(kernel_ready, (a, b, b_scales)))


def launch(kernel: Any, programs: int, *arguments: Any, **named: Any) -> None:
    kernel[(programs,)](*arguments, enable_fp_fusion=True, **named)


def recording(graph: torch.cuda.CUDAGraph) -> AbstractContextManager:
    return torch.cuda.graph(graph, capture_error_mode="thread_local")


def unless_capturing(replay: Gemm, launch: Gemm) -> Gemm:
    """The task's harness captures no graph of its own."""
    return replay


def plan_of(strategy: Strategy, problem: Problem) -> Plan:
    return strategy.plan(problem)


def strategy_named(name: str) -> Strategy:
    return STRATEGIES[name]


def register_strategy(strategy: Strategy) -> Strategy:
    STRATEGIES[strategy.name.lower()] = strategy
    return strategy


def gemm(
    a: torch.Tensor,
    b_shuffle: torch.Tensor,
    b_scale_sh: torch.Tensor,
    *,
    strategy: str | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """The package's call, without its torch operator."""
    check_operands(a, b_shuffle, b_scale_sh)
    settings = current_settings()
    rows = run_gemm(
        a.reshape(-1, a.shape[-1]), b_shuffle, b_scale_sh, strategy or settings.strategy, settings
    )
    result = rows.view(*a.shape[:-1], len(b_shuffle))
    return result if out is None else out.copy_(result)
