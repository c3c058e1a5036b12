"""The kernels of `linear` and `grouped_linear`, which read the weight in the standard layout."""

import triton
import triton.language as tl

from mxfp4_mm.backends.triton.format import (
    tl_as_bf16,
    tl_decode_quarter,
    tl_multiply,
    tl_quantize,
)
from mxfp4_mm.backends.triton.fp16 import (
    tl_decode_fp16,
    tl_exceeds_fp16,
    tl_note_scales,
    tl_sum_by_blocks,
)
from mxfp4_mm.backends.triton.gemm import tl_load, tl_own_tile
from mxfp4_mm.backends.triton.lookup import tl_sum_by_lookup


@triton.jit
def _tl_maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y)


@triton.jit
def fp8_quantize_kernel(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    K: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One row, as `quantize_fp8`. Without `scale_ptr`, it is scaled back and held in bf16."""
    start, peaks = tl.program_id(0) * K, tl.zeros((STEP,), tl.int32)
    for first in range(0, K, STEP):
        k = first + tl.arange(0, STEP)
        bits = tl.load(x_ptr + start + k, k < K, other=0).to(tl.float32).to(tl.int32, bitcast=True)
        peaks = tl.maximum(peaks, bits & 0x7FFFFFFF)  # NaN is the largest of all
    peak = tl.minimum(tl.max(peaks), 0x7F800000)
    byte = tl.maximum(((peak + 0x1FFFFF) >> 23) - 8, 1)
    is_finite = peak < 0x7F800000
    for first in range(0, K, STEP):
        k = first + tl.arange(0, STEP)
        x = tl.load(x_ptr + start + k, k < K, other=0).to(tl.float32)
        x *= ((254 - byte) << 23).to(tl.float32, bitcast=True)
        if scale_ptr is None:
            # Adding a number whose last place is e4m3's step at x does the rounding.
            power = tl.maximum(x.to(tl.int32, bitcast=True) & 0x7F800000, (127 - 6) << 23)
            offset = (power + (20 << 23) + (1 << 22)).to(tl.float32, bitcast=True)
            x = ((x + offset) - offset) * (byte << 23).to(tl.float32, bitcast=True)
            x = tl.minimum(tl.maximum(x, -3.3895313892515355e38), 3.3895313892515355e38)
            x = tl.where(is_finite, x, float("nan"))
        tl.store(values_ptr + start + k, x.to(values_ptr.dtype.element_ty), k < K)
    if scale_ptr is not None:
        tl.store(scale_ptr + tl.program_id(0), tl.where(is_finite, byte, 255))


@triton.jit(do_not_specialize=["blocks"])
def fp4_quantize_kernel(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    blocks: tl.tensor,
    BLOCKS: tl.constexpr,
    FP4_CONVERSION: tl.constexpr,
) -> None:
    """Some blocks, as `quantize`. Without `scale_ptr`, they are scaled back and held in bf16."""
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    offsets, inside = block * 32 + tl.arange(0, 32), block < blocks
    x = tl_as_bf16(tl.load(x_ptr + offsets, inside, other=0.0))
    packed, scales = tl_quantize(x, FP4_CONVERSION)
    if scale_ptr is None:
        values = tl.join(tl_decode_quarter(packed, scales, 0), tl_decode_quarter(packed, scales, 4))
        values = values.reshape(BLOCKS, 32).to(tl.float32) * 4.0
        tl.store(values_ptr + offsets, values.to(tl.bfloat16), inside)
    else:
        tl.store(values_ptr + (block * 16 + tl.arange(0, 16)), packed, inside)
        tl.store(scale_ptr + block, scales, inside)


@triton.jit
def _tl_group_bounds(
    ends_ptr: tl.tensor, m: tl.tensor, GROUPS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each weight of a stack: its first row, the end of its rows, and how many tiles they fill.

    An end counts as no less than those before it and no more than m, whatever it holds. The rows
    that are left form one more group, which has no weight.
    """
    index = tl.arange(0, triton.next_power_of_2(GROUPS + 1))
    ends = tl.load(ends_ptr + index, index < GROUPS, other=m)
    starts = tl.load(ends_ptr + index - 1, (index > 0) & (index <= GROUPS), other=0)
    starts = tl.minimum(tl.associative_scan(starts, 0, _tl_maximum), m)
    ends = tl.maximum(tl.minimum(ends, m), starts)
    return starts, ends, tl.where(index <= GROUPS, (ends - starts + ROWS - 1) // ROWS, 0)


@triton.jit
def _tl_group_of_tile(
    tile: tl.tensor, starts: tl.tensor, ends: tl.tensor, tiles: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weight that a tile of rows takes, its first row, and the end of that weight's rows."""
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    is_ours = (within >= 0) & (within < tiles)
    group = tl.sum(tl.where(is_ours, tl.arange(0, tiles.shape[0]), 0))
    first = tl.sum(tl.where(is_ours, starts + within * ROWS, 0))
    return group, first, tl.sum(tl.where(is_ours, ends, 0))


@triton.jit
def _tl_load_step(
    ptr: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PER: tl.constexpr,
    RAGGED: tl.constexpr,
    CACHE: tl.constexpr,
) -> tl.tensor:
    """One step along K of these rows, where an element stands for `PER` values. Past K it is 0."""
    k = start // PER + tl.arange(0, BLOCK_K // PER)
    return tl_load(ptr + (rows * (K // PER) + k), k < K // PER, RAGGED, CACHE)


@triton.jit
def _tl_as_fp8(codes: tl.tensor) -> tl.tensor:
    """E2M1 bits at the bottom of e4m3's exponent are the value times 2^-6."""
    values = tl.join(codes << 2 & 0x1C | codes << 4 & 0x80, codes >> 2 & 0x1C | codes & 0x80)
    return values.reshape(codes.shape[0], 2 * codes.shape[1]).to(tl.float8e4nv, bitcast=True)


@triton.jit
def _tl_multiply_fp8(
    x: tl.tensor,
    row_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    total: tl.tensor,
    MIXED_MATRIX: tl.constexpr,
    WEIGHT_FIRST: tl.constexpr,
) -> tl.tensor:
    if not MIXED_MATRIX:  # x makes up for `_tl_as_fp8`; a finite row's scale is 247 at most
        row_scales = tl.minimum(row_scales.to(tl.int32) + 6, 255).to(tl.uint8)
    x_scales = row_scales.broadcast_to(x.shape[0], scales.shape[1])
    if not MIXED_MATRIX:
        total = tl.dot_scaled(x, x_scales, "e4m3", _tl_as_fp8(codes).T, scales, "e4m3", total)
    elif WEIGHT_FIRST:
        total = tl.dot_scaled(codes, scales, "e2m1", x.T, x_scales, "e4m3", total)
    else:
        total = tl.dot_scaled(x, x_scales, "e4m3", codes.T, scales, "e2m1", total)
    return total


@triton.jit
def _tl_multiply_fp16(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    total: tl.tensor,
    FP4_CONVERSION: tl.constexpr,
) -> tl.tensor:
    if FP4_CONVERSION:
        total = tl.dot_scaled(x, None, "fp16", codes.T, scales, "e2m1", total, fast_math=True)
    else:
        even, odd = x.reshape(x.shape[0], codes.shape[1], 2).split()
        total = tl.dot(even, tl_decode_fp16(codes, scales, 0).T, total)
        total = tl.dot(odd, tl_decode_fp16(codes, scales, 4).T, total)
    return total


@triton.jit
def _tl_sum(
    tile: tl.tuple,
    x_scale_ptr: tl.tensor,
    start: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TRIPS: tl.constexpr,
    RAGGED: tl.constexpr,
    CACHE: tl.constexpr,
    QUANTIZE: tl.constexpr,
    FP16: tl.constexpr,
    FP4_CONVERSION: tl.constexpr,
    SCALED_MATRIX: tl.constexpr,
    MIXED_MATRIX: tl.constexpr,
    WEIGHT_FIRST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`TRIPS` steps from `start`. `tile` is x, its rows, the codes, the scales and their rows.

    With `FP16`, the second result is what `tl_note_scales` has noted.
    """
    x_ptr, x_rows, codes_ptr, scales_ptr, w_rows = tile
    IS_PACKED: tl.constexpr = x_ptr.dtype.element_ty == tl.uint8
    total = tl.zeros((x_rows.shape[0], w_rows.shape[0]), tl.float32)
    if WEIGHT_FIRST:
        total = total.T
    largest = tl.zeros((w_rows.shape[0], BLOCK_K // 32), tl.uint8)
    for trip in range(TRIPS):
        k = start + trip * BLOCK_K
        x = _tl_load_step(x_ptr, x_rows, k, K, BLOCK_K, 2 if IS_PACKED else 1, RAGGED, "")
        codes = _tl_load_step(codes_ptr, w_rows, k, K, BLOCK_K, 2, RAGGED, CACHE)
        # Several steps share a cache line of scales, so these take no hint.
        scales = _tl_load_step(scales_ptr, w_rows, k, K, BLOCK_K, 32, RAGGED, "")
        if IS_PACKED or QUANTIZE:
            if QUANTIZE:
                x, x_scales = tl_quantize(tl_as_bf16(x), FP4_CONVERSION)
            else:
                x_scales = _tl_load_step(x_scale_ptr, x_rows, k, K, BLOCK_K, 32, RAGGED, "")
            if WEIGHT_FIRST:
                total = tl_multiply(codes, scales, x, x_scales, total, SCALED_MATRIX)
            else:
                total = tl_multiply(x, x_scales, codes, scales, total, SCALED_MATRIX)
        elif x_scale_ptr is not None:
            x_scales = tl.load(x_scale_ptr + x_rows)
            total = _tl_multiply_fp8(x, x_scales, codes, scales, total, MIXED_MATRIX, WEIGHT_FIRST)
        elif FP16:
            largest = tl_note_scales(largest, scales)
            total = _tl_multiply_fp16(x, codes, scales, total, FP4_CONVERSION)
        elif FP4_CONVERSION:
            # Triton expands the weights with the GPU's conversion from FP4. Without `fast_math`
            # it tests each of them for the NaN scale, where one test of each scale will do.
            x, largest = tl_as_bf16(x), tl.maximum(largest, scales).to(tl.uint8)
            total = tl.dot_scaled(x, None, "bf16", codes.T, scales, "e2m1", total, fast_math=True)
        else:
            even, odd = tl_as_bf16(x).reshape(x.shape[0], BLOCK_K // 2, 2).split()
            part = tl.dot(even, tl_decode_quarter(codes, scales, 0).T)
            total += tl.dot(odd, tl_decode_quarter(codes, scales, 4).T, part) * 4.0
    if FP4_CONVERSION and x_scale_ptr is None and not QUANTIZE and not FP16:
        total += tl.where(tl.max(largest, 1) == 255, float("nan"), 0.0)
    return total.T if WEIGHT_FIRST else total, largest


@triton.jit
def _tl_store(
    out_ptr: tl.tensor,
    total: tl.tensor,
    rows: tl.tensor,
    end: tl.tensor,
    columns: tl.tensor,
    N: tl.constexpr,
    CACHE: tl.constexpr,
) -> None:
    inside = (rows < end) & (columns < N)
    pointers = out_ptr + (rows * N + columns)
    tl.store(pointers, total.to(out_ptr.dtype.element_ty), inside, cache_modifier=CACHE)


@triton.jit(do_not_specialize=["m"])
def mxfp4_linear_kernel(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    m: tl.tensor,
    x_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT: tl.constexpr,
    TRIPS: tl.constexpr,
    CHIPLETS: tl.constexpr,
    LOAD_CACHE: tl.constexpr,
    STORE_CACHE: tl.constexpr,
    QUANTIZE: tl.constexpr,
    FP16: tl.constexpr,
    LOOK_UP: tl.constexpr,
    FP4_CONVERSION: tl.constexpr,
    SCALED_MATRIX: tl.constexpr,
    MIXED_MATRIX: tl.constexpr,
    WEIGHT_FIRST: tl.constexpr,
) -> None:
    """One tile of `out [SPLIT, m, N]`, whose first part gets the bias.

    With `x_scale_ptr`, x is packed FP4, or e4m3 with a scale for each row. Without, it is 16 bits
    wide: `QUANTIZE` rounds it to MXFP4 here, `FP16` leaves it as it is, and otherwise it is bf16.
    """
    TILES_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    RAGGED: tl.constexpr = SPLIT * TRIPS * BLOCK_K != K
    if ends_ptr is None:
        part, tile_m, tile_n = tl_own_tile(tl.cdiv(m, BLOCK_M), TILES_N, SPLIT, CHIPLETS, True)
        first, end = tile_m * BLOCK_M, m
    else:
        starts, ends, tiles = _tl_group_bounds(ends_ptr, m, GROUPS, BLOCK_M)
        tiles_m = tl.sum(tiles)  # the grid allows for more, and no chiplet is to get only those
        if tl.program_id(0) >= tiles_m * (TILES_N * SPLIT):
            return
        part, tile_m, tile_n = tl_own_tile(tiles_m, TILES_N, SPLIT, CHIPLETS, True)
        group, first, end = _tl_group_of_tile(tile_m, starts, ends, tiles, BLOCK_M)
    rows = first + tl.arange(0, BLOCK_M)[:, None]
    columns = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    out_ptr += part * m * N
    if ends_ptr is not None:
        if group == GROUPS:
            zeros = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            _tl_store(out_ptr, zeros, rows, end, columns, N, STORE_CACHE)
            return
        # A stack may span more than 32 bits, but one weight does not.
        codes_ptr += group.to(tl.int64) * (N * (K // 2))
        scales_ptr += group.to(tl.int64) * (N * (K // 32))
        if bias_ptr is not None:
            bias_ptr += group.to(tl.int64) * N

    # Past an edge, the last row is used again and the results are dropped.
    x_rows, start = tl.minimum(rows, end - 1), part * (TRIPS * BLOCK_K)
    w_rows = (tl.minimum(columns, N - 1) if N % BLOCK_N else columns)[:, None]
    tile = x_ptr, x_rows, codes_ptr, scales_ptr, w_rows
    if LOOK_UP:
        total, notes = tl_sum_by_lookup(
            (x_ptr, x_rows, codes_ptr, scales_ptr, tile_n * BLOCK_N), start,
            N, K, BLOCK_N, BLOCK_K, TRIPS, RAGGED, LOAD_CACHE, FP16,
        )  # fmt: skip
    else:
        total, notes = _tl_sum(
            tile, x_scale_ptr, start, K, BLOCK_K, TRIPS, RAGGED, LOAD_CACHE,
            QUANTIZE, FP16, FP4_CONVERSION, SCALED_MATRIX, MIXED_MATRIX, WEIGHT_FIRST,
        )  # fmt: skip
    if FP16 and tl_exceeds_fp16(notes):
        total = tl_sum_by_blocks(tile, start, tl.minimum(start + TRIPS * BLOCK_K, K), K)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + columns, (part == 0) & (columns < N), other=0).to(tl.float32)
    _tl_store(out_ptr, total, rows, end, columns, N, STORE_CACHE)
