// The wgmma kernel. Decoded weights are the register operand and x is the shared-memory one, so a
// block computes the transpose of a tile of the output. Its warps have three roles:
//
// - The producer copies x, codes and scales into a ring of stages (producer.cuh).
// - Converters, if there are any, turn x into bf16 in place (producer.cuh).
// - Consumers decode, multiply (consumer.cuh) and store (epilogue.cuh).
//
// A cluster either shares the copies of x between MULTICAST neighbouring tiles, or splits the K of
// one tile between SPLIT blocks. Blocks that split nothing are persistent.
//
// The macros come from `tiled_build` in builds.py.
#include "epilogue.cuh"
#include "producer.cuh"

// Whether `narrow.cu` found a row of either operand that 8 bits cannot hold exactly.
DEVICE bool any_misfit(const Arguments& args) {
  u32 found = 0;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < args.misfit_words; i += THREADS) {
    const uint4 word = __ldcg(args.misfits + i);
    found |= word.x | word.y | word.z | word.w;
  }
  return __syncthreads_or(found);
}

// Quantize x again, as bf16, for the 16-bit kernel that follows. A warp takes a row.
DEVICE void requantize(const Arguments& args, u32 warp, u32 lane) {
  constexpr u32 AT_ONCE = 8;
  const u32 words = args.blocks * 4;
  for (u32 row = warp * gridDim.x + blockIdx.x; row < args.m; row += THREADS / 32 * gridDim.x) {
    const float factor = to_floats<false>(args.row_factors[row]).x;
    const u64 start = u64(row) * words;
    for (u32 first = 0; first < words; first += 32 * AT_ONCE) {
      uint4 loaded[AT_ONCE];
      UNROLL for (u32 i = 0; i < AT_ONCE; ++i)
        loaded[i] = args.x[start + min(first + 32 * i + lane, words - 1)];
      UNROLL for (u32 i = 0; i < AT_ONCE; ++i) {
        const uint4 word = quantize_word<ACTIVATIONS, HALF_X>(loaded[i], factor);
        if (const u32 at = first + 32 * i + lane; at < words) args.requantized[start + at] = word;
      }
    }
  }
}

DEVICE void init_barriers(u32 base, u32 stage) {
  barrier_init(base + FULL + stage * 8, 1 + 32 + 32 * UNALIGNED_SCALES);
  if (CONVERTERS) barrier_init(base + CONVERTED + stage * 8, 32 * CONVERTERS);
  barrier_init(base + EMPTY + stage * 8, CONSUMER_THREADS + CONSUMER_WARPS * (MULTICAST - 1));
  publish_barriers();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
#if SPLIT * MULTICAST > 1
    __cluster_dims__(CLUSTER, 1, 1)
#endif
        mxfp4_tiled(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) u8 shared[];
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const Ring ring = {address_of(shared)};
  // The 8-bit kernel let this one start only after the misfits were complete, so they can be read
  // at once. One block still waits, or else the next kernel could overtake the 8-bit one.
  if (FALLBACK && !any_misfit(args)) {
    if (blockIdx.x == 0) wait_for_previous_kernel();
    return;
  }

  if (warp == CONSUMER_WARPS && elect_one_lane())
    prefetch_map(args.x_map), prefetch_map(args.codes_map);
#pragma unroll 1
  for (u32 stage = warp; stage < STAGES; stage += THREADS / 32)
    if (elect_one_lane()) init_barriers(ring.base, stage);
  if (SPLIT > 1 && warp == CONSUMER_WARPS - 1 && elect_one_lane())
    barrier_init(ring.base + SUMMED, 1), publish_barriers();
  DenseScheduler scheduler = {args};
  Tile tile;
  if (!scheduler.next(tile)) return;
  __syncthreads();
  if (MULTICAST > 1) cluster_arrive(), cluster_wait();
  wait_for_previous_kernel();
  let_next_kernel_start();

  // The first stage is on its way while the block looks for misfits.
  const bool starts_early = BITS == 8 && warp == CONSUMER_WARPS && tile.first_step < tile.end_step;
  Ring producer_ring = ring;
  if (starts_early) fill_stage(args, tile, tile.first_step, producer_ring, lane);
  if (BITS == 8 && RARELY(any_misfit(args))) {
    if (starts_early) barrier_wait(ring.barrier(FULL), 0);
    return requantize(args, warp, lane);
  }

  if (warp < CONSUMER_WARPS) {
#if CONSUMER_REGISTERS
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
#endif
    consume(Consumer(args, warp, lane), scheduler, tile, ring);
    // A block must outlive the other block's arrivals at its barriers.
    if (MULTICAST > 1) __syncwarp(), cluster_arrive(), cluster_wait();
  } else {
#if CONSUMER_REGISTERS
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
#endif
    if (warp == CONSUMER_WARPS) {
      produce(args, scheduler, tile, tile.first_step + starts_early, producer_ring, lane);
    } else if (CONVERTERS) {
      convert(scheduler, tile, ring, warp - CONSUMER_WARPS - 1, lane);
    }
  }
}
