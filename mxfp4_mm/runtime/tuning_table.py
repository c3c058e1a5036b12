"""The tuning table: for each GPU and shape, the fastest configuration and the fastest strategy.

The first release refuses a table for one entry that it does not know, and drops unknown keys when
it writes. So whatever is newer stands under the key "extras", with a copy in a file of its own.
"""

import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from mxfp4_mm.backends.kernels import KERNELS, kernel_of
from mxfp4_mm.errors import InputError
from mxfp4_mm.files import read_json, write_json
from mxfp4_mm.problem import TASK_OPERATION, Operation, TuningKey
from mxfp4_mm.shapes import Shape, require_shape
from mxfp4_mm.target import MI355X, Target

FORMAT = "mxfp4-mm tuning table"
VERSION = 1

_FIRST_RELEASE_KERNELS = ("triton", "hopper-direct", "hopper-pipelined")
_PRODUCTS = {"mi35[05]x": "gfx950", "mi3(00[ax]|25x)": "gfx942", "h[12]00|sm_?90a?": "sm_90"}
_FIELDS: dict[str, tuple[type, ...]] = {
    "arch": (str,),
    **dict.fromkeys(("compute_units", "m", "n", "k"), (int,)),
    "microseconds": (float, int),
}


class Tuned(NamedTuple):
    config: Any  # a kernel's configuration, or the name of a strategy
    microseconds: float


class _NotForUsError(Exception):
    """An entry that is well formed, but that can never apply."""


def _require_fields(entry: Any, **more: type) -> None:
    for name, types in (_FIELDS | {name: (kind,) for name, kind in more.items()}).items():
        if type(entry.get(name)) not in types:
            raise InputError(f"{name}: expected {types[0].__name__}, got {entry.get(name)!r}")


def _parse_key(entry: Any, backend: str, serves: Callable[[Target], bool]) -> TuningKey:
    arch = entry["arch"].strip().lower().split(":")[0]
    arch = next((to for name, to in _PRODUCTS.items() if re.search(rf"\b({name})\b", arch)), arch)
    target = Target(MI355X.device, "", arch, entry["compute_units"])
    if not (re.fullmatch(r"cpu|gfx\w+|sm_\d+", arch) and serves(target)):
        raise _NotForUsError(f"no device that runs it has the arch {entry['arch']!r}")
    if (target.compute_units > 0) == (arch == "cpu"):
        raise _NotForUsError(f"no {arch} has {target.compute_units} compute units")
    shape = require_shape(Shape(entry["m"], entry["n"], entry["k"]))
    operation = Operation(**entry.get("operation", {}))
    return TuningKey(arch, target.compute_units, backend, shape, operation)


def _parse_entry(entry: Any) -> tuple[TuningKey, Tuned]:
    kernel = next((kernel for kernel in KERNELS if kernel.name == entry.get("kernel")), None)
    if kernel is None and isinstance(entry.get("kernel"), str):
        raise _NotForUsError(f"this release has no kernel {entry['kernel']!r}")
    _require_fields(entry, kernel=str, config=dict)
    assert kernel is not None
    try:
        tuned = Tuned(kernel.config_type(**entry["config"]), entry["microseconds"])
        return _parse_key(entry, kernel.backend, kernel.serves), tuned
    except TypeError as error:  # a field too many or too few
        raise InputError(f"config: {error}") from error


def _parse_winner(entry: Any) -> tuple[TuningKey, Tuned]:
    _require_fields(entry, backend=str, strategy=str)
    key = _parse_key(entry, entry["backend"], lambda target: target.kind != "unsupported")
    return key, Tuned(entry["strategy"].strip().lower(), entry["microseconds"])


class TuningTable:
    """A table's content. One whose file does not exist is empty."""

    def __init__(self, path: Path) -> None:
        self.path, self._copy = path, path.with_name(f"{path.name}.extras")
        empty = {"format": FORMAT, "version": VERSION, "entries": [], "extras": {}}
        table: Any = read_json(path, "tuning table") if path.exists() else empty
        self._stored: Any = table
        if not isinstance(table, dict) or table.get("format") != FORMAT:
            raise self._damaged(f'expected an object with "format": "{FORMAT}"')
        if table.get("version") != VERSION:
            raise InputError(
                f"tuning table {path}: expected version {VERSION}, got {table.get('version')!r}; "
                "a later release of mxfp4-mm may read it"
            )
        if "extras" not in table:
            table["extras"] = read_json(self._copy, "tuning table") if self._copy.exists() else {}
        if not isinstance(extras := table["extras"], dict):
            raise self._damaged('expected an object of "extras"')
        self._first, self._later = table.get("entries"), extras.setdefault("entries", [])
        self._winners = extras.setdefault("winners", [])
        self.skipped: list[str] = []
        self.configs = dict(
            pair
            for label, entries in (("entry", self._first), ("extra entry", self._later))
            for _, pair in self._parse(entries, _parse_entry, label)
        )
        self.winners = dict(pair for _, pair in self._parse(self._winners, _parse_winner, "winner"))
        if self.skipped:
            more = f", and {len(self.skipped) - 1} more" * (len(self.skipped) > 1)
            warnings.warn(f"tuning table {path}: skipped {self.skipped[0]}{more}", stacklevel=1)

    def _damaged(self, cause: object) -> InputError:
        return InputError(
            f"tuning table {self.path}: {cause}. Mend it, or remove it and tune again"
        )

    def _parse(self, entries: Any, parse: Callable, label: str) -> Iterator[tuple[Any, Any]]:
        if not isinstance(entries, list):
            raise self._damaged(
                f'expected a list of "{"winners" if label == "winner" else "entries"}"'
            )
        for number, entry in enumerate(entries, start=1):
            try:
                if not isinstance(entry, dict):
                    raise InputError(f"expected an object, got {entry!r}")
                yield entry, parse(entry)
            except _NotForUsError as reason:
                self.skipped.append(f"{label} {number}, since {reason}")
            except (InputError, TypeError) as error:
                raise self._damaged(f"{label} {number}: {error}") from error

    def _replace(self, lists: list[Any], parse: Callable, key: TuningKey, **fields: Any) -> None:
        """Put a new entry in the first of `lists`, and take any other for `key` out of all."""
        for entries in lists:
            old = [entry for entry, pair in self._parse(entries, parse, "entry") if pair[0] == key]
            entries[:] = [entry for entry in entries if entry not in old]
        place = {"arch": key.arch, "compute_units": key.compute_units, **key.shape._asdict()}
        if key.operation != TASK_OPERATION:
            place["operation"] = key.operation._asdict()
        lists[0].append(place | fields | {"microseconds": round(fields["microseconds"], 3)})
        self.save()

    def save_config(self, key: TuningKey, tuned: Tuned) -> None:
        name, config = kernel_of(tuned.config).name, asdict(tuned.config)
        is_old = name in _FIRST_RELEASE_KERNELS and key.operation == TASK_OPERATION
        lists = [self._first, self._later] if is_old else [self._later, self._first]
        self._replace(lists, _parse_entry, key, kernel=name, config=config, microseconds=tuned[1])

    def save_winner(self, key: TuningKey, tuned: Tuned) -> None:
        fields = {"backend": key.backend, "strategy": tuned.config, "microseconds": tuned[1]}
        self._replace([self._winners], _parse_winner, key, **fields)

    def save(self) -> None:
        if any(self._stored["extras"].values()) or self._copy.exists():
            write_json(self._copy, self._stored["extras"])
        write_json(self.path, self._stored)
