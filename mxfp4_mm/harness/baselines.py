"""What `bench` times beside the strategies."""

from collections.abc import Callable
from importlib.util import find_spec

import torch

from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.format import dequantize, quantize
from mxfp4_mm.layouts import unpack_weight


def baselines(
    a: torch.Tensor, b_shuffle: torch.Tensor, b_scale_sh: torch.Tensor
) -> dict[str, Callable[[], torch.Tensor]]:
    """Calls to time, by name. All but the floor use weights that were dequantized beforehand.

    - baseline: round A to MXFP4 values, then the vendor's BLAS. It gives the task's result.
    - blas: the same without the rounding.
    - floor (GPU only): read the inputs and write an output, with no arithmetic.
    """
    packed = unpack_weight(b_shuffle, b_scale_sh)
    if not a.is_cuda:  # many CPUs are slow in bf16
        wide, wide_a = dequantize(*packed).T, a.float()
        return {
            "baseline": lambda: (dequantize(*quantize(a)) @ wide).bfloat16(),
            "blas": lambda: wide_a @ wide,
        }
    if find_spec("triton") is None:
        raise UnsupportedError("the GPU baseline needs Triton, which is not installed")
    from mxfp4_mm.harness.baseline_kernels import move_bytes, quantize_to_bf16

    weights = dequantize(*packed, torch.bfloat16).T
    return {
        "baseline": lambda: quantize_to_bf16(a) @ weights,
        "blas": lambda: a @ weights,
        "floor": lambda: move_bytes(a, b_shuffle, b_scale_sh),
    }
