"""`mxfp4-mm check`."""

from collections import Counter

from mxfp4_mm.cli.common import JsonOption, TimeoutOption, print_json, print_table
from mxfp4_mm.cli.runs import FilesArgument, StrategyOption, problems_found, run_all, strategy_label
from mxfp4_mm.cli.selection import Selection, selecting
from mxfp4_mm.harness.compare import RTOL
from mxfp4_mm.harness.saved_runs import problem_label
from mxfp4_mm.harness.worker import DEFAULT_TIMEOUT
from mxfp4_mm.shapes import TASK_SHAPES


@selecting
def check(
    selection: Selection,
    files: FilesArgument = None,
    strategy: StrategyOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT,
    as_json: JsonOption = False,
) -> None:
    """Compare results with a float64 reference, on the task's ten shapes or on given ones."""
    runs = run_all(selection.problems(TASK_SHAPES), strategy, files, timeout)
    if as_json:
        print_json(runs.rows)
        raise runs.exit()
    cells = [
        (
            problem_label(row),
            strategy_label(row),
            row["backend"] or "-",
            row["device"],
            "-" if row["largest_error"] is None else f"{row['largest_error']:.3g}",
            row["verdict"],
        )
        for row in runs.rows
        if row["verdict"] != "skipped"
    ]
    count = Counter(row["verdict"] for row in runs.rows)
    total = f"{count['pass']} pass and {count['fail']} fail, at rtol = atol = {RTOL}."
    total += f" {count['skipped']} were skipped." * bool(count["skipped"])
    columns = "M x N x K", "strategy", "backend", "device", "largest error", "verdict"
    print_table(columns, cells, "\n".join([*problems_found(runs.rows), *runs.notes, total]))
    raise runs.exit()
