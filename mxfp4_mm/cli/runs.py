"""The loop over shapes, strategies and files that `check` and `bench` share."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import typer

from mxfp4_mm.bundling.server_rules import cautions, refusals
from mxfp4_mm.cli.common import progress
from mxfp4_mm.errors import InputError, UnsupportedError
from mxfp4_mm.harness.entrants import Entrant, strategy_entrant, uses_a_plugin, with_baselines
from mxfp4_mm.harness.jobs import Row, baselines_job
from mxfp4_mm.harness.saved_runs import problem_label
from mxfp4_mm.harness.trials import last_trial, require_memory
from mxfp4_mm.harness.worker import JobError, Runner, Worker
from mxfp4_mm.problem import TASK_OPERATION, Problem
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.strategies.registry import STRATEGIES, strategy_named
from mxfp4_mm.support.files import read_text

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
    lacks_memory: bool = False

    def exit(self) -> typer.Exit:
        if self.is_refused or any(row["verdict"] == "fail" for row in self.rows):
            return typer.Exit(1)
        if self.lacks_memory:
            typer.echo("error: there is too little memory for what was skipped", err=True)
        return typer.Exit(2 * self.lacks_memory)


def _strategy_names(options: Sequence[str] | None) -> list[str]:
    names = []
    settings = current_settings()  # which also loads the plug-ins
    for text in options or [settings.strategy]:
        is_all = text.strip().lower() == "all"
        names += [*STRATEGIES] if is_all else [strategy_named(text, "--strategy").name.lower()]
    return list(dict.fromkeys(names))


def _read_rules(file: str, runs: Runs) -> list[str]:
    source = read_text(Path(file), "the submission")
    hard, soft = refusals(source), cautions(source)
    runs.is_refused |= bool(hard)
    runs.notes += [f"{file} breaks a rule of the server: {fault}" for fault in hard]
    runs.notes += [f"{file}, before you upload it: {fault}" for fault in soft]
    return hard + soft


def run_all(
    problems: Sequence[Problem],
    strategies: Sequence[str] | None,
    paths: Sequence[Path] | None,
    timeout: float,
    timings: int = 0,
) -> Runs:
    """Check everything on each shape. A strategy that is asked for alone must be able to run."""
    runs, names = Runs(), _strategy_names(strategies)
    rules = {file: _read_rules(file, runs) for file in map(str, paths or ())}
    if taken := rules.keys() & names:
        raise InputError(f"{min(taken)} is the name of both a file and a strategy")
    if rules and problems[0].operation != TASK_OPERATION:
        raise InputError(f"{min(rules)}: a submission file computes only the task's call")
    is_alone = len(names) + len(rules) == 1
    for problem in problems:
        require_memory(problem)
    for file in rules:
        typer.echo(f"Executing {file} in a process of its own, which is not a sandbox.", err=True)

    with ExitStack() as stack:
        stack.callback(last_trial.cache_clear)
        worker = stack.enter_context(Worker(timeout))
        entrants = [strategy_entrant(name, worker, uses_a_plugin(name)) for name in names]
        entrants += [Entrant(f, stack.enter_context(Worker(timeout)), is_file=True) for f in rules]
        for problem in progress(problems, "Timing" if timings else "Checking"):
            rows, shape = [entrant.row(problem, timings) for entrant in entrants], problem.label
            kinds = [entrant.failure.kind for entrant in entrants if entrant.failure]
            runs.lacks_memory |= "memory" in kinds
            if is_alone and kinds == ["refusal"]:
                raise InputError(rows[0]["reason"])
            if not (kinds or rules) and all(row["verdict"] == "skipped" for row in rows):
                reason = rows[0]["reason"]
                raise UnsupportedError(f"strategy {names[0]} cannot run {shape}: {reason}")
            times = {}
            if any("mean_us" in row for row in rows):
                try:
                    times = Runner().run(baselines_job, problem, timings)
                except JobError as failure:
                    runs.notes.append(f"The baselines failed on {shape}: {failure.reason}")
            for row in rows:
                more = (
                    {"broken_rules": rules[row["requested"]]} if row["requested"] in rules else {}
                )
                runs.rows.append(with_baselines(row, times) | more)
    return runs


def strategy_label(row: Row) -> str:
    """The strategy that was asked for, and the one that ran if that is another."""
    return ": ".join(dict.fromkeys((row["requested"], row["strategy"])))


def problems_found(rows: Sequence[Row]) -> list[str]:
    """A line for each failure and each reason for skipping."""
    lines = (
        f"{row['requested']} skipped: {row['reason']}"
        if row["verdict"] == "skipped"
        else f"{row['requested']} FAILED on {problem_label(row)}: {row['reason']}"
        for row in rows
        if row["reason"]
    )
    return list(dict.fromkeys(lines))
