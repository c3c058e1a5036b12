// What the roles of `tiled.cu` agree on: the warps and the layout of shared memory.
#pragma once
#include "quantize.cuh"

// Any other GPU has mma.sync in the place of wgmma, and cp.async in the place of TMA.
#define IS_HOPPER (__CUDA_ARCH__ == 900)

// ---- Warps ----

// A warpgroup multiplies SLABS slabs of 64 weight rows. A team is a set of K-split warpgroups: each
// of the TEAMS teams covers the whole tile, for its own part of every stage's K.
constexpr u32 TEAM_WARPS = TILE_N / SLABS / 16, CONSUMER_WARPS = TEAMS * TEAM_WARPS;
constexpr u32 CONSUMER_THREADS = 32 * CONSUMER_WARPS;
constexpr u32 ACC_REGS = TILE_M / 2;  // accumulators of one slab, in each lane
constexpr u32 CLUSTER = SPLIT * MULTICAST;
// Whether several warps hold partial sums of each result. If so, a block computes only one tile.
constexpr bool EXCHANGE = SPLIT * TEAMS > 1;

// ---- Shared memory ----

// A panel is 128 values along K. A box is what one TMA load brings of x: 128 bytes of each row.
constexpr u32 X_BOX_BYTES = TILE_M * 128, CODE_PANEL_BYTES = TILE_N * 64;

// Scales come in chunks of 16 for each row. Unaligned rows are copied as five aligned words.
constexpr u32 SCALE_PITCH = UNALIGNED_SCALES ? 20 : 16, CHUNK_BYTES = TILE_N * SCALE_PITCH;

// A stage holds PANELS panels of x and of codes.
constexpr u32 PANELS = STEP / 128, TEAM_PANELS = PANELS / TEAMS;
constexpr u32 X_BOXES = PANELS * BITS / 8, X_BYTES = X_BOXES * X_BOX_BYTES;
constexpr u32 STAGE_BYTES = X_BYTES + PANELS * CODE_PANEL_BYTES;

// A chunk of scales comes with the first stage that needs it. It serves at least one stage, so a
// ring of STAGES chunks needs no barriers of its own.
constexpr u32 CHUNK_STEPS = 512 / STEP;

// On the 8-bit path, each consumer warp keeps its own copy of the tile's row factors.
constexpr u32 FACTOR_BYTES = BITS == 8 ? TILE_M * 4 : 0;

// Producers that gather x keep a word for each row, which says where it begins.
constexpr u32 SOURCE_BYTES = GATHERS_X ? 256 * 4 : 0;

// A slot of the planner's queue holds a tile, and then two barriers.
constexpr u32 QUEUE_SLOTS = 16, SLOT_BYTES = 32, PLANNED = 16, TAKEN = 24;

// Offsets. A stage is FULL when its copies have landed, CONVERTED when x is ready in it, and EMPTY
// when the consumers have finished with it. SUMMED says that other blocks' partial sums have
// arrived.
constexpr u32 CHUNKS = STAGES * STAGE_BYTES, FACTORS = CHUNKS + STAGES * CHUNK_BYTES;
constexpr u32 SOURCES = FACTORS + CONSUMER_WARPS * FACTOR_BYTES, QUEUE = SOURCES + SOURCE_BYTES;
constexpr u32 FULL = QUEUE + PLANNERS * QUEUE_SLOTS * SLOT_BYTES;
constexpr u32 CONVERTED = FULL + STAGES * 8, EMPTY = CONVERTED + STAGES * 8;
constexpr u32 SUMMED = EMPTY + STAGES * 8;
constexpr u32 NOTES = SUMMED + 8;  // a word for each consumer warp, which consumer.cuh describes
static_assert(NOTES + 4 * CONSUMER_WARPS <= SHARED_BYTES);

// One role's place in the rings, which run on from one tile to the next.
struct Ring {
  u32 base;  // of shared memory
  u32 stage = 0, parity = 0, chunk = STAGES - 1;

  DEVICE u32 barrier(u32 kind) const { return base + kind + stage * 8; }
  DEVICE u32 x() const { return base + stage * STAGE_BYTES; }
  DEVICE u32 codes() const { return x() + X_BYTES; }
  DEVICE u32 scales() const { return base + CHUNKS + chunk * CHUNK_BYTES; }

  DEVICE void next_stage() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }

  // Move to the next chunk of scales if `step` begins one, and say so.
  DEVICE bool next_chunk(u32 step, u32 first_step) {
    const bool begins = step % CHUNK_STEPS == 0 || step == first_step;
    if (begins && ++chunk == STAGES) chunk = 0;
    return begins;
  }
};

// Where a consumer's lane lies in a tile.
struct Seat {
  u32 warp, lane, team;
  u32 first_row;  // of this warp's first slab of weights, within the tile

  DEVICE Seat(u32 warp, u32 lane)
      : warp(warp),
        lane(lane),
        team(TEAMS > 1 ? warp / TEAM_WARPS : 0),
        first_row(warp % TEAM_WARPS / 4 * 64 * SLABS + warp % 4 * 16) {}
};

// Lane (g, t) holds weight rows 2 g and 2 g + 1 of its warp's 16, so that its results are
// neighbours in the output. Half of the lanes swap the two, which avoids bank conflicts.
DEVICE u32 swaps_rows(u32 lane) {
  return (lane / 4 ^ lane / 16) % 2;
}
DEVICE u32 weight_row(u32 lane, u32 half) { return lane / 4 * 2 + (half ^ swaps_rows(lane)); }
