// The 8-bit quantizer, which is the first kernel of the 8-bit path. Some blocks each scan the range
// of the scales in SCAN_ROWS weight rows. The others each quantize a row of x.
//
// A row that 8 bits and one power of two cannot hold exactly needs the fallback. If any does, the
// next kernel computes the whole product with 16 bits instead.
//
// Parameters, which are macros set by quantize.py:
//
//   K            The length of a row of x, a multiple of 32.
//   ACTIVATIONS  FP8, which is written as e4m3, or MXFP4, which is written as int8.
//   HALF_X       Whether x is fp16, or else bf16.
//   SHUFFLED     Whether the weight has the task's shuffled layout, or the standard one.
//   GROUPED      Whether the weight is a stack, with a group of rows of x for each matrix.
//   SCAN_ROWS    Weight rows for each block of the scale range scan, a multiple of 32.
//   THREADS      Threads of a block.
#include "decode.cuh"
#include "groups.cuh"
#include "ptx/launch.cuh"
#include "rows.cuh"

struct Arguments {
  const uint4 *x, *codes;
  const u8* scales;
  uint2* quantized;  // M rows, each with room for K values of bf16 in whole lines of 128 bytes
  u16* row_factors;  // [M]: the bf16 power of two that multiplies each row of `quantized`
  u8* bases;         // [E, N]: the base scale byte of each weight row, as `ByteFormat` takes it
  // Sixteen zeros for `requantize` to count in, a flag for each block of this grid that says
  // whether it needs the fallback, and zeros up to a multiple of 16.
  u8* range_scan;
  u32 m, n;
  Stack stack;
};

constexpr bool INTEGER = ACTIVATIONS == MXFP4;
constexpr u32 SPAN = ByteFormat<INTEGER>::SPAN, BLOCKS = K / 32;
// In words of eight values. Zeros follow a row up to the end of the longest step, or of its room.
constexpr u32 PITCH = ceil_div(K, 64) * 16;
constexpr u32 PADDED_WORDS = ceil_div(K, 512) * 64 < PITCH ? ceil_div(K, 512) * 64 : PITCH;
// Exponent fields stay within these, so that an accumulator times the two factors fits fp32.
constexpr u32 LOWEST = 127 - 48, HIGHEST = 127 + 40;

// ---- Weights: the scale range scan ----

constexpr u32 SCALE_TILES = ceil_div(BLOCKS, 8);

// docs/format.md describes the shuffled layouts.
DEVICE u32 scale_at(const Arguments& args, u64 row, u32 block) {
  if (!SHUFFLED) return args.scales[row * BLOCKS + block];
  return args.scales[(row / 32 * SCALE_TILES + block / 8) * 256 + block % 4 * 64 + row % 16 * 4 +
                     block / 4 % 2 * 2 + row / 16 % 2];
}

DEVICE bool is_zero_block(const Arguments& args, u64 row, u32 block) {
  const uint4 word =
      args.codes[SHUFFLED ? (row / 16 * BLOCKS + block) * 16 + row % 16 : row * BLOCKS + block];
  return ((word.x | word.y | word.z | word.w) & 0x77777777) == 0;
}

// The extremes of scale bytes, kept apart for the even and the odd bytes of each word.
struct Extremes {
  u32 low = 0xFF * BOTH, high = 0;

  DEVICE void add(u32 two_bytes) {
    const u32 halves = __byte_perm(two_bytes, 0, 0x4140);
    low = __vminu2(low, halves), high = __vmaxu2(high, halves);
  }
};

// Store a row's base, and say if it needs the fallback. Eight neighbouring threads share a row.
DEVICE bool settle_row(const Arguments& args, u32 row, u32 low, u32 high) {
  const u32 base = max(high, LOWEST + SPAN) - SPAN;
  if (row >= args.n) return false;
  if (threadIdx.x % 8 == 0) args.bases[row] = base;
  bool fallback = high > HIGHEST;
  // A block of zeros usually has scale byte 0, and is exact whatever the base.
  if (RARELY(low < base)) {
#pragma unroll 1
    for (u32 block = threadIdx.x % 8; block < BLOCKS && !fallback; block += 8)
      fallback = scale_at(args, row, block) < base && !is_zero_block(args, row, block);
  }
  return fallback;
}

