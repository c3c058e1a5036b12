"""`mxfp4-mm inspect`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from mxfp4_mm.backends.kernels import default_config
from mxfp4_mm.backends.triton import inspection
from mxfp4_mm.cli.common import (
    JsonOption,
    ShapesOption,
    parse_shapes,
    print_json,
    print_table,
    progress,
    shape_label,
)
from mxfp4_mm.errors import InputError
from mxfp4_mm.problem import Problem
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.shapes import TASK_SHAPES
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


def inspect(
    shapes: ShapesOption = None,
    emit: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Save assembly, code objects and launch descriptions."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Compile the fused kernel for MI355X, with no GPU, and report what the compiler made."""
    settings = replace(current_settings(), backend=None)
    reports: list[dict[str, Any]] = []
    for shape in progress(parse_shapes(shapes, TASK_SHAPES), "Compiling"):
        problem = Problem(shape, MI355X, settings)
        tuned = settings.tuned.get(problem.tuning_key("triton"))
        compiled = inspection.inspect_shape(shape, tuned or default_config(problem))
        reports.append(inspection.summarize(compiled) | {"tuned": tuned is not None})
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
                shape_label(report),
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
