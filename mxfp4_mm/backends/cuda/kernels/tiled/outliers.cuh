// The blocks of weights that the main loop of `tiled.cu` could not hold in e4m3 or fp16.
//
// A warp that has met one reads it and its part of x from global memory, and multiplies them in
// bf16 with mma.sync, whose accumulators lie as those of wgmma do. No other warp takes part.
#pragma once
#include "tiled/factors.cuh"

// bf16 weights come with ORDERED_GAIN, so move all other factors into the accumulators.
DEVICE void fold_factors(const Consumer& self, const Ring& ring, Columns& columns,
                         Accumulators& acc) {
  for_each_octet(self, ring, columns, acc, [&](u32 slab, u32 octet, float4 values) {
    const float all[4] = {values.x, values.y, values.z, values.w};
    UNROLL for (u32 i = 0; i < 4; ++i)
      acc[slab][4 * octet + i] = all[i] / ORDERED_GAIN;
  });
  __syncwarp();
  for (int at = self.lane * 4; at < int(FACTOR_BYTES); at += 128)
    st_shared_u32(factors_address(self, ring) + at, __float_as_uint(ORDERED_GAIN));
  UNROLL for (auto& bases : columns.bases)
    bases[0] = bases[1] = 127 - E4m3::EXPONENT;
}

// Add one block of a slab, for those of its weight rows in which it is an outlier. Lane t takes
// word t of the block.
DEVICE void add_block(const Consumer& self, const Tile& tile, const Columns& columns, u32 slab,
                      u32 block, float (&acc)[ACC_REGS]) {
  const Arguments& args = self.args;
  const u32 t = self.lane % 4;
  u32 codes[2], bytes = 0;
  bool is_needed = false;
  UNROLL for (u32 half = 0; half < 2; ++half) {
    const u32 row = Columns::column(self, tile, slab) + (half ^ swaps_rows(self.lane));
    const u64 at = (tile.rows_before(args) + args.row_of(row)) * args.blocks + block;
    const u32 scale = args.scales[at], word = reinterpret_cast<const u32*>(args.codes)[4 * at + t];
    const bool is_outlier = scale - (IS_FP16 ? FP16_BASE : columns.bases[slab][half]) > SPAN;
    codes[half] = is_outlier ? word : 0, bytes |= (is_outlier ? scale : 0) << 16 * half;
    is_needed |= is_outlier && holds_values(word, scale);
  }
  if (!__any_sync(ALL_LANES, is_needed)) return;
  const OrderedDecoder<false> decoder;
  u32 w[2][4];
  UNROLL for (u32 i = 0; i < 4; ++i)
    decoder.decode(codes[i / 2] >> i % 2 * 16, ScalePair<false>(bytes), i / 2,
                   w[i / 2] + i % 2 * 2);
  const u32 first_row = in_register(tile.first_row + self.lane / 4);  // or all rows would be kept
  UNROLL for (u32 octet = 0; octet < TILE_M / 8; ++octet) {
    const u32 row = min(first_row + 8 * octet, args.m - 1);
    uint4 x = args.wide_x[(args.stack.source_of(row) * args.blocks + block) * 4 + t];
    if (BITS == 8) x = quantize_word<FP8, HALF_X>(x, args.row_factors[prepared_row(args, row)]);
    mma_word_bf16<IS_FP16>(acc + 4 * octet, w, &x.x, ORDERED_GAIN / FP16_GAIN);
  }
}

DEVICE void clear_note(const Consumer& self, const Ring& ring) {
  __syncwarp();
  if (self.lane == 0) st_shared_u32(self.note_address(ring), 0);
  __syncwarp();
}

DEVICE void add_outliers(const Consumer& self, const Tile& tile, const Ring& ring, Columns& columns,
                         Accumulators& acc) {
  __syncwarp();
  const u32 noted = ld_shared_u32(self.note_address(ring));
  if (!RARELY(__any_sync(ALL_LANES, noted))) return;
  const Columns before = columns;
  if (BITS == 8) fold_factors(self, ring, columns, acc);
  const u32 end = min(tile.end_step * PANELS * 4, self.args.blocks);
#pragma unroll 1
  for (u32 block = tile.first_step * PANELS * 4; block < end; ++block) {
    const u32 panel = block / 4;
    if (panel % PANELS / TEAM_PANELS != self.team || !(noted >> panel % 32 & 1)) continue;
    UNROLL for (u32 s = 0; s < SLABS; ++s)
      add_block(self, tile, before, s, block, acc[s]);
  }
}
