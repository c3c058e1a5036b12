"""What a checkpoint's `quantization_config` says: which layers are MXFP4, and with what inputs.

It reads Quark's format, compressed-tensors' and gpt-oss's, and writes the first and the last.
"""

import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from mxfp4_mm.errors import UnsupportedError

Config = Mapping[str, Any]
# (a layer's name, the layer) -> its activations' format, or None if it is not quantized.
Scheme = Callable[[str, nn.Module], str | None]

_OVERRIDE = '; pass activations="bf16" to run its weights with inputs that are not quantized'
_QUARK_MXFP4 = {
    "dtype": "fp4",
    "qscheme": "per_group",
    "ch_axis": -1,
    "group_size": 32,
    "symmetric": None,
    "round_method": "half_even",
    "scale_type": "float",
    "scale_format": "e8m0",
    "scale_calculation_mode": "even",
    "mx_element_dtype": None,
    "observer_cls": "PerBlockMXObserver",
    "is_scale_quant": False,
    "is_dynamic": True,
}
_QUARK_FP8 = _QUARK_MXFP4 | {
    "dtype": "fp8_e4m3",
    "qscheme": "per_channel",
    "ch_axis": 1,
    "group_size": None,
    "symmetric": True,
    "scale_format": None,
    "scale_calculation_mode": None,
    "observer_cls": "PerChannelMinMaxObserver",
}


class OneExpert(nn.Linear):
    """Stands for a stack's matrix, which configs speak of as a linear layer."""


def _refuse(what: str) -> UnsupportedError:
    return UnsupportedError(f"cannot run this checkpoint faithfully, since it has {what}")


def _has(spec: Any, **wanted: Any) -> bool:
    return isinstance(spec, Mapping) and all(spec.get(k) == v for k, v in wanted.items())


def _require_mxfp4_weights(is_fp4: bool, group: Any, is_e8m0: bool, described: str) -> None:
    if is_fp4 and group == 16 and not is_e8m0:
        raise _refuse("NVFP4 weights, with a group size of 16 and FP8 scales")
    if is_fp4 and group != 32:
        raise _refuse(f"a group size of {group}, where MXFP4 has 32")
    if not (is_fp4 and is_e8m0):
        raise _refuse(f"{described} weights, and not MXFP4")


def _quark_activations(layer: Config, activations: str | None) -> str | None:
    if not (spec := layer.get("weight")):
        return None
    weight = spec[0] if isinstance(spec, list) else spec  # a list is several stages
    is_e8m0 = weight is spec and weight.get("scale_format") == "e8m0"
    is_fp4 = weight.get("dtype") == "fp4" and weight.get("ch_axis") in (-1, 1)
    _require_mxfp4_weights(is_fp4, weight.get("group_size"), is_e8m0, weight.get("dtype"))
    if layer.get("output_tensors") or layer.get("bias"):
        raise _refuse("quantized outputs or biases")
    inputs = layer.get("input_tensors")
    if activations or not inputs:
        return activations or "bf16"
    for name, like, keys in (
        ("mxfp4", _QUARK_MXFP4, ("group_size", "scale_format", "scale_calculation_mode")),
        ("fp8", _QUARK_FP8, ()),
    ):
        if _has(inputs, **{key: like[key] for key in ("dtype", "qscheme", "is_dynamic", *keys)}):
            return name
    first = inputs[0] if isinstance(inputs, list) else inputs
    kind = "dynamic" if first.get("is_dynamic") else "static"
    rounding = (
        f", rounded by the rule {mode!r}" if (mode := first.get("scale_calculation_mode")) else ""
    )
    raise _refuse(
        f"{kind} {first.get('qscheme')} {first.get('dtype')} activations{rounding}{_OVERRIDE}"
    )


def _quark_scheme(config: Config, activations: str | None) -> Scheme:
    online = "online_r1_rotation", "online_config", "r3", "r4"
    if any(step.get(key) for step in config.get("algo_config") or () for key in online):
        raise _refuse("rotations at run time")
    export = config.get("export") or {}
    if config.get("kv_cache_quant_config") or config.get("softmax_quant_spec"):
        raise _refuse("a quantized KV cache or softmax")
    if export.get("weight_format", "real_quantized") != "real_quantized":
        raise _refuse(f"weights in the format {export['weight_format']}, which are not packed")
    by_name, by_type = (config.get(f"layer{key}_quant_config") or {} for key in ("", "_type"))
    excluded = config.get("exclude") or []
    exact, patterns = set(excluded), [each for each in excluded if re.search(r"[*?\[]", each)]
    rest = config["global_quant_config"] or {}

    def scheme(name: str, layer: nn.Module) -> str | None:
        if name in exact or any(fnmatchcase(name, pattern) for pattern in patterns):
            return None
        matches = (spec for pattern, spec in by_name.items() if fnmatchcase(name, pattern))
        spec = by_name.get(name) or next(matches, None) or by_type.get("Linear") or rest
        return _quark_activations(spec, activations)

    return scheme


