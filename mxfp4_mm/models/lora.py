"""Importing this lets peft put LoRA on MXFP4 layers, and has it refuse what would be wrong."""

import warnings
from typing import Any

from peft import PeftType
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTuner, _maybe_include_all_linear_layers
from torch import nn

from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.experts import MXFP4Experts
from mxfp4_mm.layer import MXFP4Linear
from mxfp4_mm.models.conversion import mxfp4_layers, some
from mxfp4_mm.models.hooks import wraps

_VARIANTS_THAT_READ_WEIGHTS = "use_dora", "kasa_config"
_PLAIN_STARTS = True, False, "gaussian", "orthogonal", "eva"


def _needs_floats(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} needs float weights, and not MXFP4: call dequantize() first")


class MXFP4LoraLinear(lora.Linear):
    """peft's own layer, which can be merged once the model is dequantized."""

    def update_layer(
        self, adapter_name: str, r: int, lora_alpha: int, config: Any, **more: Any
    ) -> None:
        if isinstance(layer := self.get_base_layer(), MXFP4Linear):
            self.fan_in_fan_out = layer.replaces_conv1d
            for name in _VARIANTS_THAT_READ_WEIGHTS:
                if getattr(config, name, None):
                    raise _needs_floats(name)
            if config.init_lora_weights not in _PLAIN_STARTS:
                raise _needs_floats(f"init_lora_weights={config.init_lora_weights!r}")
        super().update_layer(adapter_name, r, lora_alpha, config, **more)

    def merge(self, *arguments: Any, **options: Any) -> None:
        if isinstance(self.get_base_layer(), MXFP4Linear):
            raise _needs_floats("merging an adapter")
        super().merge(*arguments, **options)


class _AsLinear(MXFP4Linear, nn.Linear):  # type: ignore[misc]
    """A layer's class while peft looks for its targets, which it knows by `nn.Linear`."""


def _change_class(model: nn.Module, old: type, new: type) -> None:
    for layer in model.modules():
        if type(layer) is old:
            layer.__class__ = new


@wraps(lora.ParamWrapper, "__init__")
def _adapt_parameter(own: Any, wrapper: Any, layer: Any, *arguments: Any, **options: Any) -> None:
    if isinstance(layer, MXFP4Experts | MXFP4Linear):
        raise _needs_floats("an adapter on stacked experts, or on a parameter,")
    own(wrapper, layer, *arguments, **options)


@wraps(BaseTuner, "inject_adapter")
def _inject(own: Any, tuner: Any, model: Any, adapter_name: str, *more: Any, **options: Any) -> Any:
    config, layers = tuner.peft_config[adapter_name], mxfp4_layers(model)
    is_all = str(getattr(config, "target_modules", None)).lower() == "all-linear"
    if layers and is_all and config.peft_type != PeftType.LORA:
        raise _needs_floats(config.peft_type.value)
    if not layers or config.peft_type != PeftType.LORA:
        return own(tuner, model, adapter_name, *more, **options)
    if MXFP4Linear not in (config._custom_modules or ()):
        config._register_custom_module({MXFP4Linear: MXFP4LoraLinear})
    try:
        _change_class(model, MXFP4Linear, _AsLinear)
        if is_all and (stacks := [n for n, m in layers.items() if isinstance(m, MXFP4Experts)]):
            warnings.warn(f"MXFP4 experts get no adapter ({some(stacks)}).", stacklevel=1)
            _maybe_include_all_linear_layers(config, model)  # before peft would add the experts
        return own(tuner, model, adapter_name, *more, **options)
    finally:
        _change_class(model, _AsLinear, MXFP4Linear)
