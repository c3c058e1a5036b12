"""Configurations of the Hopper kernels. Tuning tables store their fields by name."""

from collections.abc import Sequence
from dataclasses import dataclass

from mxfp4_mm.errors import InputError
from mxfp4_mm.layouts import ceil_div

MAX_SHARED_BYTES = 227 * 1024


def _require_fields(config: object, **choices: Sequence[int]) -> None:
    for name, allowed in choices.items():
        value = getattr(config, name)
        if type(value) is not int or value not in allowed:
            raise InputError(f"{name}: expected one of {list(allowed)}, got {value!r}")


def _require_room(config: "HopperConfig") -> None:
    if config.shared_bytes > MAX_SHARED_BYTES:
        raise InputError(
            f"{config}: expected at most {MAX_SHARED_BYTES} bytes of shared memory, "
            f"got {config.shared_bytes}"
        )


@dataclass(frozen=True)
class DirectConfig:
    """A configuration of `direct.cu`."""

    tile_m: int
    tile_n: int
    warps: int  # share K within a block
    split: int = 1  # blocks of a cluster that share K

    def __post_init__(self) -> None:
        _require_fields(
            self,
            tile_m=(8, 16, 24, 32),
            tile_n=(16, 32, 48, 64),
            warps=range(4, 33, 4),
            split=(1, 2),
        )
        _require_room(self)

    def __str__(self) -> str:
        return f"direct {self.tile_m}x{self.tile_n}" + f" split {self.split}" * (self.split > 1)

    @property
    def shared_bytes(self) -> int:
        partials = self.warps * (self.tile_n + 4) + self.split * self.tile_n
        return 4 * self.tile_m * partials + 8

    def threads(self, k: int) -> int:
        return 32 * self.warps


@dataclass(frozen=True)
class PipelinedConfig:
    """A configuration of `pipelined.cu`."""

    tile_m: int
    tile_n: int
    split: int  # blocks of a cluster that share K
    teams: int  # sets of consumer warps that share K within a block
    round_warps: int  # 0 quantizes A in a launch of its own
    step: int  # K in each stage of the ring
    slots: int  # stages in the ring

    def __post_init__(self) -> None:
        _require_fields(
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
        _require_room(self)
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
            raise InputError(f"{self}: expected fewer warps, got {self._working_warps}")

    def __str__(self) -> str:
        name = f"pipelined {self.tile_m}x{self.tile_n}" + f" split {self.split}" * (self.split > 1)
        return name if self.round_warps else f"round, {name}"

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


HopperConfig = DirectConfig | PipelinedConfig
