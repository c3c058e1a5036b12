// The warps of `tiled.cu` that fill the ring: the producers, and the converters if there are any.
#pragma once
#include "ptx/launch.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/shared.cuh"
#include "ptx/tma.cuh"
#include "tiled/scheduler.cuh"

// Bytes from one group of 32 rows of shuffled scales to the next.
DEVICE u32 scale_group_bytes(const Arguments& args) {
  return ceil_div(args.blocks, 8) * 256;
}

// Copy the `present` bytes that end the tensor of scales, and zeros up to 20. Whole words would
// reach past its end.
DEVICE void copy_last_scales(u32 target, const u8* source, int present) {
  UNROLL for (int at = 0; at < 20; at += 4) {
    if (at + 4 <= present) cp_async<4>(target + at, source + at);
  }
#pragma unroll 1
  for (int at = max(present, 0) / 4 * 4; at < 20; at += 4) {
    u32 word = 0;
    UNROLL for (int i = 0; i < 3; ++i)
      word |= at + i < present ? source[at + i] << 8 * i : 0;
    st_shared_u32(target + at, word);
  }
}

// Start copying chunk `chunk` of the tile's scales. Past the last row, that row is used again.
DEVICE void copy_scales(const Arguments& args, const Tile& tile, u32 chunk, u32 target, u32 lane) {
  const u32 last_row = args.n - 1;
  const u64 rows_before = tile.rows_before(args);
  if (SHUFFLED) {
    const u32 pitch = scale_group_bytes(args), offset = min(chunk * 512 + lane * 16, pitch - 16);
    UNROLL for (u32 i = 0; i < TILE_N / 32; ++i) {
      const u32 group = min(tile.first_column / 32 + i, last_row / 32);
      cp_async<16>(target + i * 512 + lane * 16, args.scales + u64(group) * pitch + offset);
    }
  } else if (!RAGGED_K) {
    UNROLL for (u32 i = 0; i < TILE_N / 32; ++i) {
      const u32 row = args.row_of(tile.first_column + i * 32 + lane);
      cp_async<16>(target + i * 512 + lane * 16,
                   args.scales + (rows_before + row) * args.blocks + chunk * 16);
    }
  } else if (!UNALIGNED_SCALES) {
    // Four lanes take a row's four words, so that they ask for its sector once.
    const u32 at = chunk * 16 + lane % 4 * 4;
    const u8* const first = args.scales + rows_before * args.blocks + min(at, args.blocks - 4);
#pragma unroll 4
    for (u32 i = 0; i < TILE_N; i += 8) {
      const u32 row = args.row_of(tile.first_column + i + lane / 4);
      cp_async<4>(target + i * 16 + lane * 4, first + u64(row) * args.blocks,
                  at < args.blocks ? 4 : 0);
    }
  } else {
    // Within the rows, all five words exist. Only their last chunks need care.
    const bool inside = chunk * 16 + 20 <= args.blocks;
    const u8* const end = args.scales + (rows_before + args.n) * args.blocks;
#pragma unroll 1
    for (u32 i = lane; i < TILE_N; i += 32) {
      const u64 row_start = (rows_before + args.row_of(tile.first_column + i)) * args.blocks;
      const u8* const source = args.scales + (row_start & ~3ull) + chunk * 16;
      const int left = u32(row_start) % 4 + args.blocks - chunk * 16;
      if (inside) {
        UNROLL for (int at = 0; at < 20; at += 4)
          cp_async<4>(target + i * 20 + at, source + at);
      } else if (RARELY(source + 20 > end)) {
        copy_last_scales(target + i * 20, source, left);
      } else {
        UNROLL for (int at = 0; at < 20; at += 4)
          cp_async<4>(target + i * 20 + at, source + at, __viaddmin_s32_relu(left, -at, 4));
      }
    }
  }
}

// Bring the start of the tile's rows and of their scales into L2 while the previous kernel ends.
DEVICE void prefetch_weights(const Arguments& args, const Tile& tile) {
  const u32 row = tile.first_column + threadIdx.x;
  const u32 first_block = tile.first_step * (STEP / 32);
  if (threadIdx.x >= TILE_N || row >= args.n) return;
  const u64 start = u64(stored_row(row, args.n)) * args.blocks + first_block;
  UNROLL for (u32 line = 0; line < PREFETCH_LINES; ++line) {
    if (first_block + line * 8 < args.blocks) prefetch_l2(args.codes + start * 16 + line * 128);
  }
  prefetch_l2(args.scales + start);
}

