"""The `mxfp4-mm` command."""

import os
import sys

import torch
import typer

from mxfp4_mm.cli.bench import bench
from mxfp4_mm.cli.bundle import bundle
from mxfp4_mm.cli.check import check
from mxfp4_mm.cli.inspect import inspect
from mxfp4_mm.cli.output import reserved_stdout
from mxfp4_mm.cli.strategies import strategies
from mxfp4_mm.cli.tune import tune
from mxfp4_mm.errors import Mxfp4Error

app = typer.Typer(
    help="bf16 x MXFP4 matrix multiplication for GPU MODE's amd-mxfp4-mm task.",
    epilog="Exits with 0 on success, 1 on a failed check, and 2 on bad usage or input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (check, bench, strategies, bundle, inspect, tune):
    app.command()(reserved_stdout()(command))


def main() -> None:
    if not torch.cuda.is_initialized():  # HIP reads this when it starts
        os.environ.setdefault("HIP_FORCE_DEV_KERNARG", "1")
    try:
        app(prog_name="mxfp4-mm")
    except (Mxfp4Error, OSError, torch.OutOfMemoryError) as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(2)
