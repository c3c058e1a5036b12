"""Reading saved runs of `bench` and `report`, and setting two against each other."""

import math
from collections.abc import Mapping
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from mxfp4_mm.errors import InputError
from mxfp4_mm.problem import Operation, label_of
from mxfp4_mm.shapes import Shape
from mxfp4_mm.support.files import read_json

# Two runs differ by more than the scatter within each explains, since clocks and caches drift.
_LEAST_NOISE = 0.02


def problem_label(row: Mapping[str, Any]) -> str:
    """The label of the problem that a row of any report is about."""
    return label_of(Shape(row["m"], row["n"], row["k"]), Operation(**row.get("operation", {})))


class _Time(NamedTuple):
    mean: float
    error: float  # the mean's standard error, as a share of it


def _time_of(row: Mapping[str, Any]) -> _Time:
    error = row["std_us"] / math.sqrt(max(row["runs"] - 1, 1)) / row["mean_us"]
    return _Time(row["mean_us"], error)


def _is_number(value: object, least: float) -> bool:
    return isinstance(value, int | float) and least <= value < 1e15


class SavedRun:
    def __init__(self, path: Path) -> None:
        self.path, content = path, read_json(path, "saved run")
        if not (isinstance(content, dict) and isinstance(content.get("results"), list)):
            raise InputError(f"{path}: expected the output of `bench --json`, or a report.json")
        self.about = {key: content.get(key) for key in ("device", "compute_units", "torch")}
        if isinstance(versions := content.get("versions"), dict):
            self.about |= {name: version or "none" for name, version in versions.items()}
        self.times: dict[tuple[str, str], _Time] = {}  # by the entrant and the problem's label
        self.described: dict[str, dict[str, Any]] = {}
        self.untimed: list[str] = []
        for number, row in enumerate(content["results"], start=1):
            self._read_row(row if isinstance(row, dict) else {}, content.get("runs"), number)

    def _read_row(self, row: dict[str, Any], runs: Any, number: int) -> None:
        row = {"runs": runs} | row
        least = {"m": 1, "n": 1, "k": 1}
        if "mean_us" in row:
            least |= {"mean_us": 1e-9, "std_us": 0, "runs": 1}  # type: ignore[dict-item]
        for key in (key for key in least if not _is_number(row.get(key), least[key])):
            got = row.get(key)
            raise InputError(
                f"{self.path}, result {number}: expected a number as {key}, got {got!r}"
            )
        try:
            name, shape = str(row.get("requested")), problem_label(row)
        except TypeError as cause:
            raise InputError(f"{self.path}, result {number}: unknown operation") from cause
        self.described[shape] = {key: row[key] for key in (*"mnk", "operation") if key in row}
        if "mean_us" in row:
            self.times[name, shape] = _time_of(row)
        elif row.get("verdict") == "fail":
            self.untimed.append(f"{name} on {shape}, which failed in {self.path}")

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self.times))


def _change(a: list[_Time], b: list[_Time]) -> dict[str, Any]:
    """From one geometric mean to the other. The noise is three standard errors of their ratio."""
    before, after = (geometric_mean(time.mean for time in times) for times in (a, b))
    noise = max(3 * math.hypot(*(time.error for time in a + b)) / len(a), _LEAST_NOISE)
    change = after / before - 1
    within = abs(math.log(after / before)) <= noise
    return {"a_us": before, "b_us": after, "change": change, "noise": noise, "within_noise": within}


def standing(row: Mapping[str, Any], against: Mapping[str, Any]) -> str:
    """Whether one timed row is "faster" or "slower" than another, or a "tie" within the noise."""
    found = _change([_time_of(against)], [_time_of(row)])
    return "tie" if found["within_noise"] else "slower" if found["change"] > 0 else "faster"


def compare_runs(a: SavedRun, b: SavedRun) -> dict[str, Any]:
    pairs = [(name, name) for name in a.names if name in b.names]
    # What only A has is set against what only B has, if that is one thing each: two files, say.
    only_a, only_b = ([n for n in x.names if n not in y.names] for x, y in ((a, b), (b, a)))
    if len(only_a) == len(only_b) == 1:
        pairs.append((only_a[0], only_b[0]))
    rows, means, used_a, used_b = [], [], [], []
    for old, new in pairs:
        label = {"requested": old if old == new else f"{old} -> {new}"}
        shapes = [shape for name, shape in a.times if name == old and (new, shape) in b.times]
        before, after = [a.times[old, s] for s in shapes], [b.times[new, s] for s in shapes]
        for shape, x, y in zip(shapes, before, after, strict=True):
            rows.append(a.described[shape] | label | _change([x], [y]))
            used_a.append((old, shape))
            used_b.append((new, shape))
        if shapes:
            means.append(label | {"shapes": len(shapes)} | _change(before, after))
    if not rows:
        raise InputError(f"{a.path} and {b.path} have timed no strategy on the same shape")
    left = [
        f"{name} on {shape}, which only {run.path} has timed"
        for run, used in ((a, set(used_a)), (b, set(used_b)))
        for name, shape in run.times
        if (name, shape) not in used
    ]
    warnings = [
        f"the runs differ in {key}: {a.about[key]} in A, and {b.about[key]} in B"
        for key in a.about
        if None not in (a.about[key], b.about.get(key)) and a.about[key] != b.about[key]
    ]
    found = {"results": rows, "geometric_means": means, "warnings": warnings}
    return found | {"not_compared": [*a.untimed, *b.untimed, *left]}
