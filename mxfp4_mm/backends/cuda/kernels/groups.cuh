// Which rows of x belong to which weight of a stack. GROUPED says that the weight is one.
//
// An end counts as no less than those before it and no more than M, whatever it holds. The rows
// past the last end form one more group, which has no weight and gives zeros.
#pragma once
#include "numbers.cuh"

struct Stack {
  const int* ends;
  u32 groups;

  // With GATHER, x is not sorted. The ends are then followed by the row of x that each row takes.
  DEVICE u32 source_of(u32 row) const {
    return GATHER ? ends[groups + row] : row;
  }
};

// Each lane gets `combine` of its own value and those of the lanes before it.
template <class Combine>
DEVICE u32 scan_lanes(u32 value, Combine combine) {
  UNROLL for (u32 distance = 1; distance < 32; distance *= 2) {
    const u32 other = __shfl_up_sync(ALL_LANES, value, distance);
    if (threadIdx.x % 32 >= distance) value = combine(value, other);
  }
  return value;
}

// A place among the tiles of all groups. It only moves forward, 32 groups at a time.
struct GroupCursor {
  u32 index;  // of the tile, counted from the first of `group`
  u32 group = 0, first_row = 0;

  // Move to the group that holds the tile, and return the end of its rows, or 0 if there is no such
  // tile. The whole warp must call this.
  DEVICE u32 seek(const Stack& stack, u32 m, u32 tile_m, u32 column_tiles) {
    const u32 lane = threadIdx.x % 32;
    const auto end_of = [&](u32 own) { return own < stack.groups ? stack.ends[own] : int(m); };
    int loaded = end_of(group + lane);
#pragma unroll 1
    for (; first_row < m; group += 32) {
      u32 end = min(u32(max(loaded, int(first_row))), m);
      loaded = end_of(group + 32 + lane);
      u32 start = __shfl_up_sync(ALL_LANES, end, 1);
      if (RARELY(__any_sync(ALL_LANES, end < start))) {
        end = scan_lanes(end, [](u32 a, u32 b) { return max(a, b); });
        start = __shfl_up_sync(ALL_LANES, end, 1);
      }
      if (lane == 0) start = first_row;
      const u32 tiles = ceil_div(end - start, tile_m) * column_tiles;
      if (const u32 all = __reduce_add_sync(ALL_LANES, tiles); index >= all) {
        index -= all, first_row = __reduce_max_sync(ALL_LANES, end);
        continue;
      }
      const bool passed = index >= scan_lanes(tiles, [](u32 a, u32 b) { return a + b; });
      group += __popc(__ballot_sync(ALL_LANES, passed));
      index -= __reduce_add_sync(ALL_LANES, passed ? tiles : 0);
      first_row = __reduce_min_sync(ALL_LANES, passed ? m : start);
      return __reduce_min_sync(ALL_LANES, passed ? m : end);
    }
    return 0;
  }
};
