"""report.md: a report's content as Markdown, to paste into an issue."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from mxfp4_mm.cli.bench import times_table
from mxfp4_mm.cli.runs import problems_found
from mxfp4_mm.cli.tune import config_lines, winner_label
from mxfp4_mm.harness.saved_runs import problem_label
from mxfp4_mm.shapes import BENCHMARK_SHAPES
from mxfp4_mm.target import MI355X

# Geometric means over the task's six benchmarks on an MI355X, in microseconds, as others gave them.
QUOTED_SCORES = {
    "The task's reference, as one entrant measured it": 22.9,
    "An entry that injects tiles into aiter's table": 12.84,
    "Rank 8 on the leaderboard": 7.934,
    "Rank 2 on the leaderboard": 7.590,
}


def _text(value: object) -> str:
    """Names and errors come from users' code, and must not become markup."""
    return re.sub(r"([\\`*<>|\[\]@#]|(?<!\w)_)", r"\\\1", " ".join(str(value).split()))


def _table(columns: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [columns, ["---"] * len(columns), *(map(_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {_text(line)}" for line in lines)


def _checks(rows: Sequence[dict[str, Any]]) -> list[str]:
    count = Counter((row["requested"], row["verdict"]) for row in rows)
    verdicts, names = ("pass", "fail", "skipped"), dict.fromkeys(name for name, _ in count)
    cells = [(name, *(count[name, verdict] for verdict in verdicts)) for name in names]
    return ["## Checks", _table(("strategy", *verdicts), cells), _bullets(problems_found(rows))]


def _tuning(state: dict[str, Any]) -> list[str]:
    def time(row: dict[str, Any], key: str) -> str:
        return f"{row[key]:.2f}" if row.get(key) else "-"

    cells = [
        (
            problem_label(r),
            r.get("tried", 0),
            time(r, "built_in_us"),
            time(r, "best_us"),
            winner_label(r),
        )
        for r in state["tuning"]
    ]
    columns = "M x N x K", "fused candidates", "built-in µs", "tuned µs", "fastest strategy"
    more = "Time ran out. Run the same command again to go on tuning."
    lines = [line for row in state["tuning"] for line in config_lines(row)]
    parts = ["## Tuning", _table(columns, cells), _bullets(lines)]
    if state.get("left_out"):
        parts += ["These were left out:", _bullets(state["left_out"])]
    return [*parts, more * state.get("tuning_ran_out_of_time", False)]


def _public_scores(state: dict[str, Any]) -> list[str]:
    timed = {
        problem_label(r) for r in state["results"] if r["requested"] == "auto" and "mean_us" in r
    }
    cells = [(name, f"{score:.2f}", "quoted") for name, score in QUOTED_SCORES.items()]
    note = "This run did not time exactly the task's six benchmarks, so it has no score."
    if timed == set(map(str, BENCHMARK_SHAPES)) and "auto" in state["geometric_means"]:
        cells.append(
            ("This run's auto", f"{state['geometric_means']['auto']['mean_us']:.2f}", "measured")
        )
        note = "The quoted scores were taken on other machines."
    return ["## Beside the public MI355X scores", _table(("entry", "µs", "source"), cells), note]


def report_page(state: dict[str, Any]) -> str:
    used = ", ".join(f"{name} {version}" for name, version in state["versions"].items() if version)
    parts = [
        f"# mxfp4-mm on {_text(state['device'])}",
        "This run has not finished. Run the same command again to resume."
        * (not state["finished"]),
        _bullets([f"Date: {state['date']}", f"Architecture: {state['arch']}", f"Versions: {used}"]),
    ]
    if state["results"]:
        method = "Measured on this device: mean ± deviation. The baseline is quantize + BLAS."
        failed = [
            row for row in state["results"] if row["verdict"] == "fail" and "label" not in row
        ]
        parts += ["## Times", _table(*times_table(state["results"])), method]
        parts.append(_bullets(problems_found(failed)))
    if state["arch"] == MI355X.arch:
        parts += _public_scores(state)
    parts += [*_checks(state["checks"]), *_tuning(state)]
    if made := state.get("bundle"):
        about = f"submission.py holds {', '.join(made['strategies'])}, and was right here on"
        parts += ["## Bundle", _text(f"{about} {len(made['ran'])} shapes.")]
    if state["failures"]:
        parts += ["## Steps that failed", _bullets(state["failures"])]
    return "\n\n".join(filter(None, parts)) + "\n"
