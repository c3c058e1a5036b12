"""Settings from the MXFP4_* variables and the files that they name."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import platformdirs

from mxfp4_mm.backends.choice import BACKENDS
from mxfp4_mm.backends.families import FAMILIES
from mxfp4_mm.errors import InputError
from mxfp4_mm.problem import Settings
from mxfp4_mm.runtime.plugins import load_plugins, plugin_entries
from mxfp4_mm.runtime.tile_csv import CsvRows
from mxfp4_mm.runtime.tuning_table import Choices, TuningTable
from mxfp4_mm.strategies.registry import strategy_named
from mxfp4_mm.support.internals import variables_reader
from mxfp4_mm.tiles import ASM_TILES

VARIABLES = (
    "MXFP4_STRATEGY",
    "MXFP4_PLUGINS",
    "MXFP4_BACKEND",
    "MXFP4_ASM_MAX_M",
    "MXFP4_ASM_TILE",
    "MXFP4_CONFIG_CSV",
    "MXFP4_TUNING_TABLE",
    "MXFP4_CACHE_DIR",
    "MXFP4_ARCH",
)
_read_variables = variables_reader(VARIABLES)


def current_settings() -> Settings:
    """The variables are read on every call; the files, when a variable changes."""
    return _settings_for(_read_variables())


def forget_settings() -> None:
    """Make the next call read the files again."""
    _settings_for.cache_clear()


def _variable(name: str) -> str:
    """Empty is the same as unset."""
    return os.environ.get(name, "").strip()


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text)).absolute()


def _choice(name: str, choices: list[str]) -> str | None:
    text = _variable(name)
    if text and text.lower() not in choices:
        raise InputError(f"{name}: expected one of {', '.join(choices)}, got {text!r}")
    return text.lower() or None


def cpu_is_deliberate() -> bool:
    """Whether the user asked for plain torch, or hid every GPU."""
    masks = (os.environ.get(f"{name}_VISIBLE_DEVICES") for name in ("HIP", "ROCR", "CUDA"))
    return _variable("MXFP4_BACKEND").lower() == "torch" or any(m in ("", "-1") for m in masks)


def tuning_table_path() -> Path:
    named = _variable("MXFP4_TUNING_TABLE")
    return _path(named) if named else platformdirs.user_config_path("mxfp4-mm") / "tuning.json"


@contextmanager
def using_tuning_table(path: Path) -> Iterator[None]:
    """Name `path` as the table, for this process and for those that it starts."""
    before, os.environ["MXFP4_TUNING_TABLE"] = _variable("MXFP4_TUNING_TABLE"), str(path)
    try:
        yield
    finally:
        os.environ["MXFP4_TUNING_TABLE"] = before


def settings_without_files() -> Settings:
    """For the tuner, which may be about to create those files."""
    load_plugins(plugin_entries(_variable("MXFP4_PLUGINS")))
    strategy = _variable("MXFP4_STRATEGY") or Settings.strategy
    max_m = _variable("MXFP4_ASM_MAX_M")
    if max_m and not (max_m.isdecimal() and len(max_m) < 20):
        raise InputError(f"MXFP4_ASM_MAX_M: expected a whole number, got {max_m!r}")
    tiles = {f"{m}x{n}": (m, n) for m, n in ASM_TILES}
    tile = _choice("MXFP4_ASM_TILE", [*tiles])
    backends = dict.fromkeys([*BACKENDS, *(family.backend for family in FAMILIES)])
    cache = _variable("MXFP4_CACHE_DIR")
    return Settings(
        strategy=strategy_named(strategy, "MXFP4_STRATEGY").name.lower(),
        backend=_choice("MXFP4_BACKEND", [*backends]),
        asm_max_m=int(max_m or Settings.asm_max_m),
        asm_tile=tiles[tile] if tile else Settings.asm_tile,
        cache_dir=str(_path(cache)) if cache else None,
        arch=_choice("MXFP4_ARCH", ["sm_80", "sm_86", "sm_89"]),
    )


@functools.lru_cache(maxsize=1)  # since new variables may also unload plug-ins
def _settings_for(values: object) -> Settings:
    """`values` are those of `VARIABLES`, and serve only as the cache's key."""
    csv, named = _variable("MXFP4_CONFIG_CSV"), _variable("MXFP4_TUNING_TABLE")
    if named and not tuning_table_path().exists():
        raise InputError(f"cannot read the tuning table {named}: there is no such file")
    table = TuningTable(tuning_table_path())
    return replace(
        settings_without_files(),
        tile_rows=CsvRows(_path(csv)) if csv else (),
        tuned=Choices((key, entry.config) for key, entry in table.configs.items()),
        winners=Choices((key, entry.config) for key, entry in table.winners.items()),
    )
