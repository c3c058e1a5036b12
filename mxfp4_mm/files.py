"""Reading and writing the user's files."""

import os
import uuid
from pathlib import Path

from mxfp4_mm.errors import InputError


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content`, or leave it as it was. Missing folders are made."""
    path = path.resolve()  # write through a link rather than over it
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file")
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:  # name the user's file rather than the draft
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        if draft.exists():
            draft.unlink()


def read_text(path: Path, what: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {what} {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{what} {path} is not UTF-8 text; save it as UTF-8") from error
