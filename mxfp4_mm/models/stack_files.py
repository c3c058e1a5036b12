"""Stacked experts in checkpoints.

Quark and compressed-tensors hold each expert as linear layers of its own. gpt-oss holds whole
stacks, with the codes as `*_blocks [E, N, K/32, 16]`.
"""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import WeightConverter

from mxfp4_mm.models.stored import Weight, incomplete, unaccounted
from mxfp4_mm.routing import Swiglu

Tensor = torch.Tensor
# The linear layers of one expert that make up each stack. Quark's own names come first.
PARTS: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("gate_up_proj",), ("w1", "w3")],
    "up_proj": [("up_proj",)],
    "down_proj": [("down_proj",), ("w2",)],
}
_FIELDS = {"": "weight", "_scales": "weight_scale", "_bias": "bias"}  # a stack's, and a layer's
_EXPERT_KEY = re.compile(r"(.+?)\.(\d+\.\w+\.(?:weight|bias)|(?:gate_up|up|down)_proj[\w.]*)")


class Saving(WeightConverter):
    """With `Part`, it is among the conversions of models that 0.2.0 pickled. Both are ignored."""


class Part:
    pass


def stack_member(key: str) -> tuple[str, str]:
    """The name of the module that would hold this key in a stack, and the rest of the key."""
    if not (match := _EXPERT_KEY.fullmatch(key)):
        return "", key
    own = match[2]  # Quark may name whole stacks as it does layers
    return match[1], own if own[0].isdigit() else own.removesuffix(".weight").replace(".", "_")


def _is_transposed(module: nn.Module, own: str) -> bool:
    return getattr(module, "is_transposed", False) and own.endswith("_proj")


def is_interleaved(module: Any) -> bool:
    gate = getattr(module, "act_fn", None)
    if isinstance(gate, Swiglu):
        return gate.interleaved
    return not getattr(getattr(gate, "experts", module), "is_concatenated", True)


def _joined(module: nn.Module, key: str, parts: Weight | list[list[Weight]], device: Any) -> dict:
    """`parts` is the whole stack, or each expert's weight for each of its layers."""
    own = key.rpartition(".")[2]

    def read(weight: Weight) -> Tensor:
        if not weight.mode:
            return weight.floats(device).to(getattr(module, own).dtype)
        return (weight.exponents() if own.endswith("_scales") else weight.codes()).to(device)

    if isinstance(parts, Weight):
        stack = read(parts)
    else:
        stacks = [torch.stack([*map(read, experts)]) for experts in parts]
        stack = torch.stack(stacks, 2 if is_interleaved(module) else 1).flatten(1, 2)
    return {key: stack.mT if _is_transposed(module, own) else stack}


def joins(
    module: nn.Module, name: str, members: Mapping[str, Weight]
) -> Iterator[tuple[str, Callable[[Any], dict]]]:
    """Check what is stored for this module. Yield each key, with what builds it on a device."""
    layers, unused = {key.split(".")[1] for key in members if "." in key}, {*members}
    for own, tensor in module.named_parameters():
        projection, ending, suffix = own.partition("_proj")
        shape = [*(tensor.mT if _is_transposed(module, own) else tensor).shape]
        shape[-1] *= 2 if tensor.dtype is torch.uint8 else 1
        keys = [[own.removesuffix("_scales")]]
        if layers:
            parts = max(PARTS[projection + ending], key=lambda parts: len(layers & {*parts}))
            field = "bias" if suffix == "_bias" else "weight"
            keys = [[f"{e}.{part}.{field}" for e in range(shape[0])] for part in parts]
            shape = [shape[1] // len(parts), *shape[2:]]
        for key in (key for experts in keys for key in experts if suffix != "_scales"):
            if key not in members:
                raise incomplete(f"{name}.{key}" + "_blocks" * key.endswith("_proj"))
            members[key].require_shape(shape)
            unused.remove(key)
        weights = [[members[key] for key in experts] for experts in keys]
        stored = weights if layers else weights[0][0]
        yield f"{name}.{own}", functools.partial(_joined, module, f"{name}.{own}", stored)
    if unused:
        raise unaccounted(members[min(unused)].values.key)


def split(
    module: nn.Module, key: str, stack: Tensor, parts: Mapping[str, Sequence[str]]
) -> Iterator[tuple[str, str, Tensor]]:
    """A stack's parameter as (an expert's layer, its field, the rows). Codes are seldom copied."""
    name, _, own = key.rpartition(".")
    projection, ending, suffix = own.partition("_proj")
    count = len(layers := parts[projection + ending])
    for expert, matrix in enumerate(stack.mT if _is_transposed(module, own) else stack):
        for index, layer in enumerate(layers):
            rows = matrix[index::count] if is_interleaved(module) else matrix.chunk(count)[index]
            yield f"{name}.{expert}.{layer}", _FIELDS[suffix], rows.contiguous()
