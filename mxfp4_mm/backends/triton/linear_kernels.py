"""The kernels of `linear` and `grouped_linear`, which read the weight in the standard layout."""

import triton
import triton.language as tl

from mxfp4_mm.backends.triton.format import tl_decode_quarter, tl_multiply, tl_quantize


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


@triton.jit
def _tl_schedule(
    tile: tl.tensor, ends_ptr: tl.tensor, m: tl.tensor, GROUPS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weight that a tile of rows takes, its first row, and the end of that weight's rows.

    An end counts as no less than those before it and no more than m, whatever it holds. The rows
    that are left form one more group, which has no weight.
    """
    if ends_ptr is None:
        group, first, end = tl.zeros_like(tile), tile * ROWS, m
    else:
        index = tl.arange(0, triton.next_power_of_2(GROUPS + 1))
        ends = tl.load(ends_ptr + index, index < GROUPS, other=m)
        starts = tl.load(ends_ptr + index - 1, (index > 0) & (index <= GROUPS), other=0)
        starts = tl.minimum(tl.associative_scan(starts, 0, _tl_maximum), m)
        ends = tl.maximum(tl.minimum(ends, m), starts)
        tiles = tl.where(index <= GROUPS, (ends - starts + ROWS - 1) // ROWS, 0)
        within = tile - (tl.cumsum(tiles, 0) - tiles)
        is_ours = (within >= 0) & (within < tiles)
        group = tl.sum(tl.where(is_ours, index, 0))
        first = tl.sum(tl.where(is_ours, starts + within * ROWS, 0))
        end = tl.sum(tl.where(is_ours, ends, 0))
    return group, first, end


@triton.jit
def _tl_multiply_bf16(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, total: tl.tensor, SCALED_MATRIX: tl.constexpr
) -> tl.tensor:
    if SCALED_MATRIX:  # Triton expands the weights with the GPU's conversion from FP4
        total = tl.dot_scaled(x, None, "bf16", codes.T, scales, "e2m1", total)
    else:
        even, odd = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
        part = tl.dot(even, tl_decode_quarter(codes, scales, 0).T)
        total += tl.dot(odd, tl_decode_quarter(codes, scales, 4).T, part) * 4.0
    return total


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
    QUANTIZE: tl.constexpr,
    FP4_CONVERSION: tl.constexpr,
    SCALED_MATRIX: tl.constexpr,
) -> None:
    """One tile of `out [m, N]`. x is e4m3 if `x_scale_ptr` is given, and 16 bits wide if not."""
    TILES_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    group, first, end = _tl_schedule(tl.program_id(0) // TILES_N, ends_ptr, m, GROUPS, BLOCK_M)
    if first >= end:
        return
    rows = first + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(0) % TILES_N * BLOCK_N + tl.arange(0, BLOCK_N)
    # Past an edge, the last row is used again and the results are dropped.
    x_rows, w_rows = tl.minimum(rows, end - 1), tl.minimum(columns, N - 1)[:, None]
    if ends_ptr is not None:  # a stack may span more than 32 bits, but one weight does not
        codes_ptr += group.to(tl.int64) * (N * (K // 2))
        scales_ptr += group.to(tl.int64) * (N * (K // 32))
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K if ends_ptr is None else tl.where(group < GROUPS, K, 0), BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        pairs = start // 2 + tl.arange(0, BLOCK_K // 2)
        blocks = start // 32 + tl.arange(0, BLOCK_K // 32)
        x = tl.load(x_ptr + (x_rows * K + k), k < K, other=0.0)
        codes = tl.load(codes_ptr + (w_rows * (K // 2) + pairs), pairs < K // 2, other=0)
        scales = tl.load(scales_ptr + (w_rows * (K // 32) + blocks), blocks < K // 32, other=127)
        if x_scale_ptr is not None:
            x_scales = tl.load(x_scale_ptr + x_rows).broadcast_to(BLOCK_M, BLOCK_K // 32)
            total = tl.dot_scaled(x, x_scales, "e4m3", codes.T, scales, "e2m1", total)
        else:
            if x.dtype != tl.bfloat16:
                x = x.to(tl.float32).to(tl.bfloat16)
            if QUANTIZE:
                x_codes, x_scales = tl_quantize(x, FP4_CONVERSION)
                total = tl_multiply(x_codes, x_scales, codes, scales, total, SCALED_MATRIX)
            else:
                total = _tl_multiply_bf16(x, codes, scales, total, SCALED_MATRIX)
    if bias_ptr is not None:
        has_bias = (columns < N) & (group < GROUPS)
        total += tl.load(bias_ptr + group.to(tl.int64) * N + columns, has_bias, other=0).to(
            tl.float32
        )
    inside = (rows < end) & (columns < N)
    tl.store(out_ptr + (rows * N + columns), total.to(out_ptr.dtype.element_ty), inside)
