// What the accumulators of `tiled.cu` are multiplied by, for each column and each row of a tile.
#pragma once
#include "tiled/consumer.cuh"

// What a consumer lane reads from global memory for its own columns of a tile.
struct Columns {
  int bases[SLABS][2];  // in the order of the lane's weight rows
  u32 bias[SLABS];

  static DEVICE u32 column(const Seat& self, const Tile& tile, u32 slab) {
    return tile.first_column + self.first_row + slab * 64 + self.lane / 4 * 2;
  }

  DEVICE void load(const Arguments& args, const Seat& self, const Tile& tile) {
    const u64 rows_before = tile.rows_before(args);
    const bool has_weight = tile.has_weight(args);
    UNROLL for (u32 s = 0; s < SLABS; ++s) {
      const u32 first = column(self, tile, s);
      bias[s] = args.bias && has_weight ? load_bias(args.bias + rows_before, first, args.n) : 0;
      UNROLL for (u32 half = 0; half < 2 && BITS == 8; ++half) {
        const u32 own = args.row_of(first + (half ^ swaps_rows(self.lane)));
        bases[s][half] = has_weight ? args.bases[rows_before + own] : 0;
      }
    }
  }

  DEVICE float factor(u32 slab, u32 half) const {
    if (BITS == 8) return __uint_as_float((bases[slab][half] + E4m3::EXPONENT) << 23);
    return IS_FP16 ? OrderedFp16::GAIN : ORDERED_GAIN;
  }
};

DEVICE u32 factors_address(const Consumer& self, const Ring& ring) {
  return ring.base + FACTORS + self.warp * FACTOR_BYTES;
}

// Start copying the tile's row factors. Their array is padded to a whole number of tiles.
DEVICE void copy_row_factors(const Consumer& self, const Tile& tile, const Ring& ring) {
  if (BITS == 16) return;
  __syncwarp();
  UNROLL for (int first = 0; first < int(FACTOR_BYTES); first += 512) {
    if (const int at = first + self.lane * 16; at < int(FACTOR_BYTES)) {
      cp_async<16>(factors_address(self, ring) + at,
                   self.args.row_factors + tile.first_row / 8 * 8 + at / 2);
    }
  }
}

// The factors of this lane's two rows among rows 8 `octet` to 8 `octet` + 7 of the tile.
DEVICE float2 row_factors(const Consumer& self, const Tile& tile, const Ring& ring, u32 octet) {
  if (BITS == 16) return {1, 1};
  const u32 at = factors_address(self, ring) + octet * 16 + self.lane % 4 * 4;
  if (!GROUPED) return to_floats<false>(ld_shared_u32(at));
  const u32 skewed = at + tile.first_row % 8 * 2;
  return {__uint_as_float(ld_shared_u16(skewed) << 16),
          __uint_as_float(ld_shared_u16(skewed + 2) << 16)};
}

// Call `visit(slab, octet, values)` with the true values of this lane's accumulators in each octet
// of rows of x. They are for two rows of x with its first weight row, and then with its second.
// The column's factor comes first, since only that one is sure to keep a sum within fp32.
template <class Visit>
DEVICE void for_each_octet(const Consumer& self, const Tile& tile, const Ring& ring,
                           const Columns& columns, const Accumulators& acc, Visit visit) {
  if (BITS == 8) cp_async_wait_all(), __syncwarp();
  UNROLL for (u32 octet = 0; octet < TILE_M / 8; ++octet) {
    const float2 rows = row_factors(self, tile, ring, octet);
    UNROLL for (u32 s = 0; s < SLABS; ++s) {
      const auto* own = acc[s] + 4 * octet;
      const float first = columns.factor(s, 0), second = columns.factor(s, 1);
      visit(s, octet,
            float4{own[0] * first * rows.x, own[1] * first * rows.y, own[2] * second * rows.x,
                   own[3] * second * rows.y});
    }
  }
}
