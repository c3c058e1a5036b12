// Which tile a block computes next. Every role has a scheduler of its own and gets the same tiles.
#pragma once
#include "ptx/mbarrier.cuh"
#include "ptx/shared.cuh"
#include "tiled/arguments.cuh"
#include "tiled/geometry.cuh"

struct Tile {
  u32 first_row, end_row;  // of x and of the output; rows from `end_row` on are not stored
  u32 first_column;
  u32 group;  // which weight of a stack
  u32 first_step, end_step;
  int slot;  // with Stream-K, where its partial sums go, or -1 if it is whole

  DEVICE bool has_weight(const Arguments& args) const {
    return !GROUPED || group < args.stack.groups;
  }
  // The place of its weight's first row among those of the whole stack.
  DEVICE u64 rows_before(const Arguments& args) const {
    return GROUPED ? u64(group) * args.n : 0;
  }
};

// Clusters take tiles in turn, one weight after another. A weight's tiles are numbered down bands
// of rows that are short enough for their part of x to stay in L2 while the weight streams past.
//
// With Stream-K, only the first `whole_tiles` go so. The steps of the others are laid end to end,
// and each cluster takes a `share` of them, which is less than a tile's and so lies in at most two.
// Cluster c leaves its sums for shared tile i in slot c + i of `partials`, and `stream_k.cu` adds
// them up. No block waits for another.
//
// The search of a stack is slow, so a planner does it ahead for all tiles but the first.
struct Scheduler {
  static constexpr u32 BAND = ceil_div(16384 / BITS, TILE_M);
  const Arguments& args;
  u32 queue, queued = 0;  // its address, and the tiles that have passed through it
  GroupCursor at = {blockIdx.x / CLUSTER};

  DEVICE u32 column_tiles() const { return ceil_div(args.n, TILE_N * MULTICAST); }
  DEVICE u32 steps() const { return ceil_div(args.blocks, STEP / 32); }

  // Set the rows and columns of a weight's tile number `index`, and say whether there is one.
  DEVICE bool place(Tile& tile, u32 index, u32 end_row) const {
    const u32 row_tiles = ceil_div(end_row - at.first_row, TILE_M), columns = column_tiles();
    if (GROUPED ? !end_row : index >= row_tiles * columns) return false;
    u32 row = 0, column = index;
    if (row_tiles > 1) {
      const u32 band = index / (BAND * columns), within = index % (BAND * columns);
      const u32 height = min(BAND, row_tiles - band * BAND);
      row = band * BAND + within % height, column = within / height;
    }
    tile.first_row = at.first_row + row * args.tile_rows(), tile.group = at.group;
    tile.end_row = GROUPED ? end_row : min(end_row, tile.first_row + args.height);
    tile.first_column = (column * MULTICAST + blockIdx.x % MULTICAST) * TILE_N;
    return true;
  }

  // With a stack this reads global memory, and the whole warp must call it.
  DEVICE bool find(Tile& tile) {
    const u32 end_row = GROUPED ? at.seek(args.stack, args.m, TILE_M, column_tiles()) : args.m;
    const bool is_shared = STREAM_K && at.index >= args.whole_tiles;
    const u32 cluster = blockIdx.x / CLUSTER, clusters = gridDim.x / CLUSTER;
    const u32 shared = cluster * args.share / steps() + (at.index - args.whole_tiles) / clusters;
    if (!place(tile, is_shared ? args.whole_tiles + shared : at.index, end_row)) return false;
    const u32 all = tile.has_weight(args) ? steps() : 0, part = blockIdx.x % SPLIT;
    tile.first_step = part * all / SPLIT, tile.end_step = (part + 1) * all / SPLIT, tile.slot = -1;
    if (SPLIT > 1) tile.end_step = __shfl_sync(ALL_LANES, tile.end_step, 0);  // see `in_register`
    if (is_shared) {
      const int first = cluster * args.share - shared * all, end = first + args.share;
      if (end <= 0) return false;
      tile.first_step = max(first, 0), tile.end_step = min(u32(end), all),
      tile.slot = cluster + shared;
    }
    at.index += clusters;
    return true;
  }

  DEVICE u32 slot() const { return queue + queued % QUEUE_SLOTS * SLOT_BYTES; }
  DEVICE u32 parity() const { return queued / QUEUE_SLOTS % 2; }

  // The planner's work. A tile that ends at row 0 comes last.
  DEVICE void plan() {
    for (bool more = true; more; ++queued) {
      Tile tile = {};
      more = find(tile);
      mbarrier_wait(slot() + TAKEN, parity() ^ 1);
      if (threadIdx.x % 32 == 0) {
        st_shared_v4(slot(), {tile.first_row, tile.end_row, tile.first_column, tile.group});
        mbarrier_arrive(slot() + PLANNED);
      }
      __syncwarp();
    }
  }

  // The whole warp must call this. The shuffles tell the assembler that its lanes agree.
  DEVICE bool next(Tile& tile) {
    if (!PLANNERS) return find(tile);
    mbarrier_wait(slot() + PLANNED, parity());
    const uint4 found = ld_shared_v4(slot());
    mbarrier_arrive(slot() + TAKEN), ++queued;
    tile = {found.x, __shfl_sync(ALL_LANES, found.y, 0), found.z,
            __shfl_sync(ALL_LANES, found.w, 0)};
    tile.end_step = tile.has_weight(args) ? steps() : 0;
    return tile.end_row;
  }
};

// Where a consumer thread's sums for one slab and one octet of rows lie among the partial sums.
DEVICE float4& partial_sums(const Arguments& args, u32 slot, u32 slab, u32 octet) {
  const u32 tile = slot * MULTICAST + blockIdx.x % MULTICAST;
  return (args.partials +
          (tile * (TILE_M * TILE_N / 4) + threadIdx.x))[(octet * SLABS + slab) * CONSUMER_THREADS];
}
