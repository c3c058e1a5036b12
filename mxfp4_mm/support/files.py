"""Reading and writing the user's files."""

import json
import os
import tempfile
import uuid
from pathlib import Path
from typing import Any

from mxfp4_mm.errors import InputError

MAX_FILE_BYTES = 64 << 20


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content`, or leave it as it was. Missing folders are made."""
    path = Path(os.path.realpath(path))  # write through a link rather than over it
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
        if os.path.exists(draft):
            draft.unlink()


def read_text(path: Path, what: str) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(
                f"{what} {path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB"
            )
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {what} {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{what} {path} is not UTF-8 text; save it as UTF-8") from error


def read_json(path: Path, what: str) -> Any:
    try:
        return json.loads(read_text(path, f"the {what}"))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{what} {path}: not JSON ({error}). Mend it or remove it") from error


def write_json(path: Path, content: object) -> None:
    write_atomically(path, (json.dumps(content, indent=1) + "\n").encode())


def require_writable(path: Path) -> None:
    """Fail now as `write_atomically` would, rather than after the work that fills the file."""
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
