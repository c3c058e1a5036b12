// The wgmma kernel. Decoded weights are the register operand and x is the shared-memory one, so a
// block computes the transpose of a tile of the output. Its warps have three roles:
//
// - The producer copies x, codes and scales into a ring of stages (tiled/producer.cuh).
// - Converters, if there are any, turn x into bf16 in place (tiled/producer.cuh).
// - Consumers decode, multiply (tiled/consumer.cuh) and store (tiled/epilogue.cuh).
//
// A cluster either shares the copies of x between MULTICAST neighbouring tiles, or splits the K of
// one tile between SPLIT blocks. Blocks that split nothing are persistent.
//
// A kernel for 8 bits also holds the code for 16, as the fallback for operands that do not fit.
// With a stack of weights, the scheduler (tiled/scheduler.cuh) hands out the tiles of all of them.
//
// Parameters, which are macros set by TiledConfig in tiled.py:
//
//   TILE_M              Rows of x in a tile.
//   TILE_N              Weight rows in a tile.
//   SLABS               Slabs of 64 weight rows for each warpgroup.
//   TEAMS               Sets of K-split warpgroups: consumers that split K within a block.
//   SPLIT               Blocks of a cluster that split K.
//   MULTICAST           Blocks of a cluster that share their TMA loads of x.
//   CONVERTERS          Warps that convert x in the ring, or 0.
//   STEP_16             K in each stage, with 16 bits.
//   STAGES_16           Stages in the ring, with 16 bits.
//   STEP_8              K in each stage, with 8 bits.
//   STAGES_8            Stages in the ring with 8 bits, or 0 for a kernel that has only 16.
//   BATCH               Each committed group of wgmma covers 32 * BATCH values along K.
//   CONSUMER_REGISTERS  Registers of a consumer thread, or 0 to leave all threads equal shares.
//   PRODUCER_REGISTERS  Registers of each other thread, if the shares are not equal.
//   ACTIVATIONS         What x is quantized to: BF16 (nothing), FP8 or MXFP4, as in quantize.cuh.
//   REORDERED_X         Whether `quantize_a.cu` has put x in the order of the cheaper decoding.
//   SHUFFLED            Whether the weight has the task's shuffled layout, or the standard one.
//   GROUPED             Whether the weight is a stack, with a group of rows of x for each matrix.
//   HALF_X              Whether x is fp16, or else bf16.
//   HALF_OUT            Whether the bias and the output are fp16, or else bf16.
//   ALIGNED_N           Whether 4 divides N.
//   RAGGED_K            Whether K ends within a step (shuffled) or a chunk of scales (standard).
//   THREADS             Threads of a block.
//   SHARED_BYTES        Dynamic shared memory of a block.
//   SUM_OPERANDS        The accumulators of wgmma, as ptx/mma.cuh describes.
//   WGMMA_OPERANDS      The numbers of its operands, likewise.
#include "tiled/fallback.cuh"
#include "tiled/pipeline.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
#if SPLIT * MULTICAST > 1
    __cluster_dims__(CLUSTER, 1, 1)
#endif
        mxfp4_tiled(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) u8 shared[];
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const u32 base = cvta_to_shared(shared);
  if (warp == CONSUMER_WARPS && elect_one_sync())
    prefetch_tensormap(args.x_map), prefetch_tensormap(args.codes_map);

#if STAGES_8
  Pipeline<8> bits8 = {args, {base}, warp, lane};
  bits8.set_up();
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  bits8.find_first_tile();
  bits8.start();  // The first stage is on its way while the block reads the fallback flags.
  if (!RARELY(needs_fallback(args))) return bits8.run();
  bits8.abandon();
  requantize(args, base);
#endif

  Pipeline<16> bits16 = {args, {base}, warp, lane};
  bits16.set_up();
  if (!STAGES_8) griddepcontrol_wait(), griddepcontrol_launch_dependents();
  bits16.find_first_tile();
  bits16.run();
}
