"""`mxfp4-mm bundle`."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from mxfp4_mm.bundling.bundle import bundled_settings, make_bundle
from mxfp4_mm.bundling.server_rules import GPU, HEADER, LEADERBOARD, broken_rules, packed_size
from mxfp4_mm.cli.common import JsonOption, print_json
from mxfp4_mm.cli.output import say
from mxfp4_mm.errors import InputError
from mxfp4_mm.files import write_atomically
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.strategies.registry import strategy_named


def bundle(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Where to write.")],
    strategy: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: MXFP4_STRATEGY, or auto.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace a file that is not an earlier bundle.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Write the one file that the leaderboard takes, with the settings and tables baked in."""
    settings = current_settings()
    name = strategy_named(strategy or settings.strategy, "--strategy").name
    settings = bundled_settings(replace(settings, strategy=name))
    source = make_bundle(settings)
    opening = "\n".join(source.splitlines()[: len(HEADER) + 1]).encode()
    existing = output.read_bytes() if output.is_file() and not force else b""
    if existing and not existing.startswith(opening):
        raise InputError(f"{output} exists and is not a bundle; pass --force to replace it")
    if faults := broken_rules(source):
        for fault in faults:
            typer.echo(f"not written, as the server would refuse it: {fault}", err=True)
        raise typer.Exit(1)
    write_atomically(output, source.encode())

    path = f"./{output}" if str(output).startswith("-") else str(output)
    where = ["--leaderboard", LEADERBOARD, "--gpu", GPU, "--mode", "test"]
    report = {
        "path": path,
        "strategy": name,
        "backend": settings.backend,
        "tuned_shapes": len(settings.tuned),
        "csv_rows": len(settings.tile_rows),
        "bytes": len(source.encode()),
        "packed_characters": packed_size(source),
        "command": shlex.join(["popcorn-cli", "submit", "--no-tui", *where, path]),
    }
    if as_json:
        print_json(report)
        return
    say(
        f"Wrote {path}, {report['bytes']:,} bytes, which keeps the server's rules.\n"
        f"Strategy {name}, backend {settings.backend or 'by device'}, "
        f"{report['tuned_shapes']} tuned shapes, {report['csv_rows']} CSV rows.\n"
        "The leaderboard closed on 2026-04-07. This is the command that uploads to it:\n\n"
        f"  {report['command']}"
    )
