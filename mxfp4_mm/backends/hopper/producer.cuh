// The warps of `tiled.cu` that fill the ring: one producer, and the converters if there are any.

// Bytes from one group of 32 rows of shuffled scales to the next.
DEVICE u32 scale_group_bytes(const Arguments& args) {
  return ceil_div(args.blocks, 8) * 256;
}

// Copy the `present` bytes that end the tensor of scales, and zeros up to 20. Whole words would
// reach past its end.
DEVICE void copy_last_scales(u32 target, const u8* source, int present) {
  UNROLL for (int at = 0; at < 20; at += 4) {
    if (at + 4 <= present) copy_async<4>(target + at, source + at);
  }
#pragma unroll 1
  for (int at = max(present, 0) / 4 * 4; at < 20; at += 4) {
    u32 word = 0;
    UNROLL for (int i = 0; i < 3; ++i)
      word |= at + i < present ? source[at + i] << 8 * i : 0;
    store_4(target + at, word);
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
      copy_async<16>(target + i * 512 + lane * 16, args.scales + u64(group) * pitch + offset);
    }
  } else if (!UNALIGNED_SCALES) {
    UNROLL for (u32 i = 0; i < TILE_N / 32; ++i) {
      const u32 row = min(tile.first_column + i * 32 + lane, last_row);
      copy_async<16>(target + i * 512 + lane * 16,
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
          copy_async<4>(target + i * 20 + at, source + at);
      } else if (RARELY(source + 20 > end)) {
        copy_last_scales(target + i * 20, source, left);
      } else {
        UNROLL for (int at = 0; at < 20; at += 4)
          copy_async<4>(target + i * 20 + at, source + at, __viaddmin_s32_relu(left, -at, 4));
      }
    }
  }
}

// Bring the start of the tile's rows and of their scales into L2 while the previous kernel ends.
DEVICE void prefetch_weights(const Arguments& args, const Tile& tile) {
  const u32 row = tile.first_column + threadIdx.x, first_block = tile.first_step * (STEP / 32);
  if (threadIdx.x >= TILE_N || row >= args.n) return;
  const u64 start = u64(row) * args.blocks + first_block;
  UNROLL for (u32 line = 0; line < PREFETCH_LINES; ++line) {
    if (first_block + line * 8 < args.blocks) prefetch(args.codes + start * 16 + line * 128);
  }
  prefetch(args.scales + start);
}

DEVICE void copy_stage(const Arguments& args, const Tile& tile, u32 step, const Ring& ring) {
  const u32 full = ring.barrier(FULL);
  constexpr bool ONCE = TILE_M <= 128;  // taller tiles usually have others above and below them
  barrier_expect(full, X_BOXES * args.tile_rows() * 128 + PANELS * CODE_PANEL_BYTES);
  UNROLL for (u32 p = 0; p < PANELS; ++p) {
    const u32 target = ring.codes() + p * CODE_PANEL_BYTES, panel = step * PANELS + p;
    if (SHUFFLED) {
      copy_box_3d<ONCE>(target, args.codes_map, 0, panel * 8, tile.first_column / 16, full);
    } else if (GROUPED) {
      copy_box_3d<ONCE>(target, args.codes_map, panel * 64, tile.first_column, tile.group, full);
    } else {
      copy_box<ONCE>(target, args.codes_map, panel * 64, tile.first_column, full);
    }
  }
  const u32 own_rows = blockIdx.x % MULTICAST * (args.tile_rows() / MULTICAST);
  UNROLL for (u32 box = 0; box < X_BOXES; ++box) {
    multicast_box<MULTICAST>(ring.x() + box * X_BOX_BYTES + own_rows * 128, args.x_map,
                             (step * X_BOXES + box) * 128, tile.first_row + own_rows, full);
  }
}

DEVICE void fill_stage(const Arguments& args, const Tile& tile, u32 step, Ring& ring, u32 lane) {
  if (elect_one_lane()) copy_stage(args, tile, step, ring);
  if (ring.next_chunk(step, tile.first_step))
    copy_scales(args, tile, step / CHUNK_STEPS, ring.scales(), lane);
  if (UNALIGNED_SCALES) barrier_arrive(ring.barrier(FULL));  // for `copy_last_scales`
  barrier_arrive_after_copies(ring.barrier(FULL));
  ring.next_stage();
}

// Fill stages from `step` of `tile` on, and then for the scheduler's other tiles.
DEVICE void produce(const Arguments& args, Scheduler scheduler, Tile tile, u32 step, Ring ring,
                    u32 lane) {
  for (;; step = tile.first_step) {
#pragma unroll 1
    for (; step < tile.end_step; ++step) {
      barrier_wait(ring.barrier(EMPTY), ring.parity ^ 1);
      fill_stage(args, tile, step, ring, lane);
    }
    if (EXCHANGE || !scheduler.next(tile)) break;
  }
  wait_for_copies();
}

// Turn x into bf16 in place, quantizing it if the format is MXFP4. A lane takes a whole block.
DEVICE void convert(Scheduler scheduler, Tile tile, Ring ring, u32 converter, u32 lane) {
  constexpr u32 PIECE_BYTES = 32 * 64;
  const u32 own = lane / 16 * 1024 + lane % 8 * 128 + (lane / 8 % 2 * 4 ^ lane % 8) * 16;
  do {
#pragma unroll 1
    for (u32 step = tile.first_step; step < tile.end_step; ++step, ring.next_stage()) {
      barrier_wait(ring.barrier(FULL), ring.parity);
#pragma unroll 1
      for (u32 piece = converter; piece < X_BYTES / PIECE_BYTES; piece += CONVERTERS) {
        const u32 first = ring.x() + piece * PIECE_BYTES + own;
        alignas(16) u32 x[16];
        UNROLL for (int w = 0; w < 4; ++w)
          reinterpret_cast<uint4*>(x)[w] = load_16(first ^ w * 16);
        UNROLL for (u32& pair : x)
          pair = as_bf16x2<HALF_X>(pair);
        if (ACTIVATIONS == MXFP4) quantize_any(x, block_exponent(peak_of(x)));
        UNROLL for (int w = 0; w < 4; ++w)
          store_16(first ^ w * 16, reinterpret_cast<uint4*>(x)[w]);
      }
      fence_async();
      barrier_arrive(ring.barrier(CONVERTED));
    }
  } while (!EXCHANGE && scheduler.next(tile));
}
