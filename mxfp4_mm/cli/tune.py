"""`mxfp4-mm tune`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from mxfp4_mm.backends.choice import BACKENDS, two_stage_backend, two_stage_refusal
from mxfp4_mm.cli.common import JsonOption, TimeoutOption, print_json, print_table, progress
from mxfp4_mm.cli.selection import Selection, selecting
from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.harness.jobs import Row
from mxfp4_mm.harness.saved_runs import problem_label
from mxfp4_mm.harness.search import Journal, Outcome, Search
from mxfp4_mm.harness.trials import require_memory
from mxfp4_mm.harness.tuner import (
    config_candidates,
    race,
    strategy_candidates,
    tune_kernel,
    tune_tile,
)
from mxfp4_mm.harness.worker import DEFAULT_TIMEOUT
from mxfp4_mm.problem import TASK_OPERATION, Problem
from mxfp4_mm.runtime.tile_csv import read_tile_csv
from mxfp4_mm.runtime.tuning_table import TuningTable
from mxfp4_mm.runtime.variables import forget_settings, tuning_table_path
from mxfp4_mm.shapes import BENCHMARK_SHAPES
from mxfp4_mm.strategies.fused import fused_choice, fused_refusal
from mxfp4_mm.support.files import require_writable


def open_search(table: Path, runs: int, timeout: float) -> Search:
    """A search whose journal lies beside `table`. It fails now if either cannot be written."""
    journal = table.with_name(f"{table.name}.journal")
    for path in (table, journal):
        require_writable(path)
    search = Search(Journal(journal), runs, timeout)
    search.progress = progress
    return search


def _row(outcome: Outcome) -> Row:
    for line in outcome.rejected:
        typer.echo(f"rejected {line}", err=True)
    return {
        "status": "tuned" if outcome.best else "failed",
        "tried": outcome.tried,
        "rejected": len(outcome.rejected),
        "first_us": next(iter(outcome.times.values()), None),
        "best_us": outcome.times.get(outcome.best),
        "best": repr(outcome.best) if outcome.best else None,
    }


def kernel_row(search: Search, problem: Problem, table: Path, limit: int) -> Row:
    outcome = tune_kernel(search, problem, table, limit)
    return _row(outcome) | {"built_in_us": outcome.times.get(fused_choice(problem)[1])}


def race_row(search: Search, problem: Problem, table: Path) -> Row:
    outcome = race(search, problem, table)
    found = {"winner": outcome.best, "strategies_us": outcome.times, "left_out": outcome.rejected}
    return _row(outcome) | {"best": outcome.best} | found


def _tune_strategies(search: Search, problem: Problem, path: Path, limit: int, again: bool) -> Row:
    table, row = TuningTable(path), {"backend": two_stage_backend(problem), "status": "kept"}
    if config_candidates(problem):
        row["backend"] = fused_choice(problem)[0].backend
        if again or problem.tuning_key(row["backend"]) not in table.configs:
            row |= kernel_row(search, problem, path, limit)
    winner, known = table.winners.get(problem.race_key()), search.journal.of(problem)
    candidates = strategy_candidates(problem)
    is_decided = winner and any(candidate.value == winner.config for candidate in candidates)
    if is_decided and row["status"] == "kept" and all(each.label in known for each in candidates):
        return row | {"winner": winner and winner.config}
    raced = race_row(search, problem, path)
    is_bad = "failed" in (row["status"], raced["status"])
    return raced | row | {"status": "failed" if is_bad else "tuned"}


def _tune_tiles(search: Search, problem: Problem, csv: Path, limit: int, again: bool) -> Row:
    shape, target, _ = problem
    rows = read_tile_csv(csv) if csv.exists() else ()
    saved = any(r.shape == shape and r.is_for(target.arch, target.compute_units) for r in rows)
    row = (
        {"status": "kept"} if saved and not again else _row(tune_tile(search, problem, csv, limit))
    )
    return {"backend": two_stage_backend(problem)} | row


def _refusal(problem: Problem, for_tiles: bool) -> str | None:
    if not for_tiles:
        return None if strategy_candidates(problem) else fused_refusal(problem)
    if problem.operation != TASK_OPERATION:
        return "the csv strategy has only the task's call"
    backend = two_stage_backend(problem)
    no_tiles = backend in BACKENDS and not BACKENDS[backend].has_tiles
    return f"the {backend} backend has no tiles" if no_tiles else two_stage_refusal(problem)


@selecting
def tune(
    selection: Selection,
    csv: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Tune the csv strategy's tiles instead, into FILE."),
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="Most candidates for each shape.")] = 64,
    runs: Annotated[
        int | None,
        typer.Option(min=2, help="Timings of each candidate. Default: 20, or 2 on a CPU."),
    ] = None,
    again: Annotated[
        bool, typer.Option("--again", help="Redo saved shapes, and retry what failed.")
    ] = False,
    timeout: TimeoutOption = DEFAULT_TIMEOUT,
    as_json: JsonOption = False,
) -> None:
    """Find the fused kernel's fastest configuration here, then race the strategies for auto.

    Every result is saved as it comes. After an interruption, run the same command again.
    """
    path = csv or tuning_table_path()
    problems = selection.problems(BENCHMARK_SHAPES)
    target = problems[0].target
    for problem in problems:
        if reason := _refusal(problem, for_tiles=bool(csv)):
            raise UnsupportedError(f"cannot tune {problem.label}: {reason}")
        require_memory(problem)
    rows = []
    with closing(open_search(path, runs or (2 if target.kind == "cpu" else 20), timeout)) as search:
        if not csv:
            TuningTable(path).save()
            if reason := fused_refusal(problems[0]):
                typer.echo(f"Only the strategies are raced, since {reason}.", err=True)
        for problem in problems:
            if again:
                search.journal.of(problem).clear()
            found = (_tune_tiles if csv else _tune_strategies)(search, problem, path, limit, again)
            rows.append(problem.described() | {"device": target.name} | found)
    forget_settings()
    if as_json:
        print_json(rows)
    else:
        cells = [
            (
                problem_label(row),
                *(row.get(key, "-") for key in ("backend", "status", "tried", "rejected")),
                *(f"{row[key]:.2f}" if row.get(key) else "-" for key in ("first_us", "best_us")),
                row.get("winner") or "-",
            )
            for row in rows
        ]
        columns = "M x N x K", "backend", "status", "tried", "rejected", "first µs", "best µs"
        print_table(
            (*columns, "winner"), cells, f"Medians, measured on {target.name}. Table: {path}"
        )
    raise typer.Exit(int(any(row["status"] == "failed" for row in rows)))
