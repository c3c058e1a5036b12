"""The errors that this package raises on purpose, and words for those that it meets."""

import os
import re
import sysconfig
import traceback
from collections.abc import Sequence


class Mxfp4Error(Exception):
    """Base class. The command line reports these without a traceback."""


class InputError(Mxfp4Error, ValueError):
    """An argument, a variable or a file is wrong."""


class UnsupportedError(Mxfp4Error, RuntimeError):
    """The request is valid but cannot run on this machine."""


def require_choices(record: object, **choices: Sequence[object]) -> None:
    """Raise unless each field of `record` that is named holds one of its choices."""
    for name, allowed in choices.items():
        value = getattr(record, name)
        if type(value) is not type(allowed[0]) or value not in allowed:
            expected = f"one of {list(allowed)}"
            if isinstance(allowed, range) and allowed.step == 1:
                expected = f"an integer from {allowed[0]} to {allowed[-1]}"
            raise InputError(f"{name}: expected {expected}, got {value!r}")


def is_out_of_memory(error: BaseException) -> bool:
    """torch reports a failed allocation on a CPU as a plain RuntimeError."""
    said = isinstance(error, RuntimeError) and re.search(
        "out of memory|allocate memory", str(error)
    )
    return isinstance(error, MemoryError) or bool(said)


def describe_error(error: BaseException) -> str:
    """One line about an error in a user's code: what it is, and where it was raised."""
    if isinstance(error, Mxfp4Error):
        return str(error)
    if isinstance(error, SystemExit):
        return f"it exited early, with status {error.code or 0}"
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = " ".join(lines if len(lines) < 3 else [lines[0], "...", lines[-1]])[:400]
    text = f"{type(error).__name__}: {text}".rstrip(": ")
    if isinstance(error, ModuleNotFoundError) and error.name:
        text = f"it needs {error.name.split('.')[0]}, which is not installed ({text})"
    ours = (
        os.path.dirname(__file__),
        "<",
        sysconfig.get_path("stdlib"),
        sysconfig.get_path("purelib"),
    )
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(ours)]
    return f"{text}, at {theirs[-1].filename} line {theirs[-1].lineno}" if theirs else text
