"""What a submission uses in the place of parts of the package that the server forbids or lacks."""

from contextlib import AbstractContextManager

import torch

from mxfp4_mm.problem import Gemm
from mxfp4_mm.runtime.dispatch import run_gemm
from mxfp4_mm.runtime.operands import check_operands
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.strategies.base import Strategy
from mxfp4_mm.strategies.registry import STRATEGIES


def recording(graph: torch.cuda.CUDAGraph) -> AbstractContextManager:
    return torch.cuda.graph(graph, capture_error_mode="thread_local")


def unless_capturing(replay: Gemm, launch: Gemm) -> Gemm:
    """The task's harness captures no graph of its own."""
    return replay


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
    result = run_gemm(a, b_shuffle, b_scale_sh, strategy or settings.strategy, settings)
    return result if out is None else out.copy_(result)
