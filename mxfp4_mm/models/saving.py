"""How a model with MXFP4 layers is laid out in files: its tensors' names, and its config."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import (
    Chunk,
    Concatenate,
    PermuteForRope,
    WeightConverter,
)

from mxfp4_mm.errors import InputError, UnsupportedError
from mxfp4_mm.experts import MXFP4Experts
from mxfp4_mm.format import BLOCK
from mxfp4_mm.layer import MXFP4Linear
from mxfp4_mm.models.conversion import mxfp4_layers, stacked_experts
from mxfp4_mm.models.formats import Contents, gpt_oss_config, quark_config, tensors_config
from mxfp4_mm.models.names import as_in_files, owner, route, routes_back, usual_conversions
from mxfp4_mm.models.stack_files import PARTS, Saving, is_interleaved, split
from mxfp4_mm.models.stacks import layout_fault

Tensor = torch.Tensor


def _moves_whole_rows(converter: Any) -> bool:
    return all(
        isinstance(step, PermuteForRope) or (isinstance(step, Chunk | Concatenate) and not step.dim)
        for step in converter.operations
    )


class Layout:
    """For the layers that the model has now."""

    def __init__(self, model: Any, has_published_names: bool = True) -> None:
        self.model, self.ours = model, mxfp4_layers(model)
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.keys = {*model.state_dict()}
        formats = {getattr(layer, "saved_as", None) for layer in self.ours.values()} - {None}
        if len(formats) > 1:
            raise InputError("model: its parts were converted with different formats")
        self.is_quark = formats != {"compressed-tensors"}
        stacks = [name for name, layer in self.ours.items() if isinstance(layer, MXFP4Experts)]
        self.as_blocks = (
            self.is_quark
            and model.config.model_type == "gpt_oss"
            and [*self.ours] == stacks
            and {layer.activations for layer in self.ours.values()} == {"bf16"}
        )
        self.left = [
            name for name in stacked_experts(model) if not layout_fault(self.modules[name])
        ]
        # Quark has a linear layer for each expert, even where it leaves them as floats.
        self.to_split = [*stacks, *(self.left if stacks and self.is_quark else ())]
        self.conversions = self._conversions() if has_published_names else []
        self.routes = routes_back(self.conversions, self.modules)
        # Whether transformers by itself would lose experts. It can expand compressed-tensors' own,
        # but then drops any floats that have the same names.
        joined = (self._published_parts(name, "down_proj") for name in self.left)
        self.is_guarded = bool(stacks) if self.is_quark else any(joined)
        self.parts = {name: self._parts(name) for name in self.to_split}
        self.as_floats: set[str] = set()
        self.linear = [n for n, m in self.modules.items() if isinstance(m, nn.Linear | MXFP4Linear)]
        self._find_floats()

    def _conversions(self) -> list[Any]:
        usual, used = (
            usual_conversions(self.model),
            getattr(self.model, "_weight_conversions", None),
        )
        if self.to_split and not self.is_quark:
            return usual
        # Quark reads only the modules' own names. They serve if loading would leave them alone.
        if self.to_split and not any(c.rename_source_key(k)[1] for c in usual for k in self.keys):
            return []
        return usual if used is None else [each for each in used if not isinstance(each, Saving)]

    def _published_parts(self, name: str, stack: str) -> tuple[str, ...] | None:
        """The layers of an expert that transformers would join into this stack, if any."""
        stored = owner(self.routes[name].targets[0])
        for parts in PARTS[stack]:
            keys = (f"{stored}.0.{part}.weight" for part in parts)
            routes = (route(self.model, self.conversions, key, self.keys) for key in keys)
            if all(found.targets == [f"{name}.{stack}"] for found in routes):
                return parts
        return None

    def _parts(self, name: str) -> dict[str, tuple[str, ...]]:
        """For each stack, what the files call an expert's layers."""
        found, module = {}, self.modules[name]
        for stack in (stack for stack in PARTS if hasattr(module, stack)):
            published = self._published_parts(name, stack)
            is_whole = stack == "gate_up_proj" and is_interleaved(module)
            found[stack] = published or PARTS[stack][is_whole]
            self.is_guarded |= not published
        return found

    def _find_floats(self) -> None:
        """Layers that the files fuse are packed all or none."""
        groups = defaultdict(list)
        for name in self.linear:
            groups[self.routes[name].targets[0]].append(name)
        for names in groups.values():
            *_, converter, pattern = self.routes[names[0]]
            layers = [self.ours[name] for name in names if name in self.ours]
            if (
                len({getattr(self.ours.get(name), "activations", None) for name in names}) > 1
                or (converter and not _moves_whole_rows(converter))
                or any(layer.replaces_conv1d or layer.in_features % BLOCK for layer in layers)
            ):
                self.as_floats |= {*names} & {*self.ours}
            elif layers and self.is_quark and "weight" in (pattern or ""):
                self.is_guarded = True  # transformers would not fuse Quark's scales

    def _aliases(self, name: str) -> Iterator[str]:
        """Its names in memory and in the files, for the model with a head and the one without."""
        prefix = f"{self.model.base_model_prefix}."
        for each in (name, *map(owner, self.routes[name].targets)):
            other = (
                prefix + each if self.model.base_model is self.model else each.removeprefix(prefix)
            )
            for alias in (each, *([other] if other not in self.modules else [])):
                yield alias
                if name in self.left or name in self.parts:
                    yield f"{alias}.*"

    def _routers(self) -> Iterable[str]:
        """The modules of floats beside stacked experts, which the files have as linear layers."""
        parents = {*map(owner, (*self.to_split, *self.left))}
        for name, module in self.modules.items():
            if owner(name) in parents and getattr(getattr(module, "weight", None), "ndim", 0) == 2:
                yield name

    def config(self) -> dict[str, Any]:
        names = (*self.linear, *self._routers(), *self.left)
        floats = [name for name in names if name not in self.ours or name in self.as_floats]
        excluded = [alias for name in floats for alias in self._aliases(name)]
        excluded += ["lm_head"] * (self.model.base_model is self.model)  # if it is loaded with one
        modes = {a: layer.activations for n, layer in self.ours.items() for a in self._aliases(n)}
        write = (
            gpt_oss_config if self.as_blocks else quark_config if self.is_quark else tensors_config
        )
        return write(Contents(modes, [*dict.fromkeys(excluded)], self.is_guarded))

    def _exact_floats(self, name: str) -> Tensor:
        layer = self.ours[name]
        if layer.weight.is_meta:
            raise UnsupportedError(f"cannot save {name}, which is offloaded and must be expanded")
        values = layer.mxfp4_weight.dequantize().to("cpu", self.model.dtype)
        return (values.T if layer.replaces_conv1d else values).contiguous()

    def _fields(self, key: str, tensor: Tensor) -> Iterator[tuple[str, str | None, Tensor]]:
        """(A key in memory, the field that takes the place of its `weight` in files, a tensor)."""
        name, _, own = key.rpartition(".")
        pieces: Iterable[tuple[str, str, Tensor]] = [(name, own, tensor)]
        if self.as_blocks:
            is_codes = name in self.ours and own.endswith("_proj")
            blocks = tensor.unflatten(2, (-1, BLOCK // 2)) if is_codes else tensor
            pieces = [(name, own + "_blocks" * is_codes, blocks)]
        elif name in self.as_floats and own != "bias":
            pieces = [(name, own, self._exact_floats(name))] if own == "weight" else []
        elif name in self.parts:
            pieces = split(self.modules[name], key, tensor, self.parts[name])
        for layer, field, rows in pieces:
            if name in self.ours and field.startswith("weight") and name not in self.as_floats:
                is_packed = field == "weight" and not self.is_quark
                yield f"{layer}.weight", "weight_packed" if is_packed else field, rows
            else:
                yield f"{layer}.{field}".lstrip("."), None, rows

    def stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Codes and scales each go through the model's conversions as its float weights would."""
        by_field: dict[str | None, dict[str, Tensor]] = defaultdict(dict)
        for pair in tensors.items():
            for key, field, tensor in self._fields(*pair):
                by_field[field][key] = tensor
        return {
            f"{owner(key)}.{field}" if field else key: tensor
            for field, each in by_field.items()
            for key, tensor in as_in_files(self.model, self.conversions, each).items()
        }


class Storing(WeightConverter):
    """Hands a `Layout` all that transformers saves: at once, or by the shard if offloaded."""

    def __init__(self, layout: Layout) -> None:
        super().__init__("^.+$", "everything", [layout])
        self.layout, self.tensors = layout, dict[str, Tensor]()

    def reverse_transform(self) -> "Storing":
        return Storing(self.layout)

    def __deepcopy__(self, memo: Any) -> "Storing":
        return self

    def add_tensor(self, target: str, key: str, pattern: str, tensor: Tensor) -> None:
        self.tensors[key] = tensor

    def convert(self, *arguments: Any, **context: Any) -> dict[str, Tensor]:
        return self.layout.stored(self.tensors)
