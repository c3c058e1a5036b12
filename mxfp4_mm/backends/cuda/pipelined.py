"""`pipelined.cu`: the task's call at middling M, in one launch. It serves no other operation."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from mxfp4_mm.backends.cuda import model
from mxfp4_mm.backends.cuda.config import KEPT_SIZES, Arguments, Build, CudaConfig, Launch, Multiply
from mxfp4_mm.backends.cuda.driver import TensorMap, map_encoder
from mxfp4_mm.backends.cuda.tiled import TiledConfig
from mxfp4_mm.errors import InputError, require_choices
from mxfp4_mm.layouts import ceil_div
from mxfp4_mm.problem import TASK_OPERATION, Problem

_ARGUMENTS = Arguments("TensorMap a_map", "pointer a codes scales out", "u32 m n")


@dataclass(frozen=True)
class PipelinedConfig(CudaConfig):
    tile_m: int
    tile_n: int
    split: int  # blocks of a cluster that share K
    teams: int  # sets of consumer warps that share K within a block
    round_warps: int  # that quantize A; with 0, `as_tiled` runs in its place
    step: int  # K in each stage of the ring
    slots: int  # stages in the ring

    def __post_init__(self) -> None:
        require_choices(
            self,
            tile_m=(16, 32, 64, 128, 256),
            tile_n=(64, 128, 192, 256),
            split=(1, 2, 4, 8),
            teams=(1, 2, 4),
            round_warps=(0, 4, 8),
            step=(128, 256),
            slots=range(2, 17),
        )
        if self.tile_m < 8 * self.teams * self.split:
            raise InputError(f"tile_m: expected at least 8 x teams x split, got {self.tile_m}")
        self._require_room(self.shared_bytes)
        # A wait on a barrier must not skip a round, so a stage always has the same warps.
        pieces = self.tile_m * self.step // 1024
        crews = max(1, self.round_warps // pieces)
        if self.slots % self.teams or self.slots % crews:
            raise InputError(
                f"slots: expected a multiple of {self.teams} and {crews}, got {self.slots}"
            )
        # Each of an SM's four quarters has 512 registers for every lane.
        if (self._working_warps // 4 + 1) * (
            self.tile_m // 2 + 40
        ) > 512 or self._working_warps > 28:
            raise InputError(f"{self!r}: expected fewer warps, got {self._working_warps}")

    def __str__(self) -> str:
        if not self.round_warps:
            return str(self.as_tiled())
        return f"pipelined {self.tile_m}x{self.tile_n}" + f" split {self.split}" * (self.split > 1)

    def as_tiled(self) -> TiledConfig:
        """The same tile in `tiled.cu`, which has taken over where A is quantized beforehand."""
        teams = 2 if self.teams > 1 and max(self.tile_m, 64) * self.tile_n <= 64 * 128 else 1
        return TiledConfig(
            self.tile_m, self.tile_n, teams=teams, split=self.split, step=128 * teams
        )

    @property
    def _working_warps(self) -> int:
        return self.teams * self.tile_n // 16 + self.round_warps

    @property
    def shared_bytes(self) -> int:
        stage = (self.tile_m * 2 + self.tile_n // 2) * self.step + self.tile_n * 8 + 24
        partials = (self.teams * self.split - 1) * self.tile_m * self.tile_n * 4 // self.split
        return self.slots * stage + partials + self.teams * self.tile_n // 2

    def refills(self, k: int) -> bool:
        """Whether stages are used more than once, which takes a warp of its own."""
        return ceil_div(k, self.step * self.split) > self.slots

    def threads(self, k: int) -> int:
        return 32 * (self._working_warps + self.refills(k))

    def refusal(self, problem: Problem) -> str | None:
        if not problem.target.capabilities.warpgroup_matrix:
            return "it needs wgmma"
        return None if problem.operation == TASK_OPERATION else "it serves only the task's call"

    def for_k(self, k: int) -> "PipelinedConfig":
        """A stage for every step, or else as many as shared memory holds."""
        valid = []
        for slots in range(2, 17):
            with contextlib.suppress(InputError):
                valid.append(replace(self, slots=slots))
        return next((each for each in valid if not each.refills(k)), valid[-1])

    def spills(self, problem: Problem) -> bool:
        return self.tile_m >= 64 and self.threads(problem.shape.k) > 640

    def estimate(self, problem: Problem, rates: model.Rates) -> float:
        if not self.round_warps:
            return self.as_tiled().estimate(problem, rates)
        results = self.tile_m * self.tile_n
        for_1024_k = model.ring_cycles(
            rates,
            multiply=results * rates.multiply_16,
            decode=self.tile_n * rates.decode_pipelined,
            quantize=self.tile_m * rates.quantize,
            load=(2 * self.tile_m + self.tile_n * 17 / 32) * rates.load,
            warps=self._working_warps,
        )
        k = ceil_div(problem.shape.k, self.step * self.split) * self.step
        end = results * rates.store / 1024 + rates.exchange * (self.teams * self.split > 1)
        waves = model.waves(problem, self.blocks(problem), self.split)
        return model.microseconds(
            problem, rates, 1, False, waves * k * for_1024_k / 1024, waves * end
        )

    def builds(self, problem: Problem) -> list[Build]:
        if not self.round_warps:
            return self.as_tiled().builds(problem)
        k, macros = problem.shape.k, vars(self) | self._wgmma_macros([self.tile_m])
        macros |= {"quantize_warps": macros.pop("round_warps"), "stages": macros.pop("slots")}
        macros |= {"threads": self.threads(k), "shared_bytes": self.shared_bytes}
        macros |= self._format_macros(problem, is_prepared=False)
        return [Build.of("pipelined", problem, _ARGUMENTS, k=k, **macros)]

    def bind(self, problem: Problem, launches: Sequence[Launch]) -> Multiply:
        if not self.round_warps:
            return self.as_tiled().bind(problem, launches)
        (_, n, k), (launch,), pack = problem.shape, launches, _ARGUMENTS.pack
        y, z = self._column_grid(n)

        @functools.lru_cache(maxsize=KEPT_SIZES)
        def sizes_at(m: int) -> tuple[int, Callable[[int], bytes]]:
            """The grid's x, and the map of x."""
            panels = TensorMap((128, m, k // 64), (2 * k, 128), (128, self.tile_m, self.step // 64))
            return ceil_div(m, self.tile_m) * self.split, map_encoder(panels)

        def multiply(
            stream: int, m: int, x: int, codes: int, scales: int, bias: int, out: int, ends: int
        ) -> None:
            grid, x_map = sizes_at(m)
            launch(stream, pack(x_map(x), x, codes, scales, out, m, n), grid, y, z)

        return multiply
