// Add up, in a fixed order, the partial sums that `tiled.cu` has left for the tiles that it shared.
// A block finishes eight rows of one tile, with a thread in the seat of each consumer.
//
// Its parameters and its arguments are those of `tiled.cu`.
#include "tiled/epilogue.cuh"

extern "C" __global__ void __launch_bounds__(CONSUMER_THREADS)
    mxfp4_stream_k(const __grid_constant__ Arguments args) {
  const Seat self(threadIdx.x / 32, threadIdx.x % 32);
  const Scheduler scheduler = {args};
  const u32 shared = blockIdx.x / MULTICAST, octet = blockIdx.y, steps = scheduler.steps();
  Tile tile;
  scheduler.place(tile, args.whole_tiles + shared, args.m);
  griddepcontrol_launch_dependents(), griddepcontrol_wait();
  if (tile.first_row + 8 * octet >= tile.end_row) return;
  Columns columns;
  columns.load(args, self, tile);
  float4 sums[SLABS] = {};
  const u32 last = ((shared + 1) * steps - 1) / args.share;
#pragma unroll 4
  for (u32 cluster = shared * steps / args.share; cluster <= last; ++cluster) {
    UNROLL for (u32 s = 0; s < SLABS; ++s) {
      const float4 more = partial_sums(args, cluster + shared, s, octet), sum = sums[s];
      sums[s] = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
    }
  }
  const Writer write(args, self, tile, columns);
  UNROLL for (u32 s = 0; s < SLABS; ++s)
    write(s, octet, sums[s]);
}
