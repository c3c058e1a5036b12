// One row of x, spread over ROW_THREADS threads of a block in words of eight values.
#pragma once
#include "quantize.cuh"

constexpr u32 ROW_WORDS = K / 8, ITERS = ceil_div(ROW_WORDS, ROW_THREADS);

// Quantizing takes two passes. A row that is short enough stays in registers between them.
struct Row {
  static constexpr bool HELD = ITERS <= 8;
  const uint4* source;
  uint4 held[HELD ? ITERS : 1];

  DEVICE uint4 load(u32 iter) const {
    const u32 at = iter * ROW_THREADS + threadIdx.x % ROW_THREADS;
    return at < ROW_WORDS ? source[at] : uint4{};
  }

  // The row's largest magnitude, or NaN if it holds one. The whole block must call this.
  DEVICE float find_peak() {
    __shared__ u32 of_rows[THREADS / ROW_THREADS][ROW_THREADS / 32];
    auto& peaks = of_rows[threadIdx.x / ROW_THREADS];
    u32 peak = 0;  // The bits of magnitudes are in the order of their values, with NaN last.
#pragma unroll(HELD ? ITERS : 4)
    for (u32 iter = 0; iter < ITERS; ++iter) {
      const uint4 word = held[HELD ? iter : 0] = load(iter);
      const u32 pairs[4] = {word.x, word.y, word.z, word.w};
      UNROLL for (u32 pair : pairs)
        peak = __vmaxu2(peak, pair & 0x7FFF * BOTH);
    }
    peak = __reduce_max_sync(ALL_LANES, max(peak & 0xFFFF, peak >> 16));
    if (threadIdx.x % 32 == 0) peaks[threadIdx.x % ROW_THREADS / 32] = peak;
    __syncthreads();
    UNROLL for (u32 other : peaks)
      peak = max(peak, other);
    return fabsf(to_floats<HALF_X>(peak).x);
  }

  // Call `visit(index, word)` in every thread, with zeros past the end of the row.
  template <class Visit>
  DEVICE void for_each_word(Visit visit) const {
#pragma unroll(HELD ? ITERS : 4)
    for (u32 iter = 0; iter < ITERS; ++iter)
      visit(iter * ROW_THREADS + threadIdx.x % ROW_THREADS, HELD ? held[iter] : load(iter));
  }
};
