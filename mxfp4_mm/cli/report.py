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
from mxfp4_mm.cli.runs import FilesArgument, all_strategies, file_names
from mxfp4_mm.cli.selection import Selection, selecting
from mxfp4_mm.cli.tune import kernel_row, open_search, race_row
from mxfp4_mm.errors import InputError
from mxfp4_mm.harness.entrants import (
    Entrant,
    check_and_time,
    file_entrant,
    geometric_means,
    strategy_entrant,
    with_baselines,
)
from mxfp4_mm.harness.jobs import Row, baselines_job
from mxfp4_mm.harness.provenance import provenance
from mxfp4_mm.harness.saved_runs import problem_label
from mxfp4_mm.harness.search import Candidate, Search
from mxfp4_mm.harness.trials import require_memory
from mxfp4_mm.harness.tuner import (
    config_candidates,
    own_candidates,
    source_label,
    strategy_candidates,
    strategy_label,
)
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
    # Another release of ours may go on with a report, which then names each one that had a part.
    now, then = about["versions"], old.get("versions")
    earlier = str(then.get("mxfp4_mm")) if isinstance(then, dict) else ""
    needed = about | {"versions": now | {"mxfp4_mm": earlier}}
    for key in ("device", "compute_units", "versions"):
        if old.get(key) != needed[key]:
            raise InputError(
                f"{path} was made with {key} {old.get(key)}, not {about[key]}; name another folder"
            )
    releases = " and ".join(dict.fromkeys([*earlier.split(" and "), now["mxfp4_mm"]]))
    return old | about | {"versions": now | {"mxfp4_mm": releases}, "failures": []}


