"""`model.dequantize()`: from MXFP4 layers back to the model's own, with the same values."""

import functools
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.experts import MXFP4Experts
from mxfp4_mm.models.conversion import mxfp4_layers, replace_layer, some
from mxfp4_mm.models.stacks import stack_names


def dequantize_layers(model: Any, dtype: torch.dtype) -> None:
    layers = mxfp4_layers(model)
    if offloaded := [name for name, layer in layers.items() if next(layer.parameters()).is_meta]:
        raise UnsupportedError(f"cannot dequantize {some(offloaded)}: its weight is offloaded")
    empty_twin = functools.cache(lambda: type(model)(model.config))  # which has the experts' class
    for name in [*layers]:
        layer = layers.pop(name)
        with torch.device("meta"):
            if isinstance(layer, MXFP4Experts):
                new = empty_twin().get_submodule(name)
                weights = dict(zip(stack_names(new), layer.mxfp4_weights, strict=True))
            else:
                k, n, weights = (
                    layer.in_features,
                    layer.out_features,
                    {"weight": layer.mxfp4_weight},
                )
                new = (
                    Conv1D(n, k)
                    if layer.replaces_conv1d
                    else nn.Linear(k, n, layer.bias is not None)
                )
        is_transposed = isinstance(new, Conv1D) or getattr(new, "is_transposed", False)
        is_adapted = name.endswith(".base_layer")  # in which case it stays frozen
        for own, _ in [*new.named_parameters()]:
            values = (
                weights[own].dequantize(torch.bfloat16) if own in weights else getattr(layer, own)
            )
            values = values.mT if is_transposed and own in weights else values
            setattr(new, own, nn.Parameter(values.to(dtype).contiguous(), not is_adapted))
        replace_layer(model, name, new)
