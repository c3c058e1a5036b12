"""Writing a model's folder so that it never holds a mixture of the old and the new."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# One file, a shard or their index. Weights of another variant have other names, and stay.
_WEIGHTS = re.compile(r"model(?P<variant>\.[\w.-]+?)??(?P<shard>-\d+-of-\d+)?\.safetensors")
_INDEX = re.compile(r"model\.safetensors\.index(?P<variant>\.[\w.-]+)?\.json")


def _weights(name: str) -> re.Match[str] | None:
    return _WEIGHTS.fullmatch(name) or _INDEX.fullmatch(name)


@contextmanager
def draft_of(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """A folder to write in, whose files replace those of `folder` once all of them are written.

    The old weights go first and the new ones come last, so a crash between leaves no model.
    """
    (folder := Path(folder).resolve()).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder) as scratch:
        (draft := Path(scratch, folder.name)).mkdir()  # push_to_hub names a repository after it
        yield draft
        files = [path for path in draft.rglob("*") if path.is_file()]
        for path in files:
            with path.open("rb+") as file:
                os.fsync(file.fileno())  # where a full disk may first show
        variants = {match["variant"] for path in files if (match := _weights(path.name))}
        for path in [*folder.iterdir()]:
            if (match := _weights(path.name)) and match["variant"] in variants:
                path.unlink()
        for path in sorted(files, key=lambda path: bool(_weights(path.name))):
            (target := folder / path.relative_to(draft)).parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
