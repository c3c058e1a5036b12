"""`mxfp4-mm inspect`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from mxfp4_mm.backends.triton import inspection
from mxfp4_mm.cli.common import JsonOption, print_json, print_table, progress
from mxfp4_mm.cli.selection import Selection, selecting
from mxfp4_mm.errors import InputError
from mxfp4_mm.harness.saved_runs import problem_label
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.shapes import TASK_SHAPES
from mxfp4_mm.strategies.fused import fused_choice
from mxfp4_mm.target import MI355X

_COUNTS = {
    "launches": "launches",
    "instructions": "instr",
    "scaled_mfma": "MFMA",
    "fp4_converts": "FP4 cvt",
    "vgprs": "VGPRs",
    "spills": "spills",
    "lds_bytes": "LDS",
    "occupancy": "occ",
}


@selecting
def inspect(
    selection: Selection,
    emit: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Save assembly, code objects and launch descriptions."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Compile the fused kernel for MI355X, with no GPU, and report what the compiler made."""
    settings = replace(current_settings(), backend=None)
    reports: list[dict[str, Any]] = []
    for problem in progress(selection.problems(TASK_SHAPES, MI355X), "Compiling"):
        problem = problem._replace(settings=settings)
        is_tuned = settings.tuned.get(problem.tuning_key("triton")) is not None
        compiled = inspection.inspect_problem(problem, fused_choice(problem)[1])
        reports.append(problem.described() | inspection.summarize(compiled) | {"tuned": is_tuned})
        if emit is not None:
            try:
                inspection.emit(compiled, emit)
            except OSError as error:
                raise InputError(f"--emit: cannot write to {emit}: {error.strerror}") from error
    if as_json:
        print_json(reports)
        return
    print_table(
        ["shape", "tile", *_COUNTS.values(), "groups", "MB"],
        (
            [
                problem_label(report),
                "{block_m}x{block_n}x{block_k}".format(**report["config"]) + "*" * report["tuned"],
                *(report[key] for key in _COUNTS),
                report["workgroups"],
                f"{report['bytes_moved'] / 1e6:.1f}",
            ]
            for report in reports
        ),
        f"Compiled for gfx950 with Triton {reports[0]['triton']}; nothing was run or timed.\n"
        "instr: static count in the GEMM kernel, without s_nop. occ: waves that fit a SIMD.\n"
        f"groups: workgroups, for {reports[0]['compute_units']} compute units. "
        "MB: loaded and stored, repeats included."
        + "\n*: from the tuning table."
        * any(report["tuned"] for report in reports),
    )