class Report:
    """The steps of one run. `state` is the content of report.json."""

    def __init__(
        self, folder: Path, state: dict[str, Any], search: Search, entrants: Sequence[Entrant]
    ) -> None:
        self.folder, self.state, self.search, self.runs = folder, state, search, state["runs"]
        self.table = folder / "tuning.json"
        self.entrants = entrants
        self._listed: dict[str, dict[str, list[Candidate]]] = {}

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

    def _candidates(self, problem: Problem) -> dict[str, list[Candidate]]:
        """Those of each strategy that has any."""
        if problem.label not in self._listed:
            found = {"fused": config_candidates(problem)} | own_candidates(self.search, problem)
            self._listed[problem.label] = {name: own for name, own in found.items() if own}
        return self._listed[problem.label]

    def compile(self, checked: Sequence[Problem], tuned: Sequence[Problem]) -> None:
        """What the checks and the first round need, at once, since that is most of a short run."""
        pairs = [
            (problem, each)
            for problem in checked
            for each in strategy_candidates(problem)
            if (self._find("checks", problem, each.value) or {}).get("label") != each.label
        ]
        for problem in tuned:
            lists = self._candidates(problem).values()
            pairs += [(problem, each) for own in lists for each in own[1 : _CANDIDATES_BY_ROUND[0]]]
        self.search.precompile(pairs, "Compiling")

    def check(self, problems: Sequence[Problem]) -> None:
        pairs = [(entrant, problem) for problem in problems for entrant in self.entrants]
        for entrant, problem in progress(pairs, "Checking"):
            name, is_file = entrant.name, entrant.name not in STRATEGIES
            label = source_label(f"file {name}", name) if is_file else strategy_label(name)
            old = self._find("checks", problem, name) or {}
            # A file that was skipped may since have got what it lacked.
            if old.get("label") != label or (is_file and old["verdict"] == "skipped"):
                row = entrant.check(problem)
                if row["verdict"] != "pass" and not is_file:  # so that the race does not meet it
                    self.search.journal.record(problem, label, row["reason"])
                if old != row | {"label": label}:
                    self._drop_results(problem)
                    self._put("checks", problem, row | {"label": label})

    def _drop_results(self, problem: Problem) -> None:
        kept = (row for row in self.state["results"] if problem_label(row) != problem.label)
        self.state["results"] = [*kept]

    def tune(self, problems: Sequence[Problem]) -> None:
        for limit in _CANDIDATES_BY_ROUND:
            for problem in problems:
                if self.search.has_time():
                    self.attempt(f"Tuning {problem.label}", self._tune_problem, problem, limit)
        self.state["left_out"] = [line for each in problems if (line := self._left_out(each))]

    def _left_out(self, problem: Problem) -> str | None:
        known, parts = self.search.journal.of(problem), []
        for name, own in self._candidates(problem).items():
            if untried := sum(each.label not in known for each in own):
                parts.append(f"{untried} of {len(own)} candidates of {name}")
        if not (self._find("tuning", problem) or {}).get("raced"):
            parts.append("the race of the strategies")
        return f"{problem.label}: {', '.join(parts)}" if parts else None

    def _tune_problem(self, problem: Problem, limit: int) -> None:
        row = dict(self._find("tuning", problem) or {})
        labels = sorted(map(strategy_label, all_strategies([problem])))
        known = self.search.journal.of(problem)
        for name, own in self._candidates(problem).items():
            old = row if name == "fused" else row.get("plugins", {}).get(name, {})
            is_new = "best" not in old or any(each.label not in known for each in own[:limit])
            if is_new and self.search.has_time():
                found = kernel_row(self.search, problem, self.table, name, own[:limit])
                if found["best"] != old.get("best"):
                    row["raced"] = None
                if name == "fused":
                    row |= found | {"limit": limit}
                else:
                    row["plugins"] = row.get("plugins", {}) | {name: found}
        if row.get("raced") != labels:
            row["raced"] = None
            if self.search.has_time():
                found = race_row(self.search, problem, self.table)
                row |= {key: found[key] for key in ("winner", "tied", "strategies_us", "left_out")}
                is_whole = all(each.label in known for each in strategy_candidates(problem))
                row["raced"] = labels if is_whole else None
        if row != self._find("tuning", problem):
            self._drop_results(problem)
            self._put("tuning", problem, row)

    def _bench_problem(self, problem: Problem) -> None:
        """Times are comparable only if they were taken in turns, so one that lacks redoes all."""
        checks = {e: self._find("checks", problem, e.name) or {} for e in self.entrants}
        right = [each for each in self.entrants if checks[each].get("verdict", "pass") == "pass"]
        rows = {each: dict(checks[each]) for each in self.entrants if each not in right}
        if not all("runs" in (self._find("results", problem, e.name) or {}) for e in right):
            timed, times = check_and_time(right, problem, self.runs, _SECONDS_PER_TIMING), None
            if any("mean_us" in row for row in timed):
                job = self.search.timer.run, baselines_job, problem, self.runs, _SECONDS_PER_TIMING
                times = self.attempt(f"The baselines on {problem.label}", *job)
            rows |= {
                e: with_baselines(row, times or {}) for e, row in zip(right, timed, strict=True)
            }
        for entrant in self.entrants:
            if entrant in rows:
                self._put("results", problem, rows[entrant])

    def bench(self, problems: Sequence[Problem]) -> None:
        forget_settings()
        self.search.timer.run(forget_settings)  # so that both read the finished table
        self.state["settings"] = provenance(problems[0].target, current_settings())["settings"]
        for problem in progress(problems, "Benchmarking"):
            self._bench_problem(problem)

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
    files: FilesArgument = None,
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
    names = file_names(files, checked)
    with ExitStack() as stack:
        table = Path(os.path.abspath(output / "tuning.json"))
        search = stack.enter_context(closing(open_search(table, max(runs // 5, 2), timeout)))
        state = _resumed(output / "report.json", provenance(target, settings))
        state |= {"runs": runs, "minutes": minutes, "finished": False}
        TuningTable(table).save()
        stack.enter_context(using_tuning_table(table))
        own = sorted(all_strategies(checked), key=lambda name: name != "auto")
        entrants = [strategy_entrant(name, search.timer, stack, isolate=True) for name in own]
        entrants += [file_entrant(name, timeout, stack) for name in names]
        steps = Report(output, state, search, entrants)
        steps.save()
        steps.attempt("Compiling", steps.compile, checked, timed if minutes else ())
        compiled = time.monotonic()
        steps.attempt("Checking", steps.check, checked)
        # The benchmarks and the bundle take a few times as long as the checks. However long
        # all that takes, tuning gets a third of the time.
        state.setdefault("check_seconds", round(time.monotonic() - compiled, 1))
        end = start + 60 * minutes - min(3 * state["check_seconds"], 30 * minutes)
        search.deadline = max(end, time.monotonic() + 20 * minutes)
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
