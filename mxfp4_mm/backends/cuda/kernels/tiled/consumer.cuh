// The main loop of `tiled.cu`: decode weights into registers and multiply them by x.
#pragma once
#include "decode.cuh"
#include "ptx/launch.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"
#include "tiled/scheduler.cuh"

template <bool INTEGER>
struct AccumulatorOf {
  using Type = float;
};
template <>
struct AccumulatorOf<true> {
  using Type = int;
};
template <u32 BITS>
using Accumulators = typename AccumulatorOf<Geometry<BITS>::INTEGER>::Type[SLABS][ACC_REGS];

// The FP8 tensor cores keep only about 14 bits of an accumulator, so after every 512 products the
// accumulators are promoted to totals that are added in fp32. On an H100, sums of positive products
// then come out 0.2% low. After every 1,024 they are 0.65% low, and after every 256 the largest
// tile is 13% slower.
//
// The largest tiles have no registers for a second set of fp32 numbers. They keep the top 16 bits
// of each total, and leave the exact remainder, which is under 1% of it, in the accumulator.
struct Totals {
  static constexpr bool PACKED = SLABS * ACC_REGS > 80;
  u32 words[SLABS][PACKED ? ACC_REGS / 2 : ACC_REGS] = {};

  static DEVICE float low(u32 word) { return __uint_as_float(word << 16); }
  static DEVICE float high(u32 word) { return __uint_as_float(word); }

  template <bool LAST>
  DEVICE void promote(float (&acc)[SLABS][ACC_REGS]) {
    UNROLL for (u32 s = 0; s < SLABS; ++s) {
      UNROLL for (u32 i = 0; i < ACC_REGS; i += PACKED ? 2 : 1) {
        float* value = acc[s] + i;
        u32& word = words[s][PACKED ? i / 2 : i];
        if (PACKED) {
          value[0] += low(word), value[1] += high(word);
          if (LAST) continue;
          word = __byte_perm(__float_as_uint(value[0]), __float_as_uint(value[1]), 0x7632);
          value[0] -= low(word), value[1] -= high(word);
        } else {
          value[0] += high(word);
          if (!LAST) word = __float_as_uint(value[0]), value[0] = 0;
        }
      }
    }
  }
};

template <u32 BITS>
struct Consumer {
  using G = Geometry<BITS>;
  using Bytes = ByteFormat<G::INTEGER>;
  static constexpr bool PROMOTES = BITS == 8 && !G::INTEGER;  // see `Totals`
  static constexpr u32 PROMOTE_STEPS = 512 / 128 / G::TEAM_PANELS;

  // From a row's first block in a panel of codes to its others, by exclusive or.
  static constexpr u32 BLOCK_FLIP = SHUFFLED ? 256 + 32 : 16;
  static constexpr u32 SCALE_STRIDE = SHUFFLED ? 64 : 1, SLAB_SCALE_BYTES = 64 * SCALE_PITCH;

  const Arguments& args;
  u32 warp, lane, team;
  u32 first_row;  // of this warp's first slab, within the tile
  // Where this lane's two rows are, within a stage and a chunk. If x has been reordered to match,
  // lane t decodes all of block t of a panel. If not, it decodes byte t of every word.
  static constexpr u32 OWN_BLOCKS = BITS == 8 || REORDERED_X ? 1 : 4;
  u32 codes_at[2][OWN_BLOCKS], scales_at[2], own_bytes;
  OrderedDecoder decoder;

  DEVICE Consumer(const Arguments& args, u32 warp, u32 lane)
      : args(args), warp(warp), lane(lane), team(TEAMS > 1 ? warp / TEAM_WARPS : 0) {
    first_row = warp % TEAM_WARPS / 4 * 64 * SLABS + warp % 4 * 16;
    own_bytes = in_register(lane % 4 * 0x11 + 0x40);
    UNROLL for (int half = 0; half < 2; ++half) {
      const u32 r = weight_row(lane, half);
      const u32 swizzled = SHUFFLED ? r / 8 * 128 + (r % 8 ^ r / 8) * 16 : r * 64 + r / 2 % 4 * 16;
      UNROLL for (u32 i = 0; i < OWN_BLOCKS; ++i) {
        codes_at[half][i] = in_register(team * G::TEAM_PANELS * CODE_PANEL_BYTES + first_row * 64 +
                                        (swizzled ^ (first_block() + i) * BLOCK_FLIP));
      }
    }
    find_scales(0);
  }

