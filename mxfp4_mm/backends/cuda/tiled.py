"""`tiled.cu`: wgmma, fed by TMA, for every operation from a few rows up."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from mxfp4_mm.backends.cuda import quantize
from mxfp4_mm.backends.cuda.config import KEPT_SIZES, Arguments, Build, CudaConfig, Launch, Multiply
from mxfp4_mm.backends.cuda.driver import TensorMap, map_encoder
from mxfp4_mm.errors import InputError, require_choices
from mxfp4_mm.layouts import ceil_div, round_up
from mxfp4_mm.problem import Problem

_ARGUMENTS = Arguments(
    "TensorMap x_map codes_map",
    "pointer codes scales bias out",
    "u32 m n blocks height",
    "Stack stack",
    "pointer x quantized row_factors bases range_scan",  # from here on, for the 8-bit path
    "u32 fallback_words",
)
_PLAIN_MACROS = ("tile_m", "tile_n", "slabs", "teams", "split", "multicast")
_MAX_STAGES = 16
_REGISTERS = 512  # for each lane of each quarter of an SM
# What a slab needs beside its accumulators: for each block in a batch, and for the rest.
_BLOCK_REGISTERS, _OTHER_REGISTERS = 28, 36
# Up to here, a sum of products of two int8 values of at most 96 stays within 32 bits.
_MAX_INTEGER_K = 2**31 // 96**2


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
            "a tile that fits shared memory": self.ring(scale_pitch=20)[0] >= 2,
        }
        for expected, holds in needs.items():
            if not holds:
                raise InputError(f"{self!r}: expected {expected}")
        partials = self.teams * round_up(self.tile_m, 8 * self.split) * self.tile_n * 4
        if self.exchanges and partials > self.ring(20)[0] * self._stage_bytes(16):
            raise InputError(f"{self!r}: expected stages that can hold the partial sums")

    def __str__(self) -> str:
        name = f"tiled {self.tile_m}x{self.tile_n}" + " 8-bit" * (self.bits == 8)
        return name + f" split {self.split}" * (self.split > 1)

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

    def _stage_bytes(self, scale_pitch: int) -> int:
        bits = self.tile_m * self.bits + self.tile_n * 4
        return bits * self.step // 8 + self.tile_n * scale_pitch

    def ring(self, scale_pitch: int, is_grouped: bool = False) -> tuple[int, int]:
        """As many stages as fit, and the block's bytes of shared memory. See tiled/geometry.cuh."""
        factors = self.consumer_warps * (self.tile_m + 8 * is_grouped) * 2 * (self.bits == 8)
        stage = self._stage_bytes(scale_pitch) + 24
        stages = min(_MAX_STAGES, (self.MAX_SHARED_BYTES - factors - 8) // stage)
        return stages, stages * stage + factors + 8

    def refusal(self, problem: Problem) -> str | None:
        activations = problem.operation.activations
        if self.bits == 8 and activations == "bf16":
            return "activations that are not quantized need 16 bits"
        if self.bits == 8 and activations == "mxfp4" and problem.operation.grouped:
            return "a stack has no integer path"
        if self.bits == 8 and activations == "mxfp4" and problem.shape.k > _MAX_INTEGER_K:
            return f"its integer sums could overflow above K = {_MAX_INTEGER_K}"
        return super().refusal(problem)

    def step_of(self, problem: Problem) -> int:
        return self.step

    def blocks_along(self, n: int) -> int:
        return ceil_div(n, self.tile_n * self.multicast) * self.cluster

    def _reorders(self, problem: Problem) -> bool:
        """Whether x comes from `quantize_a.cu` in whole panels, in the cheaper decoding's order."""
        return self.bits == 16 and problem.operation.activations == "mxfp4" and not self.converters

    def _share_registers(self, converters: int, problem: Problem) -> dict[str, int]:
        """The block's warps, the length of a batch, and the registers of each role.

        Registers of 0 mean equal shares. Only whole warpgroups can hand theirs over, so that pads
        the block with idle warps.
        """
        warps = self.consumer_warps + 1 + converters
        promotes = self.bits == 8 and problem.operation.activations == "fp8"
        sums = self.slabs * self.tile_m // 2
        totals = (sums if sums <= 80 else sums // 2) * promotes  # see `Totals` in consumer.cuh
        groups, consumers = ceil_div(warps, 4), self.consumer_warps // 4
        equal = _REGISTERS // groups // 8 * 8
        is_lean = promotes and not problem.operation.grouped  # a stack's scheduler needs more
        others = 24 if is_lean else 40 if consumers <= 2 or converters else 32
        raised = min(240, (equal * groups - others * (groups - consumers)) // consumers // 8 * 8)

        def needed(batch: int) -> int:
            return sums + totals + (batch * _BLOCK_REGISTERS + _OTHER_REGISTERS) * self.slabs

        batch = 2 if self.slabs == 1 and needed(2) <= max(equal, raised) else 1
        if needed(batch) <= equal or raised <= equal or (converters and warps % 4):
            raised = others = 0
        shares = {"batch": batch, "consumer_registers": raised, "producer_registers": others}
        return {"warps": 4 * groups if raised else warps, **shares}

    def builds(self, problem: Problem) -> list[Build]:
        activations, shuffled = (
            problem.operation.activations,
            problem.operation.layout == "shuffled",
        )
        quantizes = activations == "mxfp4" and self.converters > 0
        is_prepared = self.bits == 16 and activations != "bf16" and not quantizes
        formats, converters = self._format_macros(problem, is_prepared), 0
        if self.bits == 16 and (formats["activations"] or formats["half_x"]):
            # For fp16: as many as fill the producer's warpgroup, and another if one fits.
            has_room = self.consumer_warps <= 8 and self.slabs * self.tile_m <= 128
            converters = self.converters or (7 if has_room else 3)
        registers = self._share_registers(converters, problem)
        ragged = problem.shape.k % (self.step if shuffled else 512) != 0
        layout = 20 if ragged and not shuffled else 16, problem.operation.grouped
        wide = self if self.bits == 16 else replace(self, bits=16, step=128 * self.teams)
        (stages, shared_bytes), (wide_stages, wide_bytes) = self.ring(*layout), wide.ring(*layout)
        own = Build.of(
            "tiled",
            problem,
            _ARGUMENTS,
            **{name: value for name, value in vars(self).items() if name in _PLAIN_MACROS},
            threads=32 * registers.pop("warps"),
            shared_bytes=max(shared_bytes, wide_bytes),
            converters=converters,
            step_8=self.step,
            stages_8=stages if self.bits == 8 else 0,
            step_16=wide.step,
            stages_16=wide_stages,
            ragged_k=ragged,
            reordered_x=self._reorders(problem),
            **registers,
            **formats,
            **self._wgmma_macros(),
        )
        first = quantize.build_to_8_bits if self.bits == 8 else quantize.build_to_bf16
        return [first(problem)] * (is_prepared or self.bits == 8) + [own]

    def _code_panels(self, problem: Problem) -> TensorMap:
        """In either layout, a box is 128 values of each of the tile's weight rows."""
        _, n, k = problem.shape
        if problem.operation.layout == "shuffled":
            return TensorMap((128, k // 16, n // 16), (128, 8 * k), (128, 8, self.tile_n // 16))
        if groups := problem.operation.stacked:
            return TensorMap((k // 2, n, groups), (k // 2, n * k // 2), (64, self.tile_n, 1))
        return TensorMap((k // 2, n), (k // 2,), (64, self.tile_n))

    def _even_height(self, m: int) -> int:
        """The rows of each tile. Row factors and a multicast's halves begin at multiples of 8."""
        tiles = ceil_div(m, self.tile_m)
        if self.multicast == 1 and (tiles == 1 or self.bits == 16):
            return ceil_div(m, tiles)
        return round_up(ceil_div(m, tiles), 8 * self.multicast)

    def bind(self, problem: Problem, launches: Sequence[Launch]) -> Multiply:
        (_, n, k), groups, launch = problem.shape, problem.operation.stacked, launches[-1]
        row_bytes = 2 * round_up(k, 128 if self._reorders(problem) else 1)
        row_bytes = row_bytes if self.bits == 16 else quantize.eight_bit_row_bytes(k)
        codes_map, pack, blocks = map_encoder(self._code_panels(problem)), _ARGUMENTS.pack, k // 32
        resident = max(problem.target.compute_units // self.cluster, 1) * self.cluster

        @functools.lru_cache(maxsize=KEPT_SIZES)
        def sizes_at(m: int) -> tuple[int, Callable[[int], bytes], int]:
            """The grid, the map of x, and the rows of a tile."""
            grid = self._most_row_tiles(m, groups) * self.blocks_along(n)
            height = self.tile_m if groups else self._even_height(m)
            x_map = TensorMap((row_bytes, m), (row_bytes,), (128, height // self.multicast))
            return grid if self.exchanges else min(grid, resident), map_encoder(x_map), height

        def multiply(
            stream: int, m: int, x: int, codes: int, scales: int, bias: int, out: int, ends: int,
            eight_bit: tuple[int, ...] = (0,) * 6,
        ) -> None:  # fmt: skip
            grid, x_map, height = sizes_at(m)
            arguments = pack(
                x_map(x), codes_map(codes), codes, scales, bias, out, m, n, blocks, height, ends,
                groups, *eight_bit,
            )  # fmt: skip
            launch(stream, arguments, grid, 1, 1)

        after = quantize.after_8_bits if self.bits == 8 else quantize.after_bf16
        return after(problem, launches[0], multiply) if len(launches) > 1 else multiply
