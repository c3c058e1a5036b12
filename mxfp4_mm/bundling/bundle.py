"""The one-file submission: what its settings reach on an MI355X, with those settings baked in."""

import ast
import re
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mxfp4_mm.backends.choice import BACKENDS
from mxfp4_mm.backends.triton.family import TRITON, build_unchecked, task_default
from mxfp4_mm.bundling.expressions import Expression, source_of
from mxfp4_mm.bundling.flatten import PACKAGE, Flattener, module_path
from mxfp4_mm.bundling.scopes import Origin
from mxfp4_mm.bundling.seal import seal
from mxfp4_mm.errors import InputError
from mxfp4_mm.problem import TASK_OPERATION, Settings, TuningKey
from mxfp4_mm.runtime.plugins import PLUGINS
from mxfp4_mm.strategies.candidates import OWN_CONFIG
from mxfp4_mm.strategies.registry import STRATEGIES, routes_named
from mxfp4_mm.support.files import read_text

SUPPLIED_MODULES = ("task", "reference", "utils")
_PREAMBLE = """\
import os
import sys

if "torch" not in sys.modules:  # HIP reads this when it starts, which it cannot have done yet
    os.environ.setdefault("HIP_FORCE_DEV_KERNARG", "1")"""

_REGISTRIES, _ENTRY, _STANDINS = "bundle_registries", "bundle_entry", f"{PACKAGE}.bundling.standins"
_NAMED = Origin(f"{PACKAGE}.strategies.registry", "strategy_named")
_PLANNED = Origin(f"{PACKAGE}.strategies.candidates", "plan_of")
_REPLACEMENTS = {
    Origin(f"{PACKAGE}.{module}", name): Origin(new_module, name)
    for module, name, new_module in (
        ("backends.choice", "BACKENDS", _REGISTRIES),
        ("backends.families", "FAMILIES", _REGISTRIES),
        ("strategies.registry", "STRATEGIES", _REGISTRIES),
        ("runtime.variables", "current_settings", _REGISTRIES),
        ("backends.capture", "recording", _STANDINS),
        ("backends.capture", "unless_capturing", _STANDINS),
        ("runtime.plugins", "register_strategy", _STANDINS),
        ("ops.gemm", "gemm", _STANDINS),
        ("backends.triton.launch", "launch", _STANDINS),
    )
} | {  # A bundle checks no binary, which would count against the server's limits of time.
    Origin(f"{PACKAGE}.backends.{module}", name): Origin(f"{PACKAGE}.backends.{module}", unchecked)
    for module, name, unchecked in (
        ("triton.family", "build_triton", "build_unchecked"),
        ("aiter.quantize", "checked_quantizer", "quantizer"),
    )
}
# Of the one family that serves an MI355X, the part that the task's call needs.
_FAMILY = replace(
    TRITON,
    configs={},
    default=task_default,
    build=build_unchecked,
    candidates=None,
    precompile=None,
)


class Bundle(NamedTuple):
    text: str
    settings: Settings  # as they are baked in
    strategies: list[str]
    names: dict[str, str]  # what the file calls each of the package's globals that it has
    libraries: set[str]  # that it imports at the top


def _holder(name: str) -> str | None:
    """The global that holds a strategy, as `module.name`. A plug-in may register it without one."""
    own = sorted(module for module in sys.modules if module.startswith(f"{PACKAGE}.strategies."))
    for module in [PLUGINS[name].module] if name in PLUGINS else own:
        if module == "__main__" or module_path(module) is None:
            break
        for variable, value in vars(sys.modules[module]).items():
            if value is STRATEGIES[name]:
                return f"{module}.{variable}"
    if name in PLUGINS and PLUGINS[name].entry:
        return None
    raise InputError(
        f"cannot bundle strategy {name}: no importable module holds it at its top level; "
        "put it in a file, and name that file in MXFP4_PLUGINS"
    )


def _names_in_source(module: str) -> set[str]:
    """The strategies that a plug-in may call, since it has their names as strings."""
    path = module_path(module)
    tree = ast.parse(read_text(path, "the plug-in") if path else "")
    texts = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    parts = (re.split("[,:]", text.lower()) for text in texts if isinstance(text, str))
    names = [{part.strip() for part in each} for each in parts]
    # Routes leave the rest to auto.
    rest = {"auto" for each in names if len(each) > 1 and each & STRATEGIES.keys()}
    return rest.union(*names) & STRATEGIES.keys()


