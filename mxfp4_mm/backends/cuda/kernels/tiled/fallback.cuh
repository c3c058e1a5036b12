// The fallback from the 8-bit path of `tiled.cu` to 16 bits.
#pragma once
#include "ptx/launch.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/shared.cuh"
#include "quantize.cuh"
#include "tiled/arguments.cuh"

// Whether `quantize_8bit.cu` found a row of either operand that 8 bits cannot hold exactly.
DEVICE bool needs_fallback(const Arguments& args) {
  u32 found = 0;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < args.fallback_words; i += THREADS) {
    const uint4 word = __ldcg(args.range_scan + 1 + i);
    found |= word.x | word.y | word.z | word.w;
  }
  return __syncthreads_or(found);
}

constexpr u32 WORDS_AT_ONCE = 4, PIECE_WORDS = WORDS_AT_ONCE * THREADS;

DEVICE void requantize_piece(const Arguments& args, u32 piece, u32 pitch) {
  const u32 first = piece * PIECE_WORDS + threadIdx.x, row_words = args.blocks * 4;
  uint4 loaded[WORDS_AT_ONCE];
  u32 factors[WORDS_AT_ONCE];
  UNROLL for (u32 i = 0; i < WORDS_AT_ONCE; ++i) {
    const u32 at = first + i * THREADS, row = min(at / pitch, args.m - 1), word = at % pitch;
    loaded[i] = word < row_words ? args.x[row * row_words + word] : uint4{};
    factors[i] = ACTIVATIONS == FP8 ? args.row_factors[row] : 0;
  }
  UNROLL for (u32 i = 0; i < WORDS_AT_ONCE; ++i) {
    const uint4 word =
        quantize_word<ACTIVATIONS, HALF_X>(loaded[i], to_floats<false>(factors[i]).x);
    if (const u32 at = first + i * THREADS; at < args.m * pitch) args.quantized[at] = word;
  }
}

// Quantize x again, as bf16, and wait until the whole of it is done. Blocks claim pieces as they
// go, so none ever waits for a block that has not started. `scratch` is a word of shared memory.
DEVICE void requantize(const Arguments& args, u32 scratch) {
  u32 *const claimed = &args.range_scan->x, *const finished = &args.range_scan->y;
  const u32 pitch = ceil_div(args.blocks, 2) * 8, pieces = ceil_div(args.m * pitch, PIECE_WORDS);
  u32 own = 0, next = threadIdx.x == 0 ? atomicAdd(claimed, 1) : 0;
#pragma unroll 1
  for (;; ++own) {
    if (threadIdx.x == 0) st_shared_u32(scratch, next);
    __syncthreads();
    const u32 piece = ld_shared_u32(scratch);
    __syncthreads();
    if (piece >= pieces) break;
    if (threadIdx.x == 0) next = atomicAdd(claimed, 1);
    requantize_piece(args, piece, pitch);
  }
  if (threadIdx.x == 0) {
    if (own) __threadfence(), atomicAdd(finished, own);
    while (ld_acquire_gpu(finished) < pieces)
      __nanosleep(32);
  }
  __syncthreads();
  fence_proxy_async();
}
