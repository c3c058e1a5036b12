"""Our quantizer for transformers, through which it loads and saves models with MXFP4 layers."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from mxfp4_mm.errors import InputError, UnsupportedError
from mxfp4_mm.experts import MXFP4Experts
from mxfp4_mm.format import BLOCK
from mxfp4_mm.layer import MXFP4Linear, linear_fault
from mxfp4_mm.models.headers import stored_tensors
from mxfp4_mm.models.readers import weight_reader
from mxfp4_mm.models.schemes import gpt_oss_config, quark_config, read_scheme
from mxfp4_mm.models.stack_files import is_ours, prepare_stacks, saving_conversions
from mxfp4_mm.models.stacks import has_stacked_experts, layout_fault

METHOD = "mxfp4_mm"  # only ever in memory: a saved config names an existing format


@register_quantization_config(METHOD)
class LoadingConfig(QuantizationConfigMixin):
    """A checkpoint's own config, under a name that sends transformers to our quantizer."""

    def __init__(self, stored: Any = None, activations: str | None = None, **others: Any) -> None:
        self.quant_method, self.stored, self.activations = METHOD, stored, activations


def _is_beyond_quark(layer: MXFP4Linear) -> bool:
    return layer.replaces_conv1d or layer.in_features % BLOCK != 0


def _routers(modules: dict[str, nn.Module], stacks: list[str]) -> list[str]:
    """The modules of floats beside stacked experts, some of which Quark makes linear layers of."""
    parents = {name.rpartition(".")[0] for name in stacks}
    return [
        name
        for name, module in modules.items()
        if name.rpartition(".")[0] in parents
        and not isinstance(module, MXFP4Linear)
        and getattr(getattr(module, "weight", None), "ndim", 0) == 2
    ]


def describe_in_config(model: Any) -> list[str]:
    """Bring the config, and the steps of saving, up to date with the layers.

    Returns the layers that are saved as floats.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    ours = {name: layer for name, layer in modules.items() if isinstance(layer, MXFP4Linear)}
    as_floats = [name for name, layer in ours.items() if _is_beyond_quark(layer)]
    excluded = [name for name, layer in modules.items() if isinstance(layer, nn.Linear)]
    modes = {name: layer.activations for name, layer in ours.items()}
    if stacks := {n: m.activations for n, m in modules.items() if isinstance(m, MXFP4Experts)}:
        left = [n for n, m in modules.items() if has_stacked_experts(n, m) and not layout_fault(m)]
        excluded += [name for name in _routers(modules, [*stacks, *left]) if name not in excluded]
        if model.config.model_type == "gpt_oss" and not ours and {*stacks.values()} == {"bf16"}:
            model.config.quantization_config = gpt_oss_config([*excluded, *left])
            model._weight_conversions = saving_conversions(model, stacks, as_blocks=True)
            return []
        model._weight_conversions = saving_conversions(model, [*stacks, *left], as_blocks=False)
        modes |= {f"{name}.*": mode for name, mode in stacks.items()}
        excluded += [f"{name}.*" for name in left]
    if modes:
        model.config.quantization_config = quark_config(modes, as_floats, excluded)
    return as_floats


@register_quantizer(METHOD)
class Mxfp4Quantizer(HfQuantizer):
    requires_calibration = True  # which tells transformers that it quantizes nothing while loading
    _stack_steps: Sequence[Any] = ()

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        config = self.quantization_config
        scheme = read_scheme(config.stored, config.activations)
        stored = stored_tensors(model, options.get("checkpoint_files") or ())
        for name, layer in list(model.named_modules()):
            if not isinstance(layer, nn.Linear) or not (activations := scheme(name, layer)):
                continue
            if reader := weight_reader(model, name):
                raise UnsupportedError(
                    f"cannot run this checkpoint: {name} is MXFP4, but {reader} reads its weight"
                )
            if type(layer).forward is not nn.Linear.forward and not _acts_plainly(layer):
                raise UnsupportedError(
                    f"cannot run this checkpoint: {name} is MXFP4, but {type(layer).__name__} "
                    "is more than a linear layer"
                )
            scales = stored.get(f"{name}.weight_scale")
            for each in (stored.get(f"{name}.weight"), scales) if scales else ():
                if each and not each.is_bytes:  # which transformers 5.17 would cast without a word
                    raise InputError(f"the checkpoint is damaged: {each.key} should be bytes")
            sizes = layer.in_features, layer.out_features, layer.bias is not None
            new = MXFP4Linear(*sizes, "meta", layer.weight.dtype, activations=activations)
            model.set_submodule(name, new)
        self._stack_steps = prepare_stacks(model, stored, scheme)
        # transformers 5.17 checks no shape once there is a quantizer.
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}

    def get_new_dtype(self, converter: Any, tensor: Any, dtype: Any) -> Any:
        """Codes and scales that are not bytes must reach our check as they are, and not be cast."""
        return None if dtype is torch.uint8 else super().get_new_dtype(converter, tensor, dtype)

    def get_weight_conversions(self) -> list[Any]:
        return [WeightRenaming(r"weight_packed$", "weight")]

    def update_weight_conversions(self, conversions: list[Any], *model: Any) -> list[Any]:
        """Ours come first, since the model's own would take the experts' scales for weights."""
        ours, self._stack_steps = self._stack_steps, []
        return [*ours, *super().update_weight_conversions(conversions, *model)]

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> None:
        # Saving reverses each renaming, and ours are not part of the format that we write.
        renamings = getattr(model, "_weight_conversions", None) or []
        model._weight_conversions = [
            r for r in renamings if "weight_packed" not in str(r.source_patterns) and not is_ours(r)
        ]
        for layer in model.modules():
            if isinstance(layer, MXFP4Linear | MXFP4Experts):
                layer.requires_grad_(False)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        if not (as_floats := describe_in_config(model)):
            return None, {}
        state = model.state_dict()
        for name in as_floats:
            layer = model.get_submodule(name)
            values = layer.mxfp4_weight.dequantize().to("cpu", model.dtype)
            state[f"{name}.weight"] = (values.T if layer.replaces_conv1d else values).contiguous()
            del state[f"{name}.weight_scale"]
        return state, {}

    def is_serializable(self, *arguments: Any, **options: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True  # with adapters

    @property
    def is_compileable(self) -> bool:
        return True


def _acts_plainly(layer: nn.Linear) -> bool:
    """Try a subclass's forward on a small weight, since its own is not loaded yet."""
    with torch.device("cpu"):
        trial = copy.copy(layer)
        trial._parameters = dict(nn.Linear(BLOCK, BLOCK, layer.bias is not None)._parameters)
        trial.in_features = trial.out_features = BLOCK
        return linear_fault(trial) is None


def make_savable(model: Any) -> None:
    """Make `save_pretrained` write a format that holds whatever layers the model has by then."""
    if not isinstance(other := getattr(model, "hf_quantizer", None), Mxfp4Quantizer | None):
        raise InputError(f"model: it is quantized already, by {type(other).__name__}")
    model.hf_quantizer = other or Mxfp4Quantizer(LoadingConfig())
