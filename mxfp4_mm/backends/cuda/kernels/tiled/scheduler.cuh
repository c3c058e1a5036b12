// Which tile a block computes next. Every role runs a scheduler of its own and gets the same tiles.
#pragma once
#include "tiled/arguments.cuh"
#include "tiled/geometry.cuh"

struct Tile {
  u32 first_row, end_row;  // of x and of the output; rows from `end_row` on are not stored
  u32 first_column;
  u32 group;  // which weight of a stack
  u32 first_step, end_step;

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
template <u32 BITS>
struct Scheduler {
  static constexpr u32 BAND = ceil_div(16384 / BITS, TILE_M);
  const Arguments& args;
  GroupCursor at = {blockIdx.x / CLUSTER};

  // With a stack this reads global memory, and the whole warp must call it.
  DEVICE bool next(Tile& tile) {
    const u32 column_tiles = ceil_div(args.n, TILE_N * MULTICAST);
    const u32 end_row = GROUPED ? at.seek(args.stack, args.m, TILE_M, column_tiles) : args.m;
    const u32 row_tiles = ceil_div(end_row - at.first_row, TILE_M), index = at.index;
    if (GROUPED ? !end_row : index >= row_tiles * column_tiles) return false;
    u32 row = 0, column = index;
    if (row_tiles > 1) {
      const u32 band = index / (BAND * column_tiles), within = index % (BAND * column_tiles);
      const u32 height = min(BAND, row_tiles - band * BAND);
      row = band * BAND + within % height, column = within / height;
    }
    tile.first_row = at.first_row + row * args.tile_rows(), tile.group = at.group;
    tile.end_row = GROUPED ? end_row : min(end_row, tile.first_row + args.height);
    tile.first_column = (column * MULTICAST + blockIdx.x % MULTICAST) * TILE_N;
    const u32 steps = tile.has_weight(args) ? ceil_div(args.blocks, Geometry<BITS>::STEP / 32) : 0;
    const u32 part = blockIdx.x % SPLIT;
    tile.first_step = part * steps / SPLIT, tile.end_step = (part + 1) * steps / SPLIT;
    if (SPLIT > 1) tile.end_step = __shfl_sync(ALL_LANES, tile.end_step, 0);  // see `in_register`
    at.index += gridDim.x / CLUSTER;
    return true;
  }
};
