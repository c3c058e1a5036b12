"""The gate between the experts' two products. Pickles name this module."""

import math
from dataclasses import dataclass

import torch

from mxfp4_mm.errors import InputError
from mxfp4_mm.ops.moe import swiglu


@dataclass(frozen=True)
class Swiglu:
    """`gate * sigmoid(alpha * gate) * (up + shift)`, from `[..., 2 I]` to `[..., I]`.

    First `gate` is clamped to at most `limit`, and `up` to within it. They are the two halves of a
    row, or its even and odd columns if `interleaved`. The defaults give `silu(gate) * up`, and
    gpt-oss has `Swiglu(1.702, 7.0, 1.0, interleaved=True)`.
    """

    alpha: float = 1.0
    limit: float | None = None
    shift: float = 0.0
    interleaved: bool = False

    def __post_init__(self) -> None:
        for name in ("alpha", "shift", *["limit"] * (self.limit is not None)):
            if not (isinstance(value := getattr(self, name), int | float) and math.isfinite(value)):
                raise InputError(f"{name}: expected a finite number, got {value!r}")
            object.__setattr__(self, name, float(value))
        if self.limit is not None and self.limit <= 0:
            raise InputError(f"limit: expected a positive number or None, got {self.limit}")

    @property
    def epilogue(self) -> tuple[float, float | None, float, bool]:
        """Its fields, as kernels and operators take them."""
        return self.alpha, self.limit, self.shift, bool(self.interleaved)

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        return swiglu(rows, *self.epilogue)
