"""The first and last lines of a bundle, which tell an untouched one from an edited one."""

import hashlib
import re
from pathlib import Path

from mxfp4_mm.bundling.server_rules import HEADER
from mxfp4_mm.errors import InputError

_OPENING = "\n".join(
    [
        *HEADER,
        '"""A submission for amd-mxfp4-mm, written by `mxfp4-mm bundle`. '
        'Its settings are at the end."""',
    ]
)
_LABEL = "\n# The checksum of the lines above, by which `mxfp4-mm bundle` notices edits: "
# 0.1.0 wrote no checksum. This is that of its text, without its four plain settings.
_FIRST_RELEASE = "5418288726184350"


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def seal(body: str) -> str:
    text = f"{_OPENING}\n\n{body}"
    return f"{text}{_LABEL}{_checksum(text)}\n"


def _is_untouched(text: str) -> bool:
    above, _, checksum = text.rpartition(_LABEL)
    plain = re.sub(r"(?m)^    (strategy|backend|asm_max_m|asm_tile)=.*,\n", "", text)
    return checksum.strip() == _checksum(above) or _checksum(plain) == _FIRST_RELEASE


def require_replaceable(path: Path) -> None:
    text = path.read_text("utf-8", errors="replace") if path.is_file() else ""
    if text and not _is_untouched(text):
        what = "may have been edited by hand" if text.startswith(_OPENING) else "is not a bundle"
        raise InputError(f"{path} exists and {what}; pass --force to replace it")
