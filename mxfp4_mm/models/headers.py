"""What a checkpoint's files say of their tensors, before any tensor is read."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from safetensors import safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming


class Stored(NamedTuple):
    key: str  # as the checkpoint has it
    shape: list[int]
    is_bytes: bool


def stored_tensors(model: Any, files: Iterable[str]) -> dict[str, Stored]:
    """By the names that the model's own modules give them. Only safetensors files have headers."""
    renamings = [c for c in get_model_conversion_mapping(model) if isinstance(c, WeightRenaming)]
    prefix, children, found = f"{model.base_model_prefix}.", dict(model.named_children()), {}
    for path in (path for path in files if str(path).endswith(".safetensors")):
        with safe_open(path, "pt") as file:
            for key in list(file.keys()):
                name, tensor = re.sub("weight_packed$", "weight", key), file.get_slice(key)
                for renaming in renamings:
                    name = renaming.rename_source_key(name)[0]
                if name.partition(".")[0] not in children:  # one of the two has no head
                    name = name.removeprefix(prefix) if name.startswith(prefix) else prefix + name
                found[name] = Stored(key, tensor.get_shape(), tensor.get_dtype() == "U8")
    return found
