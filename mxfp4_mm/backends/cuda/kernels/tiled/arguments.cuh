// What a launch of `tiled.cu` is given.
#pragma once
#include "groups.cuh"
#include "output.cuh"
#include "ptx/tma.cuh"

struct Arguments {
  TensorMap x_map, codes_map;
  const u8 *codes, *scales;
  const u16* bias;  // or null
  u16* out;
  u32 m, n, blocks;  // K is 32 * blocks
  // Rows of x in each tile, up to TILE_M. TMA is slow to fill rows past M with zeros, so tiles
  // share the rows evenly. The rest of a stage is left as it is, and its accumulators are dropped.
  u32 height;
  Stack stack;
  const uint4* x;            // what `x_map` describes
  const uint4* wide_x;       // x as the caller gave it, which outliers are multiplied by
  const float* row_factors;  // with 8 bits, from `quantize_a.cu`
  // These belong to Stream-K, and `Scheduler` describes them.
  float4* partials;
  u32 whole_tiles, share;

  DEVICE u32 tile_rows() const { return GROUPED ? TILE_M : height; }
  // The row of the weight for a column of the product. Past N, the last is used again.
  DEVICE u32 row_of(u32 column) const {
    return stored_row(min(column, n - 1), n);
  }
};
