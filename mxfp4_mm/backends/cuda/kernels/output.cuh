// The bias, the gate and the output, for any N. ALIGNED_N says that 4 divides it.
#pragma once
#include "numbers.cuh"

// The values of the GATE macro. With a gate, each even column of the product is a gate and the next
// is its `up`, and the two give one column of the output. The weight holds their rows side by side,
// or in its two halves.
constexpr int INTERLEAVED = 1, HALVES = 2;
constexpr u32 COLUMNS_PER_RESULT = GATE ? 2 : 1;

// The row of the weight that gives a column of the product.
DEVICE u32 stored_row(u32 column, u32 n) {
  return GATE == HALVES ? column / 2 + column % 2 * (n / 2) : column;
}

// `Swiglu` of a pair, whose fields are the bits of floats. No limit is an infinite one.
template <bool HALF>
DEVICE u16 swiglu(u32 pair) {
  constexpr u32 FIELDS[3] = {SWIGLU};
  const float alpha = __uint_as_float(FIELDS[0]), limit = __uint_as_float(FIELDS[1]);
  auto [gate, up] = to_floats<HALF>(pair);
  if (FIELDS[1] != 0x7F800000)
    gate = min_nan(gate, limit), up = -min_nan(-min_nan(up, limit), limit);
  const float y = __fdividef(gate, 1 + __expf(-alpha * gate)) * (up + __uint_as_float(FIELDS[2]));
  return to_pair<HALF>(y, y);
}

// The bias of an even column and the next, as a pair. It is zero past N.
DEVICE u32 load_bias(const u16* bias, u32 column, u32 n) {
  if (column >= n) return 0;
  if (GATE == HALVES) return bias[stored_row(column, n)] | bias[stored_row(column + 1, n)] << 16;
  if (ALIGNED_N) return *reinterpret_cast<const u32*>(bias + column);
  return bias[column] | (column + 1 < n ? bias[column + 1] << 16 : 0);
}

// Where the result of a row and a column of the product goes.
DEVICE u16* result_at(u16* out, u32 row, u32 column, u32 n) {
  return out + u64(row) * (n / COLUMNS_PER_RESULT) + column / COLUMNS_PER_RESULT;
}

// Store a pair at `target`, which is for an even `column` that is less than `n`.
DEVICE void store_pair(u16* target, u32 pair, u32 column, u32 n) {
  if (GATE) {
    *target = swiglu<HALF_OUT>(pair);
  } else if (ALIGNED_N) {
    *reinterpret_cast<u32*>(target) = pair;
  } else {
    target[0] = pair;
    if (column + 1 < n) target[1] = pair >> 16;
  }
}

// A store of a pair at an aligned `target`, without the branch that the compiler would make.
DEVICE void store_pair_if(bool inside, u16* target, u32 pair) {
  if (GATE) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u16 [%0], %1; }" ::"l"(target),
                 "h"(swiglu<HALF_OUT>(pair)), "r"(u32(inside)));
  } else {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u32 [%0], %1; }" ::"l"(target),
                 "r"(pair), "r"(u32(inside)));
  }
}

// The epilogue of `direct.cu` and `tiled.cu`, through which each of their results passes. It adds
// the bias to two neighbouring results and, if they are `wanted`, rounds them and calls
// `store(pair)`. The kernels differ only in how they address and guard that store.
template <bool HALF, bool HAS_BIAS, class Store>
DEVICE void epilogue_pair(float2 values, float2 bias, bool wanted, Store store) {
  if (HAS_BIAS) values = {values.x + bias.x, values.y + bias.y};
  if (wanted) store(to_pair<HALF>(values.x, values.y));
}
