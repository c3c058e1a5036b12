"""`mxfp4-mm tune`."""

import json
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import typer

from mxfp4_mm.backends.choice import BACKENDS, two_stage_backend, two_stage_refusal
from mxfp4_mm.cli.common import JsonOption, TimeoutOption, print_json, print_table, progress
from mxfp4_mm.cli.runs import FilesArgument, file_names, problems_found
from mxfp4_mm.cli.selection import Selection, selecting
from mxfp4_mm.errors import InputError, UnsupportedError
from mxfp4_mm.harness.entrants import file_entrant
from mxfp4_mm.harness.jobs import Row
from mxfp4_mm.harness.saved_runs import problem_label
from mxfp4_mm.harness.search import Candidate, Journal, Outcome, Search
from mxfp4_mm.harness.trials import require_memory
from mxfp4_mm.harness.tuner import (
    config_candidates,
    own_candidates,
    race,
    race_files,
    strategy_candidates,
    tune_configs,
    tune_tile,
)
from mxfp4_mm.harness.worker import DEFAULT_TIMEOUT
from mxfp4_mm.problem import TASK_OPERATION, Problem
from mxfp4_mm.runtime.tile_csv import read_tile_csv
from mxfp4_mm.runtime.tuning_table import TuningTable
from mxfp4_mm.runtime.variables import forget_settings, tuning_table_path
from mxfp4_mm.shapes import BENCHMARK_SHAPES
from mxfp4_mm.strategies.candidates import config_key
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
        "ties": len(outcome.tied),
    }


def kernel_row(
    search: Search, problem: Problem, table: Path, name: str, candidates: Sequence[Candidate]
) -> Row:
    """Tune `fused`, or a strategy that lists its own candidates."""
    outcome = tune_configs(search, problem, table, name, candidates)
    row = _row(outcome) | {"built_in_us": outcome.times.get(candidates[0].value)}
    row["is_built_in"] = outcome.best == candidates[0].value
    return row | ({"best": json.loads(outcome.best[1])} if outcome.best and name != "fused" else {})


def race_row(search: Search, problem: Problem, table: Path) -> Row:
    outcome = race(search, problem, table)
    found = {"winner": outcome.best, "strategies_us": outcome.times, "left_out": outcome.rejected}
    return _row(outcome) | {"best": outcome.best, "tied": outcome.tied} | found


def winner_label(row: Row) -> str:
    tied = f" (tie with {', '.join(row['tied'])})" if row.get("tied") else ""
    return (row.get("winner") or "-") + tied


def config_lines(row: Row) -> list[str]:
    """What the search of each kernel on one problem came to."""
    lines = []
    for name, found in ({"fused": row} | row.get("plugins", {})).items():
        if "is_built_in" not in found or not found["best"]:
            continue
        what = "keeps its built-in choice" if found["is_built_in"] else f"takes {found['best']}"
        what += f" at {found['best_us']:.2f} µs"
        if found["built_in_us"] and not found["is_built_in"]:
            what += f" against {found['built_in_us']:.2f}"
        ties = f", in a tie with {found['ties']} more" * bool(found["ties"])
        lines.append(f"{problem_label(row)}: of {found['tried']} tried, {name} {what}{ties}.")
    return lines


def _file_lines(row: Row) -> list[str]:
    words = {"tie": "ties with", "faster": "is faster than", "slower": "is slower than"}
    return [
        f"{problem_label(row)}: {file['requested']} {words[file['standing']]} {row['winner']}, "
        f"with means of {file['mean_us']:.2f} and {file['winner_us']:.2f} µs."
        for file in row.get("files", ())
        if "standing" in file
    ]


def _tune_strategies(search: Search, problem: Problem, path: Path, limit: int, again: bool) -> Row:
    table = TuningTable(path)
    row: Row = {"backend": two_stage_backend(problem), "status": "kept"}
    if candidates := config_candidates(problem):
        row["backend"] = fused_choice(problem)[0].backend
        if again or problem.tuning_key(row["backend"]) not in table.configs:
            row |= kernel_row(search, problem, path, "fused", candidates[:limit])
    for name, own in own_candidates(search, problem).items():
        is_new = any(each.label not in search.journal.of(problem) for each in own[:limit])
        if is_new or config_key(name, problem) not in table.configs:
            row.setdefault("plugins", {})[name] = kernel_row(
                search, problem, path, name, own[:limit]
            )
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
    files: FilesArgument = None,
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
    """Find each kernel's fastest configuration here, then race the strategies for auto, and files.

    Every result is saved as it comes. After an interruption, run the same command again.
    """
    path = csv or tuning_table_path()
    problems = selection.problems(BENCHMARK_SHAPES)
    target = problems[0].target
    for problem in problems:
        if reason := _refusal(problem, for_tiles=bool(csv)):
            raise UnsupportedError(f"cannot tune {problem.label}: {reason}")
        require_memory(problem)
    if csv and files:
        raise InputError("--csv tunes only tiles, so it races no file")
    rows: list[Row] = []
    names = file_names(files, problems)
    with ExitStack() as stack:
        runs = runs or (2 if target.kind == "cpu" else 20)
        search = stack.enter_context(closing(open_search(path, runs, timeout)))
        rivals = [file_entrant(name, timeout, stack) for name in names]
        if not csv:
            TuningTable(path).save()
            if reason := fused_refusal(problems[0]):
                typer.echo(f"The fused kernel is not tuned, since {reason}.", err=True)
        for problem in problems:
            if again:
                search.journal.of(problem).clear()
            found = (_tune_tiles if csv else _tune_strategies)(search, problem, path, limit, again)
            if rivals and found["winner"]:
                found["files"] = race_files(search, problem, found["winner"], rivals)
            rows.append(problem.described() | {"device": target.name} | found)
    forget_settings()
    raced = [file for row in rows for file in row.get("files", ())]
    if as_json:
        print_json(rows)
    else:
        cells = [
            (
                problem_label(row),
                *(row.get(key, "-") for key in ("backend", "status", "tried", "rejected")),
                *(f"{row[key]:.2f}" if row.get(key) else "-" for key in ("first_us", "best_us")),
                winner_label(row),
            )
            for row in rows
        ]
        columns = "M x N x K", "backend", "status", "tried", "rejected", "first µs", "best µs"
        notes = [line for row in rows for line in (*config_lines(row), *_file_lines(row))]
        notes += [*problems_found(raced), f"Medians, measured on {target.name}. Table: {path}"]
        print_table((*columns, "winner"), cells, "\n".join(notes))
    is_wrong = any(file["verdict"] == "fail" for file in raced)
    raise typer.Exit(int(is_wrong or any(row["status"] == "failed" for row in rows)))
