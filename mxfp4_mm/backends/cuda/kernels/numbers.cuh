// Types, and arithmetic on pairs of 16-bit floats.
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

// Here and below, a pair is fp16 if HALF, and otherwise bf16.
template <bool HALF = false>
DEVICE u32 fma2(u32 a, u32 b, u32 c) {
  u32 d;
  if (HALF) asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  if (!HALF) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

template <bool HALF = false>
DEVICE u32 mul2(u32 a, u32 b) {
  if (HALF || __CUDA_ARCH__ < 900) return fma2<HALF>(a, b, 0x8000 * BOTH);
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(a) : "r"(a), "r"(b));
  return a;
}

// The larger magnitudes of two bf16 pairs, or NaN, with the products of their signs.
DEVICE u32 absmax2(u32 a, u32 b) {
  u32 d;
#if __CUDA_ARCH__ >= 860
  asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
  return d;
#else
  asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(d) : "r"(a & 0x7FFF * BOTH), "r"(b & 0x7FFF * BOTH));
  return d | (a ^ b) & 0x8000 * BOTH;
#endif
}

// The smaller of two floats, or NaN.
DEVICE float min_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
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

// Unlike `__byte_perm`, this keeps the top bit of each selector, which asks for the sign of the
// chosen byte in all eight bits.
DEVICE u32 prmt(u32 low, u32 high, u32 selectors) {
  u32 d;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(d) : "r"(low), "r"(high), "r"(selectors));
  return d;
}

DEVICE constexpr u32 ceil_div(u32 value, u32 divisor) { return (value + divisor - 1) / divisor; }

template <bool HALF>
DEVICE float2 to_floats(u32 pair) {
  if (!HALF) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  float2 d;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(d.x), "=f"(d.y)
      : "r"(pair));
  return d;
}

template <bool HALF>
DEVICE u32 to_pair(float low, float high) {
  if (!HALF) return to_bf16x2(low, high);
  u32 d;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  return d;
}

template <bool HALF>
DEVICE u32 as_bf16x2(u32 pair) {
  if (!HALF) return pair;
  const float2 values = to_floats<true>(pair);
  return to_bf16x2(values.x, values.y);
}

// An fp16 pair times a power of two, as the exact sum of two bf16 pairs.
DEVICE uint2 split_fp16(u32 pair, float power) {
  const float2 values = to_floats<true>(pair);
  const float low = values.x * power, high = values.y * power;
  const u32 first = to_bf16x2(low, high);
  const float2 rounded = to_floats<false>(first);
  return {first, to_bf16x2(low - rounded.x, high - rounded.y)};
}

// `value`, in a form that the assembler cannot see through. It would otherwise save a register by
// computing the value again in every iteration of a loop. The whole warp must call this.
DEVICE u32 in_register(u32 value) {
  const u32 zero = __shfl_sync(ALL_LANES, threadIdx.x, threadIdx.x) - threadIdx.x;
  return __shfl_sync(ALL_LANES, value + zero, threadIdx.x);
}

// Keep the compiler from moving work on a register across this point.
DEVICE void pin(u32& value) {
  asm volatile("" : "+r"(value));
}
DEVICE void pin(int& value) { asm volatile("" : "+r"(value)); }
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)); }
