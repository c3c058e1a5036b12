"""The `quantization_config` that a model's config has in memory."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from mxfp4_mm.models.loading import METHOD


@register_quantization_config(METHOD)
class LoadingConfig(QuantizationConfigMixin, Mapping):
    """A checkpoint's own config, which it reads and saves as, but that leads to our quantizer.

    It is no dict, since other libraries would give that to the parser of the format's own library.
    """

    format: str | None = None  # for saving again
    is_strict = False  # whether a head that the files lack is a fault too
    key_mapping = None

    def __init__(self, stored: Any = None, activations: str | None = None, **others: Any) -> None:
        self.quant_method, self.stored, self.activations = METHOD, stored, activations
        self.__dict__ |= others

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(dict(self))

    def __getitem__(self, key: str) -> Any:
        return (self.stored or {})[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored or ())

    def __len__(self) -> int:
        return len(self.stored or ())

    __eq__ = Mapping.__eq__


def stored_config(config: Any) -> dict[str, Any] | None:
    """The `quantization_config` of a model's config, wherever it keeps that."""
    for holder in (config, config.get_text_config(decoder=True)):
        for key in ("quantization_config", "compression_config"):
            if isinstance(stored := getattr(holder, key, None), Mapping):
                experts = getattr(holder, "expert_dtype", None)  # DeepSeek-V4 has it outside
                return {"expert_dtype": experts, **stored} if experts else {**stored}
    return None


def set_config(config: Any, new: Any) -> None:
    for holder in (config, config.get_text_config(decoder=True)):
        for key in ("quantization_config", "compression_config"):
            vars(holder).pop(key, None)
    if new is not None:
        config.quantization_config = new
