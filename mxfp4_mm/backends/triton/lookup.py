"""The loop over K on an AMD GPU that has no conversion from FP4.

Each block's scale gives a table of its eight magnitudes in bf16, and a byte permute looks up four
codes at a time. As in `tl_decode_quarter`, the table holds quarters, which are exact at any scale.
For an fp16 x it holds whole values in fp16.
"""

from typing import Any

import triton
import triton.language as tl

from mxfp4_mm.backends.triton.format import tl_as_bf16
from mxfp4_mm.backends.triton.fp16 import tl_fp16_powers, tl_note_scales
from mxfp4_mm.backends.triton.gemm import tl_load


@tl.core.extern
def _tl_permute_bytes(high: Any, low: Any, selector: Any, _semantic: Any = None) -> Any:
    """`v_perm_b32`: each byte of `selector` names one of `low` (0-3) or of `high` (4-7).

    As an intrinsic, and not as inline assembly, it gets its wait states from the compiler.
    """
    symbols = {(tl.uint32,) * 3: ("llvm.amdgcn.perm", tl.uint32)}
    operands = [high, low, _semantic.cast(_semantic.to_tensor(selector), tl.uint32)]
    return tl.core.extern_elementwise("", "", operands, symbols, True, _semantic=_semantic)


@triton.jit
def _tl_two_entries(power: tl.tensor, FIRST: tl.constexpr, SECOND: tl.constexpr) -> tl.tensor:
    """The low bytes, then the high bytes, of two magnitudes."""
    if power.dtype == tl.float16:
        first = (power * FIRST).to(tl.uint16, bitcast=True).to(tl.uint32)
        second = (power * SECOND).to(tl.uint16, bitcast=True).to(tl.uint32)
    else:  # bf16 is the upper half
        first = (power * (FIRST / 4)).to(tl.uint32, bitcast=True)
        second = (power * (SECOND / 4)).to(tl.uint32, bitcast=True)
    return _tl_permute_bytes(second, first, 0x05010400 if power.dtype == tl.float16 else 0x07030602)


