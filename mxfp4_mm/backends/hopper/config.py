"""Configurations of the Hopper kernels. Tuning tables store their fields by name."""

from dataclasses import dataclass

from mxfp4_mm.errors import InputError, require_choices
from mxfp4_mm.layouts import ceil_div, round_up

MAX_SHARED_BYTES = 227 * 1024
_MAX_STAGES = 16


def _require_room(config: object, shared_bytes: int) -> None:
    if shared_bytes > MAX_SHARED_BYTES:
        raise InputError(
            f"{config!r}: expected at most {MAX_SHARED_BYTES} bytes of shared memory, "
            f"got {shared_bytes}"
        )


@dataclass(frozen=True)
class DirectConfig:
    """A configuration of `direct.cu`."""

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
        _require_room(self, self.shared_bytes)

    def __str__(self) -> str:
        return f"direct {self.tile_m}x{self.tile_n}" + f" split {self.split}" * (self.split > 1)

    @property
    def shared_bytes(self) -> int:
        partials = self.warps * (self.tile_n + 4) + self.split * self.tile_n
        return 4 * self.tile_m * partials + 8


@dataclass(frozen=True)
class TiledConfig:
    """A configuration of `tiled.cu`."""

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
            "sums that fit the registers": consumers * self.slabs * self.tile_m <= 16 * 176,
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
        """As many stages as fit, and the block's bytes of shared memory. See geometry.cuh."""
        factors = self.consumer_warps * (self.tile_m + 8 * is_grouped) * 2 * (self.bits == 8)
        stage = self._stage_bytes(scale_pitch) + 24
        stages = min(_MAX_STAGES, (MAX_SHARED_BYTES - factors - 8) // stage)
        return stages, stages * stage + factors + 8


@dataclass(frozen=True)
class PipelinedConfig:
    """A configuration of `pipelined.cu`."""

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
        _require_room(self, self.shared_bytes)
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


HopperConfig = DirectConfig | PipelinedConfig | TiledConfig
