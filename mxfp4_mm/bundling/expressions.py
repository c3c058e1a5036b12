"""Values as source text. Plain ones go through `repr`, so a user's text stays text."""

import re
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from typing import Any


class Expression(str):
    """Source text that stands for itself."""


def _changed_fields(value: Any) -> dict[str, Any]:
    """The fields of a dataclass or a named tuple that do not have their default."""
    if is_dataclass(value):
        given, defaults = (
            vars(value),
            {
                field.name: field.default
                if field.default_factory is MISSING
                else field.default_factory()
                for field in fields(value)
            },
        )
    else:
        given, defaults = value._asdict(), value._field_defaults
    defaults = defaults | {"strategy": MISSING}  # a reader looks for it, whatever it is
    return {key: item for key, item in given.items() if defaults.get(key, MISSING) != item}


def source_of(value: Any, indent: str = "") -> str:
    """An expression for `value`, which names functions and classes with their modules."""
    if isinstance(value, Expression):
        return value
    if isinstance(value, str) and re.fullmatch(r"[\w.,:-]*", value, re.ASCII):
        return f'"{value}"'
    if callable(value):
        return f"{value.__module__}.{value.__qualname__}"
    deeper, opening, closing = indent + "    ", f"{source_of(type(value))}(", ")"
    if is_dataclass(value) or hasattr(value, "_fields"):
        items = [f"{key}={source_of(item, deeper)}" for key, item in _changed_fields(value).items()]
    elif isinstance(value, Mapping):
        items = [f"{source_of(k, deeper)}: {source_of(v, deeper)}" for k, v in value.items()]
        opening, closing = "{", "}"
    elif isinstance(value, tuple):
        items, opening = [source_of(item, deeper) for item in value], "("
    elif type(value).__module__ == "builtins":
        return repr(value)
    else:
        items = []  # a backend, which has no state
    line = ", ".join(items)
    if "\n" in line or len(re.sub(r"\w+\.", "", line)) > 70:  # the modules' names will be dropped
        return "\n".join([opening, *(f"{deeper}{item}," for item in items), indent + closing])
    return opening + line + "," * (opening == "(" and len(items) == 1) + closing
