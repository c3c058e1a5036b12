"""Settings from the MXFP4_* variables and the files that they name."""

import functools
import os
from dataclasses import replace
from pathlib import Path

import platformdirs

from mxfp4_mm.backends.choice import BACKENDS
from mxfp4_mm.errors import InputError
from mxfp4_mm.problem import Settings
from mxfp4_mm.strategies.registry import strategy_named
from mxfp4_mm.tile_csv import read_tile_csv
from mxfp4_mm.tiles import ASM_TILES
from mxfp4_mm.tuning import read_tuning_table

VARIABLES = (
    "MXFP4_STRATEGY",
    "MXFP4_BACKEND",
    "MXFP4_ASM_MAX_M",
    "MXFP4_ASM_TILE",
    "MXFP4_CONFIG_CSV",
    "MXFP4_TUNING_TABLE",
)


def current_settings() -> Settings:
    """The variables are read on every call; the files, when a variable changes."""
    return parse_settings(*map(os.environ.get, VARIABLES))


def untuned_settings() -> Settings:
    """The current settings without their files, which the tuner may be about to create."""
    return _parse_choices(*(os.environ.get(name, "").strip() for name in VARIABLES[:4]))


def tuning_table_path() -> Path:
    named = os.environ.get("MXFP4_TUNING_TABLE", "").strip()
    return Path(named or platformdirs.user_config_path("mxfp4-mm") / "tuning.json").expanduser()


def _choice(variable: str, text: str, choices: list[str]) -> str:
    if text.lower() not in choices:
        raise InputError(f"{variable}: expected one of {', '.join(choices)}, got {text!r}")
    return text.lower()


def _parse_choices(strategy: str, backend: str, max_m: str, tile: str) -> Settings:
    if max_m and not (max_m.isdecimal() and len(max_m) < 20):
        raise InputError(f"MXFP4_ASM_MAX_M: expected a whole number, got {max_m!r}")
    tiles = {f"{m}x{n}": (m, n) for m, n in ASM_TILES}
    return Settings(
        strategy=strategy_named(strategy or Settings.strategy, "MXFP4_STRATEGY").name,
        backend=_choice("MXFP4_BACKEND", backend, [*BACKENDS, "hopper"]) if backend else None,
        asm_max_m=int(max_m or Settings.asm_max_m),
        asm_tile=tiles[_choice("MXFP4_ASM_TILE", tile, [*tiles])] if tile else Settings.asm_tile,
    )


@functools.lru_cache(maxsize=16)
def parse_settings(*values: str | None) -> Settings:
    """Settings from the values of `VARIABLES`. Empty is the same as unset."""
    *choices, csv, table = ((value or "").strip() for value in values)
    table_path = tuning_table_path()
    tuned = read_tuning_table(table_path) if table or table_path.exists() else {}
    return replace(
        _parse_choices(*choices),
        tile_rows=read_tile_csv(Path(csv).expanduser()) if csv else (),
        tuned={key: entry.config for key, entry in tuned.items()},
    )
