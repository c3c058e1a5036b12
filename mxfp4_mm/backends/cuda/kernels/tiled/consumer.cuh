// The main loop of `tiled.cu`: decode weights into registers and multiply them by x.
#pragma once
#include "decode.cuh"
#include "ptx/launch.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"
#include "tiled/scheduler.cuh"

template <u32 COUNT>
struct Rows {};
using Accumulators = float[SLABS][ACC_REGS];

// Whether a tile can multiply just so many rows.
DEVICE constexpr bool is_height(u32 rows) {
  return rows >= LEAST_M && (TILE_M - rows) % HEIGHT_STEP == 0;
}

// With e4m3 or fp16 operands, the main loop holds only the blocks of weights whose scale bytes are
// from a base to SPAN above it. It takes the others, the outliers, for zeros, and the warp notes
// their panels in shared memory. Bit i of the note stands for the panels i, i + 32 and so on.
constexpr bool IS_FP16 = ACTIVATIONS == FP16, HAS_OUTLIERS = BITS == 8 || IS_FP16;
constexpr u32 FP16_BASE = REORDERED_X ? Fp16Decoder::BASE : OrderedFp16::BASE;
constexpr u32 SPAN = !IS_FP16 ? E4m3::SPAN : REORDERED_X ? Fp16Decoder::SPAN : OrderedFp16::SPAN;
constexpr float FP16_GAIN = REORDERED_X ? Fp16Decoder::GAIN : OrderedFp16::GAIN;

// Whether codes under this scale byte are anything but zeros.
DEVICE bool holds_values(u32 codes, u32 scale) {
  return codes & 0x77777777 || scale == 255;
}

// The FP8 tensor cores keep only about 14 bits of an accumulator, so after every 512 products the
// accumulators are promoted to totals that are added in fp32. On an H100, sums of positive products
// then come out 0.2% low. After every 1,024 they are 0.65% low, and after every 256 the largest
// tile is 13% slower.
//
// The largest tiles have no registers for a second set of fp32 numbers. They keep the top 16 bits
// of each total, and leave the exact remainder, which is under 1% of it, in the accumulator. A
// word's low half sways how its high half is rounded, so the two belong to the same row of x.
struct Totals {
  static constexpr bool PACKED = SLABS * ACC_REGS > 80;
  u32 words[SLABS][PACKED ? ACC_REGS / 2 : ACC_REGS] = {};

  static DEVICE float low(u32 word) { return __uint_as_float(word << 16); }
  static DEVICE float high(u32 word) { return __uint_as_float(word); }

  template <bool LAST>
  DEVICE void promote(float (&acc)[SLABS][ACC_REGS]) {
    UNROLL for (u32 s = 0; s < SLABS; ++s) {
      UNROLL for (u32 w = 0; w < (PACKED ? ACC_REGS / 2 : ACC_REGS); ++w) {
        float* value = acc[s] + (PACKED ? w / 2 * 4 + w % 2 : w);
        u32& word = words[s][w];
        if (PACKED) {
          value[0] += low(word), value[2] += high(word);
          if (LAST) continue;
          word = __byte_perm(__float_as_uint(value[0]), __float_as_uint(value[2]), 0x7632);
          value[0] -= low(word), value[2] -= high(word);
        } else {
          value[0] += high(word);
          if (!LAST) word = __float_as_uint(value[0]), value[0] = 0;
        }
      }
    }
  }
};

struct Consumer : Seat {
  using Scales = ScalePair<IS_FP16>;
  static constexpr u32 PROMOTE_STEPS = 512 / 128 / TEAM_PANELS;

  // From a row's first block in a panel of codes to its others, by exclusive or.
  static constexpr u32 BLOCK_FLIP = SHUFFLED ? 256 + 32 : 16;
  static constexpr u32 SCALE_STRIDE = SHUFFLED ? 64 : 1, SLAB_SCALE_BYTES = 64 * SCALE_PITCH;

