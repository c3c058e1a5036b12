"""`mxfp4-mm tune`."""

from pathlib import Path
from typing import Annotated

import typer

from mxfp4_mm.backends.choice import two_stage_backend, two_stage_refusal
from mxfp4_mm.backends.kernels import fused_backend
from mxfp4_mm.cli.common import (
    JsonOption,
    ShapesOption,
    parse_shapes,
    print_json,
    print_table,
    progress,
)
from mxfp4_mm.cli.runs import Report, shape_label
from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.harness.search import Outcome, Space, fused_space, search, tile_space
from mxfp4_mm.harness.trials import require_memory
from mxfp4_mm.problem import Problem
from mxfp4_mm.runtime.machine import default_device
from mxfp4_mm.runtime.tile_csv import read_tile_csv, update_tile_csv
from mxfp4_mm.runtime.tuning_table import Tuned, read_tuning_table, update_tuning_table
from mxfp4_mm.runtime.variables import forget_settings, settings_without_files, tuning_table_path
from mxfp4_mm.shapes import BENCHMARK_SHAPES
from mxfp4_mm.strategies.fused import fused_refusal
from mxfp4_mm.target import target_of
from mxfp4_mm.tiles import TileRow, asm_kernel_name


class FusedTable:
    """Tuning of the fused strategy, and the file that it goes to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.saved = read_tuning_table(path) if path.exists() else {}

    def refusal(self, problem: Problem) -> str | None:
        return fused_refusal(problem)

    def backend(self, problem: Problem) -> str:
        return fused_backend(problem)

    def space(self, problem: Problem) -> Space:
        return fused_space(problem)

    def has(self, problem: Problem) -> bool:
        return problem.tuning_key(self.backend(problem)) in self.saved

    def save(self, problem: Problem, outcome: Outcome) -> None:
        tuned = Tuned(outcome.best, outcome.microseconds or 0.0)
        update_tuning_table(self.path, problem.tuning_key(self.backend(problem)), tuned)


class TileTable:
    """The same for the csv strategy."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.saved = read_tile_csv(path) if path.exists() else ()

    def refusal(self, problem: Problem) -> str | None:
        no_tiles = self.backend(problem) == "torch"
        return "the torch backend has no tiles" if no_tiles else two_stage_refusal(problem)

    def backend(self, problem: Problem) -> str:
        return two_stage_backend(problem)

    def space(self, problem: Problem) -> Space:
        return tile_space(problem)

    def has(self, problem: Problem) -> bool:
        shape, target, _ = problem
        return any(
            r.shape == shape and r.is_for(target.arch, target.compute_units) for r in self.saved
        )

    def save(self, problem: Problem, outcome: Outcome) -> None:
        shape, target, _ = problem
        row = TileRow(shape, asm_kernel_name(outcome.best), target.compute_units, target.arch)
        update_tile_csv(self.path, row, outcome.microseconds or 0.0)


def _tune_shape(table: FusedTable | TileTable, problem: Problem, limit: int, runs: int) -> Report:
    candidates, build = table.space(problem)
    candidates = candidates[:limit]
    outcome = search(problem, progress(candidates, f"Tuning {problem.shape}"), build, runs)
    for line in outcome.rejected:
        typer.echo(f"rejected {line}", err=True)
    if outcome.best:
        table.save(problem, outcome)
    return {
        "status": "tuned" if outcome.best else "failed",
        "tried": len(candidates),
        "rejected": len(outcome.rejected),
        "first_us": outcome.first_microseconds,
        "best_us": outcome.microseconds,
        "best": repr(outcome.best) if outcome.best else None,
    }


def tune(
    shapes: ShapesOption = None,
    csv: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Tune the csv strategy's tiles instead, into FILE."),
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="Most candidates for each shape.")] = 64,
    runs: Annotated[int, typer.Option(min=2, help="Timings of each candidate.")] = 20,
    again: Annotated[bool, typer.Option("--again", help="Redo shapes already saved.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Search for the fused strategy's fastest settings on this GPU, and save them.

    Each shape is saved when it is done. After an interruption, run the same command again.
    """
    settings, target = settings_without_files(), target_of(default_device())
    table = TileTable(csv) if csv else FusedTable(tuning_table_path())
    problems = [Problem(s, target, settings) for s in parse_shapes(shapes, BENCHMARK_SHAPES)]
    for problem in problems:
        if reason := table.refusal(problem):
            raise UnsupportedError(f"cannot tune {problem.shape}: {reason}")
        require_memory(problem.shape, target.device)
    table.path.parent.mkdir(parents=True, exist_ok=True)  # fail now rather than after a search
    reports = []
    for problem in problems:
        report = {
            **problem.shape._asdict(),
            "device": target.name,
            "backend": table.backend(problem),
        }
        kept = table.has(problem) and not again
        reports.append(
            report | ({"status": "kept"} if kept else _tune_shape(table, problem, limit, runs))
        )
    forget_settings()
    if as_json:
        print_json(reports)
    else:
        rows = [
            (
                shape_label(r),
                r["backend"],
                r["status"],
                r.get("tried", "-"),
                r.get("rejected", "-"),
                *(f"{r[key]:.2f}" if r.get(key) else "-" for key in ("first_us", "best_us")),
            )
            for r in reports
        ]
        columns = "M x N x K", "backend", "status", "tried", "rejected", "first µs", "best µs"
        print_table(columns, rows, f"Medians, measured on {target.name}. Table: {table.path}")
    raise typer.Exit(int(any(report["status"] == "failed" for report in reports)))
