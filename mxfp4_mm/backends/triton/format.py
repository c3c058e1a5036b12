"""MXFP4 inside a Triton kernel: quantizing, multiplying and the shuffled scale layout.

`FP4_CONVERSION` and `SCALED_MATRIX` each select an instruction of gfx950. Without one, its result
is computed in software, and nothing else changes.
"""

import triton
import triton.language as tl

# Twice over, four bf16 pairs ($2-$9) and their divisor ($10, $11) become a word of FP4 ($0, $1).
# The compiler does not guard inline assembly against every hazard, so this guards itself. It
# alternates registers, as a byte write needs one wait state before the next; it overwrites its
# own inputs, which no running MFMA can be using; and it ends with the wait that any reader needs.
_FP4_CONVERT = tl.constexpr(
    "".join(
        f"v_cvt_scalef32_pk_fp4_bf16 ${word}, ${2 + 2 * byte + word}, ${10 + word}"
        f" op_sel:[0,0,{byte % 2},{byte // 2}]\n\t"
        for byte in range(4)
        for word in range(2)
    )
    + "s_nop 1"
)
_FP4_CONVERT_OPERANDS = tl.constexpr("=&v,=&v,0,1" + ",v" * 8)


@triton.jit
def tl_scale_offset(row: tl.tensor, block: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Where the shuffled layout keeps the scale of one block of one row."""
    tile = row // 32 * ((K + 255) // 256) + block // 8
    return tile * 256 + block % 4 * 64 + row % 16 * 4 + block // 4 % 2 * 2 + row // 16 % 2


@triton.jit
def _tl_larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _tl_encode(x: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """The E2M1 code nearest to `x * factor`, ties to even."""
    value = tl.abs(x) * factor
    # Under 1 the codes are 0.5 apart, as floats are at 2^22, so an addition does the rounding.
    small = (value + 4194304.0).to(tl.uint32, bitcast=True) & 7
    bits = value.to(tl.uint32, bitcast=True)
    large = tl.minimum(((bits + 0x1FFFFF + (bits >> 22 & 1)) >> 22) - 252, 7)
    return tl.where(value < 1.0, small, large) | (x.to(tl.uint32, bitcast=True) >> 28 & 8)


@triton.jit
def tl_quantize(x: tl.tensor, FP4_CONVERSION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """bf16 `[R, K]` to packed `[R, K/2]` and scales `[R, K/32]`.

    A block that is not finite gets scale 255, and codes that mean nothing.
    """
    R: tl.constexpr = x.shape[0]
    BLOCKS: tl.constexpr = x.shape[1] // 32
    # A thread loads four pairs, so four threads share a block.
    even, odd = x.to(tl.uint16, bitcast=True).reshape(R, BLOCKS, 4, 4, 2).split()
    pairs = even.to(tl.uint32) | odd.to(tl.uint32) << 16
    low = (pairs << 16).to(tl.float32, bitcast=True)
    # A pair read as float32 is its second value, plus low bits that cannot change the scale.
    top = _tl_larger(tl.abs(low), tl.abs(pairs.to(tl.float32, bitcast=True)))
    top = tl.max(tl.reduce(top, 3, _tl_larger).to(tl.uint32, bitcast=True), 2)  # NaN wins both
    # Round to a power of two, upwards from a mantissa of 1.75. The clamp keeps a quarter of that
    # at 2^-127 or more, and turns NaN into infinity, whose exponent is the NaN scale.
    top = (tl.minimum(tl.maximum(top, 0x01000000), 0x7F600000) + 0x200000) & 0x7F800000
    divisor = top.to(tl.float32, bitcast=True) * 0.25
    scales = divisor.to(tl.uint32, bitcast=True) >> 23
    if FP4_CONVERSION:
        evens, odds = pairs.reshape(R, BLOCKS, 4, 2, 2).split()
        p0, p2 = evens.split()
        p1, p3 = odds.split()
        operands = [p0, p1, p2, p3, divisor[:, :, None]]
        words = tl.inline_asm_elementwise(
            _FP4_CONVERT, _FP4_CONVERT_OPERANDS, operands, tl.uint32, is_pure=True, pack=2
        )
        packed = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)).to(tl.uint8)
    else:
        factor = ((254 - scales) << 23).to(tl.float32, bitcast=True)[:, :, None, None]
        high = (pairs >> 16 << 16).to(tl.float32, bitcast=True)
        packed = (_tl_encode(low, factor) | _tl_encode(high, factor) << 4).to(tl.uint8)
    return packed.reshape(R, BLOCKS * 16), scales.to(tl.uint8)


@triton.jit
def tl_decode_quarter(
    packed: tl.tensor, scales: tl.tensor, SHIFT: tl.constexpr, IN_FLOAT32: tl.constexpr = False
) -> tl.tensor:
    """A quarter of the values in one nibble of each byte, which is exact in bf16 at any scale."""
    codes = packed.reshape(scales.shape[0], scales.shape[1], 16).to(tl.uint16) >> SHIFT
    # E2M1 bits at the bottom of bf16's exponent are the value times 2^-126.
    values = ((codes & 7) << 6 | (codes & 8) << 12).to(tl.bfloat16, bitcast=True)
    bits = tl.where(scales == 255, 0x7FC0, tl.maximum(scales.to(tl.int32) << 7, 0x40))
    powers = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    if IN_FLOAT32:  # for a GPU that cannot multiply bf16, and would round each product in software
        wide = values.to(tl.float32) * 2.0**124 * powers.to(tl.float32)[:, :, None]
        return wide.to(tl.bfloat16, fp_downcast_rounding="rtz").reshape(packed.shape)
    lift = tl.full((1, 1, 1), (127 + 124) << 7, tl.uint16).to(tl.bfloat16, bitcast=True)
    return (values * lift * powers[:, :, None]).reshape(packed.shape)


@triton.jit
def tl_multiply(
    a: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    total: tl.tensor,
    SCALED_MATRIX: tl.constexpr,
    IN_FLOAT32: tl.constexpr = False,
) -> tl.tensor:
    """`total + a @ b.T` for packed operands."""
    if SCALED_MATRIX:
        total = tl.dot_scaled(a, a_scales, "e2m1", b.T, b_scales, "e2m1", total)
    else:
        # Triton's own software dot_scaled reads scale 0 as zero and overflows above scale 252.
        part = tl.zeros_like(total)
        for shift in tl.static_range(0, 8, 4):
            left = tl_decode_quarter(a, a_scales, shift, IN_FLOAT32)
            part = tl.dot(left, tl_decode_quarter(b, b_scales, shift, IN_FLOAT32).T, part)
        total += part * 16.0
    return total


@triton.jit
def tl_as_bf16(x: tl.tensor) -> tl.tensor:
    return x if x.dtype == tl.bfloat16 else x.to(tl.float32).to(tl.bfloat16)
