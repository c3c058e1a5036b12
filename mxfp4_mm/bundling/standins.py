"""What a submission uses in the place of parts of the package that the server forbids or lacks."""

from contextlib import AbstractContextManager

import torch

from mxfp4_mm.problem import Gemm
from mxfp4_mm.strategies.base import Strategy
from mxfp4_mm.strategies.registry import STRATEGIES


def recording(graph: torch.cuda.CUDAGraph) -> AbstractContextManager:
    return torch.cuda.graph(graph, capture_error_mode="thread_local")


def unless_capturing(replay: Gemm, launch: Gemm) -> Gemm:
    """The task's harness captures no graph of its own."""
    return replay


def strategy_named(name: str) -> Strategy:
    return STRATEGIES[name]
