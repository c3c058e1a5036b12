"""The loop over shapes, strategies and files that `check` and `bench` share."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import typer

from mxfp4_mm.backends.base import is_installed
from mxfp4_mm.bundling.server_rules import cautions, refusals
from mxfp4_mm.cli.common import progress
from mxfp4_mm.errors import InputError, UnsupportedError
from mxfp4_mm.harness.entrants import (
    Entrant,
    UsersEntrant,
    check_and_time,
    file_entrant,
    strategy_entrant,
    with_baselines,
)
from mxfp4_mm.harness.jobs import Row, baselines_job
from mxfp4_mm.harness.saved_runs import problem_label
from mxfp4_mm.harness.trials import last_trial, require_memory
from mxfp4_mm.harness.without_gpu import INTERPRETER, compile_job, interpret_job
from mxfp4_mm.harness.worker import JobError, Runner, Worker
from mxfp4_mm.layouts import ceil_div
from mxfp4_mm.problem import TASK_OPERATION, Problem
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.strategies.expand import EXPAND
from mxfp4_mm.strategies.registry import STRATEGIES, strategy_named
from mxfp4_mm.support.files import read_text
from mxfp4_mm.target import MI355X

# In weights times tiles of 16 rows. The interpreter takes a few seconds for so many.
_MOST_INTERPRETED = 1 << 21
_TOO_LARGE = (
    "larger shapes only compiled for an MI355X; to interpret one, name it alone with --shape"
)
StrategyOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help="A strategy, routes, or all. Repeatable. Default: MXFP4_STRATEGY, or auto.",
    ),
]
FilesArgument = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="[FILE]...",
        help="Submission files to set beside the strategies. Each is executed, with your rights.",
    ),
]


@dataclass
class Runs:
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_refused: bool = False  # the server would refuse a file
    lacks: str | None = None  # why something that was asked for has no verdict

    def exit(self) -> typer.Exit:
        if self.is_refused or any(row["verdict"] == "fail" for row in self.rows):
            return typer.Exit(1)
        if self.lacks:
            typer.echo(f"error: {self.lacks}", err=True)
        return typer.Exit(2 * bool(self.lacks))


def all_strategies(problems: Sequence[Problem]) -> list[str]:
    """The task's call goes without the one built-in strategy that is only for layers."""
    is_task = all(problem.operation == TASK_OPERATION for problem in problems)
    return [name for name, each in STRATEGIES.items() if not (is_task and each is EXPAND)]


def strategy_names(options: Sequence[str] | None, problems: Sequence[Problem]) -> list[str]:
    names = []
    settings = current_settings()  # which also loads the plug-ins
    for text in options or [settings.strategy]:
        is_all = text.strip().lower() == "all"
        names += (
            all_strategies(problems)
            if is_all
            else [strategy_named(text, "--strategy").name.lower()]
        )
    return list(dict.fromkeys(names))


def _read_rules(file: str, runs: Runs) -> list[str]:
    source = read_text(Path(file), "the submission")
    hard, soft = refusals(source), cautions(source)
    runs.is_refused |= bool(hard)
    runs.notes += [f"{file} breaks a rule of the server: {fault}" for fault in hard]
    runs.notes += [f"{file}, before you upload it: {fault}" for fault in soft]
    return hard + soft


def file_names(paths: Sequence[Path] | None, problems: Sequence[Problem]) -> list[str]:
    """The submissions that were named, once each, with a warning that they are about to run."""
    files = list(dict.fromkeys(map(str, paths or ())))
    for file in files:
        if file in STRATEGIES:
            raise InputError(f"{file} is the name of both a file and a strategy")
        read_text(Path(file), "the submission")
        if problems[0].operation != TASK_OPERATION:
            raise InputError(f"{file}: a submission file computes only the task's call")
    for file in files:
        typer.echo(f"Executing {file} in a process of its own, which is not a sandbox.", err=True)
    return files


