"""What a strategy is given, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from mxfp4_mm.shapes import Shape
from mxfp4_mm.target import Target
from mxfp4_mm.tiles import Tile, TileRow

# (a, b_shuffle, b_scale_sh) -> a new bf16 [M, N]. The inputs are contiguous and 16-byte aligned,
# the last two are uint8, and their device is the current one.
Gemm = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class TuningKey(NamedTuple):
    arch: str
    compute_units: int
    backend: str
    shape: Shape


@dataclass(frozen=True, eq=False)
class Settings:
    """Everything that the user can choose. The package reads it from the environment."""

    strategy: str = "auto"
    backend: str | None = None
    asm_max_m: int = 32
    asm_tile: Tile = (32, 128)
    tile_rows: Sequence[TileRow] = ()
    tuned: Mapping[TuningKey, Any] = field(default_factory=dict)
    bundled: bool = False  # in a one-file submission, which has only what an MI355X needs


class Problem(NamedTuple):
    shape: Shape
    target: Target
    settings: Settings

    def tuning_key(self, backend: str) -> TuningKey:
        return TuningKey(self.target.arch, self.target.compute_units, backend, self.shape)


class Plan(NamedTuple):
    """A way to run one problem. It holds no result and nothing derived from an input."""

    strategy: str
    backend: str
    kernel: str  # for reports
    run: Gemm
    reads_addresses: bool = False  # and nothing else, so inputs need no detaching or uint8 views
