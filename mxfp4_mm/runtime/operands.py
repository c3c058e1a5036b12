"""Checking a call's operands before anything is launched, and describing them."""

from collections.abc import Sequence
from typing import Any

import torch

from mxfp4_mm.errors import InputError
from mxfp4_mm.format import FP4_DTYPES, SCALE_DTYPES, byte_view, require_tensor
from mxfp4_mm.layouts import require_weight_shape, shuffled_scale_shape
from mxfp4_mm.problem import Operation, Problem
from mxfp4_mm.runtime.machine import target_under
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.shapes import MAX_ELEMENTS, MAX_GROUPS, Shape
from mxfp4_mm.weight import FLOAT_DTYPES, check_shuffled, check_weight

Tensor = torch.Tensor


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
    for name, tensor in (("b_shuffle", b_shuffle), ("b_scale_sh", b_scale_sh)):
        if tensor.device != a.device:
            raise InputError(f"{name}: expected device {a.device}, like a, got {tensor.device}")


def task_operands(data: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """What `custom_kernel` reads of the task's input, which is neither B nor B_q."""
    if not isinstance(data, tuple | list) or len(data) != 5:
        got = f"{len(data)} items" if isinstance(data, tuple | list) else type(data).__name__
        raise InputError(f"data: expected (A, B, B_q, B_shuffle, B_scale_sh), got {got}")
    a, _, _, b_shuffle, b_scale_sh = data
    check_operands(a, b_shuffle, b_scale_sh)
    if a.ndim != 2:
        raise InputError(f"a: expected 2 dimensions, got shape {list(a.shape)}")
    return a, b_shuffle, b_scale_sh


def check_linear(
    x: Tensor, codes: Tensor, scales: Tensor, bias: Any, ends: Any, k: int, layout: str
) -> None:
    """Raise unless these fit together. `ends` is given exactly when the weight is a stack."""
    require_tensor("x", x, FLOAT_DTYPES)
    if layout == "shuffled":
        check_shuffled(codes, scales, len(codes), k)
    else:
        check_weight(codes, scales, k)
    if (codes.ndim == 3) != (ends is not None):
        expected = (
            "one matrix; grouped_linear takes a stack" if ends is None else "a stack [E, N, K]"
        )
        raise InputError(f"weight: expected {expected}, got shape {[*codes.shape[:-1], k]}")
    if x.ndim == 0 or x.shape[-1] != k or (ends is not None and x.ndim != 2):
        rows = "..." if ends is None else "M"
        raise InputError(f"x: expected shape [{rows}, {k}], got {list(x.shape)}")
    for name, tensor, dtypes, shape in (
        ("weight", codes, (torch.uint8,), codes.shape),
        ("bias", bias, FLOAT_DTYPES, codes.shape[:-1]),
        ("ends", ends, (torch.int32,), codes.shape[:1]),
    ):
        if tensor is not None and require_tensor(name, tensor, dtypes).shape != shape:
            raise InputError(f"{name}: expected shape {list(shape)}, got {list(tensor.shape)}")
        if tensor is not None and tensor.device != x.device:
            raise InputError(f"{name}: expected device {x.device}, like x, got {tensor.device}")


def problem_of(codes: Tensor, layout: str, activations: str, dtype: Any, bias: bool) -> Problem:
    """A weight's problem at M = 1. Kernels take 16-bit floats, so wider ones count as bf16."""
    *stack, n, half = codes.shape
    if (size := 2 * n * half) > MAX_ELEMENTS:
        raise InputError(f"weight: expected fewer than 2^31 elements a matrix, got {size:,}")
    if stack and stack[0] > MAX_GROUPS:
        raise InputError(f"weight: expected at most {MAX_GROUPS:,} experts, got {stack[0]:,}")
    bias = bias and dtype.itemsize == 2  # a wide one is added after, in its own precision
    name, groups = "float16" if dtype is torch.float16 else "bfloat16", max([1, *stack])
    operation = Operation(activations, bias, groups, layout, name, bool(stack))
    operation, settings = operation.rounding_to(activations), current_settings()
    return Problem(Shape(1, n, 2 * half), target_under(settings, codes.device), settings, operation)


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
