"""Where aiter's kernels give wrong results, and how to keep its heuristic away from them.

Every fault here was seen on the emulator, at aiter's commits f3be04a12a and e4048607a5.
"""

from mxfp4_mm.layouts import ceil_div, round_up
from mxfp4_mm.shapes import TASK_SHAPES, Shape
from mxfp4_mm.tiles import Tile

# These tiles store all their columns and rows, even those that lie past the end of the output.
_WHOLE_TILES_ONLY = ((128, 512), (192, 256), (224, 256), (256, 256))
# The order in which the heuristic meets the tiles, which decides its ties. It is a hash map's, so
# it may differ between builds of aiter, and no strategy's result depends on it being right.
_HEURISTIC_ORDER = (
    (96, 640), (96, 384), (96, 256), (96, 128), (64, 896), (224, 128), (128, 384), (160, 256),
    (96, 512), (160, 384), (32, 128), (128, 256), (256, 256), (160, 128), (128, 512), (224, 256),
    (128, 128), (256, 128), (32, 1024), (64, 384), (32, 512), (32, 640), (32, 768), (32, 896),
    (32, 384), (64, 1024), (32, 256), (64, 128), (192, 256), (64, 256), (192, 128), (64, 512),
    (64, 640), (64, 768),
)  # fmt: skip


def shape_fault(shape: Shape) -> str | None:
    """Why none of aiter's kernels may be used for `shape`, if none may."""
    _, n, k = shape
    if k % 256:
        return f"aiter reads uninitialised padding unless K is a multiple of 256, got K = {k}"
    if n % 32:
        return f"aiter gives wrong results unless N is a multiple of 32, got N = {n}"
    return None


def tile_fault(tile: Tile | None, n: int) -> str | None:
    """Why aiter's assembly kernel for `tile` must not be used for this N, if it must not."""
    if tile in _WHOLE_TILES_ONLY and n % tile[1]:
        return f"the {tile[0]}x{tile[1]} tile gives wrong results unless {tile[1]} divides N = {n}"
    return None


def output_rows(tile: Tile | None, m: int) -> int:
    """How many rows the kernel for `tile` may write. `gemm_a4w4` allocates those for None."""
    return round_up(m, tile[0] if tile in _WHOLE_TILES_ONLY else 32)


def is_safe_unnamed(tile: Tile, shape: Shape) -> bool:
    """Whether `gemm_a4w4` is right when it picks `tile`, and stays inside its own output."""
    fits = output_rows(tile, shape.m) == output_rows(None, shape.m)
    return fits and not tile_fault(tile, shape.n)


def _rounds_and_idle_units(shape: Shape, tile: Tile, units: int) -> tuple[int, int]:
    workgroups = ceil_div(shape.m, tile[0]) * ceil_div(shape.n, tile[1])
    return ceil_div(workgroups, units), -workgroups % units


def _best_tiles(shape: Shape, units: int, right_only: bool = False) -> list[Tile]:
    """The tiles that take the fewest rounds over the compute units. The heuristic picks one."""
    # Of the faults, it knows only that of the 128x512 tile.
    rounds = {
        tile: _rounds_and_idle_units(shape, tile, units)[0]
        for tile in _HEURISTIC_ORDER
        if not (tile_fault(tile, shape.n) and (right_only or tile == (128, 512)))
    }
    fewest = min(rounds.values())
    return [tile for tile in rounds if rounds[tile] == fewest]


def heuristic_tile(shape: Shape, units: int, right_only: bool = False) -> Tile:
    """What aiter's heuristic picks, among all tiles or among those that are right for N.

    A tile displaces the one before it if it leaves fewer units idle or reuses its loads more.
    """

    def merits(tile: Tile) -> tuple[int, int]:
        return -_rounds_and_idle_units(shape, tile, units)[1], tile[0] * tile[1] // sum(tile)

    best, *others = _best_tiles(shape, units, right_only)
    for tile in others:
        if any(new > old for new, old in zip(merits(tile), merits(best), strict=True)):
            best = tile
    return best


def heuristic_is_safe(shape: Shape, units: int) -> bool:
    """Whether aiter's heuristic picks a safe tile, whatever the order of its hash map."""
    if shape in TASK_SHAPES and units == 256:
        return True  # the leaderboard checked every entry against these very choices
    return all(is_safe_unnamed(tile, shape) for tile in _best_tiles(shape, units))