  DEVICE u32 first_block() const { return OWN_BLOCKS == 1 ? lane % 4 : 0; }

  // A row of scales keeps its place within a word, which depends on the rows before it in a stack.
  DEVICE void find_scales(u32 rows_before) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const u32 r = weight_row(lane, half), row = first_row + r;
      const u32 skew = RAGGED_K ? (rows_before + row) * args.blocks % 4 : 0;
      const u32 start = SHUFFLED ? row / 32 * 512 + r * 4 + row / 16 % 2 : row * SCALE_PITCH + skew;
      scales_at[half] = in_register(start + first_block() * SCALE_STRIDE);
    }
  }

  DEVICE uint4 load_codes(const Ring<BITS>& ring, u32 p, u32 block, u32 slab, u32 half) const {
    return ld_shared_v4(ring.codes() + codes_at[half][block] + p * CODE_PANEL_BYTES +
                        slab * 64 * 64);
  }

  // `panel` counts from the start of K.
  DEVICE u32 scale_address(const Ring<BITS>& ring, u32 panel, u32 slab, u32 half) const {
    const u32 within = SHUFFLED ? panel / 2 % 2 * 256 + panel % 2 * 2 : panel % 4 * 4;
    return ring.scales() + within + scales_at[half] + slab * SLAB_SCALE_BYTES;
  }

  DEVICE void load_scales(u32 address, u32 panel, ScalePair (&pairs)[2]) const {
    constexpr bool WHOLE_WORD = !SHUFFLED && !RAGGED_K;
    const u32 word = WHOLE_WORD ? ld_shared_u32(address) : 0;
    UNROLL for (u32 i = 0; i < 2; ++i) {
      const u32 first = address + 2 * i * SCALE_STRIDE;
      u32 bytes = WHOLE_WORD ? prmt(word, 0, i ? 0x4342 : 0x4140)
                             : ld_shared_u8(first) + ld_shared_u8(first + SCALE_STRIDE) * 0x10000;
      // Past K the codes are zero, but padding that reads as NaN would still get through.
      if (SHUFFLED && RAGGED_K && panel * 4 + 2 * i >= args.blocks) bytes = 0;
      pairs[i] = ScalePair(bytes);
    }
  }

  // The descriptor of the start of this team's x in the stage.
  DEVICE u64 x_start(const Ring<BITS>& ring) const {
    return wgmma_descriptor((ring.x() & 0x3FFFF) / 16 + team * (G::X_BYTES / TEAMS / 16));
  }

  // Instructions go out in batches of BATCH blocks, and one batch is decoded while the one before
  // it runs. Each begins with `before_batch(number)`, which must wait for the batch before last.
  template <class Before>
  DEVICE void multiply_16(const Ring<BITS>& ring, u32 first_panel, Accumulators<BITS>& acc,
                          Before before_batch) const {
    const u64 x = x_start(ring);
    uint4 codes[BATCH][SLABS][2];
    ScalePair scales[SLABS][2][2];
    UNROLL for (u32 i = 0; i < BATCH * SLABS * 2; ++i) {
      const u32 b = i / 2 / SLABS, s = i / 2 % SLABS, half = i % 2;
      codes[b][s][half] = load_codes(ring, 0, b, s, half);
    }
    UNROLL for (u32 first = 0; first < 4 * G::TEAM_PANELS; first += BATCH) {
      u32 gathered[BATCH][SLABS][2][2], w[BATCH][SLABS][2][4];
      UNROLL for (u32 i = 0; i < BATCH * SLABS * 2; ++i) {
        const u32 b = i / 2 / SLABS, s = i / 2 % SLABS, half = i % 2;
        const u32 panel = first_panel + first / 4, next = first + b + BATCH;
        if ((first + b) % 4 == 0)
          load_scales(scale_address(ring, panel, s, half), panel, scales[s][half]);
        uint4& words = codes[b][s][half];
        gathered[b][s][half][0] = prmt(words.x, words.y, own_bytes);
        gathered[b][s][half][1] = prmt(words.z, words.w, own_bytes);
        if (next < 4 * G::TEAM_PANELS) words = load_codes(ring, next / 4, next % 4, s, half);
      }
      before_batch(first / BATCH);
      UNROLL for (u32 i = 0; i < BATCH * SLABS * 2; ++i) {
        const u32 b = i / 2 / SLABS, s = i / 2 % SLABS, half = i % 2, block = (first + b) % 4;
        UNROLL for (u32 j = 0; j < 2; ++j) {
          decoder.decode(gathered[b][s][half][j], scales[s][half][block / 2], block % 2,
                         w[b][s][half] + 2 * j);
        }
        UNROLL for (u32& pair : w[b][s][half])
          pin(pair);
      }
      wgmma_fence();
      UNROLL for (u32 i = 0; i < BATCH * 2; ++i) {
        const u32 b = i / 2, j = i % 2, block = first + b;
        const u64 at = x + (block / 2 * (X_BOX_BYTES / 16) + block % 2 * 4 + j * 2);
        UNROLL for (u32 s = 0; s < SLABS; ++s)
          wgmma<BITS>(acc[s], w[b][s][0] + 2 * j, w[b][s][1] + 2 * j, at);
      }
      wgmma_commit();
    }
  }

  // The same with the cheaper decoding. Instruction 2 p + j of a panel takes pair p of words 2 j
  // and 2 j + 1 of each of its four blocks. `quantize_a.cu` orders x to match.
  template <class Before>
  DEVICE void multiply_reordered(const Ring<BITS>& ring, u32 first_panel, Accumulators<BITS>& acc,
                                 Before before_batch) const {
    const u64 x = x_start(ring);
    UNROLL for (u32 panel = 0; panel < G::TEAM_PANELS; ++panel) {
      alignas(16) u32 codes[SLABS * 2][4];
      u32 scales[SLABS * 2], top = 0;
      UNROLL for (u32 row = 0; row < SLABS * 2; ++row) {
        scales[row] = ld_shared_u8(scale_address(ring, first_panel + panel, row / 2, row % 2));
        reinterpret_cast<uint4&>(codes[row]) = load_codes(ring, panel, 0, row / 2, row % 2);
        top = max(top, scales[row]);
      }
      const bool has_large_scale = __any_sync(ALL_LANES, top > SplitScale::MOST);
      UNROLL for (u32 first = 0; first < 4; first += BATCH) {
        before_batch((4 * panel + first) / BATCH);
        u32 w[SLABS * 2][BATCH * 4];
        UNROLL for (u32 row = 0; row < SLABS * 2; ++row) {
          UNROLL for (u32 i = 0; i < BATCH * 4; ++i) {
            const u32 unit = first + i / 4;
            u32 pairs[4];
            decode_word<false>(codes[row][unit / 2 * 2 + i % 2], SplitScale::first(scales[row]),
                               pairs);
            w[row][i] = pairs[unit % 2 * 2 + i / 2 % 2];
          }
        }
        if (RARELY(has_large_scale)) {
          // Past K the codes are zero, but padding that reads as NaN would still get through.
          const bool inside = !RAGGED_K || (first_panel + panel) * 4 + lane % 4 < args.blocks;
          UNROLL for (u32 row = 0; row < SLABS * 2; ++row) {
            UNROLL for (u32& pair : w[row])
              pair = mul2(pair, SplitScale::rest(inside ? scales[row] : 0));
          }
        }
        UNROLL for (u32 i = 0; i < SLABS * 2 * BATCH * 4; ++i)
          pin(w[i / (BATCH * 4)][i % (BATCH * 4)]);
        wgmma_fence();
        UNROLL for (u32 i = 0; i < BATCH * 2; ++i) {
          const u32 unit = first + i / 2, number = 2 * (unit % 2 * 2 + i % 2) + unit / 2;
          const u64 at = x + ((panel * 2 + number / 4) * (X_BOX_BYTES / 16) + number % 4 * 2);
          UNROLL for (u32 s = 0; s < SLABS; ++s)
            wgmma<BITS>(acc[s], w[2 * s] + 2 * i, w[2 * s + 1] + 2 * i, at);
        }
        wgmma_commit();
      }
    }
  }

  // Instruction j of a panel takes word j of each of its four blocks. `quantize_8bit.cu` orders x
  // to match.
  template <class Before>
  DEVICE void multiply_8(const Ring<BITS>& ring, u32 first_panel, const int (&bases)[SLABS][2],
                         Accumulators<BITS>& acc, Before before_batch) const {
    const u64 x = x_start(ring);
    UNROLL for (u32 p = 0; p < G::TEAM_PANELS; ++p) {
      alignas(16) u32 codes[SLABS][2][4];
      uint2 tables[SLABS][2];
      UNROLL for (u32 i = 0; i < SLABS * 2; ++i) {
        const u32 s = i / 2, half = i % 2;
        tables[s][half] = Bytes::table(ld_shared_u8(scale_address(ring, first_panel + p, s, half)),
                                       bases[s][half]);
        reinterpret_cast<uint4&>(codes[s][half]) = load_codes(ring, p, 0, s, half);
      }
      UNROLL for (u32 first = 0; first < 4; first += BATCH) {
        before_batch((4 * p + first) / BATCH);
        u32 w[BATCH][SLABS][2][2];
        UNROLL for (u32 i = 0; i < BATCH * SLABS * 2; ++i) {
          const u32 j = i / 2 / SLABS, s = i / 2 % SLABS, half = i % 2;
          Bytes::decode(codes[s][half][first + j], tables[s][half], w[j][s][half]);
          UNROLL for (u32& quad : w[j][s][half])
            pin(quad);
        }
        wgmma_fence();
        UNROLL for (u32 i = 0; i < BATCH * SLABS; ++i) {
          const u32 j = i / SLABS, s = i % SLABS;
          wgmma<BITS>(acc[s], w[j][s][0], w[j][s][1],
                      x + (p * (X_BOX_BYTES / 16) + (first + j) * 2));
        }
        wgmma_commit();
      }
    }
  }

  // Every lane arrives, which lets compute-sanitizer see that its reads are over. With multicast, a
  // stage is refilled by both blocks, so the other must hear of it too.
  DEVICE void release(u32 empty, bool wanted = true) const {
    if (wanted) mbarrier_arrive(empty);
    if (MULTICAST > 1 && elect_one_sync() & wanted)
      mbarrier_arrive_cluster(mapa(blockIdx.x % 2 ^ 1, empty));
  }

  // Add steps `first` to `end` of the tile to `acc`. The last batch of a step runs on into the
  // next step, which releases its stage.
  DEVICE void multiply_steps(const Tile& tile, u32 first, u32 end, Ring<BITS>& ring,
                             const int (&bases)[SLABS][2], Accumulators<BITS>& acc) const {
    UNROLL for (u32 i = 0; i < SLABS * ACC_REGS; ++i)
      pin(acc[i / ACC_REGS][i % ACC_REGS]);
    u32 unreleased = 0, step = first;
#pragma unroll 1
    do {
      ring.next_chunk(step, tile.first_step);
      mbarrier_wait(ring.barrier(G::FULL), ring.parity);
      if (CONVERTERS) mbarrier_wait(ring.barrier(G::CONVERTED), ring.parity);
      const auto before_batch = [&](u32 number) {
        wgmma_wait<1>();
        if (number == 1) release(unreleased, step != first);
      };
      const u32 first_panel = step * G::PANELS + team * G::TEAM_PANELS;
      if constexpr (BITS == 16 && REORDERED_X) {
        multiply_reordered(ring, first_panel, acc, before_batch);
      } else if constexpr (BITS == 16) {
        multiply_16(ring, first_panel, acc, before_batch);
      } else {
        multiply_8(ring, first_panel, bases, acc, before_batch);
      }
      unreleased = ring.barrier(G::EMPTY);
      ring.next_stage();
    } while (++step < end);
    wgmma_wait<0>();
    UNROLL for (u32 i = 0; i < SLABS * ACC_REGS; ++i)
      pin(acc[i / ACC_REGS][i % ACC_REGS]);
    release(unreleased);
  }

  // Set `acc` to this warp's part of the tile.
  DEVICE void multiply(const Tile& tile, Ring<BITS>& ring, const int (&bases)[SLABS][2],
                       Accumulators<BITS>& acc) const {
    UNROLL for (u32 i = 0; i < SLABS * ACC_REGS; ++i)
      acc[i / ACC_REGS][i % ACC_REGS] = 0;
    if (tile.first_step == tile.end_step) return;
    if constexpr (PROMOTES) {
      Totals totals;
      // Warpgroups promote at different steps, so that the tensor cores always have work.
      u32 first = tile.first_step, end = first + PROMOTE_STEPS - warp / 4 % 2 * (PROMOTE_STEPS / 2);
#pragma unroll 1
      for (;; first = end, end += PROMOTE_STEPS) {
        multiply_steps(tile, first, min(end, tile.end_step), ring, bases, acc);
        if (end >= tile.end_step) break;
        totals.promote<false>(acc);
      }
      totals.promote<true>(acc);
    } else {
      multiply_steps(tile, tile.first_step, tile.end_step, ring, bases, acc);
    }
  }
};
