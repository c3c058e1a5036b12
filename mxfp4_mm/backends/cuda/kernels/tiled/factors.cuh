// What the accumulators of `tiled.cu` are multiplied by, for each column and each row of a tile.
#pragma once
#include "tiled/consumer.cuh"

// What a consumer lane knows of its own columns of a tile.
struct Columns {
  int bases[SLABS][2];  // in the order of the lane's weight rows
  u32 bias[SLABS];

  static DEVICE u32 column(const Seat& self, const Tile& tile, u32 slab) {
    return tile.first_column + self.first_row + slab * 64 + self.lane / 4 * 2;
  }

  DEVICE void load(const Arguments& args, const Seat& self, const Tile& tile) {
    const u16* const own = args.bias + tile.rows_before(args);
    UNROLL for (u32 s = 0; s < SLABS; ++s)
      bias[s] =
          args.bias && tile.has_weight(args) ? load_bias(own, column(self, tile, s), args.n) : 0;
  }

  // A row's span lies around the second largest of its first 16 scales, so that one huge block, or
  // many of zeros, do not move it. In five trained models, it held all of 9,999 rows in 10,000.
  DEVICE void choose_bases(const Consumer& self, const Tile& tile, Ring ring) {
    // Within these, an accumulator times the factor of its column fits fp32.
    constexpr u32 LOWEST = 127 - 108, HIGHEST = 127 + 80, BELOW = 6;
    const bool has_steps = tile.first_step < tile.end_step;
    ring.next_chunk(tile.first_step, tile.first_step);
    if (has_steps) mbarrier_wait(ring.barrier(FULL), ring.parity);
    UNROLL for (u32 s = 0; s < SLABS; ++s) {
      u32 first = 0, second = 0;  // with one of the lane's rows in each half
      UNROLL for (u32 panel = 0; panel < 4 && has_steps; ++panel) {
        const u32 bytes = ld_shared_u8(self.scale_address(ring, panel, s, 0)) +
                          ld_shared_u8(self.scale_address(ring, panel, s, 1)) * 0x10000;
        second = __vmaxu2(second, __vminu2(first, bytes)), first = __vmaxu2(first, bytes);
      }
      UNROLL for (u32 distance = 1; distance < 4; distance *= 2) {
        const u32 other = __shfl_xor_sync(ALL_LANES, first, distance);
        second = __vmaxu2(second, __shfl_xor_sync(ALL_LANES, second, distance));
        second = __vmaxu2(second, __vminu2(first, other)), first = __vmaxu2(first, other);
      }
      second = __vminu2(__vmaxu2(second, (LOWEST + BELOW) * BOTH) - BELOW * BOTH, HIGHEST * BOTH);
      bases[s][0] = second & 0xFFFF, bases[s][1] = second >> 16;
    }
  }

  DEVICE float factor(u32 slab, u32 half) const {
    if (BITS == 8) return __uint_as_float((bases[slab][half] + E4m3::EXPONENT) << 23);
    return IS_FP16 ? FP16_GAIN : ORDERED_GAIN;
  }
};

DEVICE u32 factors_address(const Consumer& self, const Ring& ring) {
  return ring.base + FACTORS + self.warp * FACTOR_BYTES;
}

// Where `quantize_a.cu` has put a row of the product.
DEVICE u32 prepared_row(const Arguments& args, u32 row) {
  return GATHERS_X ? args.stack.source_of(row) : row;
}

// Start copying the tile's row factors. A row of no group gets zero, whatever it holds.
DEVICE void copy_row_factors(const Consumer& self, const Tile& tile, const Ring& ring) {
  if (BITS == 16) return;
  const Arguments& args = self.args;
  __syncwarp();
  UNROLL for (u32 first = 0; first < TILE_M; first += 32) {
    const u32 row = first + self.lane;
    if (first + 32 > TILE_M && row >= TILE_M) break;
    const u32 source = prepared_row(args, min(tile.first_row + row, args.m - 1));
    cp_async<4>(factors_address(self, ring) + 4 * row, args.row_factors + source,
                tile.has_weight(args) ? 4 : 0);
  }
}

// The factors of this lane's two rows among rows 8 `octet` to 8 `octet` + 7 of the tile.
DEVICE float2 row_factors(const Consumer& self, const Ring& ring, u32 octet) {
  if (BITS == 16) return {1, 1};
  const uint2 bits = ld_shared_v2(factors_address(self, ring) + octet * 32 + self.lane % 4 * 8);
  return {__uint_as_float(bits.x), __uint_as_float(bits.y)};
}

// Call `visit(slab, octet, values)` with the true values of this lane's accumulators in each octet
// of rows of x. They are for two rows of x with its first weight row, and then with its second.
// The column's factor comes first, since only that one is sure to keep a sum within fp32.
template <class Visit>
DEVICE void for_each_octet(const Consumer& self, const Ring& ring, const Columns& columns,
                           const Accumulators& acc, Visit visit) {
  if (BITS == 8) cp_async_wait_all(), __syncwarp();
  UNROLL for (u32 octet = 0; octet < TILE_M / 8; ++octet) {
    if (is_height(8 * octet) && self.rows <= 8 * octet) break;
    const float2 rows = row_factors(self, ring, octet);
    UNROLL for (u32 s = 0; s < SLABS; ++s) {
      const auto* own = acc[s] + 4 * octet;
      const float first = columns.factor(s, 0), second = columns.factor(s, 1);
      visit(s, octet,
            float4{own[0] * first * rows.x, own[1] * first * rows.y, own[2] * second * rows.x,
                   own[3] * second * rows.y});
    }
  }
}
