// One block's work in `tiled.cu`, for operands of BITS bits in STAGES stages of STEP along K.
//
// This file and those below are included once for each width, in a namespace that sets the three.

// clang-format off
#include "geometry.cuh"
#include "scheduler.cuh"
#include "producer.cuh"
#include "consumer.cuh"
#include "epilogue.cuh"
// clang-format on

// The whole block calls each of these, in this order.
struct Pipeline {
  const Arguments& args;
  const Ring ring;
  const u32 warp, lane;
  Scheduler scheduler = {args};
  Tile tile;
  bool has_tile, has_started = false;
  Ring producer_ring = ring;

  // This reads no global memory, so it need not wait for the previous kernel.
  DEVICE void set_up() {
#pragma unroll 1
    for (u32 stage = warp; stage < STAGES; stage += THREADS / 32) {
      if (!elect_one_lane()) continue;
      barrier_init(ring.base + FULL + stage * 8, 1 + 32 + 32 * UNALIGNED_SCALES);
      if (CONVERTERS) barrier_init(ring.base + CONVERTED + stage * 8, 32 * CONVERTERS);
      barrier_init(ring.base + EMPTY + stage * 8,
                   CONSUMER_THREADS + CONSUMER_WARPS * (MULTICAST - 1));
      publish_barriers();
    }
    if (SPLIT > 1 && warp == CONSUMER_WARPS - 1 && elect_one_lane())
      barrier_init(ring.base + SUMMED, 1), publish_barriers();
    if (!GROUPED) scheduler.next(tile);  // No block of a matrix's grid is without one.
    if (!GROUPED && !SHUFFLED) prefetch_weights(args, tile);
    __syncthreads();
    if (MULTICAST > 1) cluster_arrive(), cluster_wait();
  }

  DEVICE void find_first_tile() { has_tile = !GROUPED || scheduler.next(tile); }

  // Optional: start filling the first stage.
  DEVICE void start() {
    has_started = warp == CONSUMER_WARPS && has_tile && tile.first_step < tile.end_step;
    if (has_started) fill_stage(args, tile, tile.first_step, producer_ring, lane);
  }

  // In place of `run`: leave shared memory free for other uses.
  DEVICE void abandon() const {
    if (has_started) barrier_wait(ring.barrier(FULL), 0), wait_for_copies();
    __syncthreads();
#pragma unroll 1
    for (u32 stage = warp; stage < STAGES; stage += THREADS / 32) {
      if (!elect_one_lane()) continue;
      barrier_discard(ring.base + FULL + stage * 8);
      barrier_discard(ring.base + EMPTY + stage * 8);
    }
    if (SPLIT > 1 && threadIdx.x == 0) barrier_discard(ring.base + SUMMED);
  }

  DEVICE void run() const {
    if (!has_tile) return;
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
        produce(args, scheduler, tile, tile.first_step + has_started, producer_ring, lane);
      } else if (CONVERTERS) {
        convert(scheduler, tile, ring, warp - CONSUMER_WARPS - 1, lane);
      }
    }
  }
};
