"""The operator for a product and the `Swiglu` after it, which the CUDA kernels run as one."""

from typing import Any

import torch

from mxfp4_mm.backends.graphs import capture_permission
from mxfp4_mm.errors import InputError
from mxfp4_mm.ops.moe import swiglu
from mxfp4_mm.runtime.binding import find

Tensor = torch.Tensor


@torch.library.custom_op("mxfp4_mm::gated_linear", mutates_args=())
def gated_linear_op(
    x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, activations: str,
    alpha: float, limit: float | None, shift: float, interleaved: bool,
) -> Tensor:  # fmt: skip
    if codes.ndim != 2 or codes.shape[0] % 2:
        raise InputError(f"codes: expected shape [2 I, K/2], got {list(codes.shape)}")
    operands, gate = (x, codes, scales, bias), (alpha, limit, shift, interleaved)
    binding = find((x.shape[-1], activations, "standard", None), *operands, None)
    gated = binding.gated(x.shape[:-1].numel(), gate)
    with capture_permission(False):  # see `gemm_op`
        result = binding.run(*operands, None, None, gated)
    return result if gated else swiglu(result, *gate)


@gated_linear_op.register_fake
def _(x: Tensor, codes: Tensor, *others: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], codes.shape[0] // 2))
