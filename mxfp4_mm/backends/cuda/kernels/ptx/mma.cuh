// The tensor cores' instructions.
#pragma once
#include "numbers.cuh"

// ---- mma.sync, with both operands in registers ----

#define MMA(TYPES)                                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPES                         \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))

template <bool HALF = false>
DEVICE void mma_m16n8k16(float* d, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  if (HALF) MMA("f16.f16");
  if (!HALF) MMA("bf16.bf16");
}

// Add the products of a word of eight weights in two rows, and of eight values of x, all in bf16.
// With HALF, x is fp16 instead, and counts times `power`.
template <bool HALF>
DEVICE void mma_word_bf16(float* d, const u32 (&w)[2][4], const u32* x, float power) {
  UNROLL for (int p = 0; p < 4; p += 2) {
    const uint2 first = HALF ? split_fp16(x[p], power) : uint2{x[p]};
    const uint2 second = HALF ? split_fp16(x[p + 1], power) : uint2{x[p + 1]};
    mma_m16n8k16(d, w[0][p], w[1][p], w[0][p + 1], w[1][p + 1], first.x, second.x);
    if (HALF) mma_m16n8k16(d, w[0][p], w[1][p], w[0][p + 1], w[1][p + 1], first.y, second.y);
  }
}

// ---- wgmma, with 64 weight rows in registers and TILE_M rows of x in shared memory ----
//
// An asm statement must spell out its operands, so the build passes them as macros. SUM_OPERANDS
// lists the TILE_M / 2 accumulators as `SUM(i)`. WGMMA_OPERANDS has a `WGMMA(height, numbers)`
// with the numbers of the operands for each height that a tile can have.
#ifdef WGMMA_OPERANDS

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// x lies in rows of 128 bytes whose 16-byte words are swizzled (word ^ row % 8). The descriptor
// says so, and that groups of 8 rows are 1024 bytes apart.
DEVICE u64 wgmma_descriptor(u32 address_in_words) {
  return 0x4000004000000000 + address_in_words;
}

#define SUM(i) "+f"(d[i])
#define WGMMA_OF(INSTRUCTION)                                  \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" INSTRUCTION \
               : SUM_OPERANDS                                  \
               : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "l"(x))
#define WGMMA(HEIGHT, NUMBERS)                                      \
  if constexpr (ROWS == HEIGHT && WIDTH == 8) {                     \
    WGMMA_OF(#HEIGHT "k32.f32.e4m3.e4m3 " NUMBERS ", 1, 1, 1;");    \
  } else if constexpr (ROWS == HEIGHT && HALF) {                    \
    WGMMA_OF(#HEIGHT "k16.f32.f16.f16 " NUMBERS ", 1, 1, 1, 0;");   \
  } else if constexpr (ROWS == HEIGHT) {                            \
    WGMMA_OF(#HEIGHT "k16.f32.bf16.bf16 " NUMBERS ", 1, 1, 1, 0;"); \
  }

// Add the product over 32 bytes of each of ROWS rows of x to `d`. `upper` and `lower` are two
// registers of each of the lane's two weight rows.
template <u32 WIDTH, bool HALF = false, u32 ROWS = TILE_M>
DEVICE void wgmma(float (&d)[TILE_M / 2], const u32* upper, const u32* lower, u64 x) {
  WGMMA_OPERANDS;
}

#else  // mma.sync has ended when it returns.

DEVICE void wgmma_fence() {}
DEVICE void wgmma_commit() {}
template <int PENDING>
DEVICE void wgmma_wait() {}

#endif  // WGMMA_OPERANDS
