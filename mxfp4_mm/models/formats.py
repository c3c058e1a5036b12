"""The `quantization_config` that we write, in each format."""

from collections import Counter
from collections.abc import Mapping
from re import escape
from typing import Any, NamedTuple

from mxfp4_mm.format import BLOCK

# transformers gives random numbers to tensors whose names it does not know, after a warning. So
# such a folder has this in a field that only transformers parses, and that it then fails on.
_GUARD = "to open this folder, first call mxfp4_mm.register_quantizer()"

_QUARK_MXFP4 = {
    "dtype": "fp4",
    "qscheme": "per_group",
    "ch_axis": -1,
    "group_size": BLOCK,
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
_TENSORS_FP8 = {
    "type": "float",
    "num_bits": 8,
    "strategy": "token",
    "symmetric": True,
    "dynamic": True,
}
_TENSORS_MXFP4 = _TENSORS_FP8 | {
    "num_bits": 4,
    "strategy": "group",
    "group_size": BLOCK,
    "scale_dtype": "torch.uint8",
}


class Contents(NamedTuple):
    """What a config must say. A name that ends in ".*" stands for the experts under it."""

    modes: Mapping[str, str]  # the activations of each MXFP4 layer
    excluded: list[str]  # which has those MXFP4 layers too that are saved as floats
    is_guarded: bool

    def usual_and_named(self) -> tuple[str, dict[str, str]]:
        """The commonest activations, and the layers that need a rule of their own."""
        usual, excluded = Counter(self.modes.values()).most_common(1)[0][0], {*self.excluded}
        return usual, {n: mode for n, mode in self.modes.items() if mode != usual or n in excluded}


def _gpt_oss_config(contents: Contents) -> dict[str, Any]:
    excluded = [name for name in contents.excluded if not name.endswith(".*")]
    return {"quant_method": "mxfp4", "modules_to_not_convert": excluded}


def _quark_config(contents: Contents) -> dict[str, Any]:
    def layer(activations: str) -> dict[str, Any]:
        inputs = {"fp8": _QUARK_FP8, "mxfp4": _QUARK_MXFP4}.get(activations)
        weight = _QUARK_MXFP4 | {"is_dynamic": False}
        empty = dict.fromkeys(("bias", "output_tensors", "target_device"))
        return {"weight": weight, "input_tensors": inputs, **empty}

    usual, named = contents.usual_and_named()
    return {
        "quant_method": "quark",
        "quant_mode": "eager_mode",
        "version": "0.13",
        "global_quant_config": layer(usual),
        "layer_quant_config": {name: layer(mode) for name, mode in named.items()},
        "layer_type_quant_config": {},
        "exclude": contents.excluded,
        "algo_config": None,
        "softmax_quant_spec": None,
        "kv_cache_quant_config": {},
        "export": {
            "kv_cache_group": [],
            "min_kv_scale": 0.0,
            "pack_method": "reorder",
            "weight_format": "real_quantized",
            "weight_merge_groups": None,
            **({_GUARD: None} if contents.is_guarded else {}),
        },
    }


def _tensors_config(contents: Contents) -> dict[str, Any]:
    def target(name: str) -> str:
        return f"re:{escape(name[:-1])}.*" if name.endswith(".*") else name

    usual, named = contents.usual_and_named()
    targets, layout = {usual: ["Linear"]}, "mxfp4-pack-quantized"
    for name, mode in named.items():
        targets.setdefault(mode, []).append(target(name))
    groups = {
        f"group_{index}": {
            "targets": names,
            "weights": _TENSORS_MXFP4 | {"dynamic": False},
            "input_activations": {"fp8": _TENSORS_FP8, "mxfp4": _TENSORS_MXFP4}.get(mode),
            "output_activations": None,
            "format": layout,
        }
        for index, (mode, names) in enumerate(targets.items())
    }
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [*map(target, contents.excluded)],
        "kv_cache_scheme": None,
        **({"quantization_config": {"config_groups": {_GUARD: []}}} if contents.is_guarded else {}),
    }


WRITERS = {
    "gpt-oss": _gpt_oss_config,
    "quark": _quark_config,
    "compressed-tensors": _tensors_config,
}
