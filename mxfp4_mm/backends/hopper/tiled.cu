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
// A kernel for 8 bits also holds the code for 16, and runs that if its operands have a misfit.
// With a stack of weights, the scheduler (scheduler.cuh) hands out the tiles of all of them.
//
// The macros come from `tiled_build` in builds.py.
#include "decode.cuh"
#include "misfits.cuh"
#include "output.cuh"
#include "wgmma.cuh"

namespace bits16 {
constexpr u32 BITS = 16, STEP = STEP_16, STAGES = STAGES_16;
#include "pipeline.cuh"
}  // namespace bits16

#if STAGES_8
namespace bits8 {
constexpr u32 BITS = 8, STEP = STEP_8, STAGES = STAGES_8;
#include "pipeline.cuh"
}  // namespace bits8
#endif

extern "C" __global__ void __launch_bounds__(THREADS, 1)
#if SPLIT * MULTICAST > 1
    __cluster_dims__(bits16::CLUSTER, 1, 1)
#endif
        mxfp4_tiled(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) u8 shared[];
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const u32 base = address_of(shared);
  if (warp == bits16::CONSUMER_WARPS && elect_one_lane())
    prefetch_map(args.x_map), prefetch_map(args.codes_map);

#if STAGES_8
  bits8::Pipeline narrow = {args, {base}, warp, lane};
  narrow.set_up();
  wait_for_previous_kernel();
  let_next_kernel_start();
  narrow.find_first_tile();
  narrow.start();  // The first stage is on its way while the block looks for misfits.
  if (!RARELY(any_misfit(args))) return narrow.run();
  narrow.abandon();
  requantize(args, base);
#endif

  bits16::Pipeline wide = {args, {base}, warp, lane};
  wide.set_up();
  if (!STAGES_8) wait_for_previous_kernel(), let_next_kernel_start();
  wide.find_first_tile();
  wide.run();
}
