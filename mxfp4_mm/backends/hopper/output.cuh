// Reading the bias and writing the output, for any N. ALIGNED_N says that 4 divides it.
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
