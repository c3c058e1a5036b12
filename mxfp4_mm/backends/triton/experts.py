"""The launches around the experts' two products. `backends.torch_experts` has their twins."""

from typing import Any

import torch

from mxfp4_mm.backends.triton.experts_kernels import (
    place_pairs_kernel,
    spread_rows_kernel,
    sum_rows_kernel,
    swiglu_kernel,
)
from mxfp4_mm.backends.triton.plan import TRITON_OPTIONS
from mxfp4_mm.layouts import ceil_div
from mxfp4_mm.target import Capabilities

Tensor = torch.Tensor
FEW_PAIRS = 256  # up to here one launch sorts, by comparing each pair with all the others
_PAIRS_AT_A_TIME, _CHOICES_AT_A_TIME = 4096, 4


class TritonSteps:
    """Tensors are contiguous, aligned, not empty and on the current GPU. Meta ones only compile."""

    def __init__(self, gpu: Capabilities) -> None:
        self._overlap = gpu.warpgroup_matrix  # which came with programmatic dependent launch
        self._options = TRITON_OPTIONS | ({"launch_pdl": True} if self._overlap else {})
        self._columns = 4 * gpu.wave_size * 8  # 16 bytes for each thread of four warps

    def _launch(self, kernel: Any, programs: int, *arguments: Any, warps: int = 4) -> None:
        where = {"grid": (programs,), "warmup": arguments[0].is_meta, "num_warps": warps}
        kernel.run(*arguments, self._overlap, **where, **self._options)

    def sort_rows(self, x: Tensor, index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
        (tokens, width), choices = x.shape, index.shape[1]
        pairs, programs = tokens * choices, tokens * ceil_div(width, self._columns)
        rows, ends = x.new_empty((pairs, width)), x.new_empty(experts, dtype=torch.int32)
        places = ends.new_empty((tokens, choices))
        if few := FEW_PAIRS * (pairs <= FEW_PAIRS):
            programs += ceil_div(experts, _CHOICES_AT_A_TIME)
        else:
            operands = index, ends, places, pairs, experts, _PAIRS_AT_A_TIME
            self._launch(place_pairs_kernel, experts + 1, *operands, warps=8)
        self._launch(
            *(spread_rows_kernel, programs, x, index, rows, ends, places, tokens, choices),
            *(experts, width, self._columns, _CHOICES_AT_A_TIME, few),
        )
        return rows, ends, places

    def swiglu(
        self, rows: Tensor, alpha: float, limit: float | None, shift: float, interleaved: bool
    ) -> Tensor:
        width = rows.shape[-1] // 2
        out = rows.new_empty((*rows.shape[:-1], width))
        programs = out.numel() // width * ceil_div(width, self._columns)
        gate = alpha, limit, shift, interleaved
        self._launch(swiglu_kernel, programs, rows, out, *gate, width, self._columns)
        return out

    def sum_rows(self, rows: Tensor, places: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        (tokens, choices), width = places.shape, rows.shape[1]
        out, programs = rows.new_empty((tokens, width)), tokens * ceil_div(width, self._columns)
        sizes = choices, len(ends), width, self._columns, _CHOICES_AT_A_TIME
        self._launch(sum_rows_kernel, programs, rows, places, weights, ends, out, *sizes)
        return out