// The codes by TMA, and x too unless its rows must be gathered.
DEVICE void copy_stage(const Arguments& args, const Tile& tile, u32 step, const Ring& ring) {
  const u32 full = ring.barrier(FULL);
  constexpr bool ONCE = TILE_M <= 128;  // taller tiles usually have others above and below them
  constexpr u32 BOXES = GATHERS_X ? 0 : X_BOXES;
  mbarrier_arrive_expect_tx(full, BOXES * args.tile_rows() * 128 + PANELS * CODE_PANEL_BYTES);
  UNROLL for (u32 p = 0; p < PANELS; ++p) {
    const u32 target = ring.codes() + p * CODE_PANEL_BYTES, panel = step * PANELS + p;
    if (SHUFFLED) {
      tma_load_3d<ONCE>(target, args.codes_map, 0, panel * 8, tile.first_column / 16, full);
    } else if (GATE == HALVES) {
      const u32 gate_row = tile.group * args.n + tile.first_column / 2;
      tma_load_3d<ONCE>(target, args.codes_map, panel * 64, 0, gate_row, full);
    } else if (GROUPED) {
      tma_load_3d<ONCE>(target, args.codes_map, panel * 64, tile.first_column, tile.group, full);
    } else {
      tma_load_2d<ONCE>(target, args.codes_map, panel * 64, tile.first_column, full);
    }
  }
  const u32 own_rows = blockIdx.x % MULTICAST * (args.tile_rows() / MULTICAST);
  UNROLL for (int box = 0; box < int(BOXES); ++box) {
    tma_load_2d_multicast<MULTICAST>(ring.x() + box * X_BOX_BYTES + own_rows * 128, args.x_map,
                                     (step * X_BOXES + box) * 128, tile.first_row + own_rows, full);
  }
}

// Where threads copy x, eight lanes take a row in each round, and four rounds make a turn.
constexpr u32 ROUND_ROWS = 32 * PRODUCERS / 8, TURN_ROWS = 4 * ROUND_ROWS;

// The 16-byte words in a row of x.
DEVICE u32 row_words(const Arguments& args) {
  return REORDERED_X || BITS == 8 ? ceil_div(args.blocks, 4) * BITS : args.blocks * 4;
}

// Note where each of the tile's rows begins in x. The rows of a thread's turn lie together.
DEVICE void find_sources(const Arguments& args, const Tile& tile, const Ring& ring, u32 thread) {
  __syncwarp();
  UNROLL for (u32 turns = 0; turns < TILE_M; turns += 2 * TURN_ROWS) {
    const u32 first = turns + thread / 4 % 2 * TURN_ROWS;
    const u32 row = tile.first_row + first + thread % 4 * ROUND_ROWS + thread / 8;
    const u32 source = args.stack.source_of(min(row, args.m - 1)) * row_words(args);
    if (first < TILE_M)
      st_shared_u32(ring.base + SOURCES + (first + thread / 8 * 4 + thread % 4) * 4, source);
  }
  __syncwarp();
}

// The same copy and swizzle of x as TMA's, by all producers. Rows that do not exist are left as
// they are, since their results are dropped.
DEVICE void copy_x_by_threads(const Arguments& args, const Tile& tile, u32 step, const Ring& ring,
                              u32 thread) {
  const u32 own = thread / 8, word = step * X_BOXES * 8 + thread % 8, pitch = row_words(args);
  const u32 target = in_register(ring.x() + own * 128 + (thread ^ own) % 8 * 16);
  const int rows = min(tile.end_row - tile.first_row, TILE_M) - own;
  const uint4* x = args.x + (GATHERS_X ? word : (tile.first_row + own) * pitch + word);
  asm("" : "+l"(x));  // so that each row's address is one multiply-add
#pragma unroll(GATHERS_X ? 1 : 4)
  for (int first = 0; first < TILE_M && (!GATHERS_X || first < rows); first += TURN_ROWS) {
    alignas(16) u32 sources[4];
    if (GATHERS_X)
      reinterpret_cast<uint4&>(sources) = ld_shared_v4(ring.base + SOURCES + 4 * first + 16 * own);
    UNROLL for (int round = 0; round < 4 && round * ROUND_ROWS < TILE_M; ++round) {
      const int row = first + round * ROUND_ROWS;
      const uint4* const source = x + (GATHERS_X ? sources[round] : row * pitch);
      UNROLL for (u32 box = 0; box < X_BOXES && row < rows; ++box)
        cp_async<16>(target + box * X_BOX_BYTES + row * 128, source + box * 8,
                     word + box * 8 < pitch ? 16 : 0);
    }
  }
}

