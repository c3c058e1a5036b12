"""What results are checked against."""

import torch

from mxfp4_mm.backends.aiter_backend import AiterBackend
from mxfp4_mm.backends.aiter_table import AITER_TABLE_LOCK
from mxfp4_mm.devices import target_of
from mxfp4_mm.format import dequantize, quantize
from mxfp4_mm.layouts import unpack_weight
from mxfp4_mm.operands import check_operands
from mxfp4_mm.problem import Problem, Settings
from mxfp4_mm.shapes import Shape

_ORACLE_CHUNK_VALUES = 1 << 24


def exact_gemm(a: torch.Tensor, b_shuffle: torch.Tensor, b_scale_sh: torch.Tensor) -> torch.Tensor:
    """`dequant(quant(a)) @ dequant(b).T`, summed in float64 and rounded to bf16.

    It shares no GEMM kernel with any strategy.
    """
    rounded = dequantize(*quantize(a), torch.float64)
    packed, scales = unpack_weight(b_shuffle, b_scale_sh)
    rows = max(1, _ORACLE_CHUNK_VALUES // a.shape[-1])
    columns = [
        (rounded @ dequantize(*part, torch.float64).T).to(torch.bfloat16)
        for part in zip(packed.split(rows), scales.split(rows), strict=True)
    ]
    return torch.cat(columns, dim=-1)


def reference_gemm(
    a: torch.Tensor, b_shuffle: torch.Tensor, b_scale_sh: torch.Tensor
) -> torch.Tensor:
    """The task's reference, aiter's GEMM, where that can be trusted; elsewhere `exact_gemm`."""
    check_operands(a, b_shuffle, b_scale_sh)
    problem = Problem(Shape(len(a), len(b_shuffle), a.shape[-1]), target_of(a.device), Settings())
    aiter = AiterBackend()
    if len(a) == 0 or aiter.refusal(problem):
        return exact_gemm(a, b_shuffle, b_scale_sh)
    with AITER_TABLE_LOCK:  # no other thread has rows injected
        return aiter.plan(problem)[1](a.contiguous(), b_shuffle, b_scale_sh)
