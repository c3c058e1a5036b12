// MXFP4 on a GPU without FP4 arithmetic: both operands become exact bf16 pairs in registers.
//
// The order of K inside a dot product is free if both operands agree. Eight consecutive values
// always travel as four pairs (0, 4), (1, 5), (2, 6), (3, 7), because that is how nibbles 16 bits
// apart fall out of a 32-bit word.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define RARELY(condition) __builtin_expect(condition, 0)

constexpr u32 ALL_LANES = 0xFFFFFFFF;
constexpr u32 BOTH = 0x00010001;  // times this copies 16 bits to both halves
constexpr u32 NAN_PAIR = 0x7FFF * BOTH;

#define BF16X2_OP(name, instruction)                            \
  DEVICE u32 name(u32 a, u32 b) {                               \
    u32 d;                                                      \
    asm(instruction " %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b)); \
    return d;                                                   \
  }
BF16X2_OP(add2, "add.rn.bf16x2")
BF16X2_OP(sub2, "sub.rn.bf16x2")
BF16X2_OP(mul2, "mul.rn.bf16x2")
BF16X2_OP(absmax2, "max.NaN.xorsign.abs.bf16x2")  // the result's sign means nothing

DEVICE u32 fma2(u32 a, u32 b, u32 c) {
  u32 d;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

DEVICE u32 to_bf16x2(float low, float high) {
  u32 d;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  return d;
}

// One half of `pair` in both halves. Written this way, it folds into the instruction that uses it.
DEVICE u32 both_halves(u32 pair, int half) {
  u16 low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half ? high : low));
  return pair;
}

DEVICE constexpr u32 power_of_two(int exponent) { return ((127 + exponent) << 7) * BOTH; }

// ---- Weights ----

// Bits 15 and 11 of each half from `signs`, and the others from `magnitudes`.
DEVICE u32 merge_signs(u32 magnitudes, u32 signs) {
  u32 d;
  asm("lop3.b32 %0, %1, %2, 0x88008800, 0xD8;" : "=r"(d) : "r"(magnitudes), "r"(signs));
  return d;
}

// Under this scale byte, 2^126 times the scale fits a bf16, so decoding takes one multiply.
// Code compiled with ANY_RANGE takes two and is right for every byte. The results are the same.
constexpr u32 LARGE_SCALE = 128;

// What `decode_word` multiplies by, from a scale byte in each half.
template <bool ANY_RANGE>
DEVICE u32 decode_factors(u32 bytes) {
  if (!ANY_RANGE) return bytes * 128 + 126 * 128 * BOTH;
  const u32 power = __vmaxu2(bytes * 128, 0x40 * BOTH);  // byte 0 is the subnormal 2^-127
  return fma2(power, 0, power);                          // byte 255: infinity becomes NaN
}

// With its sign at bit 15 and its other three bits at 8..6, an E2M1 code is the bf16 of its value
// times 2^-126. Two codes of each half are spread out at once, four bits apart.
template <bool ANY_RANGE>
DEVICE void decode_word(u32 word, u32 factor, u32 (&pairs)[4]) {
  const u32 spread[2] = {merge_signs(word << 2, word << 8), merge_signs(word >> 6, word)};
  UNROLL for (int p = 0; p < 4; ++p) {
    const u32 pair = spread[p / 2] << (p % 2 ? 0 : 4) & 0x81C0 * BOTH;
    pairs[p] = mul2(ANY_RANGE ? mul2(pair, power_of_two(126)) : pair, factor);
  }
}

// ---- Activations ----

template <int N>
DEVICE u32 peak_of(const u32 (&x)[N]) {
  u32 even = x[0], odd = x[1];
  UNROLL for (int i = 2; i < N; i += 2) {
    even = absmax2(even, x[i]);
    odd = absmax2(odd, x[i + 1]);
  }
  const u32 peak = absmax2(even, odd);
  return absmax2(peak, __byte_perm(peak, 0, 0x1032));
}

// The exponent field of a block's peak, stepped up from a mantissa of 1.75. The scale byte is 2
// less.
DEVICE u32 block_exponent(u32 peak) {
  return ((peak & 0x7FFF * BOTH) + 0x20 * BOTH) & 0xFF80 * BOTH;
}

// Above this, the sums in `quantize_values` would overflow.
constexpr u32 LARGE_EXPONENT = (248 << 7) * BOTH;

// Round to the E2M1 grid by adding and subtracting a number whose last place is the grid's step.
// In units of the scale, with p the power of two at or below |x|, 52 p + 72 lies in [64, 128) for
// p <= 1, in [128, 256) for p = 2 and in [256, 512) for p = 4: steps of 0.5, 1 and 2. It is an even
// number of steps wherever a tie can occur, so ties go to the even code. |x| < 7 needs no clamp.
// A block that is not finite becomes NaN.
template <bool ANY_RANGE, int N>
DEVICE void quantize_values(u32 (&x)[N], u32 exponent) {
  const bool large = ANY_RANGE && exponent > LARGE_EXPONENT;
  const u32 shrink = power_of_two(large ? -8 : 0);
  const u32 restore = exponent >= (255 << 7) * BOTH ? NAN_PAIR : power_of_two(large ? 8 : 0);
  const u32 scale_times_72 =
      max(exponent, (2 << 7) * BOTH) + 0x210 * BOTH - (large ? (8 << 7) * BOTH : 0);
  UNROLL for (int i = 0; i < N; ++i) {
    if (ANY_RANGE) x[i] = mul2(x[i], shrink);
    const u32 offset = fma2(x[i] & 0x7F80 * BOTH, 0x4250 * BOTH /* 52 */, scale_times_72);
    x[i] = sub2(add2(x[i], offset), offset);
    if (ANY_RANGE) x[i] = mul2(x[i], restore);
  }
}

// Pair `p` of the eight consecutive values in `x[0..3]`.
DEVICE u32 pair_of(const u32* x, int p) {
  return __byte_perm(x[p / 2], x[p / 2 + 2], p % 2 ? 0x7632 : 0x5410);
}

// Quantize one block, held as four 16-byte words, and reorder it for wgmma: word p gets pair p of
// each.
DEVICE void quantize_block(uint4 (&words)[4]) {
  u32 x[16];
  UNROLL for (int w = 0; w < 4; ++w)
    reinterpret_cast<uint4*>(x)[w] = words[w];
  const u32 exponent = block_exponent(peak_of(x));
  if (RARELY(exponent > LARGE_EXPONENT)) {
    quantize_values<true>(x, exponent);
  } else {
    quantize_values<false>(x, exponent);
  }
  UNROLL for (int p = 0; p < 4; ++p)
    words[p] = {pair_of(x, p), pair_of(x + 4, p), pair_of(x + 8, p), pair_of(x + 12, p)};
}

// Tiles along N. The grid's y alone would stop at 65,535.
DEVICE u32 n_tile_index() {
  return blockIdx.z * 32768 + blockIdx.y;
}