def _tensors_activations(group: Config, whole: Config, activations: str | None) -> str | None:
    if not (weights := group.get("weights")):
        return None
    is_fp4 = _has(weights, type="float", num_bits=4)
    layout = group.get("format") or whole.get("format")
    is_e8m0 = "nvfp4" not in str(layout) and weights.get("strategy") == "group"
    described = f"{weights.get('num_bits')}-bit {weights.get('type')}"
    _require_mxfp4_weights(is_fp4, weights.get("group_size"), is_e8m0, described)
    if layout != "mxfp4-pack-quantized" or whole.get("quantization_status") != "compressed":
        raise _refuse(f"weights in the format {layout}, which are not packed as MXFP4")
    if group.get("output_activations"):
        raise _refuse("quantized outputs")
    inputs = group.get("input_activations")
    if activations or not inputs:
        return activations or "bf16"
    if _has(inputs, type="float", num_bits=4, strategy="group", group_size=32, dynamic=True):
        return "mxfp4"
    if _has(inputs, type="float", num_bits=8, strategy="token", dynamic=True):
        return "fp8"
    kind = f"{'dynamic' if inputs.get('dynamic') else 'static'} per-{inputs.get('strategy')}"
    raise _refuse(
        f"{kind} {inputs.get('num_bits')}-bit {inputs.get('type')} activations{_OVERRIDE}"
    )


def _match_rank(target: str, name: str, layer: nn.Module) -> int:
    """A layer's own name counts for more than a pattern, and that for more than its class."""
    if target.startswith("re:"):
        return 2 if re.match(target[3:], name) else 0
    return 3 if target == name else any(kind.__name__ == target for kind in type(layer).__mro__)


def _tensors_scheme(config: Config, activations: str | None) -> Scheme:
    transforms = ((config.get("transform_config") or {}).get("config_groups") or {}).values()
    places = {step.get("location") for each in transforms for step in each.get("apply") or ()}
    if places - {"weight_input", "weight_output"}:  # those two are folded into the weights
        raise _refuse("rotations at run time, in its transform_config")
    if config.get("kv_cache_scheme"):
        raise _refuse("a quantized KV cache")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _refuse("weights that are compressed for sparsity")
    groups = [(t, group) for group in config["config_groups"].values() for t in group["targets"]]

    def scheme(name: str, layer: nn.Module) -> str | None:
        if any(_match_rank(target, name, layer) for target in config.get("ignore") or ()):
            return None
        target, group = max(groups, key=lambda pair: _match_rank(pair[0], name, layer))
        is_target = _match_rank(target, name, layer)
        return _tensors_activations(group, config, activations) if is_target else None

    return scheme


def _gpt_oss_scheme(config: Config, activations: str | None) -> Scheme:
    """Only stacked experts can be quantized in this format, and their tensors say which are."""
    return lambda name, layer: (activations or "bf16") if isinstance(layer, OneExpert) else None


def read_scheme(config: Config, activations: str | None) -> Scheme:
    """`activations`, if given, takes the place of the checkpoint's own."""
    readers = {
        "quark": _quark_scheme,
        "compressed-tensors": _tensors_scheme,
        "mxfp4": _gpt_oss_scheme,
    }
    if (method := config.get("quant_method")) not in readers:
        raise _refuse(f"the quant_method {method!r}, and not {' or '.join(readers)}")
    return readers[method](config, activations)


def exact_float_layers(config: Config, activations: str | None) -> dict[str, str | None]:
    """The layers that `quark_config` was told are MXFP4 though they are stored as floats."""
    named, excluded = config.get("layer_quant_config") or {}, set(config.get("exclude") or ())
    return {
        name: _quark_activations(named[name], activations) for name in named if name in excluded
    }


def gpt_oss_config(excluded: list[str]) -> dict:
    return {"quant_method": "mxfp4", "modules_to_not_convert": excluded}


def quark_config(modes: Mapping[str, str], as_floats: list[str], excluded: list[str]) -> dict:
    """`modes` has each MXFP4 layer's activations. `as_floats` are those that Quark cannot hold."""

    def layer(activations: str) -> dict[str, Any]:
        inputs = {"bf16": None, "fp8": _QUARK_FP8, "mxfp4": _QUARK_MXFP4}[activations]
        weight = _QUARK_MXFP4 | {"is_dynamic": False}
        empty = dict.fromkeys(("bias", "output_tensors", "target_device"))
        return {"weight": weight, "input_tensors": inputs, **empty}

    usual = max(dict.fromkeys(modes.values()), key=list(modes.values()).count)
    return {
        "quant_method": "quark",
        "quant_mode": "eager_mode",
        "version": "0.13",
        "global_quant_config": layer(usual),
        "layer_quant_config": {
            n: layer(m) for n, m in modes.items() if m != usual or n in as_floats
        },
        "layer_type_quant_config": {},
        "exclude": [*excluded, *as_floats],
        "algo_config": None,
        "softmax_quant_spec": None,
        "kv_cache_quant_config": {},
        "export": {
            "kv_cache_group": [],
            "min_kv_scale": 0.0,
            "pack_method": "reorder",
            "weight_format": "real_quantized",
            "weight_merge_groups": None,
        },
    }
