"""aiter's GEMM kernels by name, and rows of its table that maps shapes to them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from mxfp4_mm.layouts import round_up
from mxfp4_mm.shapes import Shape

Tile = tuple[int, int]  # rows of A, rows of B

_WIDEST_TILE = {32: 1024, 64: 1024, 96: 640, 128: 512, 160: 384, 192: 256, 224: 256, 256: 256}
# In the order of their kernelId, which counts from 21.
ASM_TILES = tuple((m, n) for m, most in _WIDEST_TILE.items() for n in range(128, most + 1, 128))


class TileRow(NamedTuple):
    shape: Shape
    kernel: str
    compute_units: int = 256
    gfx: str | None = None  # None: the table has no such column

    def is_for(self, gfx: str, compute_units: int) -> bool:
        return self.compute_units == compute_units and self.gfx in (None, gfx)


def asm_kernel_name(tile: Tile) -> str:
    symbol = f"f4gemm_bf16_per1x32Fp4_BpreShuffle_{tile[0]}x{tile[1]}"
    return f"_ZN5aiter{len(symbol)}{symbol}E"


def asm_kernel_id(tile: Tile) -> int:
    return 21 + ASM_TILES.index(tile)


ASM_KERNELS = {asm_kernel_name(tile): tile for tile in ASM_TILES}


def tile_of_kernel(kernel: str) -> Tile | None:
    """The tile of an assembly or a Composable Kernel name, or None if it is neither."""
    if match := re.fullmatch(r"a4w4_blockscale_\d+x(\d{1,4})x(\d{1,4})x\w+", kernel):
        return int(match[1]), int(match[2])
    return ASM_KERNELS.get(kernel)


def find_tile_row(rows: Iterable[TileRow], shape: Shape) -> TileRow | None:
    """Look `shape` up as aiter does: M itself, then a little larger, then a power of two."""
    m, n, _ = shape
    grain = 16 if m <= 256 else 32 if m <= 1024 else 64 if m <= 4096 else 128
    power = 8192 if m > 8192 and n > 4096 else 1 << (m - 1).bit_length()
    by_shape = {row.shape: row for row in rows}
    padded = (shape._replace(m=size) for size in (m, round_up(m, grain), power))
    return next((by_shape[key] for key in padded if key in by_shape), None)
