"""The one-file submission: the package's MI355X path, with the settings baked in."""

import re
from dataclasses import fields, replace

from mxfp4_mm.bundling.flatten import flatten
from mxfp4_mm.bundling.server_rules import HEADER
from mxfp4_mm.errors import InputError
from mxfp4_mm.problem import Settings

_LEFT_OUT = ("mxfp4_mm.backends.hopper", "mxfp4_mm.backends.capture")

_OPENING = '''\
"""A submission for amd-mxfp4-mm, written by `mxfp4-mm bundle`. Its settings are at the end."""

import os
import sys

if "torch" not in sys.modules:  # HIP reads this when it starts, which it cannot have done yet
    os.environ.setdefault("HIP_FORCE_DEV_KERNARG", "1")
'''

_CLOSING = """\
def custom_kernel(data):
    return run_task(data, SETTINGS)
"""


def bundled_settings(settings: Settings) -> Settings:
    """`settings` without what only the package can use."""
    if settings.backend == "hopper":
        raise InputError("MXFP4_BACKEND: a bundle has no hopper backend; unset the variable")
    if settings.strategy == "fused" and settings.backend not in (None, "triton"):
        raise InputError(f"MXFP4_BACKEND: the {settings.backend} backend has no fused kernel")
    return replace(
        settings,
        tile_rows=tuple(settings.tile_rows) if settings.strategy == "csv" else (),
        tuned={
            key: settings.tuned[key] for key in sorted(settings.tuned) if key.backend == "triton"
        },
        bundled=True,
    )


def _settings_source(settings: Settings) -> str:
    """Values go in through `repr`, so a user's text stays a string."""
    lines = ["SETTINGS = Settings("]
    for field in fields(settings):
        value = getattr(settings, field.name)
        if field.name == "tuned" and value:
            rows = [f"        {key!r}: {config!r}," for key, config in value.items()]
            lines += ["    tuned={", *rows, "    },"]
        elif field.name == "tile_rows" and value:
            lines += ["    tile_rows=(", *(f"        {row!r}," for row in value), "    ),"]
        else:
            lines.append(f"    {field.name}={value!r},")
    return "\n".join([*lines, ")"])


def make_bundle(settings: Settings) -> str:
    """The file's text, for the result of `bundled_settings`. Equal settings give equal text."""
    body = flatten(["mxfp4_mm.runtime.dispatch"], _LEFT_OUT, optional="triton")
    parts = "\n".join([*HEADER, _OPENING]), body, "\n" + _settings_source(settings), "\n" + _CLOSING
    text = re.sub(r"\n{4,}", "\n\n\n", "\n\n".join(parts))
    return re.sub(r":\n\n+", ":\n", text)  # where a function's imports were
