// The tensor cores' instructions.
#pragma once
#include "numbers.cuh"

// ---- mma.sync, with both operands in registers ----

DEVICE void mma_m16n8k16(float (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// ---- wgmma, with 64 weight rows in registers and TILE_M rows of x in shared memory ----
//
// An asm statement must spell out its operands, so the build passes them as macros. SUM_OPERANDS
// lists the TILE_M / 2 accumulators as `SUM(i)`, and WGMMA_OPERANDS numbers all operands.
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

#define QUOTE_EXPANDED(...) #__VA_ARGS__
#define QUOTE(...) QUOTE_EXPANDED(__VA_ARGS__)
#define WGMMA(TYPES, OPTIONS)                                                                    \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" QUOTE(TILE_M) TYPES " " QUOTE(WGMMA_OPERANDS) \
                   OPTIONS ";"                                                                   \
               : SUM_OPERANDS                                                                    \
               : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "l"(x))

// Add the product over 32 bytes of each row of x to `d`. `upper` and `lower` are two registers of
// each of the lane's two weight rows.
template <u32 BITS>
DEVICE void wgmma(float (&d)[TILE_M / 2], const u32* upper, const u32* lower, u64 x) {
#define SUM(i) "+f"(d[i])
  if constexpr (BITS == 16) {
    WGMMA("k16.f32.bf16.bf16", ", 1, 1, 1, 0");
  } else {
    WGMMA("k32.f32.e4m3.e4m3", ", 1, 1, 1");
  }
#undef SUM
}

template <u32 BITS>
DEVICE void wgmma(int (&d)[TILE_M / 2], const u32* upper, const u32* lower, u64 x) {
#define SUM(i) "+r"(d[i])
  WGMMA("k32.s32.s8.s8", ", 1");
#undef SUM
}

#endif  // WGMMA_OPERANDS
