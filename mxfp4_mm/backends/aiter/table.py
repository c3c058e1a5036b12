"""Reading aiter's tuned table, and injecting rows into it.

The task's reference shares that table, so rows stay in it only while a plan is being made.
"""

import threading
from collections.abc import Mapping
from typing import Any

from mxfp4_mm.backends.aiter.faults import (
    heuristic_is_safe,
    heuristic_tile,
    is_safe_unnamed,
    tile_fault,
)
from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.problem import Problem
from mxfp4_mm.shapes import Shape
from mxfp4_mm.tiles import ASM_KERNELS, Tile, TileRow

AITER_TABLE_LOCK = threading.RLock()


def aiter_own_row(shape: Shape) -> Mapping[str, Any] | None:
    from aiter.ops.gemm_op_a4w4 import get_GEMM_config

    with AITER_TABLE_LOCK:
        return get_GEMM_config(*shape)


def aiter_correction(problem: Problem, any_build: bool = True) -> Tile | None:
    """The tile to ask for by name, or None where aiter's own choice is right.

    The tile is aiter's own choice too, unless that is wrong for N. With `any_build`, it is also
    named where a build of aiter that breaks ties in another order could go wrong.
    """
    shape, units = problem.shape, problem.target.compute_units
    row = aiter_own_row(shape)
    if row is None:
        tile: Tile | None = heuristic_tile(shape, units)
        trusted = heuristic_is_safe(shape, units) or not any_build
    else:
        tile = ASM_KERNELS.get(row["kernelName"])
        trusted = not row.get("splitK")  # aiter adds split sums in bf16, outside the tolerance
        if trusted and "_ZN" not in row["kernelName"]:
            return None  # a Composable Kernel tile
    if tile is None or tile_fault(tile, shape.n):
        return heuristic_tile(shape, units, right_only=True)
    return None if trusted and is_safe_unnamed(tile, shape) else tile


def confirm_injected_row(shape: Shape, row: TileRow) -> None:
    """Put `row` in aiter's table for `shape`, see that aiter's lookup finds it, and take it out."""
    from aiter.jit.utils.chip_info import get_cu_num
    from aiter.ops.gemm_op_a4w4 import get_GEMM_config

    with AITER_TABLE_LOCK:
        aiter_own_row(shape)  # the first lookup loads the table
        key = ("gfx950",) * getattr(get_GEMM_config, "has_gfx", False) + (get_cu_num(), *shape)
        table = get_GEMM_config.gemm_dict
        get_GEMM_config.gemm_dict = {**table, key: {"kernelName": row.kernel, "splitK": 0}}
        try:
            get_GEMM_config.cache_clear()  # it remembers misses too
            found = aiter_own_row(shape)
        finally:
            get_GEMM_config.gemm_dict = table
            get_GEMM_config.cache_clear()
    if found is None or found["kernelName"] != row.kernel:
        raise UnsupportedError(
            f"aiter's lookup ignored the row injected under {key}: "
            "this version of aiter keys its table in an unknown way"
        )
