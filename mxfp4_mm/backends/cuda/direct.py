"""`direct.cu`: small M, from global memory straight to registers."""

from collections.abc import Sequence
from dataclasses import dataclass

from mxfp4_mm.backends.cuda.config import Arguments, Build, CudaConfig, Launch, Multiply
from mxfp4_mm.backends.cuda.quantize import after_bf16, build_to_bf16
from mxfp4_mm.errors import require_choices
from mxfp4_mm.layouts import ceil_div
from mxfp4_mm.problem import Problem

_ARGUMENTS = Arguments("pointer x codes scales bias out", "u32 m n", "Stack stack")


@dataclass(frozen=True)
class DirectConfig(CudaConfig):
    tile_m: int
    tile_n: int
    warps: int  # share K within a block
    split: int = 1  # blocks of a cluster that share K

    def __post_init__(self) -> None:
        require_choices(
            self,
            tile_m=(8, 16, 24, 32),
            tile_n=range(16, 129, 16),
            warps=range(4, 33, 4),
            split=(1, 2),
        )
        self._require_room(self.shared_bytes)

    def __str__(self) -> str:
        return f"direct {self.tile_m}x{self.tile_n}" + f" split {self.split}" * (self.split > 1)

    @property
    def shared_bytes(self) -> int:
        partials = self.warps * (self.tile_n + 4) + self.split * self.tile_n
        return 4 * self.tile_m * partials + 8

    def spills(self, problem: Problem) -> bool:
        k, turn = problem.shape.k, 64 * self.warps * self.split
        if problem.operation.grouped and self.tile_n == 16:
            return k % 128 > 0
        return self.warps > 16 and self.tile_m > 8 and k > 2 * turn and k % turn > 0

    def step_of(self, problem: Problem) -> int:
        """A warp takes two blocks of the shuffled layout at a time, or else four."""
        return self.warps * (64 if problem.operation.layout == "shuffled" else 128)

    def own_costs(self, rows: float, row_tiles: float, waves: int, k: float) -> dict[str, float]:
        """Only rows of x that exist cost loads, and blocks on one SM wait for memory together."""
        resident = max((32 if self.tile_m * self.tile_n <= 256 else 16) // self.warps, 1)
        loads = waves * k * min(rows / self.tile_m, 1)
        return {"x_loads": loads, "resident_rounds_k": ceil_div(waves, resident) * k}

    def builds(self, problem: Problem) -> list[Build]:
        is_prepared, (_, n, k) = problem.operation.activations == "fp8", problem.shape
        macros = {"k": k, **vars(self), "short_n": n < self.tile_n}
        macros |= self._format_macros(problem, is_prepared)
        macros |= {"threads": 32 * self.warps, "shared_bytes": self.shared_bytes}
        own = Build.of("direct", problem, _ARGUMENTS, **macros)
        return [build_to_bf16(problem)] * is_prepared + [own]

    def bind(self, problem: Problem, launches: Sequence[Launch]) -> Multiply:
        n, tile_m, split, launch = problem.shape.n, self.tile_m, self.split, launches[-1]
        groups, (y, z), pack = problem.operation.stacked, self._column_grid(n), _ARGUMENTS.pack
        if groups:  # whose tiles are numbered along x alone
            split, y, z = self.blocks_along(n), 1, 1

        def multiply(
            stream: int, m: int, x: int, codes: int, scales: int, bias: int, out: int, ends: int
        ) -> None:
            rows = self._most_row_tiles(m, groups) if groups else -(-m // tile_m)
            arguments = pack(x, codes, scales, bias, out, m, n, ends, groups)
            launch(stream, arguments, rows * split, y, z)

        return after_bf16(problem, launches[0], multiply) if len(launches) > 1 else multiply
