// Which tile a block computes next. Every role runs a scheduler of its own and gets the same tiles.
#pragma once
#include "geometry.cuh"

struct Tile {
  u32 first_row, end_row;  // of x and of the output; rows from `end_row` on are not stored
  u32 first_column;        // of the output
  u32 first_weight_row;    // of the codes and scales
  u32 first_step, end_step;
};

// Clusters take tiles in turn. Tiles are numbered down bands of rows that are short enough for
// their part of x to stay in L2 while the weights stream past.
struct DenseScheduler {
  static constexpr u32 BAND = ceil_div(16384 / BITS, TILE_M);
  const Arguments& args;
  u32 index = blockIdx.x / CLUSTER;

  DEVICE bool next(Tile& tile) {
    const u32 row_tiles = ceil_div(args.m, TILE_M);
    const u32 column_tiles = ceil_div(args.n, TILE_N * MULTICAST);
    if (index >= row_tiles * column_tiles) return false;
    u32 row = 0, column = index;
    if (row_tiles > 1) {
      const u32 band = index / (BAND * column_tiles), within = index % (BAND * column_tiles);
      const u32 height = min(BAND, row_tiles - band * BAND);
      row = band * BAND + within % height, column = within / height;
    }
    tile.first_row = row * TILE_M, tile.end_row = args.m;
    tile.first_column = (column * MULTICAST + blockIdx.x % MULTICAST) * TILE_N;
    tile.first_weight_row = tile.first_column;
    const u32 steps = ceil_div(args.blocks, STEP / 32), part = blockIdx.x % SPLIT;
    tile.first_step = part * steps / SPLIT, tile.end_step = (part + 1) * steps / SPLIT;
    if (SPLIT > 1) tile.end_step = __shfl_sync(ALL_LANES, tile.end_step, 0);  // see `in_register`
    index += gridDim.x / CLUSTER;
    return true;
  }
};
