"""Filling a model from its files, a layer at a time, wherever transformers' loader cannot."""

import copy
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import dot_natural_key
from transformers.integrations.accelerate import get_device, offload_weight
from transformers.utils.logging import tqdm

from mxfp4_mm.errors import InputError
from mxfp4_mm.format import NAN_SCALE
from mxfp4_mm.models.conversion import float_matrix, quantized, replace_layer
from mxfp4_mm.models.names import owner, route
from mxfp4_mm.models.stored import Stored, Weight, damaged, stored_tensors, stored_weights

Tensor = torch.Tensor
Job = Callable[[Any], Mapping[str, Tensor]]  # from a device to tensors, by the model's keys


class Reader:
    """It is given its jobs while the model is empty, and runs them once layers have devices."""

    def __init__(self, model: Any, paths: Iterable[str], key_mapping: Any = None) -> None:
        self.model, self.keys = model, {*model.state_dict()}
        self.conversions = get_model_conversion_mapping(model, key_mapping)
        self.weights = stored_weights(stored_tensors(paths))  # less those that a job has taken
        if not self.weights:
            raise InputError("the checkpoint is empty: its files or its index name no tensors")
        keys = sorted(self.weights, key=dot_natural_key)  # some renamings depend on the order
        self.routes = {key: route(model, self.conversions, key, self.keys) for key in keys}
        self.jobs: list[tuple[str, Job]] = []  # each with a key, which says on what device it runs
        self.to_pack: dict[str, str] = {}  # the activations of layers that arrive as floats
        self.to_round: dict[str, nn.Module] = {}  # those of them that are not MXFP4 values yet
        self.sources: dict[str, Stored] = {}  # a tensor's own file may serve for offloading it
        self.filled: set[str] = set()
        self.offloaded: dict[str, Any] = {}

    def groups(self) -> list[list[str]]:
        """The keys that no job has taken, by the model's tensor that they make up."""
        groups = defaultdict(list)
        for key, found in self.routes.items():
            if key in self.weights and found.targets[0] in self.keys:
                groups[found.targets[0]].append(key)
        return [*groups.values()]

    def used_conversions(self) -> list[Any]:
        return [each for each in self.conversions if each.was_used()]

    def _floats(self, group: dict[str, Weight], device: Any) -> Mapping[str, Tensor]:
        """What the model's own conversions make of these weights."""
        key, weight = next(iter(group.items()))
        converter, first = copy.deepcopy(self.routes[key].converter), self.routes[key].targets[0]
        if not converter:
            return {first: weight.floats(device)}
        dtype = self.model.get_parameter(first).dtype
        for key, weight in group.items():
            floats = weight.floats(device).to(dtype)
            converter.add_tensor(first, key, self.routes[key].pattern, floats)
        tensors = converter.convert(first, model=self.model, config=self.model.config)
        return {key: each[0] if isinstance(each, list) else each for key, each in tensors.items()}

    def read(self, device_map: Any, offload_folder: Any) -> None:
        """Afterwards, `weights` is left to transformers, and `to_pack` is what stayed floats."""
        self.device_map, self.offload_folder = device_map or {"": "cpu"}, offload_folder
        if offload_folder and "disk" in self.device_map.values():
            os.makedirs(offload_folder, exist_ok=True)
        for keys in self.groups():
            targets = self.routes[keys[0]].targets
            is_to_pack = any(owner(target) in self.to_pack for target in targets)
            if is_to_pack or any(self.weights[key].rule for key in keys):
                group = {key: self.weights.pop(key) for key in keys}
                self.jobs.append((targets[0], functools.partial(self._floats, group)))
        for name, empty in self.to_round.items():  # MXFP4 layers stood in, to show their size
            self.model.set_submodule(name, copy.copy(empty))
            self.model.get_submodule(name)._parameters = dict(empty._parameters)
        for first, job in tqdm(self.jobs, desc="Packing MXFP4 layers"):
            self._fill(job(get_device(self.device_map, first, valid_torch_device=True)))
        for name in self.to_pack:
            self._settle_layer(name)

    def _fill(self, tensors: Mapping[str, Tensor]) -> None:
        for key, tensor in tensors.items():
            name, like = owner(key), self.model.get_parameter(key)
            if tensor.shape != like.shape:
                raise damaged(f"{key} has a shape that its config does not allow")
            is_scales = like.dtype is torch.uint8 and key.endswith(("_scale", "_scales"))
            if is_scales and (tensor == NAN_SCALE).any():
                raise damaged(f"{name} has NaN scales")
            device = get_device(self.device_map, key, valid_torch_device=True)
            self._set(key, tensor.to(device, like.dtype).contiguous())
            if name not in self.to_pack:
                self._settle(key)
            elif not any(each.is_meta for each in self.model.get_submodule(name).parameters()):
                self._pack(name)

    def _set(self, key: str, tensor: Tensor) -> None:
        value = nn.Parameter(tensor, self.model.get_parameter(key).requires_grad)
        setattr(self.model.get_submodule(owner(key)), key.rpartition(".")[2], value)

    def _pack(self, name: str) -> None:
        layer = self.model.get_submodule(name)
        try:
            new = quantized(layer, self.to_pack[name])
        except InputError:  # it is not finite
            return
        if name in self.to_round or new.mxfp4_weight.dequantize().equal(
            float_matrix(layer).float()
        ):
            replace_layer(self.model, name, new)
            del self.to_pack[name]
            self._settle_layer(name)

    def _settle_layer(self, name: str) -> None:
        for key, tensor in [*self.model.get_submodule(name).named_parameters(name)]:
            if not tensor.is_meta:
                self._settle(key)

    def _settle(self, key: str) -> None:
        if get_device(self.device_map, key) == "disk":
            tensor, source = self.model.get_parameter(key).data, self.sources.get(key)
            if source and source.is_bytes_of(tensor.shape):
                place = {"safetensors_file": source.path, "weight_name": source.key}
                self.offloaded[key] = place | {"dtype": "uint8"}
            else:
                offload_weight(tensor, key, self.offload_folder, self.offloaded)
            self._set(key, tensor.to("meta"))
        self.model.get_parameter(key)._is_hf_initialized = True  # or it would get random numbers
        self.filled.add(key)
