// The end of a tile of `tiled.cu`: scale the accumulators, reduce split K, add the bias and store.
#pragma once
#include "output.cuh"
#include "tiled/consumer.cuh"

// What a consumer lane reads from global memory for its own columns of a tile.
template <u32 BITS>
struct Columns {
  static constexpr int EXPONENT = Consumer<BITS>::Bytes::EXPONENT;
  int bases[SLABS][2];  // in the order of the lane's weight rows
  u32 bias[SLABS];

  static DEVICE u32 column(const Consumer<BITS>& self, const Tile& tile, u32 slab) {
    return tile.first_column + self.first_row + slab * 64 + self.lane / 4 * 2;
  }

  DEVICE void load(const Consumer<BITS>& self, const Tile& tile) {
    const Arguments& args = self.args;
    const u64 rows_before = tile.rows_before(args);
    const bool has_weight = tile.has_weight(args);
    UNROLL for (u32 s = 0; s < SLABS; ++s) {
      const u32 first = column(self, tile, s);
      bias[s] = args.bias && has_weight ? load_bias(args.bias + rows_before, first, args.n) : 0;
      UNROLL for (u32 half = 0; half < 2 && BITS == 8; ++half) {
        const u32 own = min(first + (half ^ swaps_rows(self.lane)), args.n - 1);
        bases[s][half] = has_weight ? args.bases[rows_before + own] : 0;
      }
    }
  }

  DEVICE float factor(u32 slab, u32 half) const {
    return BITS == 8 ? __uint_as_float((bases[slab][half] + EXPONENT) << 23) : ORDERED_GAIN;
  }
};

template <u32 BITS>
DEVICE u32 factors_address(const Consumer<BITS>& self, const Ring<BITS>& ring) {
  using G = Geometry<BITS>;
  return ring.base + G::FACTORS + self.warp * G::FACTOR_BYTES;
}

// Start copying the tile's row factors. Their array is padded to a whole number of tiles.
template <u32 BITS>
DEVICE void copy_row_factors(const Consumer<BITS>& self, const Tile& tile, const Ring<BITS>& ring) {
  using G = Geometry<BITS>;
  if (BITS == 16) return;
  __syncwarp();
  UNROLL for (int first = 0; first < int(G::FACTOR_BYTES); first += 512) {
    if (const int at = first + self.lane * 16; at < int(G::FACTOR_BYTES)) {
      cp_async<16>(factors_address(self, ring) + at,
                   self.args.row_factors + tile.first_row / 8 * 8 + at / 2);
    }
  }
}

// The factors of this lane's two rows among rows 8 `octet` to 8 `octet` + 7 of the tile.
template <u32 BITS>
DEVICE float2 row_factors(const Consumer<BITS>& self, const Tile& tile, const Ring<BITS>& ring,
                          u32 octet) {
  if (BITS == 16) return {1, 1};
  const u32 at = factors_address(self, ring) + octet * 16 + self.lane % 4 * 4;
  if (!GROUPED) return to_floats<false>(ld_shared_u32(at));
  const u32 skewed = at + tile.first_row % 8 * 2;
  return {__uint_as_float(ld_shared_u16(skewed) << 16),
          __uint_as_float(ld_shared_u16(skewed + 2) << 16)};
}

// Call `visit(slab, octet, values)` with the true values of this lane's accumulators in each octet
// of rows of x. They are for two rows of x with its first weight row, and then with its second.
template <u32 BITS, class Visit>
DEVICE void for_each_octet(const Consumer<BITS>& self, const Tile& tile, const Ring<BITS>& ring,
                           const Columns<BITS>& columns, const Accumulators<BITS>& acc,
                           Visit visit) {
  if (BITS == 8) cp_async_wait_all(), __syncwarp();
  UNROLL for (u32 octet = 0; octet < TILE_M / 8; ++octet) {
    const float2 rows = row_factors(self, tile, ring, octet);
    UNROLL for (u32 s = 0; s < SLABS; ++s) {
      const auto* own = acc[s] + 4 * octet;
      const float first = columns.factor(s, 0), second = columns.factor(s, 1);
      visit(s, octet,
            float4{own[0] * rows.x * first, own[1] * rows.y * first, own[2] * rows.x * second,
                   own[3] * rows.y * second});
    }
  }
}

// Adds the bias to a lane's results and stores them. Eight lanes write 32 contiguous bytes.
struct Writer {
  u16* first;
  u32 n, first_column, order;
  float2 bias[SLABS];  // in the order of the lane's weight rows
  int rows_left[SLABS];

  template <u32 BITS>
  DEVICE Writer(const Consumer<BITS>& self, const Tile& tile, const Columns<BITS>& columns)
      : n(self.args.n),
        first_column(Columns<BITS>::column(self, tile, 0)),
        order(swaps_rows(self.lane) ? 0x1032 : 0x3210) {
    const u32 first_row = tile.first_row + self.lane % 4 * 2;
    first = self.args.out + u64(first_row) * n + first_column;
    UNROLL for (u32 s = 0; s < SLABS; ++s) {
      bias[s] = to_floats<HALF_OUT>(__byte_perm(columns.bias[s], 0, order));
      rows_left[s] = first_column + s * 64 < n ? tile.end_row - first_row : 0;
    }
  }

