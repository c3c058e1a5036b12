// The end of a tile of `tiled.cu`: scale the accumulators, reduce split K, add the bias and store.
#pragma once
#include "tiled/outliers.cuh"

// Adds the bias to a lane's results and stores them. Eight lanes write 32 contiguous bytes.
struct Writer {
  u16* first;
  u32 n, first_column, order;
  float2 bias[SLABS];  // in the order of the lane's weight rows
  int rows_left[SLABS];

  DEVICE Writer(const Arguments& args, const Seat& self, const Tile& tile, const Columns& columns)
      : n(args.n),
        first_column(Columns::column(self, tile, 0)),
        order(swaps_rows(self.lane) ? 0x1032 : 0x3210) {
    const u32 first_row = tile.first_row + self.lane % 4 * 2;
    first = result_at(args.out, first_row, first_column, n);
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
        u16* const target = result_at(first, row, slab * 64, n);
        if (ALIGNED_N || GATE) {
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
DEVICE void reduce_split_k(const Consumer& self, const Tile& tile, const Ring& ring,
                           const Columns& columns, const Accumulators& acc) {
  constexpr u32 OCTETS = TILE_M / 8, PARTS = SPLIT * TEAMS, PART_BYTES = 8 * TILE_N * 4;
  static_assert(!EXCHANGE || ceil_div(OCTETS, SPLIT) * PARTS * PART_BYTES <= FACTORS);
  const u32 rank = blockIdx.x % SPLIT, own_octets = (OCTETS + SPLIT - 1 - rank) / SPLIT;
  const u32 summed = ring.base + SUMMED;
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
  for_each_octet(self, ring, columns, acc, [&](u32 slab, u32 octet, float4 values) {
    const u32 owner = octet % SPLIT;
    const u32 target = own_part + octet / SPLIT * PARTS * PART_BYTES + slab * 512;
    if (owner == rank) {
      st_shared_v4(target, reinterpret_cast<uint4&>(values));
    } else {
      st_async(mapa(owner, target), reinterpret_cast<uint4&>(values), mapa(owner, summed));
    }
  });
  const Writer write(self.args, self, tile, columns);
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

DEVICE void consume(Consumer self, Scheduler scheduler, Tile tile, Ring ring) {
  Columns columns;
  if (IS_HOPPER) columns.load(self.args, self, tile);
  for (bool more = true; more;) {
    copy_row_factors(self, tile, ring);
    if (HAS_OUTLIERS) clear_note(self, ring);
    if (GROUPED && UNALIGNED_SCALES && !ALIGNED_N) self.find_scales(tile.rows_before(self.args));
    if (BITS == 8) columns.choose_bases(self, tile, ring);
    Accumulators acc;
    if (LEAST_M < TILE_M) self.rows = __shfl_sync(ALL_LANES, tile.end_row - tile.first_row, 0);
    self.multiply(tile, ring, columns.bases, acc);
    if (!IS_HOPPER) columns.load(self.args, self, tile);  // Its main loop has no register to spare.
    if (HAS_OUTLIERS) add_outliers(self, tile, ring, columns, acc);
    if constexpr (EXCHANGE) return reduce_split_k(self, tile, ring, columns, acc);
    // The next tile's loads are in flight while this one is stored.
    const Tile done = tile;
    const Columns done_columns = columns;
    if ((more = scheduler.next(tile)) && IS_HOPPER) columns.load(self.args, self, tile);
    if (STREAM_K && done.slot >= 0) {
      for_each_octet(self, ring, done_columns, acc, [&](u32 slab, u32 octet, float4 values) {
        if (done.first_row + 8 * octet < done.end_row)
          partial_sums(self.args, done.slot, slab, octet) = values;
      });
    } else {
      for_each_octet(self, ring, done_columns, acc, Writer(self.args, self, done, done_columns));
    }
  }
}