  const Arguments& args;
  // Where this lane's two rows are, within a stage and a chunk. If x has been reordered to match,
  // lane t decodes all of block t of a panel. If not, it decodes byte t of every word.
  static constexpr u32 OWN_BLOCKS = BITS == 8 || REORDERED_X ? 1 : 4;
  u32 codes_at[2][OWN_BLOCKS], scales_at[2], own_bytes;
#if BITS == 8
  E4m3 decoder = Totals::PACKED ? E4m3{~0u, 2} : E4m3{in_register(~0u), in_register(2)};
#else
  OrderedDecoder<IS_FP16> decoder;
#endif
  u32 rows;  // from the current tile's first to the end of its group

  DEVICE Consumer(const Arguments& args, u32 warp, u32 lane) : Seat(warp, lane), args(args) {
    own_bytes = in_register(lane % 4 * 0x11 + 0x40);
    UNROLL for (int half = 0; half < 2; ++half) {
      const u32 r = weight_row(lane, half);
      const u32 swizzled = SHUFFLED ? r / 8 * 128 + (r % 8 ^ r / 8) * 16 : r * 64 + r / 2 % 4 * 16;
      UNROLL for (u32 i = 0; i < OWN_BLOCKS; ++i) {
        codes_at[half][i] = in_register(team * TEAM_PANELS * CODE_PANEL_BYTES + first_row * 64 +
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
      const u32 skew =
          UNALIGNED_SCALES ? (rows_before + stored_row(row, args.n)) * args.blocks % 4 : 0;
      const u32 start = SHUFFLED ? row / 32 * 512 + r * 4 + row / 16 % 2 : row * SCALE_PITCH + skew;
      scales_at[half] = in_register(start + first_block() * SCALE_STRIDE);
    }
  }

  DEVICE uint4 load_codes(const Ring& ring, u32 p, u32 block, u32 slab, u32 half) const {
    return ld_shared_v4(ring.codes() + codes_at[half][block] + p * CODE_PANEL_BYTES +
                        slab * 64 * 64);
  }

  // `panel` counts from the start of K.
  DEVICE u32 scale_address(const Ring& ring, u32 panel, u32 slab, u32 half) const {
    const u32 within = SHUFFLED ? panel / 2 % 2 * 256 + panel % 2 * 2 : panel % 4 * 4;
    return ring.scales() + within + scales_at[half] + slab * SLAB_SCALE_BYTES;
  }

  DEVICE void load_scales(u32 address, u32 panel, Scales (&pairs)[2]) const {
    constexpr bool WHOLE_WORD = !SHUFFLED && !UNALIGNED_SCALES;
    const u32 word = WHOLE_WORD ? ld_shared_u32(address) : 0;
    UNROLL for (u32 i = 0; i < 2; ++i) {
      const u32 first = address + 2 * i * SCALE_STRIDE;
      u32 bytes = WHOLE_WORD ? prmt(word, 0, i ? 0x4342 : 0x4140)
                             : ld_shared_u8(first) + ld_shared_u8(first + SCALE_STRIDE) * 0x10000;
      // Past K the codes are zero, but padding that reads as NaN would still get through.
      if (SHUFFLED && RAGGED_K && panel * 4 + 2 * i >= args.blocks) bytes = 0;
      pairs[i] = Scales(bytes);
    }
  }

  DEVICE u32 note_address(const Ring& ring) const { return ring.base + NOTES + 4 * warp; }

  DEVICE void note_outlier(const Ring& ring, uint4 codes, u32 scale, u32 panel) const {
    if (holds_values(codes.x | codes.y | codes.z | codes.w, scale))
      red_shared_or(note_address(ring), 1 << panel % 32);
  }

  // `p` counts the team's panels in the stage, and `panel` counts from the start of K.
  DEVICE void drop_fp16_outliers(const Ring& ring, u32 p, u32 panel,
                                 Scales (&scales)[SLABS][2][2]) const {
    constexpr u32 BASE = OrderedFp16::BASE;
    u32 signs = 0;
    UNROLL for (u32 i = 0; i < SLABS * 4; ++i) {
      const u32 bytes = scales[i / 4][i / 2 % 2][i % 2].bytes;
      signs |= bytes - BASE * BOTH | (BASE + SPAN) * BOTH - bytes;
    }
    if (!RARELY(__any_sync(ALL_LANES, signs & 0x8000 * BOTH))) return;
    UNROLL for (u32 i = 0; i < SLABS * 4; ++i) {
      Scales& pair = scales[i / 4][i / 2 % 2][i % 2];
      u32 bytes[2] = {pair.bytes & 0xFFFF, pair.bytes >> 16};
      UNROLL for (u32 j = 0; j < 2; ++j) {
        const uint4 codes = load_codes(ring, p, i % 2 * 2 + j, i / 4, i / 2 % 2);
        if (bytes[j] - BASE > SPAN) note_outlier(ring, codes, bytes[j], panel), bytes[j] = BASE - 1;
      }
      pair = Scales(bytes[0] | bytes[1] << 16);
    }
  }

  // Add the product of each slab's `weights(slab, half)` and 32 bytes of each row of this team's x.
  // Those begin at the 16-byte `word` of the `box`.
  template <u32 ROWS, class Weights>
  DEVICE void multiply_slabs(Rows<ROWS>, const Ring& ring, u32 box, u32 word, Accumulators& acc,
                             Weights weights) const {
#if IS_HOPPER
    const u64 x = wgmma_descriptor((ring.x() & 0x3FFFF) / 16 + team * (X_BYTES / TEAMS / 16));
    UNROLL for (u32 s = 0; s < SLABS; ++s)
      wgmma<BITS, IS_FP16, ROWS>(acc[s], weights(s, 0), weights(s, 1),
                                 x + (box * (X_BOX_BYTES / 16) + word));
#else
    const u32 own = (lane % 8 + lane / 16 * 8) * 128 + (lane / 8 % 2 ^ lane % 8 ^ word) * 16;
    UNROLL for (u32 row = 0; row < ROWS; row += 16) {
      u32 x[4];
      ldmatrix_x4(x, ring.x() + team * (X_BYTES / TEAMS) + own + (box * X_BOX_BYTES + row * 128));
      UNROLL for (u32 i = 0; i < 2 * SLABS; ++i) {
        const u32 *upper = weights(i / 2, 0), *lower = weights(i / 2, 1), *pairs = x + i % 2 * 2;
        mma_m16n8k16<IS_FP16>(acc[i / 2] + row / 2 + i % 2 * 4, upper[0], lower[0], upper[1],
                              lower[1], pairs[0], pairs[1]);
      }
    }
#endif
  }

  // Issue a batch of instructions, which `body(height)` lists, at the least height that will do.
  // With a copy of the whole loop for each height, the assembler would run out of registers.
  template <u32 HEIGHT = TILE_M, class Body>
  DEVICE void issue(Body body) const {
    if constexpr (HEIGHT > LEAST_M) {
      if (rows <= HEIGHT - HEIGHT_STEP) return issue<HEIGHT - HEIGHT_STEP>(body);
    }
    wgmma_fence(), body(Rows<HEIGHT>{}), wgmma_commit();
  }

  // Instructions go out in batches of BATCH blocks, and one batch is decoded while the one before
  // it runs. Each begins with `before_batch(number)`, which must wait for the batch before last.
  template <class Before>
  DEVICE void multiply_16(const Ring& ring, u32 first_panel, Accumulators& acc,
                          Before before_batch) const {
    uint4 codes[BATCH][SLABS][2];
    Scales scales[SLABS][2][2];
    UNROLL for (u32 i = 0; i < BATCH * SLABS * 2; ++i) {
      const u32 b = i / 2 / SLABS, s = i / 2 % SLABS, half = i % 2;
      codes[b][s][half] = load_codes(ring, 0, b, s, half);
    }
    UNROLL for (u32 first = 0; first < 4 * TEAM_PANELS; first += BATCH) {
      u32 gathered[BATCH][SLABS][2][2], w[BATCH][SLABS][2][4];
      UNROLL for (u32 i = 0; i < BATCH * SLABS * 2; ++i) {
        const u32 b = i / 2 / SLABS, s = i / 2 % SLABS, half = i % 2;
        const u32 panel = first_panel + first / 4, next = first + b + BATCH;
        if ((first + b) % 4 == 0)
          load_scales(scale_address(ring, panel, s, half), panel, scales[s][half]);
        uint4& words = codes[b][s][half];
        gathered[b][s][half][0] = prmt(words.x, words.y, own_bytes);
        gathered[b][s][half][1] = prmt(words.z, words.w, own_bytes);
        if (next < 4 * TEAM_PANELS) words = load_codes(ring, next / 4, next % 4, s, half);
      }
      if (IS_FP16 && first % 4 == 0)
        drop_fp16_outliers(ring, first / 4, first_panel + first / 4, scales);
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
      issue([&](auto height) {
        UNROLL for (u32 i = 0; i < BATCH * 2; ++i) {
          const u32 b = i / 2, j = i % 2, block = first + b;
          multiply_slabs(height, ring, block / 2, block % 2 * 4 + j * 2, acc,
                         [&](u32 s, u32 half) { return w[b][s][half] + 2 * j; });
        }
      });
    }
  }

  // The same with the cheaper decoding. Instruction 2 p + j of a panel takes pair p of words 2 j
  // and 2 j + 1 of each of its four blocks. `quantize_a.cu` orders x to match.
  template <class Before>
  DEVICE void multiply_reordered(const Ring& ring, u32 first_panel, Accumulators& acc,
                                 Before before_batch) const {
    UNROLL for (u32 panel = 0; panel < TEAM_PANELS; ++panel) {
      alignas(16) u32 codes[SLABS * 2][4];
      u32 scales[SLABS * 2], top = 0;
      UNROLL for (u32 row = 0; row < SLABS * 2; ++row) {
        scales[row] = ld_shared_u8(scale_address(ring, first_panel + panel, row / 2, row % 2));
        reinterpret_cast<uint4&>(codes[row]) = load_codes(ring, panel, 0, row / 2, row % 2);
        top = max(top, scales[row] - (IS_FP16 ? FP16_BASE : 0));
      }
      const bool is_rare = __any_sync(ALL_LANES, top > (IS_FP16 ? SPAN : SplitScale::MOST));
      if (IS_FP16 && RARELY(is_rare)) {
        UNROLL for (u32 row = 0; row < SLABS * 2; ++row) {
          if (scales[row] - FP16_BASE <= SPAN) continue;
          note_outlier(ring, reinterpret_cast<uint4&>(codes[row]), scales[row],
                       first_panel + panel);
          scales[row] = Fp16Decoder::ZERO;
        }
      }
      UNROLL for (u32 first = 0; first < 4; first += BATCH) {
        before_batch((4 * panel + first) / BATCH);
        u32 w[SLABS * 2][BATCH * 4];
        UNROLL for (u32 row = 0; row < SLABS * 2; ++row) {
          UNROLL for (u32 i = 0; i < BATCH * 4; ++i) {
            const u32 unit = first + i / 4, word = codes[row][unit / 2 * 2 + i % 2];
            u32 pairs[4];
            if (IS_FP16) Fp16Decoder::decode(word, scales[row], pairs);
            if (!IS_FP16) decode_word<false>(word, SplitScale::first(scales[row]), pairs);
            w[row][i] = pairs[unit % 2 * 2 + i / 2 % 2];
          }
        }
        if (!IS_FP16 && RARELY(is_rare)) {
          // Past K the codes are zero, but padding that reads as NaN would still get through.
          const bool inside = !RAGGED_K || (first_panel + panel) * 4 + lane % 4 < args.blocks;
          UNROLL for (u32 row = 0; row < SLABS * 2; ++row) {
            UNROLL for (u32& pair : w[row])
              pair = mul2(pair, SplitScale::rest(inside ? scales[row] : 0));
          }
        }
        UNROLL for (u32 i = 0; i < SLABS * 2 * BATCH * 4; ++i)
          pin(w[i / (BATCH * 4)][i % (BATCH * 4)]);
        issue([&](auto height) {
          UNROLL for (u32 i = 0; i < BATCH * 2; ++i) {
            const u32 unit = first + i / 2, number = 2 * (unit % 2 * 2 + i % 2) + unit / 2;
            multiply_slabs(height, ring, panel * 2 + number / 4, number % 4 * 2, acc,
                           [&](u32 s, u32 half) { return w[2 * s + half] + 2 * i; });
          }
        });
      }
    }
  }

  // Instruction j of a panel takes word j of each of its four blocks. `quantize_a.cu` orders x to
  // match.
  template <class Before>
  DEVICE void multiply_8(const Ring& ring, u32 first_panel, const int (&bases)[SLABS][2],
                         Accumulators& acc, Before before_batch) const {
    UNROLL for (u32 p = 0; p < TEAM_PANELS; ++p) {
      alignas(16) u32 codes[SLABS][2][4];
      uint4 tables[SLABS][2];
      u32 shifts[SLABS][2], largest = 0;
      UNROLL for (u32 i = 0; i < SLABS * 2; ++i) {
        const u32 s = i / 2, half = i % 2;
        shifts[s][half] =
            ld_shared_u8(scale_address(ring, first_panel + p, s, half)) - bases[s][half];
        largest = max(largest, shifts[s][half]), tables[s][half] = E4m3::tables(shifts[s][half]);
        reinterpret_cast<uint4&>(codes[s][half]) = load_codes(ring, p, 0, s, half);
      }
      if (RARELY(__any_sync(ALL_LANES, largest > SPAN))) {
        UNROLL for (u32 i = 0; i < SLABS * 2; ++i) {
          const u32 s = i / 2, half = i % 2, scale = shifts[s][half] + bases[s][half];
          if (shifts[s][half] <= SPAN) continue;
          note_outlier(ring, reinterpret_cast<uint4&>(codes[s][half]), scale, first_panel + p);
          tables[s][half] = {};
        }
      }
      UNROLL for (u32 first = 0; first < 4; first += BATCH) {
        before_batch((4 * p + first) / BATCH);
        u32 w[BATCH][SLABS][2][2];
        UNROLL for (u32 i = 0; i < BATCH * SLABS * 2; ++i) {
          const u32 j = i / 2 / SLABS, s = i / 2 % SLABS, half = i % 2;
          decoder.decode(codes[s][half][first + j], tables[s][half], w[j][s][half]);
          UNROLL for (u32& quad : w[j][s][half])
            pin(quad);
        }
        issue([&](auto height) {
          UNROLL for (u32 j = 0; j < BATCH; ++j) {
            multiply_slabs(height, ring, p, (first + j) * 2, acc,
                           [&](u32 s, u32 half) { return w[j][s][half]; });
          }
        });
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

  // Add steps `first` to `end` of the tile to `acc`. With wgmma, the last batch of a step runs on
  // into the next step, which releases its stage.
  DEVICE void multiply_steps(const Tile& tile, u32 first, u32 end, Ring& ring,
                             const int (&bases)[SLABS][2], Accumulators& acc) const {
    UNROLL for (u32 i = 0; i < SLABS * ACC_REGS; ++i)
      pin(acc[i / ACC_REGS][i % ACC_REGS]);
    u32 unreleased = 0, step = first;
#pragma unroll 1
    do {
      ring.next_chunk(step, tile.first_step);
      mbarrier_wait(ring.barrier(FULL), ring.parity);
      if (CONVERTERS) mbarrier_wait(ring.barrier(CONVERTED), ring.parity);
      if (IS_HOPPER && GATHERS_X) fence_proxy_async_shared();  // since threads have copied x
      const auto before_batch = [&](u32 number) {
        wgmma_wait<1>();
        if (IS_HOPPER && number == 1) release(unreleased, step != first);
      };
      const u32 first_panel = step * PANELS + team * TEAM_PANELS;
      if constexpr (BITS == 16 && REORDERED_X) {
        multiply_reordered(ring, first_panel, acc, before_batch);
      } else if constexpr (BITS == 16) {
        multiply_16(ring, first_panel, acc, before_batch);
      } else {
        multiply_8(ring, first_panel, bases, acc, before_batch);
      }
      unreleased = ring.barrier(EMPTY);
      if (!IS_HOPPER) release(unreleased);
      ring.next_stage();
    } while (++step < end);
    wgmma_wait<0>();
    UNROLL for (u32 i = 0; i < SLABS * ACC_REGS; ++i)
      pin(acc[i / ACC_REGS][i % ACC_REGS]);
    if (IS_HOPPER) release(unreleased);
  }

  // Set `acc` to this warp's part of the tile.
  DEVICE void multiply(const Tile& tile, Ring& ring, const int (&bases)[SLABS][2],
                       Accumulators& acc) const {
    UNROLL for (u32 i = 0; i < SLABS * ACC_REGS; ++i)
      acc[i / ACC_REGS][i % ACC_REGS] = 0;
    if (tile.first_step == tile.end_step) return;
    if constexpr (BITS == 8) {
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
