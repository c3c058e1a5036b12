// The kernel for all but the smallest M, with wgmma and TMA on Hopper, and with mma.sync and
// cp.async on other GPUs. Decoded weights are the register operand and x is the shared-memory one,
// so a block computes the transpose of a tile of the output. Its warps have four roles:
//
// - Producers copy x, codes and scales into a ring of stages (tiled/producer.cuh).
// - Converters, if there are any, quantize x in place (tiled/producer.cuh).
// - Consumers decode, multiply (tiled/consumer.cuh) and store (tiled/epilogue.cuh).
// - A planner, if there is one, finds the next tiles for all the others (tiled/scheduler.cuh).
//
// A cluster either shares the copies of x between MULTICAST neighbouring tiles, or splits the K of
// one tile between SPLIT blocks. Blocks that split nothing are persistent.
//
// e4m3 and fp16 hold only some weights. The others are added afterwards (tiled/outliers.cuh).
// With a stack of weights, the scheduler (tiled/scheduler.cuh) hands out the tiles of all of them.
//
// Parameters, which are macros set by TiledConfig in tiled.py:
//
//   TILE_M              Rows of x in a tile.
//   LEAST_M             A tile multiplies the least height that holds its rows, from this one up.
//   HEIGHT_STEP         The distance between those heights.
//   TILE_N              Weight rows in a tile.
//   SLABS               Slabs of 64 weight rows for each warpgroup.
//   TEAMS               Sets of K-split warpgroups: consumers that split K within a block.
//   SPLIT               Blocks of a cluster that split K.
//   MULTICAST           Blocks of a cluster that share their TMA loads of x.
//   STREAM_K            Whether the tiles of the last wave may be shared (tiled/scheduler.cuh).
//   PRODUCERS           Warps that copy.
//   CONVERTERS          Warps that quantize x to MXFP4 in the ring, or 0.
//   PLANNERS            Warps that find tiles: 1, or 0 if each role does that itself.
//   BITS                The width of the tensor cores' operands: 16, or 8 for e4m3.
//   STEP                K in each stage.
//   STAGES              Stages in the ring.
//   BATCH               Each committed group of wgmma covers 32 * BATCH values along K.
//   CONSUMER_REGISTERS  Registers of a consumer thread, or 0 to leave all threads equal shares.
//   PRODUCER_REGISTERS  Registers of each other thread, if the shares are not equal.
//   ACTIVATIONS         What x is multiplied as: BF16, FP8, MXFP4 or FP16, as in quantize.cuh.
//   REORDERED_X         Whether `quantize_a.cu` has put x in the order of the cheaper decoding.
//   SHUFFLED            Whether the weight has the task's shuffled layout, or the standard one.
//   GROUPED             Whether the weight is a stack, with a group of rows of x for each matrix.
//   GATHER              Whether the rows of x are yet to be sorted, as groups.cuh describes.
//   GATHERS_X           Whether the producers sort them. If not, `quantize_a.cu` has done so.
//   GATE                0, or how the weight holds the rows of a gate, as output.cuh describes.
//   SWIGLU              The gate's alpha, limit and shift.
//   HALF_X              Whether x is fp16, or else bf16.
//   HALF_OUT            Whether the bias and the output are fp16, or else bf16.
//   ALIGNED_N           Whether 4 divides N.
//   RAGGED_K            Whether K ends within a step (shuffled) or a chunk of scales (standard).
//   UNALIGNED_SCALES    Whether a row of scales can begin within a word.
//   THREADS             Threads of a block.
//   SHARED_BYTES        Dynamic shared memory of a block.
//   SUM_OPERANDS        The accumulators of wgmma, as ptx/mma.cuh describes.
//   WGMMA_OPERANDS      The numbers of its operands, likewise.
#include "tiled/epilogue.cuh"
#include "tiled/producer.cuh"

DEVICE void init_barriers(const Ring& ring, u32 warp) {
#pragma unroll 1
  for (u32 stage = warp; stage < STAGES; stage += THREADS / 32) {
    if (!elect_one_sync()) continue;
    mbarrier_init(ring.base + FULL + stage * 8,
                  IS_HOPPER + 32 * PRODUCERS * (1 + UNALIGNED_SCALES));
    if (CONVERTERS) mbarrier_init(ring.base + CONVERTED + stage * 8, 32 * CONVERTERS);
    mbarrier_init(ring.base + EMPTY + stage * 8,
                  CONSUMER_THREADS + CONSUMER_WARPS * (MULTICAST - 1));
    fence_mbarrier_init();
  }
  if (SPLIT > 1 && warp == CONSUMER_WARPS - 1 && elect_one_sync())
    mbarrier_init(ring.base + SUMMED, 1), fence_mbarrier_init();
  if (PLANNERS && threadIdx.x < QUEUE_SLOTS) {
    const u32 slot = ring.base + QUEUE + threadIdx.x * SLOT_BYTES;
    mbarrier_init(slot + PLANNED, 1);
    mbarrier_init(slot + TAKEN, CONSUMER_THREADS + 32 * PRODUCERS);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
#if SPLIT * MULTICAST > 1
    __cluster_dims__(CLUSTER, 1, 1)
#endif
        mxfp4_tiled(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) u8 shared[];
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const Ring ring = {cvta_to_shared(shared)};
  if (IS_HOPPER && warp == CONSUMER_WARPS && elect_one_sync()) {
    if (!GATHERS_X) prefetch_tensormap(args.x_map);
    prefetch_tensormap(args.codes_map);
  }
  init_barriers(ring, warp);
  Scheduler scheduler = {args, ring.base + QUEUE};
  Tile tile;
  if (!GROUPED) scheduler.find(tile);  // No block of a matrix's grid is without one.
  if (!GROUPED && !SHUFFLED) prefetch_weights(args, tile);
  __syncthreads();
  if (MULTICAST > 1) cluster_arrive(), cluster_wait();
  griddepcontrol_wait(), griddepcontrol_launch_dependents();
  if (GROUPED && !scheduler.find(tile)) return;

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
    const u32 other = warp - CONSUMER_WARPS;
    if (other < PRODUCERS) {
      produce(args, scheduler, tile, ring, other % PRODUCERS * 32 + lane);
    } else if (PLANNERS && other == PRODUCERS) {
      scheduler.plan();
    } else if (CONVERTERS) {
      convert(scheduler, tile, ring, other - PRODUCERS, lane);
    }
  }
}
