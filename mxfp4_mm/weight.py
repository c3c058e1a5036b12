"""A weight in MXFP4 that knows its layout and its true size."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.functional import pad

from mxfp4_mm.errors import InputError
from mxfp4_mm.format import (
    BLOCK,
    FP4_DTYPES,
    NAN_SCALE,
    SCALE_DTYPES,
    as_bytes,
    dequantize,
    quantize,
    require_tensor,
)
from mxfp4_mm.layouts import (
    K_MULTIPLE,
    N_MULTIPLE,
    ceil_div,
    round_up,
    shuffle_padded,
    shuffled_scale_shape,
    unshuffle_padded,
)

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
LAYOUTS = ("standard", "shuffled")
_VALUES_AT_A_TIME = 1 << 24


def check_weight(codes: torch.Tensor, scales: torch.Tensor, in_features: int) -> None:
    """Raise unless these are the standard layout of a matrix, or a stack, with that many inputs."""
    require_tensor("blocks", codes, (torch.uint8,))
    require_tensor("scales", scales, (torch.uint8,))
    if codes.ndim not in (2, 3) or codes.shape[-1] % (BLOCK // 2) or 0 in codes.shape:
        raise InputError(
            "blocks: expected [N, K/32, 16] or [N, K/2] with K a multiple of 32, or a stack of "
            f"those, got {list(codes.shape)}"
        )
    k = 2 * codes.shape[-1]
    if list(scales.shape) != (expected := [*codes.shape[:-1], k // BLOCK]):
        raise InputError(f"scales: expected shape {expected}, got {list(scales.shape)}")
    if scales.device != codes.device:
        raise InputError(f"scales: expected device {codes.device}, got {scales.device}")
    if type(in_features) is not int or not k - BLOCK < in_features <= k:
        raise InputError(f"in_features: expected {k - BLOCK + 1} to {k}, got {in_features!r}")


def check_shuffled(codes: torch.Tensor, scales: torch.Tensor, n: int, k: int) -> None:
    """Raise unless these are the shuffled layout of a matrix `[n, k]`."""
    padded = round_up(n, N_MULTIPLE), round_up(k, K_MULTIPLE)
    shapes = (padded[0], padded[1] // 2), shuffled_scale_shape(*padded)
    for name, tensor, shape in zip(("blocks", "scales"), (codes, scales), shapes, strict=True):
        if require_tensor(name, tensor, (torch.uint8,)).shape != shape:
            raise InputError(f"{name}: expected shape {list(shape)}, got {list(tensor.shape)}")
    if scales.device != codes.device:
        raise InputError(f"scales: expected device {codes.device}, got {scales.device}")


@dataclass(frozen=True, eq=False, repr=False)
class MXFP4Weight:
    """A matrix `[N, K]`, or a stack `[E, N, K]` of experts.

    The standard layout is that of checkpoints. With B = ceil(K / 32), `codes` is uint8
    `[..., N, 16 B]` with even k in the low nibble, and `scales` is uint8 `[..., N, B]`. The kernels
    read these very tensors on every call.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    in_features: int
    shuffled_rows: int | None = None  # the true N of a weight in the shuffled layout

    def __post_init__(self) -> None:
        if self.shuffled_rows is None:
            check_weight(self.codes, self.scales, self.in_features)
        else:
            check_shuffled(self.codes, self.scales, self.shuffled_rows, self.in_features)

    @classmethod
    def from_float(cls, w: torch.Tensor) -> "MXFP4Weight":
        """Round `[N, K]` or `[E, N, K]` to bf16 and then to MXFP4, a few rows at a time."""
        if require_tensor("w", w, FLOAT_DTYPES).ndim not in (2, 3) or 0 in w.shape:
            raise InputError(f"w: expected shape [N, K] or [E, N, K], got {list(w.shape)}")
        *rows, k = w.shape
        codes = w.new_empty((*rows, ceil_div(k, BLOCK) * BLOCK // 2), dtype=torch.uint8)
        scales = w.new_empty((*rows, ceil_div(k, BLOCK)), dtype=torch.uint8)
        if w.is_meta:
            return cls(codes, scales, k)
        stacks = (t if w.ndim == 3 else t[None] for t in (w.detach(), codes, scales))
        for matrices in zip(*stacks, strict=True):
            pieces = (matrix.split(max(1, _VALUES_AT_A_TIME // k)) for matrix in matrices)
            for values, into_codes, into_scales in zip(*pieces, strict=True):
                into_codes[:], into_scales[:] = quantize(pad(values.bfloat16(), (0, -k % BLOCK)))
        if (scales == NAN_SCALE).any():
            raise InputError("expected finite weights, got NaN or infinity")
        return cls(codes, scales, k)

    @classmethod
    def from_packed(
        cls, blocks: torch.Tensor, scales: torch.Tensor, *, in_features: int | None = None
    ) -> "MXFP4Weight":
        """Take a checkpoint's unshuffled tensors, without a copy if they are contiguous.

        Args:
            blocks: `[N, K/2]` or `[N, K/32, 16]`, or either with a leading E.
            scales: E8M0 bytes, `[N, K/32]` or `[E, N, K/32]`.
            in_features: the true K, if the last block is padded.
        """
        codes = as_bytes("blocks", blocks, FP4_DTYPES).detach()
        scales = as_bytes("scales", scales, SCALE_DTYPES).detach()
        if codes.ndim == scales.ndim + 1 > 2 and codes.shape[-1] == BLOCK // 2:
            codes = codes.flatten(-2)
        if in_features is None:
            in_features = 2 * codes.shape[-1] if codes.ndim else 0
        return cls(codes.contiguous(), scales.contiguous(), in_features)

    @property
    def layout(self) -> str:
        return "standard" if self.shuffled_rows is None else "shuffled"

    @property
    def shape(self) -> torch.Size:
        *stack, rows, _ = self.codes.shape
        return torch.Size((*stack, self.shuffled_rows or rows, self.in_features))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def to(self, device: torch.device | str | int) -> "MXFP4Weight":
        if isinstance(device, torch.dtype):
            raise InputError(f"device: expected a device, got {device}; `dequantize` gives floats")
        return replace(self, codes=self.codes.to(device), scales=self.scales.to(device))

    def to_layout(self, layout: str) -> "MXFP4Weight":
        """The same weight, packed for the kernels that read `layout`.

        "shuffled" is the task's layout, padded with zeros as `gemm` needs. With MXFP4 activations
        it lets every strategy of the task's call run without a copy.
        """
        if layout not in LAYOUTS:
            raise InputError(f"layout: expected one of {', '.join(LAYOUTS)}, got {layout!r}")
        if layout == self.layout:
            return self
        if len(self.shape) != 2:
            raise InputError("layout: no kernel reads a shuffled stack, so it must stay standard")
        (n, k), tensors = self.shape, (self.codes, self.scales)
        if layout == "shuffled":
            return MXFP4Weight(*shuffle_padded(*tensors), k, n)
        return MXFP4Weight(*unshuffle_padded(*tensors, n, k), k)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The exact values, in bfloat16, float32 or float64."""
        standard = self.to_layout("standard")
        return dequantize(standard.codes, standard.scales, dtype)[..., : self.in_features]

    def __getstate__(self) -> dict[str, Any]:
        """What is saved is standard, and is packed again when it is loaded."""
        return vars(self.to_layout("standard")) | {"packed_as": self.layout}

    def __setstate__(self, state: dict[str, Any]) -> None:
        standard = MXFP4Weight(state["codes"], state["scales"], state["in_features"])
        vars(self).update(vars(standard.to_layout(state.get("packed_as", "standard"))))

    def __repr__(self) -> str:
        return f"MXFP4Weight(shape={list(self.shape)}, device={self.device}, layout={self.layout})"
