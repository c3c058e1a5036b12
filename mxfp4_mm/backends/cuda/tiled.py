"""`tiled.cu`: a ring of stages in shared memory, for every operation from a few rows up."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from mxfp4_mm.backends.cuda import model
from mxfp4_mm.backends.cuda.config import KEPT_SIZES, Arguments, Build, CudaConfig, Launch, Multiply
from mxfp4_mm.backends.cuda.driver import TensorMap, map_encoder, no_map
from mxfp4_mm.backends.cuda.quantize import after_quantizing, quantizing_build
from mxfp4_mm.backends.cuda.registers import MOST_WHOLE_TOTALS, share_registers
from mxfp4_mm.errors import InputError, require_choices
from mxfp4_mm.layouts import ceil_div, round_up
from mxfp4_mm.problem import Problem
from mxfp4_mm.support.internals import borrow_on_gpu, give_back_on_gpu

_ARGUMENTS = Arguments(
    "TensorMap x_map codes_map",
    "pointer codes scales bias out",
    "u32 m n blocks height",
    "Stack stack",
    "pointer x wide_x row_factors partials",
    "u32 whole_tiles share",
)
_PLAIN_MACROS = ("tile_m", "tile_n", "slabs", "teams", "split", "multicast", "bits", "step")
_MAX_STAGES, _USEFUL_L2_BYTES = 16, 25e6  # each half of L2 keeps its own copy
# With more codes on their way to each SM, short tiles were up to 20% slower on an H100. A block
# keeps the room of a full ring all the same, or two could share an SM while another is idle.
_MOST_CODE_BYTES = 80 * 1024
# Each height of a tile adds a branch to the main loop. In a tile of under 64 rows of 16 bits, or
# 128 of 8, that costs more than it saves, since decoding sets the pace.
_MOST_HEIGHTS, _LEAST_VARIED_BITS = 4, 64 * 16
_SOURCE_BYTES, _QUEUE_BYTES = 1024, 512  # see tiled/geometry.cuh
# Threads are slower than TMA, and copy x once for each column of tiles, while a sorted copy of x
# also gets the cheaper decoding. So they gather only up to this N, or short 8-bit tiles.
MOST_GATHERED_N, _MOST_GATHERED_ROWS = 768, 96
_USUAL_CHOICES = 6  # of experts for each token, whose row is quantized once if it is gathered


class Schedule(NamedTuple):
    """See tiled/scheduler.cuh."""

    clusters: int  # that are launched
    whole_tiles: int
    shared_tiles: int = 0
    share: int = 1  # steps of those, for each cluster


def _has_unaligned_scales(problem: Problem) -> bool:
    return problem.operation.layout == "standard" and problem.shape.k % 128 > 0


@dataclass(frozen=True)
class TiledConfig(CudaConfig):
    tile_m: int
    tile_n: int
    bits: int = 16  # of the tensor cores' operands
    slabs: int = 1  # of 64 weight rows, for each warpgroup
    teams: int = 1  # sets of warpgroups that share K within a block
    split: int = 1  # blocks of a cluster that share K
    multicast: int = 1  # blocks of a cluster that share their copies of x
    converters: int = 0  # warps that quantize x to MXFP4; 0 does that in a launch of its own
    step: int = 128  # K in each stage
    reorders: bool = False  # spend a launch on a copy of x in the order of the cheaper decoding

    def __post_init__(self) -> None:
        require_choices(
            self,
            tile_m=range(8, 257, 8),
            tile_n=(64, 128, 192, 256),
            bits=(8, 16),
            slabs=(1, 2),
            teams=(1, 2, 4),
            split=range(1, 9),
            multicast=(1, 2),
            converters=range(16),
            step=(128, 256, 512),
            reorders=(False, True),
        )
        consumers = self.consumer_warps
        needs = {
            "tile_n to be a multiple of 64 x slabs": self.tile_n % (64 * self.slabs) == 0,
            "step to be a multiple of 128 x teams": self.step % (128 * self.teams) == 0,
            "at most 16 consumer warps": consumers <= 16,
            "accumulators that fit the registers": consumers * self.slabs * self.tile_m <= 16 * 176,
            "no multicast where K is shared": self.multicast == 1 or not self.exchanges,
            "tile_m to be a multiple of 16": self.tile_m % 16 == 0
            or (self.multicast == 1 and (self.bits == 16 or self.tile_m <= 32)),
            "no converters with 8 bits": self.bits == 16 or not self.converters,
        }
        unmet = (expected for expected, holds in needs.items() if not holds)
        if expected := next(unmet, None) or self._lack_of_room(self.MAX_SHARED_BYTES):
            raise InputError(f"{self!r}: expected {expected}")

    def __str__(self) -> str:
        name = f"tiled {self.tile_m}x{self.tile_n}" + " 8-bit" * (self.bits == 8)
        return name + f" split {self.split}" * (self.split > 1) + " reordered" * self.reorders

    @property
    def consumer_warps(self) -> int:
        return self.teams * self.tile_n // self.slabs // 16

    @property
    def exchanges(self) -> bool:
        """Whether several warps hold parts of each sum. If not, blocks are persistent."""
        return self.teams * self.split > 1

    @property
    def cluster(self) -> int:
        return self.split * self.multicast

    @property
    def _sums(self) -> int:
        return self.slabs * self.tile_m // 2

    def _stage_bytes(self, scale_pitch: int) -> int:
        bits = self.tile_m * self.bits + self.tile_n * 4
        return bits * self.step // 8 + self.tile_n * scale_pitch

    def ring(self, scale_pitch: int, room: int) -> tuple[int, int]:
        """As many stages as fit, and the block's bytes of shared memory. See tiled/geometry.cuh."""
        factors = self.consumer_warps * self.tile_m * 4 * (self.bits == 8)
        stage = self._stage_bytes(scale_pitch) + 24
        others = factors + 8 + 4 * self.consumer_warps
        stages = min(_MAX_STAGES, (room - others) // stage)
        return stages, stages * stage + others

    @property
    def _partial_bytes(self) -> int:
        """Of the sums that are exchanged, through the stages."""
        rows = round_up(self.tile_m, 8 * self.split)
        return self.exchanges * self.teams * rows * self.tile_n * 4

    def _useful_stages(self) -> int:
        for_codes = _MOST_CODE_BYTES // (self.tile_n * self.step // 2)
        return max(for_codes, 3, ceil_div(self._partial_bytes, self._stage_bytes(16)))

    def _lack_of_room(self, room: int) -> str | None:
        stages = self.ring(scale_pitch=20, room=room)[0]
        if stages < 2:
            return "a tile that fits shared memory"
        is_short = self._partial_bytes > stages * self._stage_bytes(16)
        return "stages that can hold the partial sums" if is_short else None

    def refusal(self, problem: Problem) -> str | None:
        gpu, operation = problem.target.capabilities, problem.operation
        if self.bits == 8 and operation.activations in ("bf16", "fp16"):
            return "activations that are not quantized need 16 bits"
        if not gpu.warpgroup_matrix:
            if self.bits == 8 or self.cluster > 1 or operation.layout == "shuffled":
                return "8 bits, clusters and the shuffled layout need wgmma and TMA"
            if self.tile_m % 16:
                return "without wgmma, tile_m must be a multiple of 16"
        if lack := self._lack_of_room(gpu.shared_bytes - self._stack_bytes(problem)):
            return f"it needs {lack}"
        return super().refusal(problem)

    def spills(self, problem: Problem) -> bool:
        is_full = self.consumer_warps > 8 and self.tile_m > 128
        is_tight = (self.split > 1 and self.tile_n > 128) or (self.split > 2 and self.tile_m > 128)
        is_fp16 = problem.operation.activations == "fp16"
        if self.tile_n > 128 and self._gathers_x(problem):
            return True
        return (is_full and is_fp16) or (is_tight and _has_unaligned_scales(problem))

    def _widened(self, problem: Problem) -> "TiledConfig | None":
        """What runs in the place of int8 for MXFP4, which tuning tables of 0.2.0 can name."""
        is_integer = self.bits == 8 and problem.operation.activations == "mxfp4"
        return replace(self, bits=16, step=128 * self.teams) if is_integer else None

    def blocks_along(self, n: int) -> int:
        return ceil_div(n, self.tile_n * self.multicast) * self.cluster

    def _sorts_x(self, problem: Problem) -> bool:
        """Whether `quantize_a.cu` gathers the rows of x, in the place of the producers."""
        is_short = self.bits == 8 and self.tile_m <= _MOST_GATHERED_ROWS
        is_large = problem.shape.n > MOST_GATHERED_N and not is_short
        is_unable = self.multicast > 1 or self.tile_m > 160  # which has no registers to spare
        return problem.operation.gathers and (self.reorders or is_large or is_unable)

    def _gathers_x(self, problem: Problem) -> bool:
        return problem.operation.gathers and not self._sorts_x(problem)

    def _is_prepared(self, problem: Problem) -> bool:
        """Whether `quantize_a.cu` first writes the 16-bit values to multiply, reordered."""
        activations, is_half = problem.operation.activations, problem.operation.dtype == "float16"
        is_done_here = activations == "fp16" or (activations == "mxfp4" and self.converters)
        is_rounded = not is_done_here and (activations != "bf16" or is_half)
        return self.bits == 16 and (is_rounded or self.reorders or self._sorts_x(problem))

    def _converters(self, problem: Problem) -> int:
        converts = problem.operation.activations == "mxfp4" and not self._is_prepared(problem)
        return self.converters * converts

    def _stack_bytes(self, problem: Problem) -> int:
        return (_SOURCE_BYTES + _QUEUE_BYTES) * problem.operation.grouped

    def _heights(self, problem: Problem) -> range:
        """The rows that a tile can multiply, from the most down, since a group's last has fewer."""
        is_useful = problem.operation.grouped and self.tile_m * self.bits >= _LEAST_VARIED_BITS
        heights = range(self.tile_m, min(self.tile_m, 32) - 1, -32)
        return heights[: _MOST_HEIGHTS if is_useful and not self.exchanges else 1]

    def builds(self, problem: Problem) -> list[Build]:
        if widened := self._widened(problem):
            return widened.builds(problem)
        operation, gpu = problem.operation, problem.target.capabilities
        is_prepared, shuffled = self._is_prepared(problem), operation.layout == "shuffled"
        ragged = problem.shape.k % (self.step if shuffled else 512) != 0
        scale_pitch = 20 if _has_unaligned_scales(problem) else 16
        stack_bytes, sorts = self._stack_bytes(problem), self._sorts_x(problem)
        stages, ring_bytes = self.ring(scale_pitch, gpu.shared_bytes - stack_bytes)
        gathers = self._gathers_x(problem)
        shares_tiles, heights = self._shares_tiles(problem.shape.k), self._heights(problem)
        registers = share_registers(
            problem, self.consumer_warps, self.slabs, self._sums, promotes=self.bits == 8,
            gathers=gathers, converters=self._converters(problem), exchanges=self.exchanges,
            shares_tiles=shares_tiles,
        )  # fmt: skip
        own = Build.of(
            "tiled",
            problem,
            _ARGUMENTS,
            **{name: value for name, value in vars(self).items() if name in _PLAIN_MACROS},
            shared_bytes=ring_bytes + stack_bytes,
            gathers_x=gathers,
            stages=min(stages, self._useful_stages()) if gpu.warpgroup_matrix else stages,
            ragged_k=ragged,
            unaligned_scales=_has_unaligned_scales(problem),
            reordered_x=is_prepared,
            least_m=heights[-1],
            height_step=-heights.step,
            stream_k=shares_tiles,
            **registers,
            **self._format_macros(problem, is_prepared),
            **(self._wgmma_macros(heights) if gpu.warpgroup_matrix else {}),
        )
        adding = own._replace(name="stream_k", threads=32 * self.consumer_warps, shared_bytes=0)
        first = [quantizing_build(problem, True, self.bits, sorts)] * (
            is_prepared or self.bits == 8
        )
        return first + [own] + [adding] * shares_tiles

    def _code_panels(self, problem: Problem) -> TensorMap:
        """In either layout, a box is 128 values of each of the tile's weight rows."""
        _, n, k = problem.shape
        if problem.operation.layout == "shuffled":
            return TensorMap((128, k // 16, n // 16), (128, 8 * k), (128, 8, self.tile_n // 16))
        groups, gate = problem.operation.stacked, problem.operation.epilogue
        if gate and not gate[-1]:  # A box takes rows from the two halves in turn.
            shape = k // 2, 2, max(groups, 1) * n - n // 2
            return TensorMap(shape, (n * k // 4, k // 2), (64, 2, self.tile_n // 2))
        if groups:
            return TensorMap((k // 2, n, groups), (k // 2, n * k // 2), (64, self.tile_n, 1))
        return TensorMap((k // 2, n), (k // 2,), (64, self.tile_n))

    def _even_height(self, m: int) -> int:
        """The rows of each tile. A multicast's halves begin at multiples of 8."""
        return round_up(ceil_div(m, ceil_div(m, self.tile_m)), 16 if self.multicast > 1 else 1)

    def _shares_tiles(self, k: int) -> bool:
        return False

    def schedule(self, tiles: int, clusters: int, k: int) -> Schedule:
        """How `clusters` that can run at once take the `tiles` of a cluster's size."""
        return Schedule(tiles if self.exchanges else min(tiles, clusters), tiles)

    def _step_cycles(self, problem: Problem, rates: model.Rates) -> float:
        is_8, rows = self.bits == 8, model.mean_height(problem, self._heights(problem))
        is_fp16 = problem.operation.activations == "fp16"
        in_order = rates.decode_in_order * (1 + rates.fp16_in_order * is_fp16)
        decode = rates.decode_reordered if self._is_prepared(problem) else in_order
        converts = self._converters(problem) > 0
        x_bytes = self.tile_m * self.bits / 8 / self.multicast
        for_1024_k = model.ring_cycles(
            rates,
            multiply=rows * self.tile_n * (rates.multiply_8 if is_8 else rates.multiply_16),
            decode=self.tile_n * (rates.decode_8 if is_8 else decode),
            quantize=self.tile_m * rates.quantize * converts,
            load=(x_bytes + self.tile_n * 17 / 32) * rates.load,
            warps=self.consumer_warps,
        )
        is_unaligned = _has_unaligned_scales(problem)
        is_packed = is_8 and self._sums > MOST_WHOLE_TOTALS
        slowing = rates.unaligned_scales * is_unaligned + rates.packed_totals * is_packed
        slowing += rates.shorter * (self.tile_m - rows) / 32 * is_8
        slowing += rates.stream_k * self._shares_tiles(problem.shape.k)
        gathering = rows * rates.gather * self._gathers_x(problem)
        return model.paced(self.step / 1024 * for_1024_k * (1 + slowing), gathering)

    def estimate(self, problem: Problem, rates: model.Rates) -> float:
        blocks, k = self.blocks(problem), problem.shape.k
        step, results = self._step_cycles(problem, rates), self.tile_m * self.tile_n / 1024
        schedule = self.schedule(blocks // self.cluster, self._resident(problem), k)
        waves = model.waves(problem, schedule.whole_tiles * self.cluster, self.cluster)
        cycles = waves * (rates.begin_tile + ceil_div(k, self.step * self.split) * step)
        for_results = rates.store + rates.sending * (self.split > 1)
        ends = waves * (results * for_results + rates.exchange * self.exchanges)
        ends += self._stage_bytes(16) / 1024 * rates.first_stage
        if schedule.shared_tiles:
            slots = (schedule.clusters + schedule.shared_tiles) / self._resident(problem)
            in_l2 = min(problem.shape.m * k * self.bits / 8 / _USEFUL_L2_BYTES, 1)
            cycles += schedule.share * step * (1 + rates.shared_steps * in_l2)
            ends += rates.share_tiles + slots * results * rates.partials
        prepares_x = self.bits == 8 or self._is_prepared(problem)
        launches = 1 + prepares_x + (schedule.shared_tiles > 0)
        copies = prepares_x / (_USUAL_CHOICES if self._gathers_x(problem) else 1)
        return model.microseconds(problem, rates, launches, copies, cycles, ends, self.step)

    def _resident(self, problem: Problem) -> int:
        """The clusters that run at once.

        If every group has two or three tiles of rows, a number that these divide would give some
        clusters all the short ones.
        """
        clusters = max(problem.target.compute_units // self.cluster, 1)
        while len(self._heights(problem)) > 1 and math.gcd(clusters, 6) > 1:
            clusters -= 1
        return clusters

    def bind(self, problem: Problem, launches: Sequence[Launch]) -> Multiply:
        if widened := self._widened(problem):
            return widened.bind(problem, launches)
        (_, n, k), groups, pack = problem.shape, problem.operation.stacked, _ARGUMENTS.pack
        *before, launch = launches[: len(launches) - self._shares_tiles(k)]
        has_whole_panels = self.bits == 8 or self._is_prepared(problem)
        row_bytes = round_up(k, 128 if has_whole_panels else 1) * self.bits // 8
        encoder = map_encoder if problem.target.capabilities.warpgroup_matrix else no_map
        codes_map, blocks = encoder(self._code_panels(problem)), k // 32
        slot_bytes = 4 * self.multicast * self.tile_m * self.tile_n

        @functools.lru_cache(maxsize=KEPT_SIZES)
        def sizes_at(m: int) -> tuple[int, Callable[[int], bytes], int, int, int, int]:
            """The grid, the map of x, the rows of a tile, and the rest of the schedule."""
            tiles = self._most_row_tiles(m, groups) * self.blocks_along(n) // self.cluster
            height = self.tile_m if groups else self._even_height(m)
            x_map = TensorMap((row_bytes, m), (row_bytes,), (128, height // self.multicast))
            schedule = self.schedule(tiles, self._resident(problem), k)
            return schedule.clusters * self.cluster, encoder(x_map), height, *schedule[1:]

        def multiply(
            stream: int, m: int, x: int, codes: int, scales: int, bias: int, out: int, ends: int,
            tokens: int = 0, given: int = 0, row_factors: int = 0,
        ) -> None:  # fmt: skip
            grid, x_map, height, whole_tiles, shared_tiles, share = sizes_at(m)
            slots = shared_tiles and grid // self.multicast + shared_tiles
            partials = slots and borrow_on_gpu(slots * slot_bytes, stream)
            try:
                arguments = pack(
                    x_map(x), codes_map(codes), codes, scales, bias, out, m, n, blocks, height,
                    ends, groups, x, given or x, row_factors, partials, whole_tiles, share,
                )  # fmt: skip
                launch(stream, arguments, grid, 1, 1)
                if slots:
                    launches[-1](
                        stream, arguments, shared_tiles * self.multicast, -(-height // 8), 1
                    )
            finally:
                if slots:
                    give_back_on_gpu(partials)

        if before:
            return after_quantizing(problem, before[0], multiply, self.bits, self._sorts_x(problem))
        return multiply