def _is_joined(name: str, plugins: list[str]) -> bool:
    """The package, each plug-in's own package, and the modules that lie beside a plug-in's file."""
    top = name.split(".")[0]
    if top in (PACKAGE, *(plugin.split(".")[0] for plugin in plugins)):
        return True
    if not plugins or not top.isidentifier() or top in SUPPLIED_MODULES:
        return False
    folders = {path.parent for plugin in plugins if (path := module_path(plugin))}
    folders.discard(Path(sysconfig.get_path("purelib")))
    return (path := module_path(top)) is not None and path.parent in folders


def _flatten(settings: Settings, names: list[str]) -> Flattener:
    holders = {name: _holder(name) for name in names}
    plugins = list(dict.fromkeys(PLUGINS[name].module for name in names if name in PLUGINS))
    tables = {
        "FAMILIES": (_FAMILY,),
        "BACKENDS": {k: v for k, v in BACKENDS.items() if plugins or settings.backend in (None, k)},
        "STRATEGIES": {name: Expression(holders[name]) for name in names if name not in PLUGINS},
    }
    registries = [f"import {PACKAGE}, {_ENTRY}"]
    registries += [f"{name} = {source_of(table)}\n" for name, table in tables.items()]
    registries += [f"def current_settings():\n    return {_ENTRY}.SETTINGS"]

    table = f"{PACKAGE}.strategies.registry.STRATEGIES"
    entry = [f"import {', '.join([PACKAGE, *plugins])}"]
    entry += [
        f"{table}[{source_of(n)}] = {holders[n]}" for n in names if n in PLUGINS and holders[n]
    ]
    replacements = dict(_REPLACEMENTS)
    if not any(STRATEGIES[name].candidates for name in names):
        replacements[_PLANNED] = Origin(_STANDINS, _PLANNED.name)
    if not plugins:  # which may ask for any routes, and so need them parsed
        replacements[_NAMED] = Origin(_STANDINS, _NAMED.name)
        if len(routes := routes_named(settings.strategy)) > 1:
            strategy = f"{PACKAGE}.strategies.routes.routed(ROUTES, {table})"
            entry += [f"ROUTES = {source_of(routes)}"]
            entry += [f"{table}[{source_of(settings.strategy)}] = {strategy}"]
    entry += [f"\nSETTINGS = {source_of(settings)}", "def custom_kernel(data):"]
    operands = f"{PACKAGE}.runtime.operands.task_operands(data)"
    entry += [f"    return {_STANDINS}.run_gemm(*{operands}, SETTINGS.strategy, SETTINGS)"]
    generated = {_REGISTRIES: "\n".join(registries), _ENTRY: "\n".join(entry)}
    return Flattener(generated, plugins, lambda name: _is_joined(name, plugins), replacements)


def _for_the_task(table: Mapping[TuningKey, Any], *backends: str) -> dict[TuningKey, Any]:
    keys = (key for key in table if key.backend in backends and key.operation == TASK_OPERATION)
    return {key: table[key] for key in sorted(keys)}


def make_bundle(settings: Settings) -> Bundle:
    """Equal settings give equal text."""
    if settings.backend not in (None, *BACKENDS):
        raise InputError(f"MXFP4_BACKEND: a bundle has no {settings.backend} backend; unset it")
    winners = _for_the_task(settings.winners, settings.backend or "any")
    names = {route.strategy for route in routes_named(settings.strategy)}
    while True:
        more = set(winners.values()) if "auto" in names else set()
        if missing := more - STRATEGIES.keys():
            raise InputError(
                f"cannot bundle auto: its measured winner {min(missing)} is not loaded; "
                "name that plug-in in MXFP4_PLUGINS, or tune again"
            )
        more = more.union(*(_names_in_source(PLUGINS[n].module) for n in names & PLUGINS.keys()))
        if more <= names:
            break
        names |= more

    # The tables go in only where the code that is reached reads them.
    bare = replace(settings, tile_rows=(), tuned={}, winners={}, cache_dir=None)
    reads = _flatten(bare, sorted(names)).reads
    kernels = [OWN_CONFIG + name for name in names if STRATEGIES[name].candidates]
    baked = replace(
        bare,
        tile_rows=tuple(settings.tile_rows) if reads("plan_from_table") else (),
        tuned=_for_the_task(settings.tuned, TRITON.backend, *kernels) if reads("tuned") else {},
        winners=winners if "auto" in names else {},
    )
    flat = _flatten(baked, sorted(names))
    text = seal(flat.text(_PREAMBLE, optional="triton"))
    ours = {o.name: new for o, new in flat.names.items() if o.name and o.module.startswith(PACKAGE)}
    return Bundle(text, baked, sorted(names), ours, flat.libraries())
