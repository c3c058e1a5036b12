"""A layer's names. transformers renames and fuses what the files hold, and configs use either."""

import copy
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    revert_weight_conversion,
)


class Route(NamedTuple):
    """Where a key goes. A converter joins it with others, or splits it."""

    renamed: str
    targets: list[str]
    converter: Any = None
    pattern: str | None = None


def owner(key: str) -> str:
    return key.rpartition(".")[0]


def among(model: Any, name: str, known: Container[str]) -> str:
    """The files may be those of the model with a head, or of the one without."""
    prefix = f"{model.base_model_prefix}."
    return next((n for n in (name, name.removeprefix(prefix), prefix + name) if n in known), name)


def _renamed(conversions: Sequence[Any], key: str) -> str:
    for each in conversions:
        if isinstance(each, WeightRenaming):
            key = each.rename_source_key(key)[0]
    return key


def _converted(conversions: Sequence[Any], key: str) -> Route:
    for each in conversions:
        if isinstance(each, WeightConverter) and (match := each.rename_source_key(key))[1]:
            targets = [match[0].replace(each.target_patterns[0], t) for t in each.target_patterns]
            return Route(key, targets, each, match[1])
    return Route(key, [key])


def route(model: Any, conversions: Sequence[Any], key: str, keys: Container[str]) -> Route:
    """From the files to the model, whose state_dict has these `keys`."""
    found = _converted(conversions, _renamed(conversions, key))
    found = found._replace(targets=[among(model, target, keys) for target in found.targets])
    return Route(key, [key]) if found.targets[0] not in keys and key in keys else found


def routes_back(conversions: Sequence[Any], names: Iterable[str]) -> dict[str, Route]:
    """From the weights of the modules with these names to the files."""
    back = [each.reverse_transform() for each in reversed(conversions)]
    found = {name: _converted(back, f"{name}.weight") for name in names}
    return {n: r._replace(targets=[_renamed(back, t) for t in r.targets]) for n, r in found.items()}


def usual_conversions(model: Any) -> list[Any]:
    """Those between this model and its published files."""
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    return [each for each in conversions if not isinstance(each, PrefixChange)]


def as_in_files(model: Any, conversions: list[Any], tensors: Mapping[str, Tensor]) -> dict:
    shell = copy.copy(model)
    shell._weight_conversions = conversions
    return revert_weight_conversion(shell, tensors)
