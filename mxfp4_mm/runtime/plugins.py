"""Users' own strategies: from MXFP4_PLUGINS, from entry points, and from `register_strategy`."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import os
import re
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from mxfp4_mm.errors import InputError, describe_error
from mxfp4_mm.strategies.base import Strategy
from mxfp4_mm.strategies.registry import STRATEGIES

ENTRY_POINT_GROUP = "mxfp4_mm.strategies"


class Plugin(NamedTuple):
    """Where a strategy came from."""

    module: str
    file: str
    entry: str | None  # what makes a new process load it too; None if only code registered it


@dataclass
class _Loader:
    lock: threading.RLock = field(default_factory=threading.RLock)
    loading: str | None = None  # the entry whose code is running
    variable: tuple[str, ...] = ()  # the entries of MXFP4_PLUGINS that are loaded
    has_entry_points: bool = False


PLUGINS: dict[str, Plugin] = {}  # by the strategy's name
_LOADER = _Loader()


def _register(strategy: Strategy, module: str) -> None:
    file = getattr(sys.modules.get(module), "__file__", None) or module
    if not isinstance(strategy, Strategy):
        raise InputError(f"{file}: expected a Strategy, got {type(strategy).__name__}")
    name = str(strategy.name).lower()
    if not re.fullmatch(r"[a-z_][a-z0-9_.-]*", name) or name == "all":
        raise InputError(
            f"{file}: expected a strategy's name of letters, digits and `_.-` that starts with a "
            f"letter and is not 'all', got {strategy.name!r}"
        )
    if not (callable(strategy.refusal) and callable(strategy.plan)):
        raise InputError(f"{file}: the refusal and the plan of {name!r} must be functions")
    if not (strategy.candidates is None or callable(strategy.candidates)):
        raise InputError(f"{file}: the candidates of {name!r} must be a function of the problem")
    if STRATEGIES.get(name) is strategy:
        return
    if name in STRATEGIES:
        owner = PLUGINS[name].file if name in PLUGINS else "a built-in strategy"
        raise InputError(f"{file}: the strategy name {name!r} is already taken by {owner}")
    STRATEGIES[name], PLUGINS[name] = strategy, Plugin(module, file, _LOADER.loading)


def register_strategy(strategy: Strategy) -> Strategy:
    """Make `strategy` available wherever a strategy's name is taken, and return it."""
    with _LOADER.lock:
        _register(strategy, inspect.stack(0)[1].frame.f_globals.get("__name__", "__main__"))
    return strategy


def _forget(entry: str) -> None:
    for name in [name for name, plugin in PLUGINS.items() if plugin.entry == entry]:
        del PLUGINS[name]
        STRATEGIES.pop(name, None)


def run_file(path: Path, name: str) -> ModuleType:
    """Import a file under `name`, with no cached bytecode that could be older than an edit."""
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None:
        raise InputError(f"expected a .py file, got {path}")
    code = compile(path.read_bytes(), path, "exec", dont_inherit=True)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(code, vars(module))
    return module


def _import_entry(entry: str) -> ModuleType:
    if not os.path.isabs(entry):
        return importlib.import_module(entry)
    name = "plugin_" + re.sub(r"\W", "_", Path(entry).stem)
    while getattr(sys.modules.get(name), "__file__", entry) != entry:
        name += "_"
    return run_file(Path(entry), name)


def _load(entry: str, load: Callable[[], object], module: str | None = None) -> None:
    """Register the strategy that `load` returns, or those of the module that it returns."""
    _LOADER.loading = entry
    try:
        found = load()
        members = list(vars(found).values()) if isinstance(found, ModuleType) else [found]
        strategies = [member for member in members if isinstance(member, Strategy)]
        for strategy in strategies:
            _register(strategy, module or getattr(found, "__name__", entry))
        own = [name for name, plugin in PLUGINS.items() if plugin.entry == entry]
        if not own and not any(str(each.name).lower() in PLUGINS for each in strategies):
            raise InputError("it defines no Strategy of its own at its top level")
    except (Exception, SystemExit) as error:  # a user's code may raise anything
        _forget(entry)
        raise InputError(f"cannot load the plug-in {entry}: {describe_error(error)}") from error
    finally:
        _LOADER.loading = None


def plugin_entries(variable: str) -> tuple[str, ...]:
    """The absolute paths and the names of modules in the value of MXFP4_PLUGINS."""
    entries = (entry.strip() for entry in variable.split(os.pathsep) if entry.strip())
    return tuple(
        dict.fromkeys(
            os.path.realpath(os.path.expanduser(entry))
            if entry.lower().endswith(".py") or os.sep in entry
            else entry
            for entry in entries
        )
    )


def load_plugins(entries: Sequence[str]) -> None:
    """Load the entry points once, and make the plug-ins of MXFP4_PLUGINS those of `entries`."""
    with _LOADER.lock:
        if _LOADER.loading:  # a plug-in calls the package while it is imported
            return
        if not _LOADER.has_entry_points:
            for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
                _load(f"{point.value} (entry point {point.name})", point.load, point.module)
            _LOADER.has_entry_points = True
        for entry in set(_LOADER.variable) - set(entries):
            _forget(entry)
        _LOADER.variable = tuple(entry for entry in _LOADER.variable if entry in entries)
        for entry in entries:
            if entry not in _LOADER.variable:
                _load(entry, lambda: _import_entry(entry))  # noqa: B023
                _LOADER.variable += (entry,)
