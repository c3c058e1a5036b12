"""Injecting rows into aiter's tuned table.

The task's reference shares that table, so rows stay in it only while a plan is being made.
"""

import threading
from collections.abc import Sequence

from mxfp4_mm.errors import InputError, UnsupportedError
from mxfp4_mm.shapes import Shape
from mxfp4_mm.tiles import TileRow, find_tile_row

AITER_TABLE_LOCK = threading.RLock()


def aiter_own_kernel(shape: Shape) -> str | None:
    """The kernel that aiter's table names for `shape`, if any."""
    from aiter.ops.gemm_op_a4w4 import get_GEMM_config

    with AITER_TABLE_LOCK:
        row = get_GEMM_config(*shape)
    return row["kernelName"] if row else None


def aiter_kernel_with_rows(
    shape: Shape, overrides: Sequence[TileRow], gaps: Sequence[TileRow]
) -> str | None:
    """What aiter's lookup names once the row for `shape` is injected.

    A row of `overrides` replaces aiter's own. One of `gaps` counts only where aiter has none.
    """
    from aiter.jit.utils.chip_info import get_cu_num
    from aiter.ops.gemm_op_a4w4 import get_GEMM_config

    units = get_cu_num()
    mine = [row for row in overrides if row.is_for("gfx950", units)]
    if overrides and not mine:
        raise InputError(f"MXFP4_CONFIG_CSV: no row is for this GPU (gfx950, cu_num {units})")
    with AITER_TABLE_LOCK:
        own = aiter_own_kernel(shape)  # the first lookup loads the table
        row = find_tile_row(mine, shape) or (None if own else find_tile_row(gaps, shape))
        if row is None:
            return own
        key = ("gfx950",) * getattr(get_GEMM_config, "has_gfx", False) + (units, *shape)
        table = get_GEMM_config.gemm_dict
        get_GEMM_config.gemm_dict = {**table, key: {"kernelName": row.kernel, "splitK": 0}}
        try:
            get_GEMM_config.cache_clear()  # it remembers misses too
            found = aiter_own_kernel(shape)
        finally:
            get_GEMM_config.gemm_dict = table
            get_GEMM_config.cache_clear()
    if found != row.kernel:
        raise UnsupportedError(
            f"aiter's lookup ignored the row injected under {key}: "
            "this version of aiter keys its table in an unknown way"
        )
    return found
