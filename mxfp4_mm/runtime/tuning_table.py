"""The tuning table: for each GPU and problem, the fastest configuration and the fastest strategy.

All of a user's environments share one file, so every release must read what later ones write. 0.1.0
refuses a table for one entry that it does not know, and drops unknown keys when it writes. So
whatever is newer stands under the key "extras", with a copy in a file of its own. 0.2.0 is as
strict with "entries" there, so other calls than the task's, later kernels and strategies' own
configurations stand under "operations".
"""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple

from mxfp4_mm.backends.cuda.family import CUDA
from mxfp4_mm.backends.families import FAMILIES
from mxfp4_mm.errors import InputError
from mxfp4_mm.problem import TASK_OPERATION, Operation, TuningKey
from mxfp4_mm.shapes import Shape, require_shape
from mxfp4_mm.strategies.candidates import OWN_CONFIG
from mxfp4_mm.support.files import read_json, write_json
from mxfp4_mm.target import MI355X, Target

FORMAT = "mxfp4-mm tuning table"
VERSION = 1

_KERNELS = {name: (family, kind) for family in FAMILIES for name, kind in family.configs.items()}
# Where the task's call is stored for the kernels that 0.1.0 and 0.2.0 know.
_LISTS_OF_KERNELS = dict.fromkeys(("triton", "hopper-direct", "hopper-pipelined"), "entry")
_LISTS_OF_KERNELS["hopper-tiled"] = "extra entry"
_EXTRAS = {"extra entry": "entries", "winner": "winners", "operation": "operations"}
_PRODUCTS = {"mi35[05]x": "gfx950", "mi3(00[ax]|25x)": "gfx942", "h[12]00|sm_?90a?": "sm_90"}
_FIELDS: dict[str, tuple[type, ...]] = {
    "arch": (str,),
    **dict.fromkeys(("compute_units", "m", "n", "k"), (int,)),
    "microseconds": (float, int),
}


class Tuned(NamedTuple):
    config: Any  # a kernel's configuration, a strategy's own as a dict, or a strategy's name
    microseconds: float


class Choices(dict[TuningKey, Any]):
    """Those for the task's call hold at their own M, and the others at the values around it too."""

    def get(self, key: Any, default: Any = None) -> Any:
        if key in self or key.operation == TASK_OPERATION:
            return super().get(key, default)
        m, at = key.shape.m, lambda m: key._replace(shape=key.shape._replace(m=m))
        sizes = [other.shape.m for other in self if other == at(other.shape.m)]
        if not sizes or not min(sizes) / 2 <= m <= max(sizes) * 2:
            return default
        # A kernel for more rows takes no longer on fewer. One for fewer may read the weight twice.
        return self[at(min(sizes, key=lambda size: size / m if size > m else 4 * m / size))]


class _NotForUsError(Exception):
    """An entry that is well formed, but that can never apply."""


def _require_fields(entry: Any, **more: type) -> None:
    for name, types in (_FIELDS | {name: (kind,) for name, kind in more.items()}).items():
        if type(entry.get(name)) not in types:
            raise InputError(f"{name}: expected {types[0].__name__}, got {entry.get(name)!r}")


def arch_named(text: str) -> str:
    """An architecture, from its own name in any form or from that of a product."""
    arch = text.strip().lower().split(":")[0]
    return next((to for name, to in _PRODUCTS.items() if re.search(rf"\b({name})\b", arch)), arch)


def _parse_key(entry: Any, backend: str, serves: Callable[[Target], bool]) -> TuningKey:
    arch = arch_named(entry["arch"])
    target = Target(MI355X.device, "", arch, entry["compute_units"])
    if not (re.fullmatch(r"cpu|gfx\w+|sm_\d+", arch) and serves(target)):
        raise _NotForUsError(f"no device that runs it has the arch {entry['arch']!r}")
    if (target.compute_units > 0) == (arch == "cpu"):
        raise _NotForUsError(f"no {arch} has {target.compute_units} compute units")
    if not isinstance(entry.get("operation", {}), dict):
        raise InputError(f"operation: expected an object, got {entry['operation']!r}")
    operation = _record(Operation, Operation._fields, entry.get("operation", {}))
    if [*map(type, operation)] != [*map(type, TASK_OPERATION)]:
        raise InputError(f"operation: a field of {entry['operation']} has the wrong type")
    shape = require_shape(Shape(entry["m"], entry["n"], entry["k"]), operation.layout)
    return TuningKey(arch, target.compute_units, backend, shape, operation)


def _record(kind: type, names: Sequence[str], values: Any) -> Any:
    """One that is whole but has a field more comes from a later release."""
    try:
        record = kind(**{name: value for name, value in values.items() if name in names})
    except TypeError as error:  # a field too few
        raise InputError(f"config: {error}; it has {', '.join(values)}") from error
    if unknown := [name for name in values if name not in names]:
        raise _NotForUsError(f"this release knows no field {unknown[0]!r}")
    return record


