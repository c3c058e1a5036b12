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
  const u32 first = shared * steps / args.share, last = ((shared + 1) * steps - 1) / args.share;
  griddepcontrol_launch_dependents(), griddepcontrol_wait();
  if (tile.first_row + 8 * octet >= tile.end_row) return;
  Columns columns;
  columns.load(args, self, tile);
  float4 sums[SLABS] = {};
  constexpr u32 PARTS = 6 / SLABS;  // whose loads wait together
#pragma unroll 1
  for (u32 cluster = first; cluster <= last; cluster += PARTS) {
    float4 parts[PARTS * SLABS] = {};
    UNROLL for (u32 i = 0; i < PARTS * SLABS; ++i) {
      if (const u32 own = cluster + i / SLABS; own <= last)
        parts[i] = partial_sums(args, own + shared, i % SLABS, octet);
    }
    UNROLL for (u32 i = 0; i < PARTS * SLABS; ++i) {
      const float4 more = parts[i], sum = sums[i % SLABS];
      sums[i % SLABS] = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
    }
  }
  const Writer write(args, self, tile, columns);
  UNROLL for (u32 s = 0; s < SLABS; ++s)
    write(s, octet, sums[s]);
}
