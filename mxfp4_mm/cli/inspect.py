"""`mxfp4-mm inspect`."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from mxfp4_mm.backends.triton import inspection
from mxfp4_mm.cli.common import JsonOption, TimeoutOption, print_json, print_table, progress
from mxfp4_mm.cli.runs import FilesArgument, Runs, file_names, problems_found, strategy_names
from mxfp4_mm.cli.selection import Selection, selecting
from mxfp4_mm.errors import InputError
from mxfp4_mm.harness.entrants import Entrant, can_run_in_a_worker
from mxfp4_mm.harness.jobs import Row, file_kernel, strategy_kernel
from mxfp4_mm.harness.saved_runs import problem_label
from mxfp4_mm.harness.without_gpu import inspect_job
from mxfp4_mm.harness.worker import DEFAULT_TIMEOUT, JobError, Runner, Worker
from mxfp4_mm.problem import Problem
from mxfp4_mm.runtime.tuning_table import arch_named
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.shapes import TASK_SHAPES
from mxfp4_mm.strategies.fused import fused_choice
from mxfp4_mm.target import MI355X, Target

# The GPU that stands for each architecture, and its compute units.
_GPUS = {
    "gfx950": (MI355X.name, MI355X.compute_units),
    "gfx942": ("AMD Instinct MI300X", 304),
    "sm_80": ("NVIDIA A100", 108),
    "sm_86": ("NVIDIA A10", 72),
    "sm_89": ("NVIDIA L40S", 142),
    "sm_90": ("NVIDIA H100", 132),
    "sm_100": ("NVIDIA B200", 148),
    "sm_120": ("NVIDIA RTX 5090", 170),
}
_COUNTS = {
    "launches": "launches",
    "instructions": "instr",
    "matrix_instructions": "MFMA",
    "fp4_converts": "FP4 cvt",
    "vgprs": "VGPRs",
    "spills": "spills",
    "lds_bytes": "LDS",
    "occupancy": "occ",
    "workgroups": "groups",
    "waves": "waves",
    "issue_floor_us": "floor µs",
    "weight_reads": "B reads",
}
_LEGEND = """\
instr: static count in the GEMM kernel, without no-ops. occ: waves that fit a SIMD.
floor: a lower bound, from issuing the main loop's vector instructions at the peak clock.
B reads: how often each weight is loaded. MB: loaded and stored, repeats included."""


def _target(text: str) -> Target:
    if (arch := arch_named(text)) not in _GPUS:
        raise InputError(f"--arch: expected one of {', '.join(_GPUS)}, got {text!r}")
    return Target(MI355X.device, _GPUS[arch][0], arch, _GPUS[arch][1])


def _ours(problem: Problem, emit: Path | None) -> Row:
    problem = problem._replace(settings=replace(current_settings(), backend="triton"))
    compiled = inspection.inspect_problem(problem, fused_choice(problem)[1])
    if emit is not None:
        inspection.emit(compiled, emit)
    tile = f"{compiled.config.block_m}x{compiled.config.block_n}x{compiled.config.block_k}"
    is_tuned = problem.settings.tuned.get(problem.tuning_key("triton")) is not None
    return inspection.summarize(compiled) | {"kernel": tile, "tuned": is_tuned}


def _theirs(entrant: Entrant, problem: Problem, emit: Path | None) -> Row:
    if entrant.stopped:
        return {"verdict": "skipped", "reason": entrant.stopped}
    try:
        folder = emit and emit / re.sub(r"^\.|[^\w.-]", "_", entrant.name)
        return entrant.run(inspect_job, problem, folder)
    except JobError as failure:
        return entrant.failed(failure, problem)


def _cells(rows: Sequence[Row]) -> Iterator[list[object]]:
    def counts(facts: Row) -> list[object]:
        return ["-" if facts.get(key) is None else facts[key] for key in _COUNTS]

    for row in (row for row in rows if "kernels" in row):
        kernel = row.get("kernel", "-") + "*" * row.get("tuned", False)
        moved = f"{row['bytes_moved'] / 1e6:.1f}" if "bytes_moved" in row else "-"
        yield [problem_label(row), row["requested"], kernel, *counts(row), moved]
        for number, facts in enumerate(row.get("autotuned", ()), start=1):
            yield ["", f"  autotune {number}", facts["name"], *counts(facts), "-"]


@selecting
def inspect(
    selection: Selection,
    files: FilesArgument = None,
    strategy: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A strategy, routes, or all, beside ours. Repeatable."),
    ] = None,
    arch: Annotated[str, typer.Option(help="The GPU to compile for.")] = MI355X.arch,
    emit: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Save assembly, code objects and launch descriptions."),
    ] = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT,
    as_json: JsonOption = False,
) -> None:
    """Compile our Triton kernels and anyone's, with no GPU, and report what the compiler made."""
    runs, problems = Runs(), selection.problems(TASK_SHAPES, target := _target(arch))
    names = [name for name in strategy_names(strategy or ["fused"], problems) if name != "fused"]
    with ExitStack() as stack:
        shared = stack.enter_context(Worker(timeout, hides_gpus=True))
        entrants = [
            Entrant(name, shared if can_run_in_a_worker(name) else Runner(), strategy_kernel)
            for name in names
        ]
        for file in file_names(files, problems):
            worker = stack.enter_context(Worker(timeout, hides_gpus=True))
            entrants.append(Entrant(file, worker, file_kernel))
        for problem in progress(problems, "Compiling"):
            found = {"fused": _ours(problem, emit)}
            found |= {entrant.name: _theirs(entrant, problem, emit) for entrant in entrants}
            about = problem.described() | {"verdict": "compiled", "reason": None}
            runs.rows += [about | {"requested": name} | row for name, row in found.items()]
    if entrants and not any("kernels" in r for r in runs.rows if r["requested"] != "fused"):
        runs.lacks = f"no Triton kernel of {', '.join(each.name for each in entrants)} was reached"
    if as_json:
        print_json(runs.rows)
        raise runs.exit()
    notes = [
        f"Compiled for {target.arch}, with {target.compute_units} compute units, by Triton "
        f"{runs.rows[0]['triton']}; nothing was run or timed.",
        _LEGEND,
    ]
    if any(row.get("tuned") for row in runs.rows):
        notes.append("*: from the tuning table.")
    if any(row.get("autotuned") for row in runs.rows):
        notes.append("autotune: what the GPU would choose among. The row above takes the first.")
    if target.capabilities.vendor == "nvidia":
        notes.append("fused is our Triton kernel here, and not one of our CUDA kernels.")
    columns = ["shape", "entrant", "kernel", *_COUNTS.values(), "MB"]
    print_table(columns, _cells(runs.rows), "\n".join([*problems_found(runs.rows), *notes]))
    raise runs.exit()
