// One block's work in `tiled.cu`, for operands of BITS bits.
#pragma once
#include "tiled/epilogue.cuh"
#include "tiled/producer.cuh"

// The whole block calls each of these, in this order.
template <u32 BITS>
struct Pipeline {
  using G = Geometry<BITS>;
  const Arguments& args;
  const Ring<BITS> ring;
  const u32 warp, lane;
  Scheduler<BITS> scheduler = {args};
  Tile tile;
  bool has_tile, has_started = false;
  Ring<BITS> producer_ring = ring;

  // This reads no global memory, so it need not wait for the previous kernel.
  DEVICE void set_up() {
#pragma unroll 1
    for (u32 stage = warp; stage < G::STAGES; stage += THREADS / 32) {
      if (!elect_one_sync()) continue;
      mbarrier_init(ring.base + G::FULL + stage * 8, 1 + 32 + 32 * UNALIGNED_SCALES);
      if (CONVERTERS) mbarrier_init(ring.base + G::CONVERTED + stage * 8, 32 * CONVERTERS);
      mbarrier_init(ring.base + G::EMPTY + stage * 8,
                    CONSUMER_THREADS + CONSUMER_WARPS * (MULTICAST - 1));
      fence_mbarrier_init();
    }
    if (SPLIT > 1 && warp == CONSUMER_WARPS - 1 && elect_one_sync())
      mbarrier_init(ring.base + G::SUMMED, 1), fence_mbarrier_init();
    if (!GROUPED) scheduler.next(tile);  // No block of a matrix's grid is without one.
    if (!GROUPED && !SHUFFLED) prefetch_weights<BITS>(args, tile);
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
    if (has_started) mbarrier_wait(ring.barrier(G::FULL), 0), cp_async_wait_all();
    __syncthreads();
#pragma unroll 1
    for (u32 stage = warp; stage < G::STAGES; stage += THREADS / 32) {
      if (!elect_one_sync()) continue;
      mbarrier_inval(ring.base + G::FULL + stage * 8);
      mbarrier_inval(ring.base + G::EMPTY + stage * 8);
    }
    if (SPLIT > 1 && threadIdx.x == 0) mbarrier_inval(ring.base + G::SUMMED);
  }

  DEVICE void run() const {
    if (!has_tile) return;
    if (warp < CONSUMER_WARPS) {
#if CONSUMER_REGISTERS
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
#endif
      consume(Consumer<BITS>(args, warp, lane), scheduler, tile, ring);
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
