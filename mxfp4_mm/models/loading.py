"""The three ways to have transformers load a model with MXFP4 layers."""

import copy
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from mxfp4_mm.errors import InputError
from mxfp4_mm.models.conversion import Skip, require_options, require_transformers_5
from mxfp4_mm.support.files import read_json

_HUB_OPTIONS = (
    *("cache_dir", "force_download", "local_files_only", "proxies"),
    *("revision", "subfolder", "token", "trust_remote_code"),
)

METHOD = "mxfp4_mm"  # only ever in memory: a saved config names an existing format


@dataclass
class MXFP4Config:
    """Pass it as `quantization_config`, and only one layer at a time is ever held as floats.

    The arguments are those of `convert`. For a checkpoint that is MXFP4 already, `activations`
    takes the place of the checkpoint's own.
    """

    activations: str = "bf16"
    skip: Skip = None
    format: str | None = None
    quant_method: ClassVar[str] = METHOD

    def __post_init__(self) -> None:
        require_options(self.activations, self.format)
        require_transformers_5("MXFP4Config")
        if isinstance(self.skip, Iterable) and not isinstance(self.skip, str):
            self.skip = [*self.skip]
        from mxfp4_mm.models import quantizer  # noqa: F401  (which registers it)

    def to_dict(self) -> dict[str, Any]:
        skip = repr(self.skip) if callable(self.skip) else self.skip
        return {"quant_method": METHOD, **vars(self), "skip": skip}


def register_quantizer() -> None:
    """Have transformers' own loaders open MXFP4 folders with our layers, and peft adapt those.

    Other folders load as before. It holds for the whole process, and a second call does nothing.
    """
    require_transformers_5("register_quantizer")
    from mxfp4_mm.models import hooks, quantizer  # noqa: F401  (which registers it)

    hooks.take_every_mxfp4_folder()
    if find_spec("peft"):
        from mxfp4_mm.models import lora  # noqa: F401  (which wraps peft)


def read_config(source: str, options: dict[str, Any]) -> Any:
    """Takes those of `from_pretrained`'s options that are settings of the config."""
    import transformers

    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    try:
        config = copy.deepcopy(options.pop("config", None))
        config = config or transformers.AutoConfig.from_pretrained(source, **hub)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"cannot read the config of {source}: {error!r}") from error
    for key in [key for key in options if key in vars(config) and key != "dtype"]:
        setattr(config, key, options.pop(key))
    return config


def _require_sound_index(folder: Path) -> None:
    path = folder / "model.safetensors.index.json"
    if path.is_file() and not (folder / "model.safetensors").exists():
        index = read_json(path, "index")
        if not (isinstance(index, dict) and index.get("weight_map") and "metadata" in index):
            raise InputError(
                f"the index {path} is empty or damaged: it needs a weight_map and metadata"
            )


def open_model(source: str, config: Any, **options: Any) -> Any:
    """`from_pretrained` of the class that the checkpoint was saved from."""
    import transformers
    from safetensors import SafetensorError

    kinds = (getattr(transformers, name, None) for name in config.architectures or ())
    is_remote = options.get("trust_remote_code") and getattr(config, "auto_map", None)
    kind = (not is_remote and next(filter(None, kinds), None)) or transformers.AutoModelForCausalLM
    if not options.get("variant"):
        _require_sound_index(Path(source, options.get("subfolder") or ""))
    try:
        return kind.from_pretrained(source, config=config, **options)
    except (OSError, SafetensorError, json.JSONDecodeError) as error:
        raise InputError(f"the checkpoint {source} is damaged or incomplete: {error}") from error


def load_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    activations: str | None = None,
    format: str | None = None,
    **kwargs: Any,
) -> Any:
    """Load a checkpoint that has MXFP4 weights, without ever holding those as floats.

    Args:
        activations: "bf16", "fp16", "fp8" or "mxfp4". None takes the checkpoint's own format.
        format: what `save_pretrained` then writes, as for `convert`.
        kwargs: for transformers' `from_pretrained`, such as `device_map` and `dtype`.
    """
    require_transformers_5("load_pretrained")
    from mxfp4_mm.models.loading_config import LoadingConfig, stored_config
    from mxfp4_mm.models.quantizer import refuse_sharding

    require_options(activations or "bf16", format)
    refuse_sharding(kwargs.get("distributed_config") or {"tp_size": kwargs.get("tp_size")})
    config = read_config(source := os.fspath(name_or_folder), kwargs)
    if config.model_type == "deepseek_v4":  # whose first configs leave it unsaid
        config.expert_dtype = getattr(config, "expert_dtype", "fp4")
    if stored_config(config) is None:
        raise InputError(
            f"{source} has no quantization_config, so it is not an MXFP4 checkpoint; "
            "load it with transformers, and pass quantization_config=mxfp4_mm.MXFP4Config()"
        )
    settings = {"format": format or "quark", "key_mapping": kwargs.get("key_mapping")}
    asked = LoadingConfig(None, activations, is_strict=True, **settings)
    kwargs |= {"quantization_config": asked, "ignore_mismatched_sizes": False}
    return open_model(source, config, **kwargs)
