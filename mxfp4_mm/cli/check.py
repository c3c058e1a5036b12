"""`mxfp4-mm check`."""

from collections import Counter

import typer

from mxfp4_mm.cli.common import JsonOption, ShapesOption, parse_shapes, print_json, print_table
from mxfp4_mm.cli.runs import (
    StrategyOption,
    checked_runs,
    exit_code,
    problems_found,
    shape_label,
    strategy_label,
)
from mxfp4_mm.harness.compare import RTOL
from mxfp4_mm.shapes import TASK_SHAPES


def check(
    shapes: ShapesOption = None, strategy: StrategyOption = None, as_json: JsonOption = False
) -> None:
    """Compare results with the reference, on the task's ten shapes or on given ones."""
    runs = checked_runs(parse_shapes(shapes, TASK_SHAPES), strategy, "Checking")
    reports = [checked.report for _, results in runs for checked in results]
    if as_json:
        print_json(reports)
    else:
        rows = [
            (
                shape_label(r),
                strategy_label(r),
                r["backend"],
                r["device"],
                "-" if r["largest_error"] is None else f"{r['largest_error']:.3g}",
                r["verdict"],
            )
            for r in reports
            if r["verdict"] != "skipped"
        ]
        count = Counter(report["verdict"] for report in reports)
        total = f"{count['pass']} pass and {count['fail']} fail, at rtol = atol = {RTOL}."
        columns = "M x N x K", "strategy", "backend", "device", "largest error", "verdict"
        print_table(columns, rows, "\n".join([*problems_found(reports), total]))
    raise typer.Exit(exit_code(reports))
