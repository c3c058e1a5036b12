"""Deciding what each weight of a quantized checkpoint becomes.

The files say which layers are packed, and the config says what their bytes mean. MXFP4 stays packed
wherever one of our layers can take the place of the model's. Anything else is expanded or refused.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from mxfp4_mm.errors import InputError, UnsupportedError
from mxfp4_mm.models.conversion import (
    FUSED_LAYERS,
    linear_layers,
    quantized,
    stacked_experts,
    unsafe_reason,
)
from mxfp4_mm.models.names import among, as_in_files, owner
from mxfp4_mm.models.reading import Reader
from mxfp4_mm.models.schemes import EXPERT_CLASSES, FP8, MXFP4, Config, Rule, read_scheme, refusal
from mxfp4_mm.models.stack_files import joins, stack_member
from mxfp4_mm.models.stacks import layout_fault, stack_fault
from mxfp4_mm.models.stored import Stored, Weight, unaccounted

# What the user is told. Each is followed by the names that it is about.
EXPANDED_FP8 = "FP8 weights were expanded to floats, and take inputs that are not quantized"
EXPANDED_MXFP4 = "MXFP4 weights were expanded to floats, since the model needs them so"
UNUSED_CACHE_SCALES = "the KV cache is not quantized here, so its scales are unused"

_CACHE_KEY = re.compile(r"\.((prob_)?output|[qkv]|kv|prob)_(scale|zero_point)$")
_SPARE_KEY = re.compile(r"[._](input_(scale|zero_point)|activation_scale|weight_shape)$")
# What serving engines call a layer, and so do configs that are written for them.
_ENGINE_NAMES = {part: fused for fused, parts in FUSED_LAYERS.items() for part in parts}
_EXPERT_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def _other_name(name: str, others: Mapping[str, str]) -> str:
    parent, dot, own = name.rpartition(".")
    return parent + dot + others.get(own, own)


class Planner:
    """Puts empty MXFP4 layers in the reader's model, and gives the reader jobs that fill them."""

    def __init__(self, reader: Reader, config: Config, activations: str | None) -> None:
        """`activations`, if given, takes the place of the checkpoint's own."""
        self.reader, self.model, self.weights = reader, reader.model, reader.weights
        self.scheme, self.activations = read_scheme(config), activations
        self.status = config.get("quantization_status")
        self.layers = {*linear_layers(self.model)}
        self.notes: dict[str, list[str]] = defaultdict(list)

    def plan(self) -> dict[str, list[str]]:
        """Returns what the user should be told."""
        self._drop_unused_scales()
        self._part_fused_scales()
        for name, rule in self.scheme.exact_floats().items():
            if (name := among(self.model, name, self.layers)) in self.layers:
                self.reader.to_pack[name] = self._honoured(rule).activations
        if not (self.reader.to_pack or any(w.is_quantized for w in self.weights.values())):
            raise self._never_packed("its files hold only floats")
        stacks: dict[str, dict[str, str]] = {name: {} for name in stacked_experts(self.model)}
        for key in self.weights:
            name, own = stack_member(self.reader.routes[key].renamed)
            stacks.get(among(self.model, name, stacks), {})[own] = key
        for name, keys in stacks.items():
            self._plan_stack(name, keys)
        for group in self.reader.groups():
            self._plan_layers(group)
        return self.notes

    def _never_packed(self, sign: str) -> UnsupportedError:
        if self.status not in (None, "compressed"):
            sign += f", and its status is {self.status!r} where a packed one has 'compressed'"
        return UnsupportedError(f"cannot run this checkpoint, whose weights are not packed: {sign}")

    def _drop_unused_scales(self) -> None:
        routes = self.reader.routes
        for key in [key for key in self.weights if routes[key].targets[0] not in self.reader.keys]:
            if _CACHE_KEY.search(key):
                self.notes[UNUSED_CACHE_SCALES].append(key)
            if _CACHE_KEY.search(key) or _SPARE_KEY.search(key):
                del self.weights[key]

    def _part_fused_scales(self) -> None:
        """0.2.0 left the scales whole where transformers splits a fused layer's codes."""
        for key in [key for key in self.weights if key.endswith(".weight_scale")]:
            whole, name = self.weights[key].values, owner(self.reader.routes[key].renamed)
            if name in self.layers:
                scales, used = {f"{name}.weight": whole.mapped}, self.reader.used_conversions()
                for own, rows in as_in_files(self.model, used, scales).items():
                    if own in self.weights and not self.weights[own].scales:
                        self.weights[own].scales = Stored(key, whole.path, rows, rows.clone)
                        self.weights.pop(key, None)

    def _honoured(self, rule: Rule) -> Rule:
        if rule.weights not in (MXFP4, FP8):
            raise refusal(rule.weights)
        if rule.other_activations and not self.activations:
            raise refusal(
                f'{rule.other_activations}; pass activations="bf16" to run its weights with '
                "inputs that are not quantized"
            )
        return rule._replace(activations=self.activations or rule.activations)

    def _find_rule(self, weight: Weight, names: list[str], classes: Iterable[str]) -> None:
        """`names` starts with the layer's name in memory. What is excluded gets no rule."""
        if not (self.scheme.excludes(weight.layer) and self.scheme.excludes(names[0])):
            rule = self.scheme.rule([weight.layer, *names], [*classes])
            weight.rule = rule and self._honoured(rule)
        if weight.values.mapped.element_size() > 1 and weight.values.mapped.is_floating_point():
            raise self._never_packed(f"{weight.values.key} has scales, but is not bytes")
        if weight.rule and not weight.mode:
            self.notes[EXPANDED_FP8].append(weight.layer)

    def _plan_stack(self, name: str, keys: dict[str, str]) -> None:
        """`keys` are those of the files, by what follows the module's name."""
        members = {own: self.weights[key] for own, key in keys.items()}
        narrow = {own: weight for own, weight in members.items() if weight.is_quantized}
        for own, weight in narrow.items():
            layer = f"{name}.{owner(own) or f'0.{own}'}"
            names = [layer, _other_name(layer, _EXPERT_NAMES), name, stack_member(keys[own])[0]]
            self._find_rule(weight, names, EXPERT_CLASSES)
        modes = {w.mode for own, w in members.items() if own.endswith(("weight", "_proj"))}
        if len(modes) > 1:
            raise UnsupportedError(
                f"cannot run this checkpoint: the experts of {name} are not all quantized alike"
            )
        if not all(weight.rule for weight in narrow.values()):
            raise InputError(f"the checkpoint holds {name} quantized, but its config excludes it")
        module, routes = self.model.get_submodule(name), self.reader.routes
        is_known = all(routes[key].targets[0] in self.reader.keys for key in keys.values())
        if mode := next(iter(modes), None):
            if fault := stack_fault(self.model, name):
                raise UnsupportedError(f"cannot run this checkpoint: {name} is MXFP4, but {fault}")
            self.model.set_submodule(name, module := quantized(module, mode))
        elif is_known or layout_fault(module):
            return
        self.reader.jobs += joins(module, name, members)
        for key in keys.values():
            del self.weights[key]

    def _plan_layers(self, keys: list[str]) -> None:
        """`keys` make up one tensor of the model, or the few that it splits them into."""
        found, weights = self.reader.routes[keys[0]], [self.weights[key] for key in keys]
        names = [*map(owner, found.targets)]
        for weight in (weight for weight in weights if weight.is_quantized and not weight.rule):
            classes = [kind.__name__ for kind in type(self.model.get_submodule(names[0])).__mro__]
            aliases = [_other_name(name, _ENGINE_NAMES) for name in (weight.layer, *names)]
            self._find_rule(weight, [*names, *aliases], classes)
            if not weight.rule:
                raise unaccounted(f"{weight.values.key} quantized")
        modes = {weight.mode for weight in weights}
        for name in names if any(modes) else ():
            if len(modes) > 1 or name not in self.layers or unsafe_reason(self.model, name):
                self.notes[EXPANDED_MXFP4].append(name)
            elif found.converter or not isinstance(self.model.get_submodule(name), nn.Linear):
                self.reader.to_pack[name] = str(weights[0].mode)
            else:
                self._plan_linear(name, self.weights.pop(keys[0]))

    def _plan_linear(self, name: str, weight: Weight) -> None:
        layer: Any = self.model.get_submodule(name)
        weight.require_shape(layer.weight.shape)
        self.model.set_submodule(name, quantized(layer, str(weight.mode)))
        codes, scales = f"{name}.weight", f"{name}.weight_scale"
        self.reader.to_pack.pop(name, None)
        self.reader.jobs += [(codes, lambda _: {codes: weight.codes(), scales: weight.exponents()})]
        self.reader.sources |= {codes: weight.values, scales: weight.stored_scales()}
