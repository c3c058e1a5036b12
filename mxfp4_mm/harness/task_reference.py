"""`ref_kernel`: the task's own calls to aiter wherever those are right, and float64 elsewhere."""

import torch

from mxfp4_mm.backends.aiter.backend import AiterBackend, aiter_multiply
from mxfp4_mm.backends.aiter.table import AITER_TABLE_LOCK, aiter_correction
from mxfp4_mm.harness.oracle import exact_gemm
from mxfp4_mm.problem import Problem, Settings
from mxfp4_mm.runtime.operands import check_operands
from mxfp4_mm.shapes import Shape
from mxfp4_mm.target import target_of


def reference_gemm(
    a: torch.Tensor, b_shuffle: torch.Tensor, b_scale_sh: torch.Tensor
) -> torch.Tensor:
    check_operands(a, b_shuffle, b_scale_sh)
    problem = Problem(Shape(len(a), len(b_shuffle), a.shape[-1]), target_of(a.device), Settings())
    if len(a) == 0 or AiterBackend().refusal(problem):
        return exact_gemm(a, b_shuffle, b_scale_sh)
    multiply = aiter_multiply(problem, aiter_correction(problem, any_build=False))
    # Not get_triton_quant, whose kernel rounds ties the other way at the task's commit.
    from aiter.ops.triton.quant import dynamic_mxfp4_quant
    from aiter.utility.fp4_utils import e8m0_shuffle

    packed, scales = dynamic_mxfp4_quant(a.contiguous())
    with AITER_TABLE_LOCK:  # no other thread has rows injected
        return multiply(packed, e8m0_shuffle(scales), b_shuffle, b_scale_sh)
