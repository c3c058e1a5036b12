"""The one-file submission: what its settings reach on an MI355X, with those settings baked in."""

import re
import sys
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass, replace
from typing import Any

from mxfp4_mm.backends.choice import BACKENDS
from mxfp4_mm.backends.kernels import KERNELS
from mxfp4_mm.bundling.flatten import PACKAGE, Flattener
from mxfp4_mm.bundling.scopes import Origin
from mxfp4_mm.bundling.server_rules import HEADER
from mxfp4_mm.errors import InputError
from mxfp4_mm.problem import Settings
from mxfp4_mm.strategies.base import Strategy
from mxfp4_mm.strategies.registry import STRATEGIES
from mxfp4_mm.target import MI355X

OPENING = (
    '"""A submission for amd-mxfp4-mm, written by `mxfp4-mm bundle`. '
    'Its settings are at the end."""'
)
_PREAMBLE = """\
import os
import sys

if "torch" not in sys.modules:  # HIP reads this when it starts, which it cannot have done yet
    os.environ.setdefault("HIP_FORCE_DEV_KERNARG", "1")"""

_REPLACEMENTS = {
    Origin(f"{PACKAGE}.{module}", name): Origin(new_module, name)
    for module, name, new_module in (
        ("backends.choice", "BACKENDS", "registries"),
        ("backends.kernels", "KERNELS", "registries"),
        ("strategies.registry", "STRATEGIES", "registries"),
        ("backends.capture", "recording", f"{PACKAGE}.bundling.standins"),
        ("backends.capture", "unless_capturing", f"{PACKAGE}.bundling.standins"),
        ("strategies.registry", "strategy_named", f"{PACKAGE}.bundling.standins"),
    )
}


def _source_of(value: Any, indent: str = "") -> str:
    """An expression for `value`. Plain values go through `repr`, so a user's text stays text."""
    if isinstance(value, Strategy):
        return _global_holding(value)
    if isinstance(value, str) and re.fullmatch(r"[\w.,:-]*", value, re.ASCII):
        return f'"{value}"'
    if callable(value):
        return f"{value.__module__}.{value.__qualname__}"
    deeper, opening, closing = indent + "    ", f"{_source_of(type(value))}(", ")"
    if is_dataclass(value):
        defaults = {f.name: f.default for f in fields(value) if f.default is not MISSING}
        changed = {k: v for k, v in vars(value).items() if defaults.get(k, MISSING) != v != {}}
        items = [f"{name}={_source_of(item, deeper)}" for name, item in changed.items()]
    elif hasattr(value, "_fields"):
        given = [
            k for k in value._fields if value._field_defaults.get(k, MISSING) != getattr(value, k)
        ]
        items = [f"{name}={_source_of(getattr(value, name), deeper)}" for name in given]
    elif isinstance(value, Mapping):
        items = [f"{_source_of(k, deeper)}: {_source_of(v, deeper)}" for k, v in value.items()]
        opening, closing = "{", "}"
    elif isinstance(value, tuple):
        items, opening = [_source_of(item, deeper) for item in value], "("
    elif type(value).__module__ == "builtins":
        return repr(value)
    else:
        items = []  # a backend, which has no state
    if len(items) > 3 or any("\n" in item or len(item) > 70 for item in items):
        return "\n".join([opening, *(f"{deeper}{item}," for item in items), indent + closing])
    return opening + ", ".join(items) + "," * (opening == "(" and len(items) == 1) + closing


def _global_holding(strategy: Strategy) -> str:
    for module in sorted(name for name in sys.modules if name.startswith(f"{PACKAGE}.strategies.")):
        for name, value in vars(sys.modules[module]).items():
            if value is strategy:
                return f"{module}.{name}"
    raise InputError(f"cannot bundle strategy {strategy.name}: no module has it at its top level")


def _flatten(settings: Settings) -> Flattener:
    kernels = (kernel for kernel in KERNELS if kernel.serves(MI355X))
    registries = {
        "KERNELS": tuple(replace(kernel, candidates=None, precompile=None) for kernel in kernels),
        "BACKENDS": {k: v for k, v in BACKENDS.items() if settings.backend in (None, k)},
        "STRATEGIES": {settings.strategy: STRATEGIES[settings.strategy]},
    }
    generated = {
        "registries": f"import {PACKAGE}\n"
        + "\n\n".join(f"{name} = {_source_of(value)}" for name, value in registries.items()),
        "settings": f"import {PACKAGE}\nSETTINGS = {_source_of(settings)}\n"
        f"def custom_kernel(data):\n    return {PACKAGE}.runtime.dispatch.run_task(data, SETTINGS)",
    }
    return Flattener(generated, [], lambda name: name.split(".")[0] == PACKAGE, _REPLACEMENTS)


def bundled_settings(settings: Settings) -> Settings:
    """`settings` without what a bundle for them has no use for."""
    backends = {kernel.backend for kernel in KERNELS if kernel.serves(MI355X)}
    if settings.backend not in (None, *backends, *BACKENDS):
        raise InputError(f"MXFP4_BACKEND: a bundle has no {settings.backend} backend; unset it")
    bare = replace(settings, tile_rows=(), tuned={}, cache_dir=None)
    reached = _flatten(bare)
    tuned = {key: settings.tuned[key] for key in sorted(settings.tuned) if key.backend in backends}
    return replace(
        bare,
        tile_rows=tuple(settings.tile_rows) if reached.reads("tile_rows") else (),
        tuned=tuned if reached.reads("tuned") else {},
    )


def make_bundle(settings: Settings) -> str:
    """The file's text, for the result of `bundled_settings`. Equal settings give equal text."""
    return "\n".join([*HEADER, OPENING, "", _flatten(settings).text(_PREAMBLE, "triton")])
