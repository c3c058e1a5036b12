"""The `mxfp4-mm` command."""

import os
import sys
from typing import Annotated

import torch
import typer

import mxfp4_mm
from mxfp4_mm.cli.bench import bench
from mxfp4_mm.cli.bundle import bundle
from mxfp4_mm.cli.check import check
from mxfp4_mm.cli.compare import compare
from mxfp4_mm.cli.convert import convert
from mxfp4_mm.cli.example import example
from mxfp4_mm.cli.inspect import inspect
from mxfp4_mm.cli.output import reserved_stdout
from mxfp4_mm.cli.report import report
from mxfp4_mm.cli.strategies import strategies
from mxfp4_mm.cli.tune import tune
from mxfp4_mm.errors import Mxfp4Error, describe_error, is_out_of_memory
from mxfp4_mm.harness.worker import JobError

app = typer.Typer(
    help="bf16 x MXFP4 matrix multiplication for GPU MODE's amd-mxfp4-mm task.",
    epilog="Exits with 0 on success, 1 on a failed check, and 2 on bad usage or input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (check, bench, strategies, tune, bundle, report, compare, inspect, example, convert):
    app.command()(reserved_stdout()(command))


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"mxfp4-mm {mxfp4_mm.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    if not torch.cuda.is_initialized():  # HIP reads this when it starts
        os.environ.setdefault("HIP_FORCE_DEV_KERNARG", "1")
    try:
        app(prog_name="mxfp4-mm")
    except (Mxfp4Error, OSError) as error:
        message = str(error)
    except JobError as failure:
        message = failure.reason
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        message = f"too little memory: {describe_error(error)}"
    typer.echo(f"error: {message}", err=True)
    sys.exit(2)