def _interpret(entrant: UsersEntrant, rows: dict[Problem, Row]) -> None:
    """Of the shapes that it skipped, check the small ones or the smallest, and compile the rest."""

    def work(problem: Problem) -> int:
        return ceil_div(problem.shape.m, 16) * problem.shape.n * problem.shape.k

    has_one, worker, own = False, entrant.elsewhere, (entrant.build, entrant.name)
    for problem in sorted((each for each in rows if rows[each]["verdict"] == "skipped"), key=work):
        if entrant.stopped and entrant.failure and entrant.failure.kind != "absent":
            return
        try:
            if has_one and work(problem) > _MOST_INTERPRETED:
                found = worker.run(compile_job, *own, problem._replace(target=MI355X))
                found = {"reason": found.get("reason", _TOO_LARGE)}
            else:
                found = worker.run(interpret_job, *own, problem)
                has_one |= found["verdict"] != "skipped"
        except JobError as failure:
            if failure.kind == "hang":
                failure = JobError(f"without a GPU, {failure.reason}", "absent")
            found, has_one = entrant.failed(failure, problem), True
        rows[problem] |= found


def run_all(
    problems: Sequence[Problem],
    strategies: Sequence[str] | None,
    paths: Sequence[Path] | None,
    timeout: float,
    timings: int = 0,
) -> Runs:
    """Check everything on each shape. A strategy that is asked for alone must be able to run."""
    runs, names = Runs(), strategy_names(strategies, problems)
    for problem in problems:
        require_memory(problem)
    rules = {file: _read_rules(file, runs) for file in file_names(paths, problems)}
    interprets = not timings and problems[0].target.kind == "cpu" and is_installed("triton")

    with ExitStack() as stack:
        stack.callback(last_trial.cache_clear)
        worker = stack.enter_context(Worker(timeout))
        entrants = [strategy_entrant(name, worker, stack) for name in names]
        entrants += [file_entrant(file, timeout, stack) for file in rules]
        users = [entrant for entrant in entrants if isinstance(entrant, UsersEntrant)]
        table: dict[Entrant, dict[Problem, Row]] = {entrant: {} for entrant in entrants}
        for problem in progress(problems, "Timing" if timings else "Checking"):
            rows = check_and_time(entrants, problem, timings)
            kinds = [entrant.failure.kind for entrant in entrants if entrant.failure]
            if "memory" in kinds:
                runs.lacks = "there is too little memory for what was skipped"
            if len(entrants) == 1 and kinds == ["refusal"]:
                raise InputError(rows[0]["reason"])
            if not (kinds or users) and all(row["verdict"] == "skipped" for row in rows):
                reason = rows[0]["reason"]
                raise UnsupportedError(f"strategy {names[0]} cannot run {problem.label}: {reason}")
            times = {}
            if any("mean_us" in row for row in rows):
                try:
                    times = Runner().run(baselines_job, problem, timings, math.inf)
                except JobError as failure:
                    runs.notes.append(f"The baselines failed on {problem.label}: {failure.reason}")
            for entrant, row in zip(entrants, rows, strict=True):
                more = {"broken_rules": rules[entrant.name]} if entrant.name in rules else {}
                table[entrant][problem] = with_baselines(row, times) | more
        for entrant in users if interprets and not runs.lacks else ():
            _interpret(entrant, table[entrant])

    runs.rows = [table[entrant][problem] for problem in problems for entrant in entrants]
    idle = [e for e in entrants if all(row["verdict"] == "skipped" for row in table[e].values())]
    for entrant in idle:
        if entrant.name in rules or idle == entrants:
            reason = table[entrant][problems[0]]["reason"]
            runs.lacks = runs.lacks or f"{entrant.name} cannot run here: {reason}"
    if any(row["device"] == INTERPRETER for row in runs.rows):
        runs.notes.append(
            "interpreter: compiled for an MI355X, and then interpreted on the CPU. That checks "
            "the arithmetic and the addresses, but not races or the machine code."
        )
    return runs


def strategy_label(row: Row) -> str:
    """The strategy that was asked for, and the one that ran if that is another."""
    return ": ".join(dict.fromkeys((row["requested"], row["strategy"])))


def problems_found(rows: Sequence[Row]) -> list[str]:
    """A line for each failure, each reason for skipping and each note."""
    lines = (
        f"{row['requested']} skipped: {row['reason']}"
        if row["verdict"] == "skipped"
        else f"{row['requested']} FAILED on {problem_label(row)}: {row['reason']}"
        for row in rows
        if row["reason"]
    )
    notes = (f"{row['requested']}: {row['note']}" for row in rows if "note" in row)
    return list(dict.fromkeys([*lines, *notes]))
