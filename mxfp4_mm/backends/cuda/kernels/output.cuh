// The bias and the output, for any N. ALIGNED_N says that 4 divides it.
#pragma once
#include "numbers.cuh"

// The bias of an even column and the next, as a pair. It is zero past N.
DEVICE u32 load_bias(const u16* bias, u32 column, u32 n) {
  if (column >= n) return 0;
  if (ALIGNED_N) return *reinterpret_cast<const u32*>(bias + column);
  return bias[column] | (column + 1 < n ? bias[column + 1] << 16 : 0);
}

// Store a pair at `target`, which is in an even `column` that is less than `n`.
DEVICE void store_pair(u16* target, u32 pair, u32 column, u32 n) {
  if (ALIGNED_N) {
    *reinterpret_cast<u32*>(target) = pair;
  } else {
    target[0] = pair;
    if (column + 1 < n) target[1] = pair >> 16;
  }
}

// A store of a pair at an aligned `target`, without the branch that the compiler would make.
DEVICE void store_pair_if(bool inside, u16* target, u32 pair) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u32 [%0], %1; }" ::"l"(target),
               "r"(pair), "r"(u32(inside)));
}

// The epilogue of `direct.cu` and `tiled.cu`, through which each of their results passes. It adds
// the bias to two neighbouring results and, if they are `wanted`, rounds them and calls
// `store(pair)`. The kernels differ only in how they address and guard that store.
template <bool HALF, bool HAS_BIAS, class Store>
DEVICE void epilogue_pair(float2 values, float2 bias, bool wanted, Store store) {
  if (HAS_BIAS) values = {values.x + bias.x, values.y + bias.y};
  if (wanted) store(to_pair<HALF>(values.x, values.y));
}
