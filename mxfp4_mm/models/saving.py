"""How a model with MXFP4 layers is laid out in files: its tensors' names, and its config."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import Chunk, Concatenate, PermuteForRope, WeightConverter

from mxfp4_mm.errors import InputError, UnsupportedError
from mxfp4_mm.experts import MXFP4Experts
from mxfp4_mm.format import BLOCK
from mxfp4_mm.layer import MXFP4Linear
from mxfp4_mm.models.conversion import mxfp4_layers, stacked_experts
from mxfp4_mm.models.formats import WRITERS, Contents
from mxfp4_mm.models.names import as_in_files, owner, route, routes_back, usual_conversions
from mxfp4_mm.models.stack_files import PARTS, Saving, is_interleaved, split
from mxfp4_mm.models.stacks import layout_fault

Tensor = torch.Tensor


def _moves_whole_rows(converter: Any) -> bool:
    return all(
        isinstance(step, PermuteForRope) or (isinstance(step, Chunk | Concatenate) and not step.dim)
        for step in converter.operations
    )


def _format(model: Any, layers: Mapping[str, Any]) -> str:
    chosen = {getattr(layer, "saved_as", None) for layer in layers.values()} - {None}
    if len(chosen) > 1:
        raise InputError("model: its parts were converted with different formats")
    if chosen == {"compressed-tensors"}:
        return "compressed-tensors"
    kinds = {(type(layer), layer.activations) for layer in layers.values()}
    is_as_published = model.config.model_type == "gpt_oss" and kinds == {(MXFP4Experts, "bf16")}
    return "gpt-oss" if is_as_published else "quark"


class Layout:
    """For the layers that the model has now."""

    def __init__(self, model: Any, has_published_names: bool = True) -> None:
        self.model, self.ours, self.keys = model, mxfp4_layers(model), {*model.state_dict()}
        self.format = _format(model, self.ours)
        self.modules = modules = dict(model.named_modules(remove_duplicate=False))
        self.linear = [n for n, m in modules.items() if isinstance(m, nn.Linear | MXFP4Linear)]
        self.stacks = [name for name, m in modules.items() if isinstance(m, MXFP4Experts)]
        self.left = [name for name in stacked_experts(model) if not layout_fault(modules[name])]
        self.conversions = self._conversions() if has_published_names else []
        self.routes = routes_back(self.conversions, modules)
        self.as_floats = {*self._beyond_the_format()}
        # Quark has linear layers for each expert, even for those that it leaves as floats.
        to_split = self.stacks + (self.left if self.stacks and self.format == "quark" else [])
        self.parts = {name: dict(self._parts(name)) for name in to_split}

    def _conversions(self) -> list[Any]:
        """Those of transformers that saving reverses."""
        model, usual = self.model, usual_conversions(self.model)
        if model.config.model_type != type(model.config).model_type:
            return []  # it is saved as the second type, and they are those of the first
        if self.stacks and self.format == "compressed-tensors":
            return usual
        # Quark reads only the modules' own names. They serve if loading would leave them alone.
        if self.stacks and not any(c.rename_source_key(k)[1] for c in usual for k in self.keys):
            return []
        used = getattr(model, "_weight_conversions", None)
        return usual if used is None else [each for each in used if not isinstance(each, Saving)]

    def _beyond_the_format(self) -> Iterator[str]:
        """MXFP4 layers that must be floats. Those that the files fuse are packed all or none."""
        groups = defaultdict(list)
        for name in self.linear:
            groups[self.routes[name].targets[0]].append(name)
        for names in groups.values():
            converter, layers = self.routes[names[0]].converter, [*map(self.ours.get, names)]
            if (
                len({layer and layer.activations for layer in layers}) > 1
                or (converter and not _moves_whole_rows(converter))
                or any(
                    each and (each.replaces_conv1d or each.in_features % BLOCK) for each in layers
                )
            ):
                yield from {*names} & {*self.ours}

    def _loaded_into(self, name: str, ending: str) -> list[str]:
        """Where transformers would put the key with this ending, under a module's name in files."""
        key = f"{owner(self.routes[name].targets[0])}.{ending}"
        return route(self.model, self.conversions, key, self.keys).targets

    def _published_parts(self, name: str, stack: str) -> tuple[str, ...] | None:
        """The layers of an expert that transformers would join into this stack, if any."""
        for parts in PARTS[stack]:
            if all(self._loaded_into(name, f"0.{p}.weight") == [f"{name}.{stack}"] for p in parts):
                return parts
        return None

    def _parts(self, name: str) -> Iterator[tuple[str, tuple[str, ...]]]:
        """For each stack, what the files call an expert's layers."""
        module = self.modules[name]
        for stack in (stack for stack in PARTS if hasattr(module, stack)):
            is_whole = stack == "gate_up_proj" and is_interleaved(module)
            yield stack, self._published_parts(name, stack) or PARTS[stack][is_whole]

    def _loses_weights(self) -> bool:
        """Whether transformers by itself would not find some tensor, and would make it up."""
        packed = [name for name in self.linear if name in self.ours and name not in self.as_floats]
        astray = [
            n for n in packed if f"{n}.weight_scale" not in self._loaded_into(n, "weight_scale")
        ]
        if self.format == "quark":
            return bool(self.stacks or astray)
        # For compressed-tensors it fuses scales and expands experts, but then drops float experts.
        return (
            any(not self.routes[name].converter for name in astray)
            or not all(self._published_parts(name, "down_proj") for name in self.stacks)
            or any(self._published_parts(name, "down_proj") for name in self.left)
            or any(type(m).__name__ == "Llama4TextExperts" for m in self.modules.values())
        )

    def _aliases(self, name: str) -> Iterator[str]:
        """Its names in memory and in the files, for the model with a head and the one without."""
        prefix, has_head = (
            f"{self.model.base_model_prefix}.",
            self.model.base_model is not self.model,
        )
        for each in (name, *map(owner, self.routes[name].targets)):
            other = each.removeprefix(prefix) if has_head else prefix + each
            for alias in (each, *([other] if other not in self.modules else [])):
                yield alias
                if name in self.left or name in self.stacks:
                    yield f"{alias}.*"

    def _routers(self) -> Iterator[str]:
        """The modules of floats beside stacked experts, which the files have as linear layers."""
        parents = {*map(owner, self.stacks + self.left)}
        for name, module in self.modules.items():
            if owner(name) in parents and getattr(getattr(module, "weight", None), "ndim", 0) == 2:
                yield name

    def config(self) -> dict[str, Any]:
        names = (*self.linear, *self._routers(), *self.left)
        floats = [name for name in names if name not in self.ours or name in self.as_floats]
        excluded = [alias for name in floats for alias in self._aliases(name)]
        excluded += ["lm_head"] * (self.model.base_model is self.model)  # if it is loaded with one
        modes = {a: layer.activations for n, layer in self.ours.items() for a in self._aliases(n)}
        contents = Contents(modes, [*dict.fromkeys(excluded)], self._loses_weights())
        return WRITERS[self.format](contents)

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
        if self.format == "gpt-oss":
            is_codes = name in self.ours and own.endswith("_proj")
            blocks = tensor.unflatten(2, (-1, BLOCK // 2)) if is_codes else tensor
            pieces = [(name, own + "_blocks" * is_codes, blocks)]
        elif name in self.as_floats and own != "bias":
            pieces = [(name, own, self._exact_floats(name))] if own == "weight" else []
        elif name in self.parts:
            pieces = split(self.modules[name], key, tensor, self.parts[name])
        for layer, field, rows in pieces:
            if name in self.ours and field.startswith("weight") and name not in self.as_floats:
                is_packed = field == "weight" and self.format == "compressed-tensors"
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
