"""What a family of kernels can offer: a `Kernel`, a `LinearKernel` and a two-stage `Backend`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any

import torch

from mxfp4_mm.problem import TASK_OPERATION, Gemm, Linear, LinearProblem, Operation, Problem
from mxfp4_mm.target import MI355X, Target
from mxfp4_mm.tiles import Tile, TileRow, find_tile_row, tile_of_kernel


def is_installed(package: str, part: str | None = None) -> bool:
    """Whether `package` can be imported and has the module `part`, without importing it."""
    spec = find_spec(package)
    if spec is None or part is None:
        return spec is not None
    folders = spec.submodule_search_locations
    return bool(folders) and PathFinder.find_spec(part, folders) is not None


def aligned(*tensors: torch.Tensor | None) -> list[Any]:
    """`tensors`, with a copy in place of each that does not begin at a multiple of 16 bytes."""
    return [t.clone() if t is not None and t.data_ptr() % 16 else t for t in tensors]


@dataclass(frozen=True)
class Kernel:
    """One of our kernels, which quantize A themselves. `kernels.py` lists them."""

    name: str  # as tuning tables store it
    backend: str
    config_type: type  # a frozen dataclass, whose fields tuning tables store
    serves: Callable[[Target], bool]  # whether it is written for this GPU
    refusal: Callable[[Problem], str | None]
    default: Callable[[Problem], Any]  # None where another kernel of its backend is better
    build: Callable[[Problem, Any], tuple[str, Gemm]]  # a name for reports, and the call
    operations: tuple[Operation, ...] = (TASK_OPERATION,)
    # For the tuner: configurations to try, the best first, and how to compile one without a run.
    candidates: Callable[[Problem], Sequence[Any]] | None = None
    precompile: Callable[[Problem, Any], None] | None = None


@dataclass(frozen=True)
class LinearKernel:
    """A family's kernels for `linear` and `grouped_linear`. `kernels.py` lists them."""

    backend: str
    serves: Callable[[LinearProblem], bool]  # whether it is the choice if no backend is named
    refusal: Callable[[LinearProblem], str | None]
    bind: Callable[[LinearProblem], Linear]
    precompile: Callable[[Sequence[LinearProblem]], None] | None = None


class Backend(ABC):
    """Two stages: quantize A, then multiply FP4 by FP4 in tiles. `choice.py` lists them."""

    has_tiles = True

    @abstractmethod
    def refusal(self, problem: Problem) -> str | None:
        """Why this backend cannot run `problem`, or None if it can."""

    @abstractmethod
    def plan(self, problem: Problem, tile: Tile | None = None) -> tuple[str, Gemm]:
        """Name the kernel for `tile` (None: the backend's choice), and quantize and run with it."""

    def plan_from_table(self, problem: Problem, gaps: Sequence[TileRow]) -> tuple[str, Gemm]:
        """`plan`, with the tile from the user's rows or else from `gaps`.

        Where no row is for this device, the MI355X's rows count, so that a table can be tried out.
        """
        shape, target, settings = problem
        own = [row for row in settings.tile_rows if row.is_for(target.arch, target.compute_units)]
        rows = own or [r for r in settings.tile_rows if r.is_for(MI355X.arch, MI355X.compute_units)]
        row = find_tile_row(rows, shape) or find_tile_row(gaps, shape)
        return self.plan(problem, tile_of_kernel(row.kernel) if row else None)