// Likewise the codes of the standard layout.
DEVICE void copy_codes_by_threads(const Arguments& args, const Tile& tile, u32 step,
                                  const Ring& ring, u32 thread) {
  constexpr u32 CODE_ROWS = 32 * PRODUCERS / 4;  // of each round
  const u32 own = thread / 4, block = step * PANELS * 4 + thread % 4;
  const u32 target = ring.codes() + own * 64 + (thread ^ own / 2) % 4 * 16;
  const u8* codes =
      args.codes +
      ((tile.rows_before(args) + stored_row(tile.first_column + own, args.n)) * args.blocks +
       block) *
          16;
  UNROLL for (u32 row = 0; row < TILE_N;
                  row += CODE_ROWS, codes += stored_row(CODE_ROWS, args.n) * 16 * args.blocks) {
    UNROLL for (u32 p = 0; p < PANELS && tile.first_column + own + row < args.n; ++p)
      cp_async<16>(target + p * CODE_PANEL_BYTES + row * 64, codes + p * 64,
                   block + p * 4 < args.blocks ? 16 : 0);
  }
}

// Fill stages for `tile`, and then for the scheduler's other tiles. `thread` counts among the
// producers.
DEVICE void produce(const Arguments& args, Scheduler scheduler, Tile tile, Ring ring, u32 thread) {
  do {
    if (GATHERS_X) find_sources(args, tile, ring, thread);
#pragma unroll 1
    for (u32 step = tile.first_step; step < tile.end_step; ++step, ring.next_stage()) {
      mbarrier_wait(ring.barrier(EMPTY), ring.parity ^ 1);
      if (IS_HOPPER && thread < 32 && elect_one_sync()) copy_stage(args, tile, step, ring);
      if (!IS_HOPPER || GATHERS_X) copy_x_by_threads(args, tile, step, ring, thread);
      if (!IS_HOPPER) copy_codes_by_threads(args, tile, step, ring, thread);
      if (ring.next_chunk(step, tile.first_step) && thread / 32 == PRODUCERS - 1)
        copy_scales(args, tile, step / CHUNK_STEPS, ring.scales(), thread % 32);
      if (UNALIGNED_SCALES) mbarrier_arrive(ring.barrier(FULL));  // for `copy_last_scales`
      cp_async_mbarrier_arrive(ring.barrier(FULL));
    }
  } while (!EXCHANGE && scheduler.next(tile));
  cp_async_wait_all();
}

// Quantize x to MXFP4 values in place. A lane takes a whole block.
DEVICE void convert(Scheduler scheduler, Tile tile, Ring ring, u32 converter, u32 lane) {
  constexpr u32 PIECE_BYTES = 32 * 64;
  const u32 own = lane / 16 * 1024 + lane % 8 * 128 + (lane / 8 % 2 * 4 ^ lane % 8) * 16;
  do {
#pragma unroll 1
    for (u32 step = tile.first_step; step < tile.end_step; ++step, ring.next_stage()) {
      mbarrier_wait(ring.barrier(FULL), ring.parity);
#pragma unroll 1
      for (u32 piece = converter; piece < X_BYTES / PIECE_BYTES; piece += CONVERTERS) {
        const u32 first = ring.x() + piece * PIECE_BYTES + own;
        alignas(16) u32 x[16];
        UNROLL for (int w = 0; w < 4; ++w)
          reinterpret_cast<uint4*>(x)[w] = ld_shared_v4(first ^ w * 16);
        UNROLL for (u32& pair : x)
          pair = as_bf16x2<HALF_X>(pair);
        quantize_any(x, block_exponent(peak_of(x)));
        UNROLL for (int w = 0; w < 4; ++w)
          st_shared_v4(first ^ w * 16, reinterpret_cast<uint4*>(x)[w]);
      }
      fence_proxy_async_shared();
      mbarrier_arrive(ring.barrier(CONVERTED));
    }
  } while (!EXCHANGE && scheduler.next(tile));
}
