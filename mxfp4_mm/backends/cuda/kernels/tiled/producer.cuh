// The warps of `tiled.cu` that fill the ring: one producer, and the converters if there are any.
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
  } else if (!UNALIGNED_SCALES) {
    UNROLL for (u32 i = 0; i < TILE_N / 32; ++i) {
      const u32 row = min(tile.first_column + i * 32 + lane, last_row);
      cp_async<16>(target + i * 512 + lane * 16,
                   args.scales + (rows_before + row) * args.blocks + chunk * 16);
    }
  } else {
    // Within the rows, all five words exist. Only their last chunks need care.
    const bool inside = chunk * 16 + 20 <= args.blocks;
    const u8* const end = args.scales + (rows_before + args.n) * args.blocks;
#pragma unroll 1
    for (u32 i = lane; i < TILE_N; i += 32) {
      const u64 row_start = (rows_before + min(tile.first_column + i, last_row)) * args.blocks;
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
template <u32 BITS>
DEVICE void prefetch_weights(const Arguments& args, const Tile& tile) {
  const u32 row = tile.first_column + threadIdx.x;
  const u32 first_block = tile.first_step * (Geometry<BITS>::STEP / 32);
  if (threadIdx.x >= TILE_N || row >= args.n) return;
  const u64 start = u64(row) * args.blocks + first_block;
  UNROLL for (u32 line = 0; line < PREFETCH_LINES; ++line) {
    if (first_block + line * 8 < args.blocks) prefetch_l2(args.codes + start * 16 + line * 128);
  }
  prefetch_l2(args.scales + start);
}

template <u32 BITS>
DEVICE void copy_stage(const Arguments& args, const Tile& tile, u32 step, const Ring<BITS>& ring) {
  using G = Geometry<BITS>;
  const u32 full = ring.barrier(G::FULL);
  constexpr bool ONCE = TILE_M <= 128;  // taller tiles usually have others above and below them
  mbarrier_arrive_expect_tx(full,
                            G::X_BOXES * args.tile_rows() * 128 + G::PANELS * CODE_PANEL_BYTES);
  UNROLL for (u32 p = 0; p < G::PANELS; ++p) {
    const u32 target = ring.codes() + p * CODE_PANEL_BYTES, panel = step * G::PANELS + p;
    if (SHUFFLED) {
      tma_load_3d<ONCE>(target, args.codes_map, 0, panel * 8, tile.first_column / 16, full);
    } else if (GROUPED) {
      tma_load_3d<ONCE>(target, args.codes_map, panel * 64, tile.first_column, tile.group, full);
    } else {
      tma_load_2d<ONCE>(target, args.codes_map, panel * 64, tile.first_column, full);
    }
  }
  const u32 own_rows = blockIdx.x % MULTICAST * (args.tile_rows() / MULTICAST);
  UNROLL for (u32 box = 0; box < G::X_BOXES; ++box) {
    tma_load_2d_multicast<MULTICAST>(ring.x() + box * X_BOX_BYTES + own_rows * 128, args.x_map,
                                     (step * G::X_BOXES + box) * 128, tile.first_row + own_rows,
                                     full);
  }
}

template <u32 BITS>
DEVICE void fill_stage(const Arguments& args, const Tile& tile, u32 step, Ring<BITS>& ring,
                       u32 lane) {
  using G = Geometry<BITS>;
  if (elect_one_sync()) copy_stage(args, tile, step, ring);
  if (ring.next_chunk(step, tile.first_step))
    copy_scales(args, tile, step / G::CHUNK_STEPS, ring.scales(), lane);
  if (UNALIGNED_SCALES) mbarrier_arrive(ring.barrier(G::FULL));  // for `copy_last_scales`
  cp_async_mbarrier_arrive(ring.barrier(G::FULL));
  ring.next_stage();
}

// Fill stages from `step` of `tile` on, and then for the scheduler's other tiles.
template <u32 BITS>
DEVICE void produce(const Arguments& args, Scheduler<BITS> scheduler, Tile tile, u32 step,
                    Ring<BITS> ring, u32 lane) {
  for (;; step = tile.first_step) {
#pragma unroll 1
    for (; step < tile.end_step; ++step) {
      mbarrier_wait(ring.barrier(Geometry<BITS>::EMPTY), ring.parity ^ 1);
      fill_stage(args, tile, step, ring, lane);
    }
    if (EXCHANGE || !scheduler.next(tile)) break;
  }
  cp_async_wait_all();
}

// Turn x into bf16 in place, quantizing it if the format is MXFP4. A lane takes a whole block.
template <u32 BITS>
DEVICE void convert(Scheduler<BITS> scheduler, Tile tile, Ring<BITS> ring, u32 converter,
                    u32 lane) {
  using G = Geometry<BITS>;
  constexpr u32 PIECE_BYTES = 32 * 64;
  const u32 own = lane / 16 * 1024 + lane % 8 * 128 + (lane / 8 % 2 * 4 ^ lane % 8) * 16;
  do {
#pragma unroll 1
    for (u32 step = tile.first_step; step < tile.end_step; ++step, ring.next_stage()) {
      mbarrier_wait(ring.barrier(G::FULL), ring.parity);
#pragma unroll 1
      for (u32 piece = converter; piece < G::X_BYTES / PIECE_BYTES; piece += CONVERTERS) {
        const u32 first = ring.x() + piece * PIECE_BYTES + own;
        alignas(16) u32 x[16];
        UNROLL for (int w = 0; w < 4; ++w)
          reinterpret_cast<uint4*>(x)[w] = ld_shared_v4(first ^ w * 16);
        UNROLL for (u32& pair : x)
          pair = as_bf16x2<HALF_X>(pair);
        if (ACTIVATIONS == MXFP4) quantize_any(x, block_exponent(peak_of(x)));
        UNROLL for (int w = 0; w < 4; ++w)
          st_shared_v4(first ^ w * 16, reinterpret_cast<uint4*>(x)[w]);
      }
      fence_proxy_async_shared();
      mbarrier_arrive(ring.barrier(G::CONVERTED));
    }
  } while (!EXCHANGE && scheduler.next(tile));
}
