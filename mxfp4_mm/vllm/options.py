"""What vLLM's own options, and its device, mean for a layer that we could take."""

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.config.quantization import QUANT_KEY_NAMES, quant_key_name, user_activation_override
from vllm.model_executor.layers.quantization.online.requantization import is_requantization_source
from vllm.platforms import current_platform

from mxfp4_mm import UnsupportedError, target_of

_ACTIVATIONS = {
    None: "bf16",
    QUANT_KEY_NAMES["fp8_per_token"]: "fp8",
    QUANT_KEY_NAMES["mxfp4"]: "mxfp4",
}


def activations_under_options(kind: str, activations: str) -> str:
    """The user's activations for a "linear" or a "moe" layer, or else the checkpoint's.

    Raises an `UnsupportedError` if the layer needs a kernel of vLLM's.
    """
    config = get_current_vllm_config()
    target = target_of(torch.device(current_platform.device_type))
    if target.kind == "unsupported":
        raise UnsupportedError(f"mxfp4-mm has no kernel for the {target.name}")
    backend = getattr(config.kernel_config, f"{kind}_backend")
    if kind == "linear":
        backend = (config.kernel_config.linear_backend_per_quant or {}).get("mxfp4", backend)
    if backend != "auto":
        raise UnsupportedError(f"--{kind}-backend names {backend}")
    if envs.VLLM_BATCH_INVARIANT:
        raise UnsupportedError("VLLM_BATCH_INVARIANT is set, and our kernels depend on the batch")
    if is_requantization_source():
        raise UnsupportedError("it is quantized again while it loads")
    key, is_overridden = user_activation_override(kind, config)
    if key not in _ACTIVATIONS:
        raise UnsupportedError(f"--quantization-config asks for {quant_key_name(key)} activations")
    return _ACTIVATIONS[key] if is_overridden else activations
