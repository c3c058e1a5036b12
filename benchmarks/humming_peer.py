"""Humming's MXFP4 GEMM, from PyPI's `humming-kernels==0.1.21.post1`.

Its compiler needs NVRTC's folder in LD_LIBRARY_PATH.
"""

import copy
import json
from collections.abc import Sequence
from typing import Any

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

from benchmarks.operands import Packed


def humming_layer(weight: Packed, bias: torch.Tensor | None, activations: str, padding: int) -> Any:
    """A weight or a stack in the standard layout, repacked. FP8 has one scale for a row of x."""
    codes, scales = weight
    with codes.device:
        layer = HummingLayer(
            shape_n=codes.shape[-2],
            shape_k=2 * codes.shape[-1],
            weight_config={"quant_method": "mxfp4"},
            input_config={"dtype": "float8e4m3"} if activations == "fp8" else None,
            pad_n_to_multiple=padding,
            pad_k_to_multiple=128,
            num_experts=len(codes) if codes.ndim == 3 else None,
            has_bias=bias is not None,
            torch_dtype=torch.float16 if activations == "fp16" else torch.bfloat16,
        )
    tensors = {"weight": codes, "weight_scale": scales}
    layer.load_from_tensors(tensors if bias is None else tensors | {"bias": bias})
    layer.transform()
    return layer


def humming_layers(copies: Sequence[Packed], activations: str, padding: int) -> list[Any]:
    layer = humming_layer(copies[0], None, activations, padding)
    return [copy.deepcopy(layer) for _ in copies]


def humming_choice(layer: Any, m: int, overlap: bool, kind: str = "dense") -> dict[str, Any]:
    """Humming's own choice of kernel, with or without programmatic dependent launch."""
    return get_heuristics_config(layer.humming_config, m, gemm_type=kind) | {"use_pdl": overlap}


def humming_options(layer: Any, m: int, overlap: bool) -> dict[str, Any]:
    """What to pass to a layer beside x."""
    return {"tuning_config": json.dumps(humming_choice(layer, m, overlap)), "use_pdl": overlap}
