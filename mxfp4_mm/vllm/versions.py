"""The versions of vLLM that the plug-in was tested with, and what happens on another."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pkgutil import resolve_name

from mxfp4_mm import UnsupportedError
from mxfp4_mm.vllm.logs import LOGGER

TESTED_VERSIONS = ("0.36.0",)
_TESTED = " and ".join(TESTED_VERSIONS)
# What we override or set. If one of these moved, nothing would raise, and a model could be wrong.
_OVERRIDDEN = (
    "quantization.base_config:QuantizationConfig.get_quant_method",
    "quantization.base_config:QuantizeMethodBase.process_weights_after_loading",
    "fused_moe:FusedMoEMethodBase.maybe_roundup_sizes",
    "fused_moe:FusedMoEMethodBase.topk_indices_dtype",
    "fused_moe:FusedMoEConfig.tp_shard_with_padding",
)


@contextmanager
def explaining_moved_names() -> Iterator[None]:
    """Goes around each use of vLLM's private names while an engine starts."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        if _is_tested():
            raise
        raise UnsupportedError(
            f"the mxfp4-mm plug-in was tested with vLLM {_TESTED}, and a name that it needs has "
            f"moved in vLLM {version('vllm')}: {error}. Install a tested version, or unset "
            "VLLM_MXFP4_MM"
        ) from error


def _is_tested() -> bool:
    return version("vllm").partition("+")[0] in TESTED_VERSIONS


def check_version() -> None:
    for name in _OVERRIDDEN:
        resolve_name(f"vllm.model_executor.layers.{name}")
    if not _is_tested():
        LOGGER.warning("mxfp4-mm was tested with vLLM %s, and this is %s", _TESTED, version("vllm"))