@triton.jit
def _tl_table(
    scales: tl.tensor, FP16: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For each scale, a word each for the low bytes of codes 0-3 and 4-7, and the high bytes."""
    if FP16:
        power = tl_fp16_powers(scales)
    else:
        bits = tl.where(scales == 255, 0x7FC00000, tl.maximum(scales.to(tl.int32) << 23, 0x400000))
        power = bits.to(tl.float32, bitcast=True)
    a, b = _tl_two_entries(power, 0.0, 0.5), _tl_two_entries(power, 1.0, 1.5)
    c, d = _tl_two_entries(power, 2.0, 3.0), _tl_two_entries(power, 4.0, 6.0)
    return (
        _tl_permute_bytes(b, a, 0x05040100),
        _tl_permute_bytes(d, c, 0x05040100),
        _tl_permute_bytes(b, a, 0x07060302),
        _tl_permute_bytes(d, c, 0x07060302),
    )


@triton.jit
def _tl_look_up(codes: tl.tensor, table: tl.tuple) -> tl.tensor:
    """Two pairs of values, for the codes in the low nibbles of a word."""
    magnitudes = codes & 0x07070707
    low = _tl_permute_bytes(table[1], table[0], magnitudes)
    high = _tl_permute_bytes(table[3], table[2], magnitudes) | codes << 4 & 0x80808080
    return tl.join(
        _tl_permute_bytes(high, low, 0x05010400), _tl_permute_bytes(high, low, 0x07030602)
    )


@triton.jit
def _tl_multiply_step(operands: tl.tuple, total: tl.tensor, FP16: tl.constexpr) -> tl.tensor:
    x, words, scales = operands
    table = _tl_table(scales, FP16)
    first = _tl_look_up(_tl_permute_bytes(words >> 4, words, 0x05010400), table)
    second = _tl_look_up(_tl_permute_bytes(words >> 4, words, 0x07030602), table)
    pairs = tl.join(first, second).permute(0, 1, 2, 4, 3)
    values = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    # From (128 along K, panel, block, row, word, code) to the order of K in which x was loaded.
    values = values.reshape(x.shape[1] // 128, total.shape[1] // 16, 4, 16, 4, 8)
    values = values.permute(0, 4, 2, 5, 1, 3).reshape(x.shape[1], total.shape[1])
    x = x if FP16 else tl_as_bf16(x)
    return tl.dot(x, values.to(x.dtype, bitcast=True), total)


@triton.jit
def _tl_lane_offsets(
    first: tl.tensor,
    start: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EACH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`[loads, 64 * EACH]` offsets, where a block has `EACH` elements, and which lie within K.

    A load covers a panel of 16 rows by 4 blocks, as the lanes of an MFMA do, and Triton deals the
    loads to the waves in turn. So the weights need not pass through shared memory.
    """
    PANELS: tl.constexpr = BLOCK_N // 16
    load, index = tl.arange(0, PANELS * BLOCK_K // 128)[:, None], tl.arange(0, 64 * EACH)
    rows = first + load % PANELS * 16 + index // EACH % 16
    if N % BLOCK_N:
        rows = tl.minimum(rows, N - 1)
    blocks = start // 32 + load // PANELS * 4 + index // (16 * EACH)
    offsets = (rows * (K // 32) + blocks) * EACH + index % EACH
    return tl.max_contiguous(tl.multiple_of(offsets, [1, EACH]), [1, EACH]), blocks < K // 32


@triton.jit
def _tl_load_operands(
    tile: tl.tuple,
    start: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RAGGED: tl.constexpr,
    CACHE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """x, and for each lane of each load, the four words of a block and its scale."""
    x_ptr, x_rows, codes_ptr, scales_ptr, first = tile
    # In this order of K, one lane of the MFMA gets a whole block, and builds its table once.
    k = tl.arange(0, BLOCK_K)
    k = start + k // 128 * 128 + k // 8 % 4 * 32 + k // 32 % 4 * 8 + k % 8
    k = tl.max_contiguous(tl.multiple_of(k, 8), 8)
    x = tl_load(x_ptr + (x_rows * K + k), k < K, RAGGED, "")
    # Where nothing is contiguous, Triton lays the lanes along the first axis.
    offsets, inside = _tl_lane_offsets(first, start, N, K, BLOCK_N, BLOCK_K, 1)
    scales = tl_load(scales_ptr + offsets.T, inside.T, RAGGED, "").T
    offsets, inside = _tl_lane_offsets(first, start, N, K, BLOCK_N, BLOCK_K, 4)
    words = tl_load(codes_ptr.to(tl.pointer_type(tl.uint32)) + offsets, inside, RAGGED, CACHE)
    return x, words.reshape(words.shape[0], 64, 4), scales.reshape(words.shape[0], 64, 1)


@triton.jit
def tl_sum_by_lookup(
    tile: tl.tuple,
    start: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TRIPS: tl.constexpr,
    RAGGED: tl.constexpr,
    CACHE: tl.constexpr,
    FP16: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`TRIPS` steps from `start`. `tile` is x, its rows, the codes, the scales and their first row.

    It loads a step ahead by itself, because Triton's pipeline leaves out the loads of single bytes.
    With `FP16`, the second result is what `tl_note_scales` has noted.
    """
    total = tl.zeros((tile[1].shape[0], BLOCK_N), tl.float32)
    operands = _tl_load_operands(tile, start, N, K, BLOCK_N, BLOCK_K, RAGGED, CACHE)
    notes = tl.zeros_like(operands[2])
    for trip in tl.range(1, TRIPS, num_stages=1):
        k = start + trip * BLOCK_K
        ahead = _tl_load_operands(tile, k, N, K, BLOCK_N, BLOCK_K, RAGGED, CACHE)
        if FP16:
            notes = tl_note_scales(notes, operands[2])
        total, operands = _tl_multiply_step(operands, total, FP16), ahead
    total = _tl_multiply_step(operands, total, FP16)
    return total if FP16 else total * 4.0, tl_note_scales(notes, operands[2])