def _parse_entry(entry: Any) -> tuple[TuningKey, Tuned]:
    if isinstance(entry.get("kernel"), str) and entry["kernel"] not in _KERNELS:
        raise _NotForUsError(f"this release has no kernel {entry['kernel']!r}")
    _require_fields(entry, kernel=str, config=dict)
    family, kind = _KERNELS[entry["kernel"]]
    config = _record(kind, [field.name for field in fields(kind)], entry["config"])
    key = _parse_key(entry, family.backend, family.serves)
    if key.operation == TASK_OPERATION and family is CUDA and key.arch != "sm_90":
        raise _NotForUsError(f"no GPU runs the task's call on it with the arch {entry['arch']!r}")
    return key, Tuned(config, entry["microseconds"])


def _parse_strategy(entry: Any) -> tuple[TuningKey, Tuned]:
    """The winner of a race, or with a "config" a strategy's own configuration."""
    is_own = "config" in entry
    _require_fields(entry, strategy=str, **({"config": dict} if is_own else {"backend": str}))
    name = entry["strategy"].strip().lower()
    backend = OWN_CONFIG + name if is_own else entry["backend"]
    key = _parse_key(entry, backend, lambda target: target.kind != "unsupported")
    return key, Tuned(entry["config"] if is_own else name, entry["microseconds"])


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
        self._lists: dict[str, Any] = {"entry": table.get("entries")} | {
            label: extras.setdefault(key, []) for label, key in _EXTRAS.items()
        }
        self.skipped: list[str] = []
        self.configs: dict[TuningKey, Tuned] = {}
        self.winners: dict[TuningKey, Tuned] = {}
        for label in self._lists:
            for _, key, tuned in self._parse(label):
                (self.winners if isinstance(tuned.config, str) else self.configs)[key] = tuned
        if self.skipped:
            more = f", and {len(self.skipped) - 1} more" * (len(self.skipped) > 1)
            warnings.warn(f"tuning table {path}: skipped {self.skipped[0]}{more}", stacklevel=1)

    def _damaged(self, cause: object) -> InputError:
        return InputError(
            f"tuning table {self.path}: {cause}. Mend it, or remove it and tune again"
        )

    def _parse(self, label: str) -> Iterator[tuple[Any, TuningKey, Tuned]]:
        if not isinstance(entries := self._lists[label], list):
            raise self._damaged(f'expected a list of "{_EXTRAS.get(label, "entries")}"')
        for number, entry in enumerate(entries, start=1):
            try:
                if not isinstance(entry, dict):
                    raise InputError(f"expected an object, got {entry!r}")
                is_named = label == "winner" or (label == "operation" and "strategy" in entry)
                yield entry, *(_parse_strategy if is_named else _parse_entry)(entry)
            except (_NotForUsError, InputError) as reason:
                # A later release may write under "extras" what this one would take for damage.
                if isinstance(reason, InputError) and label == "entry":
                    raise self._damaged(f"{label} {number}: {reason}") from reason
                self.skipped.append(f"{label} {number}, since {reason}")

    def _put(self, label: str, key: TuningKey, tuned: Tuned, **more: Any) -> None:
        """Add an entry, in the place of any other of its kind for `key`."""
        kind = key, isinstance(tuned.config, str)
        for each, entries in self._lists.items():
            old = [e for e, at, has in self._parse(each) if (at, isinstance(has[0], str)) == kind]
            entries[:] = [entry for entry in entries if entry not in old]
        entry = {"arch": key.arch, "compute_units": key.compute_units, **key.shape._asdict()}
        if key.operation != TASK_OPERATION:
            label, entry["operation"] = "operation", key.operation.described()
        self._lists[label].append(entry | more | {"microseconds": round(tuned.microseconds, 3)})
        self.save()

    def save_config(self, key: TuningKey, tuned: Tuned) -> None:
        if isinstance(tuned.config, dict):
            name = key.backend.removeprefix(OWN_CONFIG)
            return self._put("operation", key, tuned, strategy=name, config=tuned.config)
        name = next(name for name, (_, kind) in _KERNELS.items() if kind is type(tuned.config))
        self._put(
            _LISTS_OF_KERNELS.get(name, "operation"),
            key,
            tuned,
            kernel=name,
            config=asdict(tuned.config),
        )

    def save_winner(self, key: TuningKey, tuned: Tuned) -> None:
        self._put("winner", key, tuned, backend=key.backend, strategy=tuned.config)

    def save(self) -> None:
        if any(self._stored["extras"].values()) or self._copy.exists():
            write_json(self._copy, self._stored["extras"])
        write_json(self.path, self._stored)
