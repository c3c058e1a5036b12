"""Humming's MXFP4 GEMM, from PyPI's `humming-kernels==0.1.21.post1`.

Its compiler needs NVRTC's folder in LD_LIBRARY_PATH.
"""

import copy
import json
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from humming.layer import HummingLayer  # type: ignore[import-not-found]
from humming.tune import get_heuristics_config  # type: ignore[import-not-found]

from benchmarks.operands import Packed, random_rows


def humming_layers(copies: Sequence[Packed], fp8: bool) -> list[Any]:
    """A layer for each copy of a weight in the standard layout."""
    codes, scales = copies[0]
    layer = HummingLayer(
        shape_n=len(codes),
        shape_k=2 * codes.shape[1],
        weight_config={"quant_method": "mxfp4"},
        input_config={"dtype": "float8e4m3"} if fp8 else None,
        torch_dtype=torch.bfloat16,
    ).cuda()
    layer.load_from_tensors({"weight": codes, "weight_scale": scales})
    layer.transform()
    return [copy.deepcopy(layer) for _ in copies]


def humming_calls(
    layers: Sequence[Any], x: torch.Tensor, overlap: bool
) -> list[Callable[[], torch.Tensor]]:
    """With Humming's own choice of kernel. `overlap` turns on programmatic dependent launch."""
    choice = get_heuristics_config(layers[0].humming_config, shape_m=len(x))
    options = {"tuning_config": json.dumps(choice | {"use_pdl": overlap}), "use_pdl": overlap}
    return [lambda layer=layer: layer(x, **options) for layer in layers]  # type: ignore[misc]


def _compile(n: int, k: int, fp8: bool, overlap: bool, ms: Sequence[int]) -> None:
    codes = torch.zeros(n, k // 2, dtype=torch.uint8, device="cuda")
    layers = humming_layers([(codes, codes.new_full((n, k // 32), 127))], fp8)
    for m in ms:
        humming_calls(layers, random_rows(m, k), overlap)[0]()
    torch.cuda.synchronize()


def compile_humming(shapes: Sequence[tuple[int, int]], ms: Sequence[int]) -> None:
    """Fill Humming's cache on disk, in parallel processes."""
    both = (False, True)
    jobs = [(n, k, fp8, overlap, ms) for n, k in shapes for fp8 in both for overlap in both]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for done in [pool.submit(_compile, *job) for job in jobs]:
            done.result()
