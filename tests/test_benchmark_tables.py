"""The ratios that the benchmarks print, from made-up times."""

import sys
from pathlib import Path
from typing import Any

import pytest

from benchmarks import tables


def _record(name: str, m: int, **more: Any) -> tables.Record:
    return {"name": name, "m": m, "n": 64, "k": 128, **more}


def test_the_fastest_peer_counts_and_a_failure_is_shown(capsys: pytest.CaptureFixture[str]) -> None:
    tables.print_tables(
        [
            _record("bf16", 1, graph=10),
            _record("Humming bf16", 1, overlap=False, graph=50),
            _record("Humming bf16", 1, overlap=True, graph=40),
            _record("Marlin", 1, failure="too narrow"),
            _record("bf16", 2, graph=10),
            _record("Humming bf16", 2, graph=30),
            _record("Marlin", 2, graph=10),
            _record("bf16", 3, failure="wrong"),
            _record("Marlin", 3, graph=10),
        ]
    )
    printed = capsys.readouterr().out
    assert "| Marlin | 1x64x128 | too narrow |" in printed
    assert "| 2 of 3 | 2.00 | 1.00 at 2x64x128 |" in printed


def test_an_older_gpu_has_three_bands_and_a_later_file_wins(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    times = {"bf16": 5, "Marlin": 20, "cuBLAS bf16": 30}
    first = [_record(name, m, graph=times[name]) for m in (16, 32, 1024, 4096) for name in times]
    files = [tmp_path / "first.json", tmp_path / "second.json"]
    for path, records in zip(files, (first, [_record("bf16", 32, graph=10)]), strict=True):
        tables.save(path, {"gpu": "H100", "arch": "sm_80"}, records)
    monkeypatch.setattr(sys, "argv", ["tables", *map(str, files)])
    tables.main()
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "| bf16 | Marlin | 1 to 16 | graph | 1 of 1 | 4.00 | 4.00 at 16x64x128 |",
        "| bf16 | Marlin | 32 to 256 | graph | 1 of 1 | 2.00 | 2.00 at 32x64x128 |",
        "| bf16 | cuBLAS bf16 | 4096 to 4096 | graph | 1 of 1 | 6.00 | 6.00 at 4096x64x128 |",
    ]

    tables.save(files[1], {"gpu": "H100"}, first)
    with pytest.raises(SystemExit, match="one MXFP4_ARCH"):
        tables.main()
