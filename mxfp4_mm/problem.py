"""What a strategy is given, and what it gives back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from mxfp4_mm.errors import InputError
from mxfp4_mm.shapes import Shape
from mxfp4_mm.target import Target
from mxfp4_mm.tiles import Tile, TileRow

# (a, b_shuffle, b_scale_sh) -> a new bf16 [M, N]. The inputs are contiguous and 16-byte aligned,
# the last two are uint8, and their device is the current one.
Gemm = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
# The same for any operation: (x [M, K], codes, scales, bias, out, ends), of which the last three
# may be None. It may write the result into `out` and return that.
Run = Callable[..., torch.Tensor]
ACTIVATIONS = ("bf16", "fp8", "mxfp4", "fp16")


class Operation(NamedTuple):
    """What is to be computed. The defaults are the task's."""

    activations: str = "mxfp4"  # the format that x is rounded to
    bias: bool = False
    groups: int = 1  # weights in a stack, each for its own rows of x
    layout: str = "shuffled"  # of the weight, or "standard"
    dtype: str = "bfloat16"  # of x, the bias and the result, or "float16"
    grouped: bool = False  # whether the weight is a stack, which may be one of one
    # The fields of a `Swiglu` that gates the result. Only a family that `fuses` gets one.
    epilogue: tuple[float, float | None, float, bool] | None = None

    @property
    def stacked(self) -> int:
        """The weights in a stack, or 0 for a matrix."""
        return self.groups * self.grouped

    @property
    def gathers(self) -> bool:
        """Whether x is not sorted, and `ends` goes on with the row of x for each row."""
        return self.grouped and self.epilogue is not None

    def described(self) -> dict[str, Any]:
        """For JSON. What is tuned or reported has no epilogue."""
        return {name: value for name, value in self._asdict().items() if name != "epilogue"}

    def rounding_to(self, activations: object) -> "Operation":
        """ "fp16" differs from "bf16" only for an fp16 x, so no kernel sees it with another."""
        is_plain = activations == "fp16" and self.dtype != "float16"
        return self._replace(activations="bf16" if is_plain else require_activations(activations))


TASK_OPERATION = Operation()


def require_activations(activations: object) -> str:
    if activations not in ACTIVATIONS:
        raise InputError(
            f"activations: expected one of {', '.join(ACTIVATIONS)}, got {activations!r}"
        )
    return str(activations)


def label_of(shape: Shape, operation: Operation) -> str:
    """For reports and journals. The task's call goes by its shape alone."""
    if operation == TASK_OPERATION:
        return str(shape)
    words = [str(shape), operation.activations, *["float16"] * (operation.dtype == "float16")]
    words += ["bias"] * operation.bias + [f"{operation.groups} experts"] * operation.grouped
    return " ".join(words)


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
    arch: str | None = None  # of an older NVIDIA GPU, whose kernels a newer one is to run


@dataclass(frozen=True)
class Problem:
    """The one description of a call. It unpacks as `shape, target, settings`."""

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

    def at(self, m: int) -> "Problem":
        return Problem(Shape(m, *self.shape[1:]), self.target, self.settings, self.operation)

    def with_epilogue(self, epilogue: Any) -> "Problem":
        return self._replace(operation=self.operation._replace(epilogue=epilogue))

    @property
    def label(self) -> str:
        return label_of(self.shape, self.operation)

    def described(self) -> dict[str, Any]:
        """For JSON. The task's call goes by its shape alone."""
        is_task = self.operation == TASK_OPERATION
        return self.shape._asdict() | ({} if is_task else {"operation": self.operation.described()})

    @property
    def bytes_needed(self) -> int:
        """x, the result, and each weight that can have rows, once each."""
        m, n, k = self.shape
        return 2 * m * (k + n) + min(self.operation.groups, m) * n * k * 17 // 32

    def tuning_key(self, backend: str) -> TuningKey:
        target = self.target
        operation = self.operation._replace(bias=False, epilogue=None)  # which cost little
        return TuningKey(target.arch, target.compute_units, backend, self.shape, operation)

    def race_key(self) -> TuningKey:
        """A race of strategies holds only under the backend that the user named for it, if any."""
        return self.tuning_key(self.settings.backend or "any")


class Plan(NamedTuple):
    """A way to run one problem. It holds no result and nothing derived from an input."""

    strategy: str
    backend: str
    kernel: str  # for reports
    run: Run  # a Gemm for the task's operation
