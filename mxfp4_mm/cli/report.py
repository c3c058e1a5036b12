"""`mxfp4-mm report`: check, tune, benchmark and bundle in one go, saving after every step."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from mxfp4_mm.bundling.seal import require_replaceable
from mxfp4_mm.cli.bench import RunsOption, default_runs
from mxfp4_mm.cli.bundle import write_bundle
from mxfp4_mm.cli.common import (
    JsonOption,
    ShapesOption,
    TimeoutOption,
    parse_shapes,
    print_json,
    progress,
    shape_label,
)
from mxfp4_mm.cli.output import say
from mxfp4_mm.cli.report_page import report_page
from mxfp4_mm.cli.tune import kernel_row, open_search, race_row
from mxfp4_mm.errors import InputError
from mxfp4_mm.files import read_json, write_atomically, write_json
from mxfp4_mm.harness.entrants import Entrant, geometric_means, strategy_entrant, with_baselines
from mxfp4_mm.harness.jobs import Row, baselines_job
from mxfp4_mm.harness.provenance import provenance
from mxfp4_mm.harness.search import Search
from mxfp4_mm.harness.trials import require_memory
from mxfp4_mm.harness.tuner import strategy_label, untuned_problem
from mxfp4_mm.harness.worker import DEFAULT_TIMEOUT, JobError, Runner
from mxfp4_mm.runtime.tuning_table import TuningTable
from mxfp4_mm.runtime.variables import current_settings, forget_settings, using_tuning_table
from mxfp4_mm.shapes import BENCHMARK_SHAPES, TASK_SHAPES, Shape
from mxfp4_mm.strategies.fused import fused_refusal
from mxfp4_mm.strategies.registry import STRATEGIES

FORMAT, VERSION = "mxfp4-mm report", 1
# Every shape gets its most promising candidates before any shape gets more.
_CANDIDATES_BY_ROUND = (3, 12, 32, 64)
_SECONDS_PER_TIMING = 10.0
_LISTS = ("checks", "tuning", "results", "failures")


def _resumed(path: Path, about: dict[str, Any]) -> dict[str, Any]:
    new = {"format": FORMAT, "version": VERSION, **about, **{key: [] for key in _LISTS}}
    if not path.exists():
        return new
    old = read_json(path, "report")
    is_ours = isinstance(old, dict) and (old.get("format"), old.get("version")) == (FORMAT, VERSION)
    rows = [old.get(key) for key in _LISTS[:3]] if is_ours else [None]
    if not all(
        isinstance(each, list) and all(isinstance(r, dict) and {*"mnk"} <= r.keys() for r in each)
        for each in rows
    ):
        raise InputError(f"{path} is damaged or is not a report; remove it, or name another folder")
    for key in ("device", "compute_units", "versions"):
        if old.get(key) != about[key]:
            raise InputError(
                f"{path} was made with {key} {old.get(key)}, not {about[key]}; name another folder"
            )
    return old | about | {"failures": []}


class Report:
    """The steps of one run. `state` is the content of report.json."""

    def __init__(self, folder: Path, state: dict[str, Any], search: Search, runs: int) -> None:
        self.folder, self.state, self.search, self.runs = folder, state, search, runs
        self.table, self.device = folder / "tuning.json", state["device"]
        names = sorted(STRATEGIES, key=lambda name: name != "auto")
        self.entrants = [strategy_entrant(name, search.timer, isolate=True) for name in names]

    def save(self) -> None:
        self.state["geometric_means"] = geometric_means(self.state["results"])
        write_json(self.folder / "report.json", self.state)
        write_atomically(self.folder / "report.md", report_page(self.state).encode())

    def _find(self, key: str, shape: Shape, name: str | None = None) -> Row | None:
        rows = (row for row in self.state[key] if shape_label(row) == str(shape))
        return next((row for row in rows if row.get("requested") == name), None)

    def _put(self, key: str, shape: Shape, row: Row) -> None:
        if (old := self._find(key, shape, row.get("requested"))) is None:
            self.state[key].append(old := {})
        old.clear()
        old.update(shape._asdict() | row)
        self.save()

    def attempt(self, what: str, step: Callable[..., Any], *arguments: Any) -> Any:
        """Run a step, and if it fails, record that and go on."""
        try:
            return Runner().run(step, *arguments)
        except JobError as failure:
            typer.echo(f"{what} failed: {failure.reason}", err=True)
            self.state["failures"].append(f"{what}: {failure.reason}")
            self.save()
            return None

    def check(self, shapes: Sequence[Shape]) -> None:
        pairs = [(entrant, shape) for shape in shapes for entrant in self.entrants]
        for entrant, shape in progress(pairs, "Checking"):
            label = strategy_label(entrant.name)
            if (self._find("checks", shape, entrant.name) or {}).get("label") != label:
                row = entrant.row(shape, self.device, runs=0)
                if row["verdict"] != "pass":  # so that the race does not meet it again
                    self.search.journal.record(untuned_problem(shape), label, row["reason"])
                self._put("checks", shape, row | {"label": label})

    def tune(self, shapes: Sequence[Shape]) -> None:
        for limit in _CANDIDATES_BY_ROUND:
            for shape in shapes:
                if self.search.has_time():
                    self.attempt(f"Tuning {shape}", self._tune_shape, shape, limit)

    def _tune_shape(self, shape: Shape, limit: int) -> None:
        problem, row = untuned_problem(shape), dict(self._find("tuning", shape) or {})
        labels, before = sorted(map(strategy_label, STRATEGIES)), row.get("best")
        if not fused_refusal(problem) and row.get("limit", 0) < limit:
            row |= kernel_row(self.search, problem, self.table, limit)
            if self.search.has_time():
                row["limit"] = limit
        if row.get("raced") != labels or row.get("best") != before:
            row["raced"] = None
            if self.search.has_time():
                found = race_row(self.search, problem, self.table)
                row |= {key: found[key] for key in ("winner", "strategies_us", "left_out")}
                row["raced"] = labels if self.search.has_time() else None
        if row != self._find("tuning", shape):
            self.state["results"] = [
                r for r in self.state["results"] if shape_label(r) != str(shape)
            ]
            self._put("tuning", shape, row)

    def _bench_row(self, entrant: Entrant, shape: Shape, times: Row) -> Row:
        checked = self._find("checks", shape, entrant.name)
        if checked and checked["verdict"] != "pass":
            return dict(checked)
        row = entrant.row(shape, self.device, self.runs, _SECONDS_PER_TIMING)
        if "mean_us" in row and not times:
            arguments = baselines_job, shape, self.runs, _SECONDS_PER_TIMING
            times |= (
                self.attempt(f"The baselines on {shape}", self.search.timer.run, *arguments) or {}
            )
        return with_baselines(row, times)

    def bench(self, shapes: Sequence[Shape]) -> None:
        forget_settings()
        self.search.timer.run(forget_settings)  # so that both read the finished table
        self.state["settings"] = provenance(untuned_problem(shapes[0]).target, current_settings())[
            "settings"
        ]
        for shape in progress(shapes, "Benchmarking"):
            times: Row = {}
            for entrant in self.entrants:
                if (self._find("results", shape, entrant.name) or {}).get("runs") is None:
                    self._put("results", shape, self._bench_row(entrant, shape, times))

    def bundle(self, shapes: Sequence[Shape]) -> None:
        typer.echo("Bundling", err=True)
        self.state["bundle"] = None
        require_replaceable(path := self.folder / "submission.py")
        settings = replace(current_settings(), strategy="auto")
        made = write_bundle(path, settings, shapes, self.search.timer.timeout)
        if made["faults"]:
            raise InputError("; ".join(made["faults"]))
        self.state["bundle"] = made


def report(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Where to write.")],
    minutes: Annotated[float, typer.Option(min=0, help="The time to take, tuning included.")] = 30,
    shapes: ShapesOption = None,
    runs: RunsOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT,
    as_json: JsonOption = False,
) -> None:
    """Check, tune, benchmark and bundle on this machine, and write it all to one folder.

    It saves as it goes. Run the same command again to resume, or to tune for longer.
    """
    start, runs = time.monotonic(), runs or default_runs()
    checked, timed = parse_shapes(shapes, TASK_SHAPES), parse_shapes(shapes, BENCHMARK_SHAPES)
    _, target, settings = untuned_problem(checked[0])
    for shape in checked:
        require_memory(shape, target.device)
    with ExitStack() as stack:
        table = Path(os.path.abspath(output / "tuning.json"))
        search = stack.enter_context(closing(open_search(table, max(runs // 5, 2), timeout)))
        state = _resumed(output / "report.json", provenance(target, settings))
        state |= {"runs": runs, "minutes": minutes, "finished": False}
        TuningTable(table).save()
        stack.enter_context(using_tuning_table(table))
        steps = Report(output, state, search, runs)
        steps.save()
        steps.attempt("Checking", steps.check, checked)
        # The benchmarks and the bundle's run take about as long as the checks, and a little more.
        state.setdefault("check_seconds", round(time.monotonic() - start, 1))
        search.deadline = start + 60 * minutes - min(1.5 * state["check_seconds"], 30 * minutes)
        steps.tune(timed)
        state["tuning_ran_out_of_time"] = not search.has_time()
        steps.attempt("Benchmarking", steps.bench, timed)
        search.close()
        steps.attempt("Bundling", steps.bundle, checked)
        state["finished"] = True
        steps.save()
    if as_json:
        print_json(state)
    else:
        say(f"{report_page(state)}\nWrote {output / 'report.md'}, with report.json beside it.")
    rows = (*state["checks"], *state["results"])
    raise typer.Exit(int(bool(state["failures"]) or any(row["verdict"] == "fail" for row in rows)))
