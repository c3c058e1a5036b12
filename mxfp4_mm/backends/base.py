"""What a folder of kernels can offer: a `Family` for `fused`, and a two-stage `Backend`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any

from mxfp4_mm.problem import Gemm, Problem, Run
from mxfp4_mm.target import MI355X, Target
from mxfp4_mm.tiles import Tile, TileRow, find_tile_row, tile_of_kernel


def is_installed(package: str, part: str | None = None) -> bool:
    """Whether `package` can be imported and has the module `part`, without importing it."""
    spec = find_spec(package)
    if spec is None or part is None:
        return spec is not None
    folders = spec.submodule_search_locations
    return bool(folders) and PathFinder.find_spec(part, folders) is not None


@dataclass(frozen=True)
class Family:
    """Kernels in one language, for any operation that it does not refuse."""

    backend: str  # its name in MXFP4_BACKEND and in reports
    configs: Mapping[str, type]  # by each kernel's name in tuning tables, which store their fields
    serves: Callable[[Target], bool]  # whether it runs on this device
    refusal: Callable[[Problem], str | None]
    default: Callable[[Problem], Any]  # the configuration for a problem that has not been tuned
    build: Callable[[Problem, Any], tuple[str, Run]]  # a name for reports, and the call
    candidates: Callable[[Problem], Sequence[Any]] | None = None  # for the tuner, the best first
    precompile: Callable[[Sequence[tuple[Problem, Any]]], None] | None = None  # in parallel
    suits: Callable[[Problem], bool] = lambda problem: True  # or a later family is the choice
    fuses: bool = False  # whether `build` and `precompile` take an operation with an epilogue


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
