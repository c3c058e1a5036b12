"""The tuning table: the best configuration found for `fused`, by GPU, backend and shape."""

import json
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from mxfp4_mm.backends.kernels import KERNELS, kernel_of
from mxfp4_mm.errors import InputError
from mxfp4_mm.files import read_text, write_atomically
from mxfp4_mm.problem import TuningKey
from mxfp4_mm.shapes import Shape, require_shape

FORMAT = "mxfp4-mm tuning table"
VERSION = 1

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


def _parse_entry(entry: object) -> tuple[TuningKey, Tuned] | None:
    """None for a kernel that this release does not have."""
    if not isinstance(entry, dict):
        raise InputError(f"expected an object, got {entry!r}")
    kernel = next((kernel for kernel in KERNELS if kernel.name == entry.get("kernel")), None)
    if kernel is None and isinstance(entry.get("kernel"), str):
        return None
    for name, types in _FIELDS.items():
        if type(entry.get(name)) not in types:
            raise InputError(f"{name}: expected {types[0].__name__}, got {entry.get(name)!r}")
    assert kernel is not None
    shape = require_shape(Shape(entry["m"], entry["n"], entry["k"]))
    try:
        config = kernel.config_type(**entry["config"])
    except TypeError as error:  # a field too many or too few
        raise InputError(f"config: {error}") from error
    key = TuningKey(entry["arch"], entry["compute_units"], kernel.backend, shape)
    return key, Tuned(config, entry["microseconds"])


def _read_entries(path: Path) -> list[tuple[Any, tuple[TuningKey, Tuned] | None]]:
    """Each entry as it is stored, and as it is understood."""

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
    entries = []
    for number, entry in enumerate(table["entries"], start=1):
        try:
            entries.append((entry, _parse_entry(entry)))
        except InputError as error:
            raise damaged(f"entry {number}: {error}") from error
    return entries


def read_tuning_table(path: Path) -> dict[TuningKey, Tuned]:
    entries = _read_entries(path)
    if unknown := {stored["kernel"] for stored, parsed in entries if parsed is None}:
        message = f"tuning table {path}: skipped entries for unknown kernels {sorted(unknown)}"
        warnings.warn(message, stacklevel=2)
    return dict(parsed for _, parsed in entries if parsed)


def update_tuning_table(path: Path, key: TuningKey, tuned: Tuned) -> None:
    """Add or replace one entry, keeping the others as they are."""
    entries = _read_entries(path) if path.exists() else []
    kept = [stored for stored, parsed in entries if not parsed or parsed[0] != key]
    new = {
        "arch": key.arch,
        "compute_units": key.compute_units,
        **key.shape._asdict(),
        "kernel": kernel_of(tuned.config).name,
        "config": asdict(tuned.config),
        "microseconds": round(tuned.microseconds, 3),
    }
    table = {"format": FORMAT, "version": VERSION, "entries": [*kept, new]}
    write_atomically(path, (json.dumps(table, indent=1) + "\n").encode())
