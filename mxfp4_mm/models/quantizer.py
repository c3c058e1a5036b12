"""Our quantizer for transformers, through which it loads models with MXFP4 layers."""

import dataclasses
import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantizer

import mxfp4_mm.models.hooks  # noqa: F401  (whatever model has this quantizer needs them)
from mxfp4_mm.errors import InputError, UnsupportedError
from mxfp4_mm.models.conversion import Conversion, convert, mxfp4_layers, size_of, some
from mxfp4_mm.models.expansion import dequantize_layers
from mxfp4_mm.models.loading import METHOD
from mxfp4_mm.models.loading_config import LoadingConfig, set_config
from mxfp4_mm.models.planning import EXPANDED_MXFP4, Planner
from mxfp4_mm.models.reading import Reader
from mxfp4_mm.models.saving import Layout
from mxfp4_mm.models.stored import damaged, incomplete, unaccounted

_QUANTIZATION_KEY = re.compile(r"weight_(global|zero|g_idx)|_quantizer|rotation|transform")
_NOT_ROUNDED = "its weight is not in the files, or holds NaN or infinity"
_STAYS_FLOATS = f"a layer stays floats, since {_NOT_ROUNDED}"


def refuse_sharding(distributed: Any) -> None:
    """`distributed` is transformers' `DistributedConfig`, or None."""
    options = distributed if isinstance(distributed, dict) else getattr(distributed, "__dict__", {})
    if sizes := [f"{k}={n}" for k, n in options.items() if k.endswith("_size") and (n or 1) > 1]:
        raise UnsupportedError(
            f"cannot load MXFP4 layers with {sizes[0]}: transformers' tensor parallelism and its "
            'other sharding do not split them. Spread whole layers with device_map="auto"'
        )


def _made_up(model: Any, missing: set[str], is_strict: bool) -> list[str]:
    """transformers fills what is missing with random numbers, which only a new head may have."""
    if not is_strict and type(model).__name__ not in (model.config.architectures or ()):
        body = "" if model.base_model is model else f"{model.base_model_prefix}."
        missing = {key for key in missing if key.startswith(body) and "pooler" not in key}
    return sorted(missing)


@register_quantizer(METHOD)
class Mxfp4Quantizer(HfQuantizer):
    quantization_config: Any
    conversion: Conversion | None = None  # what an `MXFP4Config` did

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        refuse_sharding(getattr(model.config, "distributed_config", None))
        config, paths = self.quantization_config, options.get("checkpoint_files") or ()
        self.mxfp4_reader = reader = Reader(model, paths, getattr(config, "key_mapping", None))
        self.notes: dict[str, list[str]] = defaultdict(list)
        if self.pre_quantized:
            self.notes = Planner(reader, config.stored, config.activations).plan()
            return
        if packed := [w.values.key for w in reader.weights.values() if w.is_quantized]:
            raise unaccounted(f"{some(packed)} quantized")
        modules = dict(model.named_modules())
        done = convert(model, activations=config.activations, skip=config.skip, progress=False)
        reader.to_round = {name: modules[name] for name in done.converted}
        reader.to_pack, self.conversion = dict.fromkeys(done.converted, config.activations), done

    def load(self, own: Callable[..., Any], reader: Reader, config: Any) -> tuple[Any, Any]:
        """We read what is quantized or is to be, and transformers' `own` loader reads the rest."""
        reader.read(config.device_map, config.disk_offload_folder)
        model, rest = reader.model, [weight.values for weight in reader.weights.values()]
        shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        files = {"weight_map": {each.key: each.path for each in rest}}  # for offloading to them
        self.info, offloaded = own(
            model,
            {each.key: each.mapped for each in rest},
            [each.path for each in rest] or None,
            dataclasses.replace(config, sharded_metadata=files),
            [key for key in shapes if key not in reader.filled],
        )
        self.info.missing_keys -= reader.filled
        wrong = {key for key, *_ in self.info.mismatched_keys}  # transformers 5.17 lists none
        wrong |= {key for key, tensor in model.state_dict().items() if tensor.shape != shapes[key]}
        if wrong and not config.ignore_mismatched_sizes:
            raise damaged(f"{some(sorted(wrong))} has a shape that its config does not allow")
        model._weight_conversions = reader.used_conversions()
        if reader.to_pack:
            self.notes[_STAYS_FLOATS if self.conversion else EXPANDED_MXFP4] += reader.to_pack
        if done := self.conversion:
            done.left |= dict.fromkeys(reader.to_pack, _NOT_ROUNDED)
            done.converted = [name for name in done.converted if name not in done.left]
            pairs = ((empty, model.get_submodule(name)) for name, empty in reader.to_round.items())
            done.bytes_saved = sum(size_of(old) - size_of(new) for old, new in pairs)
        return self.info, {**(offloaded or {}), **reader.offloaded} or None

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> None:
        config, info = self.quantization_config, self.__dict__.pop("info")
        if missing := _made_up(model, info.missing_keys, getattr(config, "is_strict", False)):
            raise incomplete(some(missing))
        unused = [k for k in info.unexpected_keys if _QUANTIZATION_KEY.search(k.split(".")[-1])]
        if unused:
            raise unaccounted(some(sorted(unused)))
        if self.notes:
            notes = "; ".join(f"{note} ({some(names)})" for note, names in self.notes.items())
            warnings.warn(f"In {model.name_or_path}, {notes}.", stacklevel=1)
        for layer in (layers := mxfp4_layers(model)).values():
            layer.requires_grad_(False).saved_as = config.format
        self.quantization_config = LoadingConfig(Layout(model).config() if layers else None)
        set_config(model.config, self.quantization_config if layers else None)

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        dequantize_layers(model, dtype or model.dtype)
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                self.remove_quantization_config(module)
        return model

    def is_serializable(self, *arguments: Any, **options: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True  # with adapters

    @property
    def is_compileable(self) -> bool:
        return True


def attach_quantizer(model: Any) -> None:
    if not isinstance(other := getattr(model, "hf_quantizer", None), Mxfp4Quantizer | None):
        raise InputError(f"model: it is quantized already, by {type(other).__name__}")
    model.hf_quantizer = other or Mxfp4Quantizer(LoadingConfig())
