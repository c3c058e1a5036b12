"""What the two-stage strategies ask of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from mxfp4_mm.problem import Gemm, Problem
from mxfp4_mm.tiles import Tile, TileRow, find_tile_row, tile_of_kernel


class Backend(ABC):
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
        rows = own or [row for row in settings.tile_rows if row.is_for("gfx950", 256)]
        row = find_tile_row(rows, shape) or find_tile_row(gaps, shape)
        return self.plan(problem, tile_of_kernel(row.kernel) if row else None)
