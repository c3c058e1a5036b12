"""Checking a GEMM's arguments before anything is launched."""

import torch

from mxfp4_mm.errors import InputError
from mxfp4_mm.format import FP4_DTYPES, SCALE_DTYPES, byte_view, require_tensor
from mxfp4_mm.layouts import require_weight_shape, shuffled_scale_shape


def check_operands(a: torch.Tensor, b_shuffle: torch.Tensor, b_scale_sh: torch.Tensor) -> None:
    """Raise unless `a [..., K]` and the packed weight fit together."""
    require_tensor("a", a, (torch.bfloat16,))
    require_tensor("b_shuffle", b_shuffle, FP4_DTYPES)
    require_tensor("b_scale_sh", b_scale_sh, SCALE_DTYPES)
    n, k = require_weight_shape("b_shuffle", b_shuffle, 2)
    if a.ndim == 0 or a.shape[-1] != k:
        raise InputError(
            f"a: expected shape [..., {k}] to match b_shuffle, which holds K = {k} values a row, "
            f"got {list(a.shape)}"
        )
    padded = shuffled_scale_shape(n, k)
    if b_scale_sh.shape != padded:
        raise InputError(
            f"b_scale_sh: expected the padded, shuffled shape {list(padded)} for N = {n} and "
            f"K = {k}, got {list(b_scale_sh.shape)}; pack_weight makes it"
        )
    if not a.device == b_shuffle.device == b_scale_sh.device:
        name, stray = (
            ("b_shuffle", b_shuffle) if b_shuffle.device != a.device else ("b_scale_sh", b_scale_sh)
        )
        raise InputError(f"{name}: expected device {a.device}, like a, got {stray.device}")


def check_out(out: torch.Tensor, x: torch.Tensor, n: int) -> None:
    """Raise unless `out` can hold the product of `x` with a weight of `n` rows."""
    shape = [*x.shape[:-1], n]
    if list(require_tensor("out", out, (x.dtype,)).shape) != shape or out.device != x.device:
        raise InputError(
            f"out: expected shape {shape} on {x.device}, got {list(out.shape)} on {out.device}"
        )


def kernel_ready(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` as plans take it. It is copied unless its memory can be read in 16-byte words."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.itemsize == 1:
        tensor = byte_view(tensor)
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 and not tensor.is_neg():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)  # which applies a lazy negation


def overlaps(dense: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether a kernel that writes the contiguous `dense` could change what it reads of `other`."""
    if not other.is_contiguous():
        return False  # the kernel reads a copy
    start, other_start = dense.data_ptr(), other.data_ptr()
    return start < other_start + other.nbytes and other_start < start + dense.nbytes
