"""`mxfp4-mm bench`."""

from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated

import torch
import typer

from mxfp4_mm.cli.common import JsonOption, ShapesOption, parse_shapes, print_json, print_table
from mxfp4_mm.cli.plot import require_plot, save_plot
from mxfp4_mm.cli.runs import (
    Checked,
    Report,
    StrategyOption,
    checked_runs,
    exit_code,
    problems_found,
    shape_label,
    strategy_label,
)
from mxfp4_mm.harness.baselines import baselines
from mxfp4_mm.harness.compare import compare
from mxfp4_mm.harness.timing import time_call
from mxfp4_mm.harness.trials import Trial
from mxfp4_mm.runtime.machine import default_device
from mxfp4_mm.shapes import BENCHMARK_SHAPES, Shape

BASELINES = ("floor", "blas", "baseline")


def _time_shape(trial: Trial, results: list[Checked], runs: int) -> list[Report]:
    operands = trial.operands[0]
    device = operands[0].device
    others = baselines(*operands)
    shared: Report = {f"{name}_us": time_call(f, device, runs).mean for name, f in others.items()}
    shared["baseline_passed"] = compare(others["baseline"](), trial.expected[0]).passed
    reports = []
    for report, plan in results:
        if plan:
            timing = time_call(partial(plan.run, *operands), device, runs)
            moved = Shape(report["m"], report["n"], report["k"]).bytes_needed
            report = report | {f"{name}_us": value for name, value in timing._asdict().items()}
            report |= shared | {
                "gb_per_s": moved / timing.mean / 1e3,
                "speedup": shared["baseline_us"] / timing.mean,
            }
        reports.append(report)
    return reports


def _geometric_means(reports: list[Report]) -> dict[str, Report]:
    """For each strategy that passed on every shape."""
    means = {}
    for name in dict.fromkeys(report["requested"] for report in reports):
        own = [report for report in reports if report["requested"] == name]
        if all(report["verdict"] == "pass" for report in own):
            keys = ("mean_us", "speedup", *(f"{other}_us" for other in BASELINES))
            means[name] = {k: geometric_mean(r[k] for r in own) for k in keys if k in own[0]}
    return means


def _print(reports: list[Report], means: dict[str, Report], runs: int) -> None:
    unit, per_unit = ("ms", 1e3) if reports[0]["device"] == "cpu" else ("µs", 1.0)

    def time(microseconds: float) -> str:
        value = microseconds / per_unit
        return f"{value:.{2 if value < 100 else 0}f}"

    def versus(r: Report) -> list[str]:
        times = [time(r[key]) if (key := f"{name}_us") in r else "-" for name in BASELINES]
        return [*times, f"{r['speedup']:.2f}x"]

    timed = [report for report in reports if "mean_us" in report]
    rows = [
        [
            shape_label(r),
            strategy_label(r),
            r["backend"],
            f"{time(r['mean_us'])} ±{time(r['std_us'])}",
            f"{r['gb_per_s']:.{0 if r['gb_per_s'] >= 100 else 2}f}",
            *versus(r),
        ]
        for r in timed
    ]
    rows += [["geomean", name, "", time(r["mean_us"]), "", *versus(r)] for name, r in means.items()]
    notes = problems_found(reports) + [
        f"The baseline misses the tolerance on {shape}."
        for shape in dict.fromkeys(shape_label(r) for r in timed if not r["baseline_passed"])
    ]
    notes.append(f"Measured on {reports[0]['device']}: {unit}, mean ± deviation of {runs} runs.")
    columns = ("M x N x K", "strategy", "backend", unit, "GB/s", *BASELINES, "speedup")
    print_table(columns, rows, "\n".join(notes))


def bench(
    shapes: ShapesOption = None,
    strategy: StrategyOption = None,
    runs: Annotated[
        int | None, typer.Option(min=2, help="Timings of each. Default: 100, or 3 on a CPU.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the times as .png, .svg or .pdf.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check, then time as the task does, beside the baseline, BLAS alone and the traffic floor."""
    if plot:
        require_plot(plot)
    runs = runs or (100 if default_device().type == "cuda" else 3)
    checked = checked_runs(parse_shapes(shapes, BENCHMARK_SHAPES), strategy, "Timing")
    reports = [report for pair in checked for report in _time_shape(*pair, runs)]
    means = _geometric_means(reports)
    if as_json:
        about = {"device": reports[0]["device"], "torch": torch.__version__, "runs": runs}
        print_json(about | {"results": reports, "geometric_means": means})
    else:
        _print(reports, means, runs)
    if plot and (timed := [report for report in reports if "mean_us" in report]):
        save_plot(plot, timed)
    raise typer.Exit(exit_code(reports))