DEVICE bool scan_shuffled(const Arguments& args, u32 first_row) {
  static_assert(!SHUFFLED || SCAN_ROWS == 32);
  __shared__ u32 lows[32], highs[32];
  const u32 i = threadIdx.x;
  if (i < 32) lows[i] = 255, highs[i] = 0;
  Extremes extremes;
  const u32* words = reinterpret_cast<const u32*>(args.scales) + u64(first_row) * SCALE_TILES * 2;
#pragma unroll 8
  for (u32 tile = i / 64; tile < SCALE_TILES; tile += THREADS / 64) {
    const u32 word = words[tile * 64 + i % 64], block = tile * 8 + i / 16 % 4;
    if (BLOCKS % 8 == 0 || block < BLOCKS) extremes.add(word);
    if (BLOCKS % 8 == 0 || block + 4 < BLOCKS) extremes.add(word >> 16);
  }
  __syncthreads();
  UNROLL for (u32 half = 0; half < 2; ++half) {
    atomicMin(lows + i % 16 + 16 * half, extremes.low >> 16 * half & 0xFF);
    atomicMax(highs + i % 16 + 16 * half, extremes.high >> 16 * half & 0xFF);
  }
  __syncthreads();
  return settle_row(args, first_row + i / 8, lows[i / 8], highs[i / 8]);
}

// Add piece `at` of a row of scales. Pieces are as wide as the rows' alignment allows.
constexpr u32 PIECE = BLOCKS % 16 == 0 ? 16 : BLOCKS % 2 == 0 ? 2 : 1, PIECES = BLOCKS / PIECE;

DEVICE void add_piece(Extremes& extremes, const u8* row, u32 at) {
  if (PIECE == 1) return extremes.add(row[at] * 0x101);
  if (PIECE == 2) return extremes.add(reinterpret_cast<const u16*>(row)[at]);
  const uint4 word = reinterpret_cast<const uint4*>(row)[at];
  const u32 quads[4] = {word.x, word.y, word.z, word.w};
  UNROLL for (u32 quad : quads)
    extremes.add(quad), extremes.add(quad >> 16);
}

DEVICE bool scan_standard(const Arguments& args, u32 first_row) {
  constexpr u32 SETS = SCAN_ROWS / 32;
  const u32 row = first_row + threadIdx.x / 8;
  Extremes extremes[SETS];
#pragma unroll(PIECE == 16 ? ceil_div(4, SETS) : 8 / SETS)
  for (u32 first = 0; first < PIECES; first += 8) {
    UNROLL for (u32 set = 0; set < SETS; ++set) {
      const u8* const scales = args.scales + u64(min(row + 32 * set, args.n - 1)) * BLOCKS;
      add_piece(extremes[set], scales, min(first + threadIdx.x % 8, PIECES - 1));
    }
  }
  bool fallback = false;
  UNROLL for (u32 set = 0; set < SETS; ++set) {
    // The lowest is complemented, so that one maximum finds both.
    const u32 low = extremes[set].low ^ 0xFF * BOTH, high = extremes[set].high;
    u32 both = __vmaxu2(__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632));
    UNROLL for (u32 distance = 1; distance < 8; distance *= 2)
      both = __vmaxu2(both, __shfl_xor_sync(ALL_LANES, both, distance));
    fallback |= settle_row(args, row + 32 * set, ~both & 0xFF, both >> 16);
  }
  return fallback;
}

// The same for one weight of a stack. A weight that has no rows of x is not read.
DEVICE bool scan_stack(Arguments args, u32 group, u32 first_row) {
  const int end = min(args.stack.ends[group], int(args.m));
  if (end <= int(end_of_groups(args.stack, group, args.m))) return false;
  const u64 rows_before = u64(group) * args.n;
  args.codes += rows_before * BLOCKS, args.scales += rows_before * BLOCKS,
      args.bases += rows_before;
  return scan_standard(args, first_row);
}

DEVICE bool scan_scale_range(const Arguments& args, u32 index) {
  const u32 of_each = ceil_div(args.n, SCAN_ROWS);
  if (GROUPED) return scan_stack(args, index / of_each, index % of_each * SCAN_ROWS);
  return SHUFFLED ? scan_shuffled(args, index * 32) : scan_standard(args, index * SCAN_ROWS);
}