  DEVICE void operator()(u32 slab, u32 octet, float4 values) const {
    UNROLL for (u32 j = 0; j < 2; ++j) {
      const int row = 8 * octet + j;
      const float2 results = {j ? values.y : values.x, j ? values.w : values.z};
      epilogue_pair<HALF_OUT, true>(results, bias[slab], true, [=](u32 unordered) {
        const u32 pair = __byte_perm(unordered, 0, order);
        u16* const target = first + u64(n) * u32(row) + slab * 64;
        if (ALIGNED_N) {
          store_pair_if(row < rows_left[slab], target, pair);
        } else if (row < rows_left[slab]) {
          store_pair(target, pair, first_column + slab * 64, n);
        }
      });
    }
  }
};

// Add up the partial sums of a tile whose K was split. The blocks of the cluster take the octets in
// turn, and within a block so do the teams. Parts are sent to where the ring was, and are
// added in a fixed order.
template <u32 BITS>
DEVICE void reduce_split_k(const Consumer<BITS>& self, const Tile& tile, const Ring<BITS>& ring,
                           const Columns<BITS>& columns, const Accumulators<BITS>& acc) {
  using G = Geometry<BITS>;
  constexpr u32 OCTETS = TILE_M / 8, PARTS = SPLIT * TEAMS, PART_BYTES = 8 * TILE_N * 4;
  static_assert(!EXCHANGE || ceil_div(OCTETS, SPLIT) * PARTS * PART_BYTES <= G::FACTORS);
  const u32 rank = blockIdx.x % SPLIT, own_octets = (OCTETS + SPLIT - 1 - rank) / SPLIT;
  const u32 summed = ring.base + G::SUMMED;
  const u32 inbox = ring.base + self.warp % TEAM_WARPS * SLABS * 512 + self.lane * 16;
  const u32 own_part = inbox + (rank * TEAMS + self.team) * PART_BYTES;

  if (SPLIT > 1) {
    if (threadIdx.x == 0)
      mbarrier_arrive_expect_tx(summed, own_octets * (PARTS - TEAMS) * PART_BYTES);
    __syncwarp();
    cluster_arrive();
  }
  named_barrier_sync<CONSUMER_THREADS>();
  if (SPLIT > 1) cluster_wait();
  for_each_octet(self, tile, ring, columns, acc, [&](u32 slab, u32 octet, float4 values) {
    const u32 owner = octet % SPLIT;
    const u32 target = own_part + octet / SPLIT * PARTS * PART_BYTES + slab * 512;
    if (owner == rank) {
      st_shared_v4(target, reinterpret_cast<uint4&>(values));
    } else {
      st_async(mapa(owner, target), reinterpret_cast<uint4&>(values), mapa(owner, summed));
    }
  });
  const Writer write(self, tile, columns);
  if (TEAMS > 1) named_barrier_sync<CONSUMER_THREADS>();
  if (SPLIT > 1) mbarrier_wait(summed, 0);

  UNROLL for (u32 iter = 0; iter < ceil_div(OCTETS, PARTS); ++iter) {
    const u32 index = iter * TEAMS + self.team;
    if (OCTETS % PARTS && index >= own_octets) break;
    UNROLL for (u32 s = 0; s < SLABS; ++s) {
      float4 sum;
      UNROLL for (u32 part = 0; part < PARTS; ++part) {
        const uint4 bits = ld_shared_v4(inbox + (index * PARTS + part) * PART_BYTES + s * 512);
        const float4 more = reinterpret_cast<const float4&>(bits);
        sum = part ? float4{sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w} : more;
      }
      write(s, index * SPLIT + rank, sum);
    }
  }
}

template <u32 BITS>
DEVICE void consume(Consumer<BITS> self, Scheduler<BITS> scheduler, Tile tile, Ring<BITS> ring) {
  Columns<BITS> columns;
  columns.load(self, tile);
  for (bool more = true; more;) {
    copy_row_factors(self, tile, ring);
    if (GROUPED && UNALIGNED_SCALES && !ALIGNED_N) self.find_scales(tile.rows_before(self.args));
    Accumulators<BITS> acc;
    self.multiply(tile, ring, columns.bases, acc);
    if constexpr (EXCHANGE) return reduce_split_k(self, tile, ring, columns, acc);
    // The next tile's loads are in flight while this one is stored.
    const Tile done = tile;
    const Columns<BITS> done_columns = columns;
    if ((more = scheduler.next(tile))) columns.load(self, tile);
    for_each_octet(self, done, ring, done_columns, acc, Writer(self, done, done_columns));
  }
}
