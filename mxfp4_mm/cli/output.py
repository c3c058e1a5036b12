"""Keeping stdout for a command's report. aiter logs there, from C++, and so may a user's code."""

import ctypes
import functools
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout

import typer

_REPORT: list[str] = []


def say(text: str) -> None:
    """Add lines to the report, which is printed when the command ends."""
    _REPORT.append(text)


def _print_report() -> None:
    while _REPORT:
        typer.echo(_REPORT.pop(0))


def _flush() -> None:
    for stream in (sys.stdout, sys.__stdout__):
        if stream:
            stream.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)


@contextmanager
def reserved_stdout() -> Iterator[None]:
    """Send whatever is printed to stderr, and at the end print what `say` was given."""
    _flush()
    stdout = os.dup(1)
    with ExitStack() as stack:
        stack.callback(_print_report)
        stack.callback(os.close, stdout)
        stack.callback(os.dup2, stdout, 1)
        stack.callback(_flush)
        os.dup2(2, 1)
        stack.enter_context(redirect_stdout(sys.stderr))
        stack.enter_context(warnings.catch_warnings())
        # A worker repeats the warnings of this process, so each text is shown once.
        show = functools.cache(lambda text: typer.echo(f"warning: {text}", err=True))
        warnings.showwarning = lambda message, *place, **more: show(str(message))
        yield
