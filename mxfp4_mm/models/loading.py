"""`load_pretrained`: a transformers model from an MXFP4 checkpoint, never held in 16 bits."""

import copy
import json
import os
import re
from typing import Any

import torch

from mxfp4_mm.errors import InputError, Mxfp4Error, UnsupportedError
from mxfp4_mm.experts import MXFP4Experts
from mxfp4_mm.format import NAN_SCALE
from mxfp4_mm.layer import MXFP4Linear
from mxfp4_mm.models.conversion import (
    float_matrix,
    has_transformers_5,
    quantized_linear,
    replace_layer,
    stacked_experts,
)
from mxfp4_mm.models.schemes import exact_float_layers, read_scheme
from mxfp4_mm.problem import require_activations
from mxfp4_mm.weight import check_weight

_HUB_OPTIONS = (
    *("cache_dir", "force_download", "local_files_only", "proxies"),
    *("revision", "subfolder", "token", "trust_remote_code"),
)
_QUANTIZATION_KEY = re.compile(
    r"weight_(packed|scale|global|zero|g_idx)|_proj_(blocks|scales?)$|_quantizer|rotation|transform"
)


def _some(names: Any) -> str:
    first, *others = sorted(map(str, names))
    return first + f" and {len(others)} more" * bool(others)


def _require_whole(model: Any, info: dict[str, Any], source: str) -> None:
    """transformers would fill what is missing with random numbers, and only log it."""
    unused = [
        key for key in info["unexpected_keys"] if _QUANTIZATION_KEY.search(key.split(".")[-1])
    ]
    wrong = [each if isinstance(each, str) else each[0] for each in info["mismatched_keys"]]
    shapes = vars(model.hf_quantizer).pop("shapes")
    wrong += [key for key, t in model.state_dict().items() if t.shape != shapes.get(key, t.shape)]
    if stacked_experts(model) and (packed := [key for key in unused if "expert" in key]):
        raise UnsupportedError(
            f"cannot run {source}: its experts have an unknown layout, with {_some(packed)}"
        )
    for names, fault in (
        (info["missing_keys"], "is incomplete: it lacks {}"),
        ({*wrong}, "is damaged: {} has a shape that its config does not allow"),
        (unused, "holds {}, which its config does not account for"),
    ):
        if names:
            raise InputError(f"the checkpoint {source} {fault.format(_some(names))}")
    for name, layer in model.named_modules():
        if isinstance(layer, MXFP4Linear):
            try:
                check_weight(layer.weight, layer.weight_scale, layer.in_features)
            except InputError as error:
                raise InputError(f"the checkpoint {source} is damaged: {name}, {error}") from error
        if isinstance(layer, MXFP4Linear | MXFP4Experts):
            scales = (tensor for own, tensor in layer.named_parameters() if "_scale" in own)
            if any(not each.is_meta and (each == NAN_SCALE).any() for each in scales):
                raise InputError(f"the checkpoint {source} is damaged: {name} has NaN scales")


def _pack_exact_floats(model: Any, modes: dict[str, str | None], source: str) -> None:
    """Layers that the format cannot hold were saved as floats, which round back unchanged."""
    modules = dict(model.named_modules())
    for name, activations in modes.items():
        if activations and name in modules:
            values = float_matrix(layer := modules.pop(name))
            if values.is_meta:
                raise UnsupportedError(
                    f"cannot offload {name} of {source}, which is saved as floats"
                )
            new = quantized_linear(layer, activations)
            if torch.equal(new.mxfp4_weight.dequantize(), values.float()):
                replace_layer(model, name, new)


def _read_config(source: str, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    import transformers

    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    config = copy.deepcopy(options.pop("config", None)) or transformers.AutoConfig.from_pretrained(
        source, **hub
    )
    for key in [key for key in options if key in vars(config) and key != "dtype"]:
        setattr(config, key, options.pop(key))
    holders = (config, config.get_text_config(decoder=True))
    stored = next(
        filter(None, (getattr(each, "quantization_config", None) for each in holders)), None
    )
    if not isinstance(stored, dict):
        raise InputError(
            f"{source} has no quantization_config, so it is not an MXFP4 checkpoint; "
            "load it with transformers, and call mxfp4_mm.convert"
        )
    return config, stored


def load_pretrained(
    name_or_folder: str | os.PathLike[str], *, activations: str | None = None, **kwargs: Any
) -> Any:
    """Load gpt-oss, or what Quark, compressed-tensors or our own `save_pretrained` wrote.

    Args:
        activations: "bf16", "fp8" or "mxfp4". None takes the checkpoint's own format.
        kwargs: for transformers' `from_pretrained`, such as `device_map` and `dtype`.
    """
    if not has_transformers_5():
        raise UnsupportedError("load_pretrained needs transformers 5: the `models` extra has it")
    import transformers
    from safetensors import SafetensorError

    from mxfp4_mm.models.quantizer import METHOD, describe_in_config

    source, activations = (
        os.fspath(name_or_folder),
        activations and require_activations(activations),
    )
    wants_info = kwargs.pop("output_loading_info", False)
    try:
        config, stored = _read_config(source, kwargs)
        read_scheme(stored, activations)  # so that a refusal comes before any download
        as_floats = exact_float_layers(stored, activations)
    except Mxfp4Error:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"cannot read the config of {source}: {error!r}") from error

    config.quantization_config = {
        "quant_method": METHOD,
        "stored": stored,
        "activations": activations,
    }
    kinds = (getattr(transformers, name, None) for name in config.architectures or ())
    is_remote = kwargs.get("trust_remote_code") and getattr(config, "auto_map", None)
    kind = (not is_remote and next(filter(None, kinds), None)) or transformers.AutoModelForCausalLM
    # A wrong shape then reaches our own check, which names it.
    kwargs |= {"config": config, "output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        model, info = kind.from_pretrained(source, **kwargs)
    except (OSError, SafetensorError, json.JSONDecodeError) as error:
        raise InputError(f"the checkpoint {source} is damaged or incomplete: {error}") from error
    _require_whole(model, info, source)
    _pack_exact_floats(model, as_floats, source)
    del model.config.quantization_config
    describe_in_config(model)
    return (model, info) if wants_info else model
