"""`mxfp4-mm example`."""

import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from mxfp4_mm.cli.common import JsonOption, print_json
from mxfp4_mm.cli.output import say
from mxfp4_mm.errors import InputError
from mxfp4_mm.support.files import write_atomically


def example(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Where to write.")],
    as_json: JsonOption = False,
) -> None:
    """Write a plug-in with a Triton kernel, to start your own from."""
    if output.suffix != ".py":
        raise InputError(f"--output: expected the name of a .py file, got {output}")
    if output.exists():
        raise InputError(f"{output} exists; name another file")
    write_atomically(output, files("mxfp4_mm.examples").joinpath("narrow.py").read_bytes())
    if as_json:
        print_json({"path": str(output), "strategy": "narrow"})
        return
    say(f"Wrote the strategy narrow. To load it: export MXFP4_PLUGINS={shlex.quote(str(output))}")
