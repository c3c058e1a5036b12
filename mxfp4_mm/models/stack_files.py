"""Stacked experts in checkpoints, as steps for transformers' loader and saver.

Quark and compressed-tensors hold each expert as linear layers of its own. gpt-oss holds whole
stacks, with the codes as `*_blocks [E, N, K/32, 16]`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightConverter

from mxfp4_mm.errors import InputError, UnsupportedError
from mxfp4_mm.format import BLOCK
from mxfp4_mm.models.headers import Stored
from mxfp4_mm.models.schemes import OneExpert, Scheme
from mxfp4_mm.models.stacks import (
    has_stacked_experts,
    layout_fault,
    quantized_experts,
    stack_fault,
)
from mxfp4_mm.routing import Swiglu

Tensor = torch.Tensor
# The linear layers of one expert that make up each stack. Quark's own names come first.
_PARTS: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("gate_up_proj",), ("w1", "w3")],
    "up_proj": [("up_proj",)],
    "down_proj": [("down_proj",), ("w2",)],
}
_FIELDS = {"": "weight", "_scales": "weight_scale", "_bias": "bias"}  # a stack's, and a layer's
_EXPERT_KEY = re.compile(r"(.+?)\.(\d+\.\w+\.\w+|(?:gate_up|up|down)_proj\w*)$")


def _owner(model: nn.Module, key: str) -> tuple[Any, str]:
    name, _, own = key.rpartition(".")
    return model.get_submodule(name), own


def _is_transposed(module: nn.Module, own: str) -> bool:
    return getattr(module, "is_transposed", False) and own.endswith("_proj")


def _is_interleaved(module: Any) -> bool:
    gate = getattr(module, "act_fn", None)
    if isinstance(gate, Swiglu):
        return gate.interleaved
    return not getattr(getattr(gate, "experts", module), "is_concatenated", True)


class Join(ConversionOps):
    """From a checkpoint's tensors to one of a stack's parameters."""

    def convert(self, tensors: Any, source_patterns: list[str], **context: Any) -> Any:
        key = context["full_layer_name"]
        module, own = _owner(context["model"], key)
        parts = [tensors.pop(pattern) for pattern in source_patterns]
        if key.endswith("_proj") and parts[0][0].ndim == 4:
            return {key: parts[0][0].flatten(2)}
        parts = [torch.stack(experts) for experts in parts]
        stack = torch.stack(parts, 2 if _is_interleaved(module) else 1).flatten(1, 2)
        stack = stack.mT.contiguous() if _is_transposed(module, own) else stack
        return {key: stack.to(getattr(module, own).dtype) if stack.is_floating_point() else stack}


class Part(ConversionOps):
    """From a stack's parameter to Quark's tensors, or to gpt-oss's. Codes are not copied."""

    def __init__(self, key: str, as_blocks: bool) -> None:
        self.key, self.as_blocks = key, as_blocks

    def convert(self, tensors: Any, **context: Any) -> dict[str, Tensor]:
        ((stack,),), (module, own) = tensors.values(), _owner(context["model"], self.key)
        name = context["full_layer_name"].rpartition(".")[0]  # which may have been renamed
        if self.as_blocks:
            return {f"{name}.{own}_blocks": stack.unflatten(2, (-1, BLOCK // 2))}
        projection, ending, suffix = own.partition("_proj")
        is_whole = projection == "gate_up" and _is_interleaved(module)
        parts = ("gate_up_proj",) if is_whole else _PARTS[projection + ending][0]
        return {
            f"{name}.{expert}.{part}.{_FIELDS[suffix]}": rows.contiguous()
            for expert, matrix in enumerate(stack.mT if _is_transposed(module, own) else stack)
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True)
        }


class Saving(WeightConverter):
    """transformers saves through the reverse of each conversion, and this one is that already."""

    def reverse_transform(self) -> Any:
        return self


def is_ours(conversion: Any) -> bool:
    return any(isinstance(step, Join | Part) for step in getattr(conversion, "operations", ()))


def saving_conversions(model: Any, names: Iterable[str], as_blocks: bool) -> list[Any]:
    """What `save_pretrained` should reverse, for the stacks in the modules with these names."""
    own = getattr(model, "_weight_conversions", None)
    own = get_model_conversion_mapping(model, add_legacy=False) if own is None else own
    own = [conversion for conversion in own if not is_ours(conversion)]
    # Quark reads only the modules' own names. They serve if loading would leave all of them alone.
    usual, keys = get_model_conversion_mapping(model, add_legacy=False), [*model.state_dict()]
    if all(each.rename_source_key(key)[1] is None for each in usual for key in keys):
        own = []
    keys = [key for name in names for key, _ in model.get_submodule(name).named_parameters(name)]
    keys = [key for key in keys if key.endswith("_proj") or not as_blocks]
    return [*own, *(Saving(f"^{re.escape(key)}$", key, [Part(key, as_blocks)]) for key in keys)]


def _require(stored: Mapping[str, Stored], name: str, key: str, like: Tensor) -> None:
    if key not in stored:
        raise InputError(f"the checkpoint is incomplete: it lacks {name}.{key}")
    is_bytes, found = like.dtype is torch.uint8, stored[key]
    if (found.shape, found.is_bytes) != (list(like.shape), is_bytes):
        raise InputError(
            f"the checkpoint is damaged: {found.key} should be {'bytes' if is_bytes else 'floats'} "
            f"of shape {list(like.shape)}, by its config"
        )


def _sources(module: Any, name: str, stored: Mapping[str, Stored]) -> dict[str, tuple[str, ...]]:
    """Check what is stored for this module. Return the keys' patterns, for those to be joined."""
    sources, unused = {}, {key for key in stored if key.endswith(tuple(_FIELDS.values()))}
    layers = {key.split(".")[1] for key in stored if "." in key}
    for own, tensor in module.named_parameters():
        projection, ending, suffix = own.partition("_proj")
        if layers:
            parts = max(_PARTS[projection + ending], key=lambda parts: len(layers & {*parts}))
            like = (tensor.mT if _is_transposed(module, own) else tensor)[0].chunk(len(parts))[0]
            keys = [f"{e}.{part}.{_FIELDS[suffix]}" for e in range(len(tensor)) for part in parts]
            sources[own] = tuple(rf"\d+\.{part}\.{_FIELDS[suffix]}$" for part in parts)
        elif own not in stored and not suffix:
            keys, like = [f"{own}_blocks"], tensor.unflatten(2, (-1, BLOCK // 2))
            sources[own] = (f"{own}_blocks$",)
        else:
            keys, like = [own], tensor
        for key in keys:
            _require(stored, name, key, like)
        unused -= {*keys}
    if unused:
        raise InputError(
            f"the checkpoint holds {stored[min(unused)].key}, which its config does not account for"
        )
    return sources


def _activations(name: str, stored: Mapping[str, Stored], scheme: Scheme) -> str | None:
    """None if the experts are floats. A config may not say so, since it speaks of linear layers."""
    is_packed = {key for key in stored if key.endswith(("_scale", "_scales", "_blocks"))}
    if not (is_packed or any(each.is_bytes for each in stored.values())):
        return None
    layers = {key.rpartition(".")[0]: each.key for key, each in stored.items() if "." in key}
    linear, modes = OneExpert(1, 1, device="meta"), set()
    for layer, key in (layers or {"0.down_proj": f"{name}.0.down_proj.weight"}).items():
        modes.add(scheme(key.rpartition(".")[0], linear) or scheme(f"{name}.{layer}", linear))
    if len(modes) > 1:
        raise UnsupportedError(
            f"cannot run this checkpoint: the experts of {name} are not all quantized alike"
        )
    if None in modes:
        raise InputError(f"the checkpoint holds {name} in MXFP4, though its config excludes it")
    return modes.pop()


def prepare_stacks(model: Any, tensors: Mapping[str, Stored], scheme: Scheme) -> list[Any]:
    """Put empty MXFP4 layers where the files have such experts. Return the steps that fill them."""
    names = [name for name, module in model.named_modules() if has_stacked_experts(name, module)]
    by_module: dict[str, dict[str, Stored]] = defaultdict(dict)
    for match in filter(None, map(_EXPERT_KEY.match, tensors)):
        by_module[match[1]][match[2]] = tensors[match[0]]
    steps = {}
    for name in names:
        module, stored = model.get_submodule(name), by_module[name]
        if activations := _activations(name, stored, scheme):
            if fault := stack_fault(model, name):
                raise UnsupportedError(f"cannot run this checkpoint: {name} is MXFP4, but {fault}")
            model.set_submodule(name, module := quantized_experts(module, activations))
        elif layout_fault(module) or not any(f"0.{own}.weight" in stored for own in _PARTS):
            continue  # they are floats under names that transformers knows
        own_name = name.rpartition(".")[2]
        for own, patterns in _sources(module, name, stored).items():
            steps[tuple(rf"\.{own_name}\.{pattern}" for pattern in patterns)] = f".{own_name}.{own}"
    return [WeightConverter([*patterns], target, [Join()]) for patterns, target in steps.items()]
