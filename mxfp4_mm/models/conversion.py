"""`convert`: swapping a model's linear layers and stacked experts for MXFP4 ones, in place."""

import copy
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import nn

from mxfp4_mm.errors import InputError, UnsupportedError
from mxfp4_mm.experts import MXFP4Experts
from mxfp4_mm.format import BLOCK
from mxfp4_mm.layer import MXFP4Linear, has_hooks, linear_fault
from mxfp4_mm.models.readers import weight_reader
from mxfp4_mm.models.stacks import float_stacks, has_stacked_experts, quantized_experts, stack_fault
from mxfp4_mm.problem import require_activations
from mxfp4_mm.shapes import MAX_ELEMENTS
from mxfp4_mm.weight import MXFP4Weight

Skip = str | Iterable[str] | Callable[[str, nn.Module], bool] | None
_OUTPUT_NAMES = ("lm_head", "head", "classifier", "score", "output", "qa_outputs")
FORMATS = "quark", "compressed-tensors"
# The layers that serving engines run as one, by their name for it.
FUSED_LAYERS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj", "query", "key", "value"),
    "gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
}


def some(names: Iterable[str]) -> str:
    first, *others = names
    return first + f" and {len(others)} more" * bool(others)


@dataclass
class Conversion:
    """What `convert` did. Printing it gives a summary."""

    converted: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)  # the reason, by name
    bytes_saved: int = 0

    def __str__(self) -> str:
        by_reason = defaultdict(list)
        for name, reason in self.left.items():
            by_reason[reason].append(name)
        lines = [
            f"Converted {len(self.converted)} layers, saving {self.bytes_saved / 2**20:,.1f} MiB."
        ]
        lines += [f"Left {some(names)}: {reason}." for reason, names in by_reason.items()]
        return "\n".join(lines)


def has_transformers_5() -> bool:
    return bool(find_spec("transformers")) and int(version("transformers").split(".")[0]) >= 5


def require_transformers_5(what: str) -> None:
    if not has_transformers_5():
        raise UnsupportedError(f"{what} needs transformers 5: the `models` extra has it")


def require_options(activations: str, format: str | None) -> None:
    require_activations(activations)
    if format not in (None, *FORMATS):
        raise InputError(f"format: expected one of {list(FORMATS)}, got {format!r}")


