// What a launch of `tiled.cu` is given.
#pragma once
#include "groups.cuh"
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
  // The rest belong to the 8-bit path, and `quantize_8bit.cu` describes them.
  const uint4* x;
  uint4* quantized;
  const u16* row_factors;
  const u8* bases;
  uint4* range_scan;
  u32 fallback_words;

  DEVICE u32 tile_rows() const { return GROUPED ? TILE_M : height; }
};
static_assert(sizeof(Arguments) == 384);
