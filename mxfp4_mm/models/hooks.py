"""Importing this wraps the functions of transformers that a quantizer has no say in.

Each does as before for a model that has nothing to do with MXFP4.
"""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from safetensors import SafetensorError
from transformers import PreTrainedModel, modeling_utils
from transformers.quantizers import AutoQuantizationConfig

from mxfp4_mm.errors import InputError
from mxfp4_mm.models.conversion import FORMATS, mxfp4_layers, some, warn_of_unalike_layers
from mxfp4_mm.models.folders import draft_of
from mxfp4_mm.models.loading import METHOD
from mxfp4_mm.models.loading_config import LoadingConfig, set_config, stored_config
from mxfp4_mm.models.saving import Layout, Storing
from mxfp4_mm.models.schemes import is_mxfp4, read_scheme


def wraps(owner: Any, name: str, kind: Any = lambda function: function) -> Callable[..., None]:
    """Puts a function in the place of `owner.name`, which it gets as its first argument."""

    def replace(new: Callable[..., Any]) -> None:
        old = getattr(owner, name)
        setattr(owner, name, kind(functools.wraps(old)(lambda *a, **k: new(old, *a, **k))))

    return replace


@wraps(PreTrainedModel, "save_pretrained")
def _save(own: Callable[..., Any], model: Any, *arguments: Any, **options: Any) -> Any:
    """A quantizer is not told the folder, nor asked at all if only a part was converted."""
    layers = mxfp4_layers(model)
    if not layers and isinstance(getattr(model.config, "quantization_config", None), LoadingConfig):
        set_config(model.config, None)
    if not layers or getattr(model, "_hf_peft_config_loaded", False):  # which saves an adapter
        return own(model, *arguments, **options)
    adapted = [name for name, module in model.named_modules() if "base_layer" in module._modules]
    if adapted:
        raise InputError(f"model: {some(adapted)} has an adapter; save the PeftModel instead")
    call = inspect.signature(own).bind(model, *arguments, **options)
    layout = Layout(model, call.arguments.get("save_original_format", True))
    warn_of_unalike_layers(model)
    set_config(model.config, LoadingConfig(layout.config()))
    folder = call.arguments["save_directory"]
    conversions = getattr(model, "_weight_conversions", None)
    try:
        model._weight_conversions = [Storing(layout)]
        with draft_of(folder) as draft:
            call.arguments.update(save_directory=os.fspath(draft), save_original_format=True)
            return own(*call.args, **call.kwargs)
    except SafetensorError as error:
        raise OSError(f"cannot write {folder}, which is as it was: {error}") from error
    finally:
        model._weight_conversions = conversions


@wraps(PreTrainedModel, "_load_pretrained_model", staticmethod)
def _load(
    own: Callable[..., Any],
    model: Any,
    state_dict: Any,
    checkpoint_files: Any,
    load_config: Any,
    **more: Any,
) -> Any:
    """A quantizer cannot otherwise keep a tensor from the loader, or learn what was missing."""
    quantizer = load_config.hf_quantizer
    if quantizer and (reader := vars(quantizer).pop("mxfp4_reader", None)):
        return quantizer.load(own, reader, load_config)
    return own(model, state_dict, checkpoint_files, load_config, **more)


@wraps(modeling_utils, "get_hf_quantizer")
def _choose(own: Callable[..., Any], config: Any, asked: Any, *more: Any, **options: Any) -> Any:
    """transformers chooses by the format's name, but only some folders of a format are MXFP4."""
    stored, is_asked = stored_config(config), getattr(asked, "quant_method", None) == METHOD
    is_registered = take_every_mxfp4_folder.cache_info().currsize
    if stored is None or not (is_asked or (is_registered and is_mxfp4(stored))):
        return own(config, asked, *more, **options)
    if getattr(asked, "dequantize", False):  # which the format's own library does
        set_config(config, stored | {"dequantize": True})
        return own(config, asked, *more, **options)
    if getattr(asked, "skip", None):
        raise InputError("skip: this checkpoint is quantized already")
    read_scheme(stored)  # so that a refusal comes before any download
    ours = LoadingConfig(**{**(vars(asked) if is_asked else {}), "stored": stored})
    if not ours.format and stored["quant_method"] in FORMATS:
        ours.format = stored["quant_method"]
    set_config(config, ours)
    return own(config, None, *more, **options)


@functools.cache
def take_every_mxfp4_folder() -> None:
    """From now on, an MXFP4 folder is ours even if the caller does not ask for us."""

    @wraps(AutoQuantizationConfig, "from_dict", staticmethod)
    def _parse(own: Callable[..., Any], quantization_config_dict: Any) -> Any:
        stored = quantization_config_dict
        is_ours = is_mxfp4(stored) and not stored.get("dequantize")
        return LoadingConfig(stored) if is_ours else own(stored)
