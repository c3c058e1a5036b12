"""The task's result in float64. It shares no GPU kernel with the strategies that it checks."""

import torch

from mxfp4_mm.format import dequantize, quantize
from mxfp4_mm.layouts import unpack_weight

_ORACLE_CHUNK_VALUES = 1 << 24


def exact_gemm(a: torch.Tensor, b_shuffle: torch.Tensor, b_scale_sh: torch.Tensor) -> torch.Tensor:
    """`dequant(quant(a)) @ dequant(b).T`, summed in float64 and rounded to bf16."""
    rounded = dequantize(*quantize(a), torch.float64)
    packed, scales = unpack_weight(b_shuffle, b_scale_sh)
    rows = max(1, _ORACLE_CHUNK_VALUES // a.shape[-1])
    columns = [
        (rounded @ dequantize(*part, torch.float64).T).to(torch.bfloat16)
        for part in zip(packed.split(rows), scales.split(rows), strict=True)
    ]
    return torch.cat(columns, dim=-1)
