"""`mxfp4-mm bundle`."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from mxfp4_mm.bundling.bundle import make_bundle
from mxfp4_mm.bundling.seal import require_replaceable
from mxfp4_mm.bundling.server_rules import GPU, LEADERBOARD, packed_size
from mxfp4_mm.bundling.verification import verify
from mxfp4_mm.cli.common import JsonOption, TimeoutOption, print_json
from mxfp4_mm.cli.output import say
from mxfp4_mm.cli.selection import Selection
from mxfp4_mm.harness.trials import require_memory
from mxfp4_mm.harness.worker import DEFAULT_TIMEOUT
from mxfp4_mm.problem import Problem, Settings
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.shapes import TASK_SHAPES
from mxfp4_mm.strategies.registry import strategy_named
from mxfp4_mm.support.files import require_writable, write_atomically


def write_bundle(
    output: Path,
    settings: Settings,
    problems: Sequence[Problem],
    timeout: float,
    compiles: bool = True,
) -> dict[str, Any]:
    """Write it if it passes, after a run on `problems`. Otherwise the result lists its faults."""
    made = make_bundle(settings)
    verdict = verify(made, problems, timeout, compiles)
    if not verdict.faults:
        write_atomically(output, made.text.encode())
    path = f"./{output}" if str(output).startswith("-") else str(output)
    where = ["--leaderboard", LEADERBOARD, "--gpu", GPU, "--mode", "test"]
    return {
        "path": path,
        "strategy": settings.strategy,
        "strategies": made.strategies,
        "backend": settings.backend,
        "tuned_shapes": len(made.settings.tuned),
        "raced_shapes": len(made.settings.winners),
        "csv_rows": len(made.settings.tile_rows),
        "bytes": len(made.text.encode()),
        "packed_characters": packed_size(made.text),
        "ran": list(map(str, verdict.ran)),
        "not_run": verdict.not_run,
        "compiled": list(map(str, verdict.compiled)),
        "not_compiled": verdict.not_compiled,
        "faults": verdict.faults,
        "command": shlex.join(["popcorn-cli", "submit", "--no-tui", *where, path]),
    }


def bundle(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Where to write.")],
    strategy: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="A strategy, or routes. Default: MXFP4_STRATEGY, or auto."
        ),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace a file that is not an untouched bundle.")
    ] = False,
    shapes: Annotated[
        list[str] | None,
        typer.Option("--shape", metavar="MxNxK", help="Run it here on this, not the task's ten."),
    ] = None,
    run: Annotated[bool, typer.Option(help="Run it on this machine before writing it.")] = True,
    compiles: Annotated[
        bool,
        typer.Option("--compile/--no-compile", help="Compile its kernels for an MI355X first."),
    ] = True,
    timeout: TimeoutOption = DEFAULT_TIMEOUT,
    as_json: JsonOption = False,
) -> None:
    """Write the one file that the leaderboard takes, with the settings and tables baked in."""
    settings = current_settings()
    name = strategy_named(strategy or settings.strategy, "--strategy").name.lower()
    require_writable(output)
    if not force:
        require_replaceable(output)
    chosen = Selection(shapes).problems(TASK_SHAPES) if run else []
    for problem in chosen:
        require_memory(problem)
    report = write_bundle(output, replace(settings, strategy=name), chosen, timeout, compiles)
    for fault in report["faults"]:
        typer.echo(f"not written, as {fault}", err=True)
    if report["faults"]:
        raise typer.Exit(1)
    if as_json:
        print_json(report)
        return
    ran = f"It was run here, and was right, on {len(report['ran'])} of {len(chosen)} shapes."
    skipped = f" The rest cannot run here: {report['not_run']}." * bool(report["not_run"])
    compiled = f"Its Triton kernels, if any, compile there on {len(report['compiled'])} of them."
    compiled += f" The rest were not compiled: {report['not_compiled']}." * bool(
        report["not_compiled"]
    )
    say(
        f"Wrote {report['path']}, {report['bytes']:,} bytes, which keeps the server's rules.\n"
        f"Strategy {name}, backend {settings.backend or 'by device'}, {report['tuned_shapes']} "
        f"tuned shapes, {report['raced_shapes']} raced shapes, {report['csv_rows']} CSV rows.\n"
        "It imports without the package, and has a plan for each task shape on an MI355X.\n"
        f"{compiled}\n"
        f"{ran if run else 'It was not run.'}{skipped}\n"
        "The leaderboard closed on 2026-04-07. This is the command that uploads to it:\n\n"
        f"  {report['command']}"
    )