def conv1d_type() -> Any:
    """transformers' linear layer with a transposed weight. No model has one unless it is loaded."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ())


def linear_layers(model: nn.Module) -> list[str]:
    modules = model.named_modules(remove_duplicate=False)
    return [name for name, module in modules if isinstance(module, (nn.Linear, conv1d_type()))]


def stacked_experts(model: nn.Module) -> list[str]:
    modules = model.named_modules(remove_duplicate=False)
    return [name for name, module in modules if has_stacked_experts(name, module)]


def mxfp4_layers(model: nn.Module) -> dict[str, Any]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: each for name, each in modules if isinstance(each, MXFP4Linear | MXFP4Experts)}


def warn_of_unalike_layers(model: nn.Module) -> None:
    modes = {name: layer.activations for name, layer in mxfp4_layers(model).items()}
    groups = defaultdict(list)
    for name in sorted({*linear_layers(model), *modes}):
        parent, _, own = name.rpartition(".")
        for fused in (fused for fused, parts in FUSED_LAYERS.items() if own in parts):
            groups[parent, fused].append(name)
    if unalike := [names for names in groups.values() if len({*map(modes.get, names)}) > 1]:
        warnings.warn(
            f"{', '.join(unalike[0])} are converted unalike. vLLM and SGLang fuse such layers, "
            "and refuse them unless all or none are MXFP4, with the same activations.",
            stacklevel=1,
        )


def _output_layers(model: nn.Module, layers: list[str]) -> set[str]:
    found = {name for name in layers if name in _OUTPUT_NAMES or name.endswith(".lm_head")}
    for module in model.modules():
        if callable(getter := getattr(type(module), "get_output_embeddings", None)):
            head = getter(module)
            found |= {name for name in layers if model.get_submodule(name) is head}
    if (body := getattr(model, "base_model", model)) is not model and isinstance(body, nn.Module):
        inside = set(body.modules())
        found |= {name for name in layers[-1:] if model.get_submodule(name) not in inside}
    return found


def _tied_layers(model: nn.Module, layers: list[str]) -> set[str]:
    def place(tensor: Any) -> int:
        is_plain = type(tensor) is nn.Parameter and not (tensor.is_meta or tensor.is_sparse)
        return tensor.data_ptr() if is_plain else id(tensor)

    uses = Counter(place(tensor) for _, tensor in model.named_parameters(remove_duplicate=False))
    own = {name: model.get_submodule(name).parameters(recurse=False) for name in layers}
    tied = {name for name in layers if any(uses[place(tensor)] > 1 for tensor in own[name])}
    if any(tensor.is_meta for tensor in model.parameters()):  # transformers ties after loading
        for pair in getattr(model, "all_tied_weights_keys", {}).items():
            tied |= {key.rpartition(".")[0] for key in pair} & {*layers}
    return tied


def _skipped(model: nn.Module, layers: list[str], earlier: list[str], skip: Skip) -> set[str]:
    if callable(skip):
        return {name for name in layers if skip(name, model.get_submodule(name))}
    found = set()
    for pattern in [skip] if isinstance(skip, str) else skip or ():
        matches = {name for name in layers + earlier if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches:
            raise InputError(f"skip: {pattern!r} names no linear layer or experts of this model")
        found |= matches
    return found


def _with_small_weights(layer: nn.Linear) -> nn.Linear:
    """So that the forward of a subclass can be tried before its own weight is loaded."""
    trial = copy.copy(layer)
    trial._parameters = dict(nn.Linear(BLOCK, BLOCK, layer.bias is not None, "cpu")._parameters)
    trial.in_features = trial.out_features = BLOCK
    return trial


def unsafe_reason(model: nn.Module, name: str) -> str | None:
    """Why replacing this layer could change what the model computes, beyond the rounding."""
    layer: Any = model.get_submodule(name)
    if has_hooks(layer) or hasattr(layer, "parametrizations"):
        return "it has hooks or parametrizations, which a new layer would lack"
    if hasattr(layer, "_hf_hook") and layer.weight.is_meta:
        return "its weight is offloaded"
    base = nn.Linear if isinstance(layer, nn.Linear) else conv1d_type()
    if base is nn.Linear and type(layer).forward is not base.forward and layer.weight.is_meta:
        layer = _with_small_weights(layer)
    with torch.device("cpu"):
        if fault := linear_fault(layer, base):
            return fault
    if reader := weight_reader(model, name):
        return f"{reader} reads its weight"
    return None


def _stack_reason(model: nn.Module, name: str) -> str | None:
    module = model.get_submodule(name)
    if hasattr(module, "_hf_hook") and any(tensor.is_meta for tensor in module.parameters()):
        return "its weight is offloaded"
    if fault := stack_fault(model, name):
        return fault
    is_large = any(stack[0].numel() > MAX_ELEMENTS for stack in float_stacks(module))
    return "an expert has 2^31 weights or more" if is_large else None


def _is_kept_wide(model: Any, name: str) -> bool:
    kept = getattr(model, "_keep_in_fp32_modules", None) or ()
    return any(f".{part}." in f".{name}." for part in kept)


def _unwise_reason(model: Any, name: str) -> str | None:
    layer, (parent, _, own) = model.get_submodule(name), name.rpartition(".")
    siblings = {*model.get_submodule(parent)._modules}
    is_gate = own in ("gate", "shared_expert_gate") and "experts" in siblings
    if is_gate or "router" in name.split(".")[-2:]:
        return "it routes tokens to experts, where a small error changes the route"
    if layer.weight.shape[isinstance(layer, nn.Linear)] < BLOCK or 0 in layer.weight.shape:
        return f"it has fewer than {BLOCK} inputs"
    return "it has 2^31 weights or more" if layer.weight.numel() > MAX_ELEMENTS else None


def float_matrix(layer: Any) -> Any:
    return layer.weight if isinstance(layer, nn.Linear) else layer.weight.T


def quantized(layer: Any, activations: str) -> Any:
    """The MXFP4 layer for a linear one or for stacked experts. NaN gives an `InputError`."""
    if not isinstance(layer, (nn.Linear, conv1d_type())):
        return quantized_experts(layer, activations)
    weight = MXFP4Weight.from_float(float_matrix(layer))
    new = MXFP4Linear.from_weight(weight, layer.bias, activations=activations)
    new.replaces_conv1d = not isinstance(layer, nn.Linear)
    return new


def size_of(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in module.parameters())


def replace_layer(model: nn.Module, name: str, new: nn.Module) -> None:
    old = model.get_submodule(name)
    new.train(old.training)
    if hook := getattr(old, "_hf_hook", None):  # which moves inputs to the layer's GPU
        from accelerate.hooks import add_hook_to_module, remove_hook_from_module

        remove_hook_from_module(old)
        add_hook_to_module(new, hook)
    parent, _, own = name.rpartition(".")
    setattr(model.get_submodule(parent), own, new)


def convert(
    model: nn.Module,
    *,
    activations: str = "bf16",
    skip: Skip = None,
    format: str | None = None,
    progress: bool = True,
) -> Conversion:
    """Round `nn.Linear`, `Conv1D` and stacked experts to MXFP4, a layer at a time and in place.

    It leaves the output layer, tied weights, and every layer that it cannot convert safely.

    Args:
        activations: what the new layers round their inputs to: "bf16", "fp16", "fp8" or "mxfp4".
        skip: more layers to leave. Each is a part of a name, such as "down_proj", "layers.0" or
            "*_attn". It may also be a function of a layer's name and the layer.
        format: what `save_pretrained` then writes: "quark" or "compressed-tensors". None keeps
            an earlier choice, and is "quark" if there was none.
        progress: whether to show a bar on stderr.
    """
    if not isinstance(model, nn.Module) or "" in (
        *(layers := linear_layers(model)),
        *(stacks := stacked_experts(model)),
    ):
        raise InputError(
            f"model: expected a module that holds layers, got {type(model).__name__}; "
            "MXFP4Linear.from_linear takes one layer"
        )
    require_options(activations, format)
    names, earlier = [*layers, *stacks], mxfp4_layers(model)
    known = {name: "the model keeps it in float32" for name in names if _is_kept_wide(model, name)}
    known |= dict.fromkeys(_tied_layers(model, names), "its weight or its bias is tied")
    known |= dict.fromkeys(_output_layers(model, layers), "it is the output layer")
    known |= dict.fromkeys(_skipped(model, names, [*earlier], skip), "`skip` names it")
    hub = sys.modules.get("transformers.modeling_utils")
    wholes = [each for each in model.modules() if hub and isinstance(each, hub.PreTrainedModel)]
    if hub and has_transformers_5():  # even for a part of a model, whose whole may be saved
        from mxfp4_mm.models.quantizer import attach_quantizer

        for whole in wholes:
            attach_quantizer(whole)

    done, console = Conversion(), Console(stderr=True)
    for name, layer in earlier.items():
        if layer.activations != activations and name not in known:
            done.left[name] = (
                f'it is MXFP4 already, with "{layer.activations}" activations; to switch it, '
                f'set its `activations` to "{activations}"'
            )
    for name in track(
        names, "Converting", auto_refresh=False, console=console, disable=not progress
    ):
        if name in stacks:
            reason = known.get(name) or _stack_reason(model, name)
        else:
            reason = known.get(name) or unsafe_reason(model, name) or _unwise_reason(model, name)
        if not reason:
            try:
                new = quantized(model.get_submodule(name), activations)
            except InputError:
                reason = "its weight holds NaN or infinity"
        if reason:
            done.left[name] = reason
            continue
        done.bytes_saved += size_of(model.get_submodule(name)) - size_of(new)
        replace_layer(model, name, new)
        done.converted.append(name)
    for layer in mxfp4_layers(model).values() if format else ():
        layer.saved_as = format
    if wholes:
        warn_of_unalike_layers(model)
    return done
