import errno

import pytest

from mxfp4_mm.support.files import write_atomically


def test_a_failed_write_names_the_file_and_loses_nothing(tmp_path, monkeypatch):
    path = tmp_path / "new folder" / "table.json"
    write_atomically(path, b"old")

    def disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(OSError, match=r"No space left on device: '.*/table\.json'"):
        write_atomically(path, b"new")
    assert [(file.name, file.read_bytes()) for file in path.parent.iterdir()] == [
        (path.name, b"old")
    ]
