"""The tuning table: the best settings found for `fused`, by GPU, backend and shape."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from mxfp4_mm.backends.hopper.config import DirectConfig, PipelinedConfig
from mxfp4_mm.backends.triton.config import FusedConfig
from mxfp4_mm.errors import InputError
from mxfp4_mm.files import read_text, write_atomically
from mxfp4_mm.problem import TuningKey
from mxfp4_mm.shapes import Shape, require_shape

FORMAT = "mxfp4-mm tuning table"
VERSION = 1

# Each kernel's name in the table, with its backend and the class of its settings.
_KERNELS: dict[str, tuple[str, type]] = {
    "triton": ("triton", FusedConfig),
    "hopper-direct": ("hopper", DirectConfig),
    "hopper-pipelined": ("hopper", PipelinedConfig),
}
_FIELDS: dict[str, tuple[type, ...]] = {
    "arch": (str,),
    "compute_units": (int,),
    "m": (int,),
    "n": (int,),
    "k": (int,),
    "kernel": (str,),
    "config": (dict,),
    "microseconds": (float, int),
}


class Tuned(NamedTuple):
    config: Any
    microseconds: float


def _parse_entry(entry: object) -> tuple[TuningKey, Tuned]:
    if not isinstance(entry, dict):
        raise InputError(f"expected an object, got {entry!r}")
    for name, types in _FIELDS.items():
        if type(entry.get(name)) not in types:
            raise InputError(f"{name}: expected {types[0].__name__}, got {entry.get(name)!r}")
    if entry["kernel"] not in _KERNELS:
        raise InputError(f"kernel: expected one of {', '.join(_KERNELS)}, got {entry['kernel']!r}")
    backend, config_class = _KERNELS[entry["kernel"]]
    shape = require_shape(Shape(entry["m"], entry["n"], entry["k"]))
    try:
        config = config_class(**entry["config"])
    except TypeError as error:  # a field too many or too few
        raise InputError(f"config: {error}") from error
    key = TuningKey(entry["arch"], entry["compute_units"], backend, shape)
    return key, Tuned(config, entry["microseconds"])


def read_tuning_table(path: Path) -> dict[TuningKey, Tuned]:
    def damaged(cause: object) -> InputError:
        return InputError(f"tuning table {path}: {cause}. Mend it, or remove it and tune again")

    try:
        table = json.loads(read_text(path, "the tuning table"))
    except json.JSONDecodeError as error:
        raise damaged(f"not JSON ({error})") from error
    if not isinstance(table, dict) or table.get("format") != FORMAT:
        raise damaged(f'expected an object with "format": "{FORMAT}"')
    if table.get("version") != VERSION:
        raise InputError(
            f"tuning table {path}: expected version {VERSION}, got {table.get('version')!r}; "
            "a later release of mxfp4-mm may read it"
        )
    if not isinstance(table.get("entries"), list):
        raise damaged('expected a list of "entries"')
    entries = {}
    for number, entry in enumerate(table["entries"], start=1):
        try:
            key, tuned = _parse_entry(entry)
        except InputError as error:
            raise damaged(f"entry {number}: {error}") from error
        entries[key] = tuned
    return entries


def update_tuning_table(path: Path, key: TuningKey, tuned: Tuned) -> None:
    """Add or replace one entry, keeping the others."""
    entries = (read_tuning_table(path) if path.exists() else {}) | {key: tuned}
    names = {config_class: name for name, (_, config_class) in _KERNELS.items()}
    stored = [
        {
            "arch": key.arch,
            "compute_units": key.compute_units,
            **key.shape._asdict(),
            "kernel": names[type(tuned.config)],
            "config": asdict(tuned.config),
            "microseconds": round(tuned.microseconds, 3),
        }
        for key, tuned in sorted(entries.items())
    ]
    table = {"format": FORMAT, "version": VERSION, "entries": stored}
    write_atomically(path, (json.dumps(table, indent=1) + "\n").encode())
