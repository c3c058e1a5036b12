// Activations, quantized to MXFP4 or FP8 values that stay in bf16.
#pragma once
#include "numbers.cuh"

// The values of the ACTIVATIONS macro.
constexpr int BF16 = 0, FP8 = 1, MXFP4 = 2, FP16 = 3;

// ---- MXFP4 ----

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

// Round to the E2M1 grid by subtracting and adding a number whose last place is the grid's step. In
// units of the scale, that is 64 max(|x|, 1.5) with the sign of x: its steps are 0.5 below |x| = 2,
// 1 below 4, and 2 from there. It is an even number of steps wherever a tie can occur, so ties go
// to the even code. The difference has finer steps only where x is about to round to 2 or 4 anyway.
// |x| < 7 needs no clamp. A block that is not finite becomes NaN.
template <bool ANY_RANGE, int N>
DEVICE void quantize_values(u32 (&x)[N], u32 exponent) {
  const bool large = ANY_RANGE && exponent > LARGE_EXPONENT;
  const u32 shrink = power_of_two(large ? -8 : 0);
  const u32 restore = exponent >= (255 << 7) * BOTH ? NAN_PAIR : power_of_two(large ? 8 : 0);
  // 1.5 times the scale, which for the smallest scale is the subnormal 0x60.
  const u32 least = max(exponent, 0x120 * BOTH) - 0xC0 * BOTH - (large ? (8 << 7) * BOTH : 0);
  UNROLL for (int i = 0; i < N; ++i) {
    if (ANY_RANGE) x[i] = mul2(x[i], shrink);
    const u32 size = absmax2(x[i], least);
    x[i] = fma2(size, power_of_two(6), fma2(size, power_of_two(6) | 0x8000 * BOTH, x[i]));
    if (ANY_RANGE) x[i] = mul2(x[i], restore);
  }
}

template <int N>
DEVICE void quantize_any(u32 (&x)[N], u32 exponent) {
  if (RARELY(exponent > LARGE_EXPONENT)) {
    quantize_values<true>(x, exponent);
  } else {
    quantize_values<false>(x, exponent);
  }
}

// The exponent of a block that four neighbouring lanes hold. The whole warp must call this.
DEVICE u32 shared_block_exponent(const u32 (&x)[4]) {
  u32 peak = peak_of(x);
  peak = absmax2(peak, __shfl_xor_sync(ALL_LANES, peak, 1));
  return block_exponent(absmax2(peak, __shfl_xor_sync(ALL_LANES, peak, 2)));
}

// ---- FP8 ----

// The smallest power of two, at least 2^-126, that brings `peak` down to 448. It is NaN if `peak`
// is not finite.
DEVICE float fp8_factor(float peak) {
  const u32 bits = __float_as_uint(peak);
  const int exponent = (bits + 0x1FFFFF) >> 23;  // steps up above a mantissa of 1.75
  return __uint_as_float(bits >= 0x7F800000 ? 0x7FFF0000 : max(exponent - 8, 1) << 23);
}

// Two values divided by `factor`, as e4m3.
template <bool HALF>
DEVICE u16 to_e4m3x2(u32 pair, float factor) {
  const float2 values = to_floats<HALF>(pair);
  const float inverse = __uint_as_float(0x7F000000 - __float_as_uint(factor));
  u16 d;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
      : "=h"(d)
      : "f"(values.y * inverse), "f"(values.x * inverse));
  return d;
}

// The same multiplied by `factor` again, as bf16. That is exact, except that a value which rounds
// up to 2^128 becomes the largest finite bf16.
template <bool HALF>
DEVICE u32 quantize_fp8(u32 pair, float factor) {
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(to_e4m3x2<HALF>(pair, factor)));
  const float2 values = to_floats<true>(pair);
#else
  // Add and subtract a number whose last place is e4m3's step, which is at least 2^-9.
  const auto rounded = [=](float value) {
    value *= __uint_as_float(0x7F000000 - __float_as_uint(factor));
    const u32 exponent = max(__float_as_uint(value) & 0x7F800000, (127 - 6) << 23);
    const float large = __uint_as_float(exponent + (20 << 23) + 0x400000);
    return __fadd_rn(__fadd_rn(value, large), -large);
  };
  const float2 values = {rounded(to_floats<HALF>(pair).x), rounded(to_floats<HALF>(pair).y)};
#endif
  asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;"
      : "=r"(pair)
      : "f"(values.y * factor), "f"(values.x * factor));
  return pair;
}

// ---- Either ----

// Eight values of x in the given format, as bf16 unless that is FP16. FP8 needs the row's `factor`.
// MXFP4 needs the whole warp, with each block in four neighbouring lanes.
template <int FORMAT, bool HALF>
DEVICE uint4 quantize_word(uint4 word, float factor) {
  if (FORMAT == FP16) return word;
  u32 x[4] = {word.x, word.y, word.z, word.w};
  UNROLL for (u32& pair : x)
    pair = FORMAT == FP8 ? quantize_fp8<HALF>(pair, factor) : as_bf16x2<HALF>(pair);
  if (FORMAT == MXFP4) quantize_values<true>(x, shared_block_exponent(x));
  return {x[0], x[1], x[2], x[3]};
}
