"""Writing a model's folder so that it never holds a mixture of the old and the new."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

# One file, a shard or their index. Weights of another variant have other names, and stay.
_WEIGHTS = re.compile(r"model(\.safetensors)?(?P<variant>\.[\w.-]+?)??(-\d+-of-\d+)?\.safetensors")
_INDEX = re.compile(r"model\.safetensors\.index(?P<variant>\.[\w.-]+)?\.json")


def _weights(name: str) -> re.Match[str] | None:
    return _WEIGHTS.fullmatch(name) or _INDEX.fullmatch(name)


def _move_all_or_none(moves: dict[Path, Path]) -> None:
    with ExitStack() as undo:
        for source, target in moves.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            undo.callback(source.replace(target).replace, source)
        undo.pop_all()


@contextmanager
def draft_of(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """A folder to write in, whose files replace those of `folder` once all of them are written.

    The old weights go first and the new ones come last, so a crash cannot pair them with
    the wrong config.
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
        old = [p for p in folder.iterdir() if (m := _weights(p.name)) and m["variant"] in variants]
        files.sort(key=lambda path: bool(_weights(path.name)))
        new = {path: folder / path.relative_to(draft) for path in files}
        old += [path for path in new.values() if path.is_file() and path not in old]
        _move_all_or_none({path: Path(scratch, f".{n}") for n, path in enumerate(old)} | new)
