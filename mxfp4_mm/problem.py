"""What a strategy is given, and what it gives back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from mxfp4_mm.shapes import Shape
from mxfp4_mm.target import Target
from mxfp4_mm.tiles import Tile, TileRow

# (a, b_shuffle, b_scale_sh) -> a new bf16 [M, N]. The inputs are contiguous and 16-byte aligned,
# the last two are uint8, and their device is the current one.
Gemm = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
# (x [..., K], codes, scales, bias, out, ends) -> [..., N] in x's dtype: `out`, or a new tensor if
# that is None. x has any number of rows from 1. The inputs are as for a Gemm, but may lie at any
# address: a family that reads the addresses anyway can check them at no cost.
Linear = Callable[..., torch.Tensor]
ACTIVATIONS = ("bf16", "fp8", "mxfp4")


class Operation(NamedTuple):
    """What is to be computed. The defaults are the task's."""

    activations: str = "mxfp4"  # the format that A is rounded to
    bias: bool = False
    groups: int = 1  # weights in a stack, each for its own rows of A
    layout: str = "shuffled"  # of the weight


TASK_OPERATION = Operation()


class TuningKey(NamedTuple):
    arch: str
    compute_units: int
    backend: str
    shape: Shape
    operation: Operation = TASK_OPERATION


@dataclass(frozen=True, eq=False)
class Settings:
    """Everything that the user can choose."""

    strategy: str = "auto"
    backend: str | None = None
    asm_max_m: int = 32
    asm_tile: Tile = (32, 128)
    tile_rows: Sequence[TileRow] = ()
    tuned: Mapping[TuningKey, Any] = field(default_factory=dict)  # a kernel's configuration
    winners: Mapping[TuningKey, str] = field(default_factory=dict)  # a strategy's name, for auto
    cache_dir: str | None = None  # for compiled kernels; None is the user's cache folder


@dataclass(frozen=True)
class Problem:
    """It unpacks as `shape, target, settings`."""

    shape: Shape
    target: Target
    settings: Settings
    operation: Operation = TASK_OPERATION

    def __iter__(self) -> Iterator[Any]:
        return iter((self.shape, self.target, self.settings))

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def _replace(self, **changes: Any) -> "Problem":
        return replace(self, **changes)

    def tuning_key(self, backend: str) -> TuningKey:
        target = self.target
        return TuningKey(target.arch, target.compute_units, backend, self.shape, self.operation)

    def race_key(self) -> TuningKey:
        """A race of strategies holds only under the backend that the user named for it, if any."""
        return self.tuning_key(self.settings.backend or "any")


class LinearProblem(NamedTuple):
    """A weight in the standard layout, at every M."""

    n: int
    k: int  # a multiple of 32
    dtype: torch.dtype  # of x, the bias and the result: bf16 or fp16
    is_stack: bool
    target: Target
    settings: Settings
    operation: Operation


class Plan(NamedTuple):
    """A way to run one problem. It holds no result and nothing derived from an input."""

    strategy: str
    backend: str
    kernel: str  # for reports
    run: Gemm
