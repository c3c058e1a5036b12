"""`mxfp4-mm compare`."""

from pathlib import Path
from typing import Annotated

import typer

from mxfp4_mm.cli.common import JsonOption, print_json, print_table
from mxfp4_mm.harness.saved_runs import SavedRun, compare_runs, problem_label


def compare(
    before: Annotated[Path, typer.Argument(metavar="A.json", help="From bench --json or report.")],
    after: Annotated[Path, typer.Argument(metavar="B.json", help="The run to set against it.")],
    as_json: JsonOption = False,
) -> None:
    """Show how each time and the geometric mean changed from A to B, and what is only noise."""
    found = compare_runs(SavedRun(before), SavedRun(after))
    if as_json:
        print_json(found)
        return
    cells = [
        (
            problem_label(row) if "m" in row else "geomean",
            row["requested"],
            f"{row['a_us']:.2f}",
            f"{row['b_us']:.2f}",
            f"{row['change']:+.1%}",
            f"±{row['noise']:.1%}",
            "within noise" if row["within_noise"] else "slower" if row["change"] > 0 else "faster",
        )
        for row in (*found["results"], *found["geometric_means"])
    ]
    notes = [f"warning: {warning}" for warning in found["warnings"]]
    notes += [f"Not compared: {what}" for what in found["not_compared"]]
    columns = "M x N x K", "strategy", "A µs", "B µs", "change", "noise", "B is"
    print_table(columns, cells, "\n".join([*notes, f"A is {before}, and B is {after}."]))
