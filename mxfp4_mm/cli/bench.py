"""`mxfp4-mm bench`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from mxfp4_mm.cli.common import JsonOption, TimeoutOption, print_json, print_table
from mxfp4_mm.cli.plot import require_plot, save_plot
from mxfp4_mm.cli.runs import FilesArgument, StrategyOption, problems_found, run_all, strategy_label
from mxfp4_mm.cli.selection import Selection, selecting
from mxfp4_mm.harness.entrants import BASELINES, geometric_means
from mxfp4_mm.harness.jobs import Row
from mxfp4_mm.harness.provenance import provenance
from mxfp4_mm.harness.saved_runs import problem_label
from mxfp4_mm.harness.worker import DEFAULT_TIMEOUT
from mxfp4_mm.runtime.machine import default_device
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.shapes import BENCHMARK_SHAPES

RunsOption = Annotated[
    int | None, typer.Option(min=2, help="Timings of each. Default: 100, or 3 on a CPU.")
]


def default_runs() -> int:
    return 100 if default_device().type == "cuda" else 3


def times_table(rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
    """The columns, and the cells of each row that was timed or failed and of each mean."""
    unit, per_unit = ("ms", 1e3) if rows[0]["device"] == "cpu" else ("µs", 1.0)

    def time(microseconds: float) -> str:
        value = microseconds / per_unit
        return f"{value:.{2 if value < 100 else 0}f}"

    def versus(row: Row) -> list[str]:
        times = [time(row[key]) if (key := f"{name}_us") in row else "-" for name in BASELINES]
        return [*times, f"{row['speedup']:.2f}x" if "speedup" in row else "-"]

    def figures(row: Row) -> list[str]:
        if "mean_us" not in row:
            return ["FAILED", "-"]
        rate = f"{row['gb_per_s']:.{0 if row['gb_per_s'] >= 100 else 2}f}"
        return [f"{time(row['mean_us'])} ±{time(row['std_us'])}", rate]

    cells = [
        [
            problem_label(row),
            strategy_label(row),
            row["backend"] or "-",
            *figures(row),
            *versus(row),
        ]
        for row in rows
        if row["verdict"] != "skipped"
    ]
    for name, mean in geometric_means(rows).items():
        title = "geomean of {shapes}/{of_shapes}".format(**mean) if "shapes" in mean else "geomean"
        beside = f" (auto: {time(mean['auto_us'])})" if "auto_us" in mean else ""
        cells.append([title, name, "", time(mean["mean_us"]) + beside, "", *versus(mean)])
    return ["M x N x K", "strategy", "backend", unit, "GB/s", *BASELINES, "speedup"], cells


@selecting
def bench(
    selection: Selection,
    files: FilesArgument = None,
    strategy: StrategyOption = None,
    runs: RunsOption = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the times as .png, .svg or .pdf.")
    ] = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT,
    as_json: JsonOption = False,
) -> None:
    """Check, then time as the task does, beside the baseline, BLAS alone and the traffic floor."""
    if plot:
        require_plot(plot)
    runs = runs or default_runs()
    problems = selection.problems(BENCHMARK_SHAPES)
    done = run_all(problems, strategy, files, timeout, runs)
    rows, target = done.rows, problems[0].target
    if as_json:
        figures = {"runs": runs, "results": rows, "geometric_means": geometric_means(rows)}
        print_json(provenance(target, current_settings()) | figures)
    else:
        missed = (problem_label(row) for row in rows if not row.get("baseline_passed", True))
        notes = [
            f"The baseline misses the tolerance on {shape}." for shape in dict.fromkeys(missed)
        ]
        notes.append(f"Measured on {target.name}: mean ± deviation of {runs} runs.")
        print_table(*times_table(rows), "\n".join([*problems_found(rows), *done.notes, *notes]))
    if plot and (timed := [row for row in rows if "speedup" in row]):
        save_plot(plot, timed)
    raise done.exit()
