"""Humming's grouped MXFP4 GEMM, from PyPI's `humming-kernels==0.1.19`.

Its compiler needs NVRTC's folder in LD_LIBRARY_PATH.
"""

import functools
import itertools
import json
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from humming.layer import HummingLayer  # type: ignore[import-not-found]
from humming.tune import get_heuristics_config  # type: ignore[import-not-found]

from mxfp4_mm import MXFP4Weight

_KIND = "grouped_contiguous"


class HummingStack:
    """A copy of a stack, repacked and padded as Humming's tiles need."""

    def __init__(self, weight: MXFP4Weight, bias: torch.Tensor, fp8: bool, padding: int) -> None:
        (experts, n, k), self.fp8 = weight.shape, fp8
        self.layer = HummingLayer(
            shape_n=n,
            shape_k=k,
            weight_config={"quant_method": "mxfp4"},
            input_config={"dtype": "float8e4m3"} if fp8 else None,
            pad_n_to_multiple=padding,
            pad_k_to_multiple=128,
            num_experts=experts,
            has_bias=True,
            torch_dtype=torch.bfloat16,
        ).cuda()
        tensors = {"weight": weight.codes, "weight_scale": weight.scales, "bias": bias}
        self.layer.load_from_tensors(tensors)
        self.layer.transform()

    def __call__(
        self, rows: torch.Tensor, offsets: torch.Tensor, overlap: bool, follows_sort: bool = False
    ) -> torch.Tensor:
        """With Humming's own choice of kernel. `offsets` is a zero, and then the experts' ends.

        Its GEMM reads them before it waits for earlier kernels, so the first launch after the sort
        must not overlap. With FP8 that is the launch that quantizes.
        """
        overlaps_gemm = overlap and (self.fp8 or not follows_sort)
        choice = get_heuristics_config(self.layer.humming_config, len(rows), gemm_type=_KIND)
        return self.layer(
            rows,
            expert_layout=offsets,
            compute_config=json.dumps({"gemm_type": _KIND}),
            tuning_config=json.dumps(choice | {"use_pdl": overlaps_gemm}),
            use_pdl=overlap and not follows_sort,
        )


def _compile(padding: int, shape: Any, fp8: bool, m: int) -> None:
    experts, n, k = shape
    zeros = functools.partial(torch.zeros, dtype=torch.uint8, device="cuda")
    weight = MXFP4Weight(zeros(experts, n, k // 2), zeros(experts, n, k // 32) + 127, k)
    stack = HummingStack(weight, zeros(experts, n).bfloat16(), fp8, padding)
    offsets = (torch.arange(experts + 1, device="cuda") * m // experts).int()
    rows = zeros(m, k).bfloat16()
    for overlap in (False, True):
        torch.cuda.synchronize()
        stack(rows, offsets, overlap)
    torch.cuda.synchronize()


def compile_stacks(
    shapes: Sequence[Sequence[int]], formats: Sequence[bool], ms: Sequence[int], padding: int
) -> None:
    """Fill Humming's cache on disk, in parallel processes."""
    jobs = list(itertools.product(shapes, formats, ms))
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for done in [pool.submit(_compile, padding, *job) for job in jobs]:
            done.result()
