"""Tile tables in aiter's CSV format."""

import csv
import io
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from mxfp4_mm.backends.aiter.faults import tile_fault
from mxfp4_mm.errors import InputError
from mxfp4_mm.layouts import K_MULTIPLE, N_MULTIPLE
from mxfp4_mm.shapes import Shape
from mxfp4_mm.support.files import read_text, write_atomically
from mxfp4_mm.tiles import (
    ASM_KERNELS,
    TileRow,
    asm_kernel_id,
    asm_kernel_name,
    tile_of_kernel,
)

_REQUIRED = ("cu_num", "M", "N", "K", "splitK", "kernelName")
_WRITTEN = "gfx,cu_num,M,N,K,kernelId,splitK,us,kernelName,tflops,bw,errRatio".split(",")  # noqa: SIM905
_KERNELS_BY_LOWER_CASE = {name.lower(): name for name in ASM_KERNELS}
# Kernels of aiter's that we cannot ask for: another family's, such as `triton_*` and `flydsl_*`, or
# another kind of assembly kernel, such as the persistent `256x256_ps`.
_OTHER_KERNEL = re.compile(r"[a-z][a-z\d]*_\S+|_zn5aiter\d+(?!\w*bpreshuffle_\d+x\d+e$)\w+")


def _column_key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def _records(text: str, path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each data row's line number and its cells by column key."""
    lines = io.StringIO(text).readlines()
    wanted = {_column_key(name): name for name in _REQUIRED}
    # Spreadsheets choose their own separator, and people put titles above the header.
    headers = [
        (start, separator, [_column_key(cell) for cell in cells])
        for start, line in enumerate(lines[:50])
        for separator in ",;\t|"
        for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
    ]
    start, separator, header = max(
        headers, key=lambda found: len(wanted.keys() & found[2]), default=(0, ",", [])
    )
    if missing := [name for key, name in wanted.items() if key not in header]:
        raise InputError(f"{path}: expected a header with the columns {', '.join(missing)}")
    if repeated := [key for key in (*wanted, "gfx") if header.count(key) > 1]:
        raise InputError(f"{path}, line {start + 1}: the column {repeated[0]} appears twice")
    reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
    for row in reader:
        cells, number = [cell.strip() for cell in row], start + 1 + reader.line_num
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {number}: expected {len(header)} cells, got {len(cells)}"
            )
        is_data = any(cells) and not cells[0].startswith("#")
        if is_data and [_column_key(cell) for cell in cells] != header:
            yield number, dict(zip(header, cells, strict=False))


def _parse_row(record: Mapping[str, str], place: str) -> TileRow | str:
    """The row, or why it is set aside. aiter's own tables have rows that must not be used."""

    def fail(column: str, expected: str) -> InputError:
        got = record.get(_column_key(column), "")
        return InputError(f"{place}, column {column}: expected {expected}, got {got!r}")

    def number(column: str, multiple: int = 1, least: int = 1) -> int:
        # Spreadsheets may add ".0" or group digits. "1.000" could be either, so it is refused.
        text = record.get(_column_key(column), "")
        match = re.fullmatch(r"(\d{1,12}|[1-9]\d{0,2}(?:[,'\s]\d{3}){1,3})(?:[.,]00?)?", text)
        if not match or (value := int(re.sub(r"\D", "", match[1]))) < least:
            raise fail(column, f"a whole number of at least {least}")
        if value % multiple:
            raise fail(column, f"a multiple of {multiple}")
        return value

    kernel = record.get("kernelname", "").lower()
    kernel = _KERNELS_BY_LOWER_CASE.get(kernel, kernel)
    if tile_of_kernel(kernel) is None and _OTHER_KERNEL.fullmatch(kernel):
        return f"this release cannot ask aiter for {record['kernelname']}"
    units = number("cu_num")
    shape = Shape(number("M"), number("N", N_MULTIPLE), number("K", K_MULTIPLE))
    if number("splitK", least=0):
        raise fail("splitK", "0, since aiter adds split sums in bf16 and misses the tolerance")
    if tile_of_kernel(kernel) is None:
        raise fail("kernelName", f"one of aiter's kernels, such as {asm_kernel_name((32, 128))}")
    gfx = record.get("gfx", "").lower() or None
    if gfx and not re.fullmatch(r"gfx[0-9a-f]+|sm_\d+", gfx):
        raise fail("gfx", "an architecture such as gfx950")
    return tile_fault(ASM_KERNELS.get(kernel), shape.n) or TileRow(shape, kernel, units, gfx)


def read_tile_csv(path: Path) -> tuple[TileRow, ...]:
    """Read the columns that dispatch needs. The others may hold anything, or be absent."""
    seen: dict[object, tuple[int, TileRow]] = {}
    faults = []
    try:
        for line, record in _records(read_text(path, "the tile table"), path):
            row = _parse_row(record, f"{path}, line {line}")
            if isinstance(row, str):
                faults.append(f"line {line}, where {row}")
                continue
            key = row.gfx or "gfx950", row.compute_units, row.shape
            first_line, first = seen.setdefault(key, (line, row))
            if first.kernel != row.kernel:
                raise InputError(
                    f"{path}, line {line}, column kernelName: "
                    f"line {first_line} names another kernel for {row.shape}"
                )
    except csv.Error as error:
        raise InputError(f"{path}: not a CSV file ({error})") from error
    if faults:
        count = "1 row, on" if len(faults) == 1 else f"{len(faults)} rows. The first is on"
        warnings.warn(f"{path}: set aside {count} {faults[0]}", stacklevel=2)
    return tuple(row for _, row in seen.values())


class CsvRows(Sequence[TileRow]):
    """A file's rows, read on first use, so that a bad file stops only what needs it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def _rows(self) -> tuple[TileRow, ...]:
        return read_tile_csv(self.path)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]


def update_tile_csv(path: Path, row: TileRow, microseconds: float) -> None:
    """Add `row`, or replace the one for its device and shape. Other rows keep their cells."""
    m, n, k = row.shape
    cells = (row.gfx, row.compute_units, m, n, k, asm_kernel_id(ASM_KERNELS[row.kernel]), 0)
    moved = (m + n) * k // 2 + 2 * m * n
    rates = round(2e-6 * m * n * k / microseconds, 2), round(1e-3 * moved / microseconds, 2)
    columns = {_column_key(name): name for name in _WRITTEN}
    new = dict(zip(columns, (*cells, round(microseconds, 3), row.kernel, *rates, 0.0), strict=True))
    kept = []
    if path.exists():
        for line, record in _records(read_text(path, "the tile table"), path):
            old = _parse_row(record, f"{path}, line {line}")
            device = row.gfx or "gfx950", row.compute_units
            if isinstance(old, str) or not (old.shape == row.shape and old.is_for(*device)):
                kept.append(record)
                columns |= {key: key for key in record if key not in columns}
    text = io.StringIO()
    writer = csv.DictWriter(text, list(columns), lineterminator="\n")
    writer.writerows([columns, *kept, new])
    write_atomically(path, text.getvalue().encode())
