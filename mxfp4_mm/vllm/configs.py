"""Which layers we take, and with which activations.

vLLM matches a layer to its entry in the checkpoint's config, but the entry is read here. vLLM's own
reading gives MXFP4 activations to a weight-only checkpoint, and refuses Quark's FP8 ones.
"""

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.compressed_tensors import utils as tensors_utils
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.compressed_tensors.transform.linear import (
    get_linear_transform_schemes,
)
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.model_executor.layers.quantization.quark import utils as quark_utils
from vllm.model_executor.layers.quantization.quark.quark import QuarkConfig

from mxfp4_mm import UnsupportedError, checkpoint_activations
from mxfp4_mm.vllm.experts import MXFP4ExpertsMethod
from mxfp4_mm.vllm.linear import MXFP4LinearMethod
from mxfp4_mm.vllm.logs import log_layer
from mxfp4_mm.vllm.options import activations_under_options
from mxfp4_mm.vllm.versions import explaining_moved_names

_ROTATED = "it is rotated at run time"


class _OursFirst:
    """Goes before one of vLLM's configs among a class's bases."""

    codes_name = "weight"  # in the checkpoint

    def activations_of(self, layer: Any, prefix: str) -> str | None:
        """What the checkpoint asks for, or None for a layer whose weights are not MXFP4."""
        raise NotImplementedError

    def _our_method(self, layer: Any, prefix: str) -> Any:
        """Raises an `UnsupportedError` that says why a layer is not for us."""
        if not (asked := self.activations_of(layer, prefix)):
            raise UnsupportedError("its weights are not MXFP4")
        if isinstance(layer, LinearBase):
            return MXFP4LinearMethod(self.codes_name, activations_under_options("linear", asked))
        return MXFP4ExpertsMethod(layer, self.codes_name, activations_under_options("moe", asked))

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, LinearBase | RoutedExperts):
            with explaining_moved_names():
                try:
                    method = self._our_method(layer, prefix)
                except UnsupportedError as reason:
                    log_layer(prefix, f"is left to vLLM: {reason}")
                else:
                    log_layer(prefix, f"runs on mxfp4-mm with {method.activations} activations")
                    return method
        return super().get_quant_method(layer, prefix)  # type: ignore[misc]


class MXFP4QuarkConfig(_OursFirst, QuarkConfig):
    def activations_of(self, layer: Any, prefix: str) -> str | None:
        is_stack, excluded = isinstance(layer, RoutedExperts), self.quant_config.get("exclude")
        if quark_utils.should_ignore_layer(
            prefix, excluded or (), self.packed_modules_mapping, check_children=is_stack
        ):
            return None
        if self._input_rotation_size(prefix):
            raise UnsupportedError(_ROTATED)
        entry = self._find_matched_config(prefix, type(layer))
        if is_stack:  # vLLM overlooks a pattern such as "*.experts.*"
            first = f"{prefix}.0.{layer.ckpt_down_proj_name}"
            entry = self.get_layer_quant_config_from_name(first) or entry
        return checkpoint_activations(entry)


def _name_packed_codes_for_gpt_oss() -> None:
    """Its loader can load compressed-tensors' codes, but skips them, since it lacks their names."""
    from vllm.model_executor.models.gpt_oss import GptOssForCausalLM

    suffixes = GptOssForCausalLM.hf_to_vllm_mapper.orig_to_new_suffix
    for projection, stack in (("gate_up_proj", "w13"), ("down_proj", "w2")):
        suffixes.setdefault(f".{projection}.weight_packed", f".{stack}_weight_packed")


class MXFP4TensorsConfig(_OursFirst, CompressedTensorsConfig):
    codes_name = "weight_packed"

    def _asked(self, layer: Any, name: str) -> str | None:
        entry = self.get_scheme_dict(layer, name) or {}  # which holds pydantic's models
        return checkpoint_activations(
            {k: v.model_dump() if hasattr(v, "model_dump") else v for k, v in entry.items()}
        )

    def activations_of(self, layer: Any, prefix: str) -> str | None:
        if isinstance(layer, LinearBase):
            fused, asked = self.packed_modules_mapping, self._asked(layer, prefix)
            if asked and any(
                get_linear_transform_schemes(layer, prefix, self.transform_config, fused)
            ):
                raise UnsupportedError(_ROTATED)
            return asked
        if get_current_vllm_config().model_config.hf_config.model_type == "gpt_oss":
            _name_packed_codes_for_gpt_oss()
        self._add_fused_moe_to_target_scheme_map()
        parts = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
        names = [f"{prefix}.0.{part}" for part in parts if part]
        if any(tensors_utils.should_ignore_layer(name, self.ignore) for name in names):
            return None
        found = {self._asked(layer, name) for name in names}
        if found == {None}:  # the config may name whole stacks
            found = {self._asked(layer, f"{prefix}.{part}") for part in ("gate_up_proj", parts[2])}
        if len(found) > 1:
            raise UnsupportedError("its projections are not quantized alike")
        return found.pop()


class MXFP4GptOssConfig(_OursFirst, GptOssMxfp4Config):
    def activations_of(self, layer: Any, prefix: str) -> str | None:
        return "bf16" if isinstance(layer, RoutedExperts) else None


CONFIGS = {
    "quark": MXFP4QuarkConfig,
    "compressed-tensors": MXFP4TensorsConfig,
    "gpt_oss_mxfp4": MXFP4GptOssConfig,
}