// ---- Activations ----

// Store word j of a panel's block t where wgmma number j takes it from lane t: one half at byte
// 32 j + 4 t, and the other 16 bytes later. Two lanes trade halves, so each stores 8 bytes.
DEVICE void store_word(uint2* row, u32 at, u32 first, u32 second) {
  const u32 j = at % 4, t = at / 4 % 4;
  const u32 traded = __shfl_xor_sync(ALL_LANES, t % 2 ? first : second, 4);
  if (at < PADDED_WORDS)
    row[at / 16 * 16 + j * 4 + t % 2 * 2 + t / 2] =
        t % 2 ? uint2{traded, second} : uint2{first, traded};
}

// Four MXFP4 values times `inverse`, as int8. Adding 1.5 * 2^23 leaves an integer in the low bits.
DEVICE u32 to_int8x4(const u32* pairs, float inverse) {
  u32 halves[2];
  UNROLL for (int i = 0; i < 2; ++i) {
    const float2 values = to_floats<false>(pairs[i]);
    halves[i] = __byte_perm(__float_as_uint(fmaf(values.x, inverse, 0x1.8p23f)),
                            __float_as_uint(fmaf(values.y, inverse, 0x1.8p23f)), 0x40);
  }
  return __byte_perm(halves[0], halves[1], 0x5410);
}

DEVICE bool quantize_row(const Arguments& args, u32 index) {
  Row row = {args.x + u64(index) * ROW_WORDS};
  uint2* const target = args.quantized + u64(index) * PITCH;
  const float peak = row.find_peak();
  u32 factor;  // its bits
  bool fallback;
  if (INTEGER) {
    const u32 top = max(block_exponent(to_bf16x2(peak, peak)) >> 23, LOWEST + SPAN + 2);
    factor = (int(top - 2 - SPAN) + ByteFormat<true>::EXPONENT) << 23;
    fallback = top > HIGHEST;
    const float inverse = __uint_as_float(0x7F000000 - factor);
    row.for_each_word([&](u32 at, uint4 word) {
      u32 x[4] = {word.x, word.y, word.z, word.w};
      UNROLL for (u32& pair : x)
        pair = as_bf16x2<HALF_X>(pair);
      const u32 exponent = shared_block_exponent(x);
      quantize_values<false>(x, exponent);
      fallback |= (exponent >> 23) + SPAN < top && (x[0] | x[1] | x[2] | x[3]) & 0x7FFF * BOTH;
      store_word(target, at, to_int8x4(x, inverse), to_int8x4(x + 2, inverse));
    });
  } else {
    const float power = fp8_factor(peak);
    factor = __float_as_uint(power);
    fallback = peak != 0 && (factor >> 23 < LOWEST || factor >> 23 > HIGHEST);
    // A row of no group gives zeros, whatever it holds.
    if (GROUPED && RARELY(fallback) &&
        index >= end_of_groups(args.stack, args.stack.groups, args.m))
      fallback = false, factor = 0;
    const auto quad = [&](u32 low, u32 high) {
      return to_e4m3x2<HALF_X>(low, power) | u32(to_e4m3x2<HALF_X>(high, power)) << 16;
    };
    row.for_each_word([&](u32 at, uint4 word) {
      store_word(target, at, quad(word.x, word.y), quad(word.z, word.w));
    });
  }
  if (threadIdx.x == 0) args.row_factors[index] = factor >> 16;
  return fallback;
}

extern "C" __global__ void __launch_bounds__(THREADS) mxfp4_quantize_8bit(const Arguments args) {
  griddepcontrol_launch_dependents();
  const u32 index = blockIdx.x, scan_blocks = gridDim.x - args.m;
  griddepcontrol_wait();
  const bool fallback =
      __syncthreads_or(index < scan_blocks ? scan_scale_range(args, index)
                                           : quantize_row(args, index - scan_blocks));
  if (threadIdx.x == 0) args.range_scan[16 + index] = fallback;
  if (index == 0 && threadIdx.x < 16 + -gridDim.x % 16)
    args.range_scan[threadIdx.x + (threadIdx.x < 16 ? 0 : gridDim.x)] = 0;
}
