"""`mxfp4-mm report`: check, tune, benchmark and bundle in one go, saving after every step."""

import os
import shlex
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
from mxfp4_mm.cli.common import JsonOption, TimeoutOption, print_json, progress
from mxfp4_mm.cli.output import say
from mxfp4_mm.cli.report_page import report_page
from mxfp4_mm.cli.selection import Selection, selecting
from mxfp4_mm.cli.tune import kernel_row, open_search, race_row
from mxfp4_mm.errors import InputError
from mxfp4_mm.harness.entrants import Entrant, geometric_means, strategy_entrant, with_baselines
from mxfp4_mm.harness.jobs import Row, baselines_job
from mxfp4_mm.harness.provenance import provenance
from mxfp4_mm.harness.saved_runs import problem_label
from mxfp4_mm.harness.search import Search
from mxfp4_mm.harness.trials import require_memory
from mxfp4_mm.harness.tuner import config_candidates, strategy_label
from mxfp4_mm.harness.worker import DEFAULT_TIMEOUT, JobError, Runner
from mxfp4_mm.problem import TASK_OPERATION, Problem
from mxfp4_mm.runtime.tuning_table import TuningTable
from mxfp4_mm.runtime.variables import current_settings, forget_settings, using_tuning_table
from mxfp4_mm.shapes import BENCHMARK_SHAPES, TASK_SHAPES
from mxfp4_mm.strategies.registry import STRATEGIES
from mxfp4_mm.support.files import read_json, write_atomically, write_json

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
        self.table = folder / "tuning.json"
        names = sorted(STRATEGIES, key=lambda name: name != "auto")
        self.entrants = [strategy_entrant(name, search.timer, isolate=True) for name in names]

    def save(self) -> None:
        self.state["geometric_means"] = geometric_means(self.state["results"])
        write_json(self.folder / "report.json", self.state)
        write_atomically(self.folder / "report.md", report_page(self.state).encode())

    def _find(self, key: str, problem: Problem, name: str | None = None) -> Row | None:
        rows = (row for row in self.state[key] if row.get("requested") == name)
        return next((row for row in rows if problem_label(row) == problem.label), None)

    def _put(self, key: str, problem: Problem, row: Row) -> None:
        if (old := self._find(key, problem, row.get("requested"))) is None:
            self.state[key].append(old := {})
        old.clear()
        old.update(problem.described() | row)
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

    def check(self, problems: Sequence[Problem]) -> None:
        pairs = [(entrant, problem) for problem in problems for entrant in self.entrants]
        for entrant, problem in progress(pairs, "Checking"):
            label = strategy_label(entrant.name)
            if (self._find("checks", problem, entrant.name) or {}).get("label") != label:
                row = entrant.row(problem, runs=0)
                if row["verdict"] != "pass":  # so that the race does not meet it again
                    self.search.journal.record(problem, label, row["reason"])
                self._put("checks", problem, row | {"label": label})

    def tune(self, problems: Sequence[Problem]) -> None:
        for limit in _CANDIDATES_BY_ROUND:
            for problem in problems:
                if self.search.has_time():
                    self.attempt(f"Tuning {problem.label}", self._tune_problem, problem, limit)

    def _tune_problem(self, problem: Problem, limit: int) -> None:
        row = dict(self._find("tuning", problem) or {})
        labels, before = sorted(map(strategy_label, STRATEGIES)), row.get("best")
        if config_candidates(problem) and row.get("limit", 0) < limit:
            row |= kernel_row(self.search, problem, self.table, limit)
            if self.search.has_time():
                row["limit"] = limit
        if row.get("raced") != labels or row.get("best") != before:
            row["raced"] = None
            if self.search.has_time():
                found = race_row(self.search, problem, self.table)
                row |= {key: found[key] for key in ("winner", "strategies_us", "left_out")}
                row["raced"] = labels if self.search.has_time() else None
        if row != self._find("tuning", problem):
            self.state["results"] = [
                r for r in self.state["results"] if problem_label(r) != problem.label
            ]
            self._put("tuning", problem, row)

    def _bench_row(self, entrant: Entrant, problem: Problem, times: Row) -> Row:
        checked = self._find("checks", problem, entrant.name)
        if checked and checked["verdict"] != "pass":
            return dict(checked)
        row = entrant.row(problem, self.runs, _SECONDS_PER_TIMING)
        if "mean_us" in row and not times:
            arguments = baselines_job, problem, self.runs, _SECONDS_PER_TIMING
            times |= (
                self.attempt(f"The baselines on {problem.label}", self.search.timer.run, *arguments)
                or {}
            )
        return with_baselines(row, times)

    def bench(self, problems: Sequence[Problem]) -> None:
        forget_settings()
        self.search.timer.run(forget_settings)  # so that both read the finished table
        self.state["settings"] = provenance(problems[0].target, current_settings())["settings"]
        for problem in progress(problems, "Benchmarking"):
            times: Row = {}
            for entrant in self.entrants:
                if (self._find("results", problem, entrant.name) or {}).get("runs") is None:
                    self._put("results", problem, self._bench_row(entrant, problem, times))

    def bundle(self, problems: Sequence[Problem]) -> None:
        typer.echo("Bundling", err=True)
        self.state["bundle"] = None
        require_replaceable(path := self.folder / "submission.py")
        settings = replace(current_settings(), strategy="auto")
        made = write_bundle(path, settings, problems, self.search.timer.timeout)
        if made["faults"]:
            raise InputError("; ".join(made["faults"]))
        self.state["bundle"] = made


@selecting
def report(
    selection: Selection,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Where to write.")],
    minutes: Annotated[float, typer.Option(min=0, help="The time to take, tuning included.")] = 30,
    runs: RunsOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT,
    as_json: JsonOption = False,
) -> None:
    """Check, tune, benchmark and bundle on this machine, and write it all to one folder.

    It saves as it goes. Run the same command again to resume, or to tune for longer.
    """
    start, runs = time.monotonic(), runs or default_runs()
    checked = selection.problems(TASK_SHAPES)
    timed = checked if selection.model else selection.problems(BENCHMARK_SHAPES)
    _, target, settings = checked[0]
    for problem in checked:
        require_memory(problem)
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
        if checked[0].operation == TASK_OPERATION:
            steps.attempt("Bundling", steps.bundle, checked)
        state["finished"] = True
        steps.save()
    if as_json:
        print_json(state)
    else:
        say(f"{report_page(state)}\nWrote {output / 'report.md'}, with report.json beside it.")
        say(f"To run what it tuned: export MXFP4_TUNING_TABLE={shlex.quote(str(table))}")
    rows = (*state["checks"], *state["results"])
    raise typer.Exit(int(bool(state["failures"]) or any(row["verdict"] == "fail" for row in rows)))
