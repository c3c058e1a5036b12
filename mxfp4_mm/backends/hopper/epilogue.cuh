// The end of a tile of `tiled.cu`: scale the sums, add up their parts, add the bias and store.

// What a consumer lane reads from global memory for its own columns of a tile.
struct Columns {
  int bases[SLABS][2];  // in the order of the lane's weight rows
  u32 bias[SLABS];

  static DEVICE u32 column(const Consumer& self, const Tile& tile, u32 slab) {
    return tile.first_column + self.first_row + slab * 64 + self.lane / 4 * 2;
  }

  DEVICE void load(const Consumer& self, const Tile& tile) {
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
    return BITS == 8 ? __uint_as_float((bases[slab][half] + Bytes::EXPONENT) << 23) : ORDERED_GAIN;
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
      copy_async<16>(factors_address(self, ring) + at,
                     self.args.row_factors + tile.first_row / 8 * 8 + at / 2);
    }
  }
}

// The factors of this lane's two rows among rows 8 `octet` to 8 `octet` + 7 of the tile.
DEVICE float2 row_factors(const Consumer& self, const Tile& tile, const Ring& ring, u32 octet) {
  if (BITS == 16) return {1, 1};
  const u32 at = factors_address(self, ring) + octet * 16 + self.lane % 4 * 4;
  if (!GROUPED) return to_floats<false>(load_4(at));
  const u32 skewed = at + tile.first_row % 8 * 2;
  return {__uint_as_float(load_2(skewed) << 16), __uint_as_float(load_2(skewed + 2) << 16)};
}

// Call `visit(slab, octet, values)` with the true values of this lane's sums in each octet of rows
// of x. They are for two rows of x with its first weight row, and then with its second.
template <class Visit>
DEVICE void for_each_octet(const Consumer& self, const Tile& tile, const Ring& ring,
                           const Columns& columns, const Sums& sums, Visit visit) {
  if (BITS == 8) wait_for_copies(), __syncwarp();
  UNROLL for (u32 octet = 0; octet < TILE_M / 8; ++octet) {
    const float2 rows = row_factors(self, tile, ring, octet);
    UNROLL for (u32 s = 0; s < SLABS; ++s) {
      const auto* sum = sums[s] + 4 * octet;
      const float first = columns.factor(s, 0), second = columns.factor(s, 1);
      visit(s, octet,
            float4{sum[0] * rows.x * first, sum[1] * rows.y * first, sum[2] * rows.x * second,
                   sum[3] * rows.y * second});
    }
  }
}

// Adds the bias to a lane's results and stores them. Eight lanes write 32 contiguous bytes.
struct Writer {
  u16* first;
  u32 n, first_column, order;
  float2 bias[SLABS];  // in the order of the lane's weight rows
  int rows_left[SLABS];

  DEVICE Writer(const Consumer& self, const Tile& tile, const Columns& columns)
      : n(self.args.n),
        first_column(Columns::column(self, tile, 0)),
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
      const u32 unordered = to_pair<HALF_OUT>((j ? values.y : values.x) + bias[slab].x,
                                              (j ? values.w : values.z) + bias[slab].y);
      const u32 pair = __byte_perm(unordered, 0, order);
      u16* const target = first + u64(n) * u32(row) + slab * 64;
      if (ALIGNED_N) {
        store_pair_if(row < rows_left[slab], target, pair);
      } else if (row < rows_left[slab]) {
        store_pair(target, pair, first_column + slab * 64, n);
      }
    }
  }
};

// Add up the parts of a tile whose K was shared. The blocks of the cluster take the octets in
// turn, and within a block so do the teams. Parts are sent to where the ring was, and are
// added in a fixed order.
DEVICE void exchange_sums(const Consumer& self, const Tile& tile, const Ring& ring,
                          const Columns& columns, const Sums& sums) {
  constexpr u32 OCTETS = TILE_M / 8, PARTS = SPLIT * TEAMS, PART_BYTES = 8 * TILE_N * 4;
  static_assert(!EXCHANGE || ceil_div(OCTETS, SPLIT) * PARTS * PART_BYTES <= FACTORS);
  const u32 rank = blockIdx.x % SPLIT, own_octets = (OCTETS + SPLIT - 1 - rank) / SPLIT;
  const u32 summed = ring.base + SUMMED;
  const u32 inbox = ring.base + self.warp % TEAM_WARPS * SLABS * 512 + self.lane * 16;
  const u32 own_part = inbox + (rank * TEAMS + self.team) * PART_BYTES;

  if (SPLIT > 1) {
    if (threadIdx.x == 0) barrier_expect(summed, own_octets * (PARTS - TEAMS) * PART_BYTES);
    __syncwarp();
    cluster_arrive();
  }
  sync_some<CONSUMER_THREADS>();
  if (SPLIT > 1) cluster_wait();
  for_each_octet(self, tile, ring, columns, sums, [&](u32 slab, u32 octet, float4 values) {
    const u32 owner = octet % SPLIT;
    const u32 target = own_part + octet / SPLIT * PARTS * PART_BYTES + slab * 512;
    if (owner == rank) {
      store_16(target, reinterpret_cast<uint4&>(values));
    } else {
      send_16(in_block(owner, target), reinterpret_cast<uint4&>(values), in_block(owner, summed));
    }
  });
  const Writer write(self, tile, columns);
  if (TEAMS > 1) sync_some<CONSUMER_THREADS>();
  if (SPLIT > 1) barrier_wait(summed, 0);

  UNROLL for (u32 turn = 0; turn < ceil_div(OCTETS, PARTS); ++turn) {
    const u32 index = turn * TEAMS + self.team;
    if (OCTETS % PARTS && index >= own_octets) break;
    UNROLL for (u32 s = 0; s < SLABS; ++s) {
      float4 sum;
      UNROLL for (u32 part = 0; part < PARTS; ++part) {
        const uint4 bits = load_16(inbox + (index * PARTS + part) * PART_BYTES + s * 512);
        const float4 more = reinterpret_cast<const float4&>(bits);
        sum = part ? float4{sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w} : more;
      }
      write(s, index * SPLIT + rank, sum);
    }
  }
}

DEVICE void consume(Consumer self, Scheduler scheduler, Tile tile, Ring ring) {
  Columns columns;
  columns.load(self, tile);
  for (bool more = true; more;) {
    copy_row_factors(self, tile, ring);
    if (GROUPED && UNALIGNED_SCALES && !ALIGNED_N) self.find_scales(tile.rows_before(self.args));
    Sums sums;
    self.multiply(tile, ring, columns.bases, sums);
    if constexpr (EXCHANGE) return exchange_sums(self, tile, ring, columns, sums);
    // The next tile's loads are in flight while this one is stored.
    const Tile done = tile;
    const Columns done_columns = columns;
    if ((more = scheduler.next(tile))) columns.load(self, tile);
    for_each_octet(self, done, ring, done_columns, sums, Writer(self, done, done_columns));
  }
}
