"""Print the tables of what `benchmarks.peers` or `benchmarks.experts` saved. This needs no GPU.

Several files are read as one run, in which a later time of the same job replaces an earlier one.
"""

import argparse
import itertools
import json
import math
import statistics
from bisect import bisect
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mxfp4_mm.support.files import write_atomically

METHODS = ("cold", "graph")
_RANGE_STARTS = (9, 33, 128, 512, 2048)

Record = dict[str, Any]  # a name, a cell, and the microseconds of each method or a "failure"
Cell = tuple[Any, ...]  # M, N and K; or the tokens, the mixture and the routing
Times = dict[Cell, dict[str, float]]  # by the entrant's name


class Ratio(NamedTuple):
    """The time of the fastest of the peers over ours, in the cells of a range of M."""

    ours: str
    peers: tuple[str, ...]
    least: int = 1
    most: float = math.inf


_LAYERS = (
    Ratio("bf16", ("Humming bf16", "Marlin")),
    Ratio("fp8", ("Humming FP8",), 128),
    Ratio("fp16", ("Humming fp16",)),
    Ratio("gemm", ("quantize + cuBLAS",), 1024),
)
# Under MXFP4_ARCH. Humming would still use Hopper's instructions, while Marlin has only sm_80's.
_OLDER_GPU = (
    Ratio("bf16", ("Marlin",), 1, 16),
    Ratio("bf16", ("Marlin",), 32, 256),
    Ratio("bf16", ("cuBLAS bf16",), 4096, 4096),
)
_EXPERTS = (
    Ratio("bf16", ("Humming bf16", "Marlin", "triton_kernels")),
    Ratio("fp8", ("Humming FP8",), 64),
)


def _ratios_of(record: Record, arch: str | None) -> Sequence[Ratio]:
    return _EXPERTS if "mixture" in record else _OLDER_GPU if arch else _LAYERS


def is_compared(name: str, cell: Record, arch: str | None) -> bool:
    return any(
        name in (ratio.ours, *ratio.peers) and ratio.least <= cell["m"] <= ratio.most
        for ratio in _ratios_of(cell, arch)
    )


def _cell_of(record: Record) -> Cell:
    return tuple(record[key] for key in ("m", "n", "k", "mixture", "routing") if key in record)


def _label(cell: Cell) -> str:
    return "x".join(map(str, cell)) if isinstance(cell[1], int) else "{1}, {2}, {0}".format(*cell)


def save(path: Path, run: dict[str, str], records: Sequence[Record]) -> None:
    lines = ",\n".join(map(json.dumps, records))
    write_atomically(path, f'{{"run": {json.dumps(run)}, "times": [\n{lines}\n]}}\n'.encode())


def best_times(records: Sequence[Record], method: str) -> Times:
    """Every cell that was tried, with each entrant's least time over its settings."""
    times: Times = {_cell_of(record): {} for record in records}
    for record in (record for record in records if method in record):
        own, name = times[_cell_of(record)], record["name"]
        own[name] = min(own.get(name, math.inf), record[method])
    return times


def mean_time(times: Times, name: str, cells: Iterable[Cell]) -> float:
    """The geometric mean, which is NaN unless every cell has a time."""
    own = [times[cell].get(name) for cell in cells]
    return math.nan if None in own else statistics.geometric_mean(filter(None, own))


def _print_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print("\n|", " | ".join(titles), "|\n" + "|---" * len(titles) + "|")
    for row in rows:
        print("|", " | ".join(row), "|")


def grouped_by_m(cells: Collection[Cell]) -> dict[str, list[Cell]]:
    """By each M if all layers have the same values of M, and otherwise by ranges."""
    ms = sorted({cell[0] for cell in cells})
    is_grid = len(ms) * len({cell[1:] for cell in cells}) == len(cells)
    groups: dict[str, list[Cell]] = {}
    for _, same in itertools.groupby(ms, lambda m: m if is_grid else bisect(_RANGE_STARTS, m)):
        own = [*same]
        label = str(own[0]) + f" to {own[-1]}" * (len(own) > 1)
        groups[label] = [cell for cell in cells if cell[0] in own]
    return groups


def _print_times(names: Sequence[str], methods: dict[str, Times], has_means: bool) -> None:
    cells = [*next(iter(methods.values()))]
    groups = grouped_by_m(cells) if has_means else {_label(cell): [cell] for cell in cells}

    def entry(name: str, own: Sequence[Cell]) -> str:
        means = (mean_time(times, name, own) for times in methods.values())
        return " / ".join("-" if math.isnan(t) else f"{t:.{int(t < 100)}f}" for t in means)

    rows = ([label, *(entry(name, own) for name in names)] for label, own in groups.items())
    _print_table(["M" if has_means else "Cell", *names], rows)


def _ratio_rows(ratio: Ratio, names: Sequence[str], parts: dict[str, Times]) -> Iterator[list[str]]:
    """A cell counts if ours and at least one of the peers have a time in it."""
    peers = ", ".join(peer + " (not run)" * (peer not in names) for peer in ratio.peers)
    span = f"{ratio.least} up" if ratio.most == math.inf else f"{ratio.least} to {ratio.most}"
    for part, times in parts.items():
        cells = {cell: own for cell, own in times.items() if ratio.least <= cell[0] <= ratio.most}
        ratios = {
            cell: min(theirs) / own[ratio.ours]
            for cell, own in cells.items()
            if ratio.ours in own and (theirs := [own[p] for p in ratio.peers if p in own])
        }
        if ratios:
            mean, worst = (
                statistics.geometric_mean(ratios.values()),
                min(ratios, key=ratios.__getitem__),
            )
            figures = f"{mean:.2f}", f"{ratios[worst]:.2f} at {_label(worst)}"
            yield [ratio.ours, peers, span, part, f"{len(ratios)} of {len(cells)}", *figures]


def print_tables(records: Sequence[Record], arch: str | None = None) -> None:
    """The times, each job that has none, and the ratios."""
    names = [*dict.fromkeys(record["name"] for record in records)]
    parts = {m: best_times(records, m) for m in METHODS if any(m in each for each in records)}
    is_mixture = "mixture" in records[0]
    if parts:
        _print_times(names, parts, has_means=not is_mixture)
    if failed := [record for record in records if "failure" in record]:
        rows = ((r["name"], _label(_cell_of(r)), r["failure"].replace("|", "/")) for r in failed)
        _print_table(["No time for", "Cell", "Cause"], dict.fromkeys(rows))
    for routing in dict.fromkeys(record["routing"] for record in records if is_mixture):
        own = [record for record in records if record["routing"] == routing]
        parts[f"graph, {routing} only"] = best_times(own, "graph")
    ratios = _ratios_of(records[0], arch)
    _print_table(
        ["Ours", "The fastest of", "M", "Method", "Cells", "Geometric mean", "Lowest"],
        (row for ratio in ratios for row in _ratio_rows(ratio, names, parts)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    runs = [json.loads(path.read_text()) for path in parser.parse_args().files]
    if len({(r["run"]["gpu"], r["run"].get("arch"), "mixture" in r["times"][0]) for r in runs}) > 1:
        raise SystemExit("these files are not of one benchmark, one GPU and one MXFP4_ARCH")
    for each in runs:
        print(", ".join(f"{key} {value}" for key, value in each["run"].items()))
    latest = {
        (record["name"], _cell_of(record), record.get("padding"), record.get("overlap")): record
        for each in runs
        for record in each["times"]
    }
    print_tables([*latest.values()], runs[0]["run"].get("arch"))


if __name__ == "__main__":
    main()
