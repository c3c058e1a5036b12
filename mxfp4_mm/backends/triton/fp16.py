"""Weights for an fp16 x, which the matrix instructions multiply only by fp16.

fp16 holds a block exactly if its scale is from 2^-23 to 2^13. The loop over K assumes that, and
notes each scale that breaks it. A tile that has one is summed again, slowly, a block at a time.
"""

import triton
import triton.language as tl

_LEAST, _MOST = tl.constexpr(127 - 23), tl.constexpr(127 + 13)
# Blocks under this scale, such as those of zeros, count as zeros. With any finite x they add
# less than 2^-29 to a sum of 2^31 products, and fp16's least value is 2^-24.
_NEGLIGIBLE = tl.constexpr(127 - 79)


@triton.jit
def tl_note_scales(notes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """The largest distance above the least scale so far. Those below it wrap around."""
    distances = tl.where(scales < _NEGLIGIBLE, 0, scales - _LEAST)
    return tl.maximum(notes, distances).to(tl.uint8)


@triton.jit
def tl_exceeds_fp16(notes: tl.tensor) -> tl.tensor:
    return tl.max(notes) > _MOST - _LEAST


@triton.jit
def tl_fp16_powers(scales: tl.tensor) -> tl.tensor:
    return (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True).to(tl.float16)


@triton.jit
def _tl_unscaled(codes: tl.tensor) -> tl.tensor:
    """E2M1 bits at the bottom of fp16's exponent are the value times 2^-14."""
    values = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.float16, bitcast=True)
    return values * tl.full((), 2.0**14, tl.float16)


@triton.jit
def tl_decode_fp16(packed: tl.tensor, scales: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """The values in one nibble of each byte."""
    codes = packed.reshape(scales.shape[0], scales.shape[1], 16).to(tl.uint16) >> SHIFT
    return (_tl_unscaled(codes) * tl_fp16_powers(scales)[:, :, None]).reshape(packed.shape)


@triton.jit
def tl_sum_by_blocks(
    tile: tl.tuple, start: tl.tensor, end: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """The sum from `start` to `end` along K, with each block's scale applied in float32."""
    x_ptr, x_rows, codes_ptr, scales_ptr, w_rows = tile
    total = tl.zeros((x_rows.shape[0], w_rows.shape[0]), tl.float32)
    for block in tl.range(start // 32, end // 32, num_stages=1):
        x = tl.load(x_ptr + (x_rows * K + block * 32 + tl.arange(0, 32)))
        blocks = w_rows * (K // 32) + block
        codes = tl.load(codes_ptr + (blocks * 16 + tl.arange(0, 16))).to(tl.uint16)
        values = _tl_unscaled(tl.join(codes, codes >> 4).reshape(w_rows.shape[0], 32))
        scales = tl.load(scales_ptr + blocks.T).to(tl.int32)
        powers = tl.where(scales == 255, 0x7FC00000, scales << 23).to(tl.float32, bitcast=True)
        total += tl.dot(x, values.T) * powers
    return total
