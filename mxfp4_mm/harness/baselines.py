"""What `bench` times beside the strategies."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch.nn.functional import linear

from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.format import dequantize, quantize
from mxfp4_mm.layouts import unpack_weight


def dense_baselines(
    activations: str, x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bias: Any = None
) -> dict[str, Callable[[], torch.Tensor]]:
    """Calls to time, by name, on weights that were dequantized beforehand.

    - baseline: round x to MXFP4 values if the activations are those, then the vendor's BLAS.
    - blas: the same without the rounding.
    """
    dtype = x.dtype if x.is_cuda else torch.float32  # many CPUs are slow in 16 bits
    weights, wide = dequantize(codes, scales).to(dtype), x.to(dtype)
    bias = None if bias is None else bias.to(dtype)
    if not x.is_cuda:
        to_mxfp4: Any = lambda a: dequantize(*quantize(a))  # noqa: E731
    elif find_spec("triton") is None:
        raise UnsupportedError("the GPU baseline needs Triton, which is not installed")
    else:
        from mxfp4_mm.harness.baseline_kernels import quantize_to_bf16 as to_mxfp4

    def baseline() -> torch.Tensor:
        rounded = to_mxfp4(x.bfloat16()).to(dtype) if activations == "mxfp4" else wide
        return linear(rounded, weights, bias).to(x.dtype)

    return {"baseline": baseline, "blas": lambda: linear(wide, weights, bias)}


def baselines(
    a: torch.Tensor, b_shuffle: torch.Tensor, b_scale_sh: torch.Tensor
) -> dict[str, Callable[[], torch.Tensor]]:
    """Those for the task's call. On a GPU there is also the floor, which only moves the bytes."""
    calls = dense_baselines("mxfp4", a, *unpack_weight(b_shuffle, b_scale_sh))
    if a.is_cuda:
        from mxfp4_mm.harness.baseline_kernels import move_bytes

        calls["floor"] = lambda: move_bytes(a, b_shuffle, b_scale_sh)
    return calls
