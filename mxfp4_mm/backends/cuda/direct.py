"""`direct.cu`: small M, from global memory straight to registers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mxfp4_mm.backends.cuda import model
from mxfp4_mm.backends.cuda.config import Arguments, Build, CudaConfig, Launch, Multiply
from mxfp4_mm.backends.cuda.quantize import after_quantizing, quantizing_build
from mxfp4_mm.errors import require_choices
from mxfp4_mm.layouts import ceil_div
from mxfp4_mm.problem import Problem

_ARGUMENTS = Arguments("pointer x codes scales bias out", "u32 m n", "Stack stack")
# This is 64 KiB on Hopper. A dependent launch would keep the split of the kernel before it, and
# with the little L1 that `tiled.cu` leaves, this one is a fifth slower. All variants ask for the
# same, since an SM must drain to change it.
_CARVEOUT = 28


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

    def refusal(self, problem: Problem) -> str | None:
        if self.shared_bytes > problem.target.capabilities.shared_bytes:
            return "its partial sums do not fit shared memory"
        return super().refusal(problem)

    def spills(self, problem: Problem) -> bool:
        k, turn = problem.shape.k, 64 * self.warps * self.split
        if problem.operation.grouped and self.tile_n == 16:
            return k % 128 > 0
        return self.warps > 16 and self.tile_m > 8 and k > 2 * turn and k % turn > 0

    def estimate(self, problem: Problem, rates: model.Rates) -> float:
        (m, _, k), operation = problem.shape, problem.operation
        waves = model.waves(problem, self.blocks(problem), self.split)
        rows = m / model.row_tiles(problem, self.tile_m)  # only those that exist cost loads
        is_shuffled = operation.layout == "shuffled"
        decode = rates.direct_decode_shuffled if is_shuffled else rates.direct_decode
        issue = (
            self.tile_n * (decode + self.tile_m * rates.direct_multiply)
            + rows * rates.direct_x
            + self.tile_m * rates.direct_quantize * (operation.activations == "mxfp4")
        )
        # A warp loads two blocks of the shuffled layout at a time, or else four. Blocks on one SM
        # wait for memory together, and registers limit their warps.
        loads = ceil_div(k, self.warps * self.split * (64 if is_shuffled else 128))
        held = self.tile_m * self.tile_n // (1 + is_shuffled)
        resident = max({64: 48, 128: 40, 256: 24}.get(held, 16) // self.warps, 1)
        rounds = math.ceil(waves / resident)
        of_block = k / self.split * issue / 1024
        waiting = loads * rates.direct_latency + rates.direct_seek * operation.grouped
        cycles = waves * of_block + rounds * (waiting + of_block / self.warps * rates.direct_chain)
        summing = rounds * (rates.direct_sum / resident + rates.exchange * (self.split > 1))
        cycles *= 1 + rates.direct_lines * self.tile_n / 32 / self.warps * (k % 128 > 0)
        prepares_x = operation.activations == "fp8"
        return model.microseconds(problem, rates, 1 + prepares_x, prepares_x, cycles, summing)

    def builds(self, problem: Problem) -> list[Build]:
        is_prepared, (_, n, k) = problem.operation.activations == "fp8", problem.shape
        macros = {"k": k, **vars(self), "short_n": n < self.tile_n}
        macros |= self._format_macros(problem, is_prepared)
        macros |= {"threads": 32 * self.warps, "shared_bytes": self.shared_bytes}
        own = Build.of("direct", problem, _ARGUMENTS, **macros)
        if problem.target.capabilities.warpgroup_matrix and problem.operation.layout == "standard":
            own = own._replace(carveout=_CARVEOUT)
        return [quantizing_build(problem, panels=False)] * is_prepared + [own]

    def bind(self, problem: Problem, launches: Sequence[Launch]) -> Multiply:
        n, tile_m, split, launch = problem.shape.n, self.tile_m, self.split, launches[-1]
        groups, (y, z), pack = problem.operation.stacked, self._column_grid(n), _ARGUMENTS.pack
        if groups:  # whose tiles are numbered along x alone
            split, y, z = self.blocks_along(n), 1, 1

        def multiply(
            stream: int, m: int, x: int, codes: int, scales: int, bias: int, out: int, ends: int,
            *_: int,
        ) -> None:  # fmt: skip
            rows = self._most_row_tiles(m, groups) if groups else -(-m // tile_m)
            arguments = pack(x, codes, scales, bias, out, m, n, ends, groups)
            launch(stream, arguments, rows * split, y, z)

        return after_quantizing(problem, launches[0], multiply) if len(launches) > 1 else multiply
