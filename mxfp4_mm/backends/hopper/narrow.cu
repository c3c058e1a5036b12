// The first kernel of the 8-bit path. Some blocks each survey the scales of 32 weight rows, and the
// others each quantize a row of x, to e4m3 for FP8 and to int8 for MXFP4.
//
// A row that 8 bits and one power of two cannot hold exactly is a misfit. If there is any, the
// 16-bit kernel computes the whole product instead.
#include "decode.cuh"
#include "rows.cuh"

struct Arguments {
  const uint4 *x, *codes;
  const u8* scales;
  uint2* quantized;  // [M, K], with K padded to whole panels of 128
  u16* row_factors;  // [M]: the bf16 power of two that multiplies each row of `quantized`
  u8* bases;         // [N]: the base scale byte of each weight row, as `ByteFormat` takes it
  u8* misfits;       // a flag for each block of this grid, then zeros up to a multiple of 16
  u32 n;
};

constexpr bool INTEGER = ACTIVATIONS == MXFP4;
constexpr u32 SPAN = ByteFormat<INTEGER>::SPAN, BLOCKS = K / 32;
constexpr u32 PADDED_WORDS = ceil_div(K, 128) * 16;
// Exponent fields stay within these, so that no product of a sum and the two factors leaves fp32.
constexpr u32 LOWEST = 127 - 48, HIGHEST = 127 + 40;

// ---- Weights ----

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

DEVICE bool survey_weights(const Arguments& args, u32 first_row) {
  __shared__ u32 lows[32], highs[32];
  const u32 i = threadIdx.x;
  if (i < 32) lows[i] = 255, highs[i] = 0;
  Extremes extremes;
  if (SHUFFLED) {
    const u32* words = reinterpret_cast<const u32*>(args.scales) + u64(first_row) * SCALE_TILES * 2;
#pragma unroll 8
    for (u32 tile = i / 64; tile < SCALE_TILES; tile += THREADS / 64) {
      const u32 word = words[tile * 64 + i % 64], block = tile * 8 + i / 16 % 4;
      if (BLOCKS % 8 == 0 || block < BLOCKS) extremes.add(word);
      if (BLOCKS % 8 == 0 || block + 4 < BLOCKS) extremes.add(word >> 16);
    }
  } else {
    const u8* row = args.scales + u64(min(first_row + i / 8, args.n - 1)) * BLOCKS;
    if (BLOCKS % 16 == 0) {
#pragma unroll 4
      for (u32 at = i % 8; at < BLOCKS / 16; at += 8) {
        const uint4 word = reinterpret_cast<const uint4*>(row)[at];
        const u32 quads[4] = {word.x, word.y, word.z, word.w};
        UNROLL for (u32 quad : quads)
          extremes.add(quad), extremes.add(quad >> 16);
      }
    } else {
#pragma unroll 8
      for (u32 at = i % 8; at < BLOCKS; at += 8)
        extremes.add(row[at] * 0x101);
    }
  }
  __syncthreads();
  UNROLL for (u32 half = 0; half < 2; ++half) {
    const u32 r = SHUFFLED ? i % 16 + 16 * half : i / 8;
    atomicMin(lows + r, extremes.low >> 16 * half & 0xFF);
    atomicMax(highs + r, extremes.high >> 16 * half & 0xFF);
  }
  __syncthreads();

  const u32 r = i / 8, row = first_row + r, base = max(highs[r], LOWEST + SPAN) - SPAN;
  if (row >= args.n) return false;
  if (i % 8 == 0) args.bases[row] = base;
  bool misfit = highs[r] > HIGHEST;
  // A block of zeros usually has scale byte 0, and is exact whatever the base.
  if (RARELY(lows[r] < base)) {
    for (u32 block = i % 8; block < BLOCKS && !misfit; block += 8)
      misfit = scale_at(args, row, block) < base && !is_zero_block(args, row, block);
  }
  return misfit;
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
  uint2* const target = args.quantized + u64(index) * PADDED_WORDS;
  const float peak = row.find_peak();
  u32 factor;  // its bits
  bool misfit;
  if (INTEGER) {
    const u32 top = max(block_exponent(to_bf16x2(peak, peak)) >> 23, LOWEST + SPAN + 2);
    factor = (int(top - 2 - SPAN) + ByteFormat<true>::EXPONENT) << 23;
    misfit = top > HIGHEST;
    const float inverse = __uint_as_float(0x7F000000 - factor);
    row.for_each_word([&](u32 at, uint4 word) {
      u32 x[4] = {word.x, word.y, word.z, word.w};
      UNROLL for (u32& pair : x)
        pair = as_bf16x2<HALF_X>(pair);
      const u32 exponent = shared_block_exponent(x);
      quantize_values<false>(x, exponent);
      misfit |= (exponent >> 23) + SPAN < top && (x[0] | x[1] | x[2] | x[3]) & 0x7FFF * BOTH;
      store_word(target, at, to_int8x4(x, inverse), to_int8x4(x + 2, inverse));
    });
  } else {
    const float power = fp8_factor(peak);
    factor = __float_as_uint(power);
    misfit = peak != 0 && (factor >> 23 < LOWEST || factor >> 23 > HIGHEST);
    const auto quad = [&](u32 low, u32 high) {
      return to_e4m3x2<HALF_X>(low, power) | u32(to_e4m3x2<HALF_X>(high, power)) << 16;
    };
    row.for_each_word([&](u32 at, uint4 word) {
      store_word(target, at, quad(word.x, word.y), quad(word.z, word.w));
    });
  }
  if (threadIdx.x == 0) args.row_factors[index] = factor >> 16;
  return misfit;
}

extern "C" __global__ void __launch_bounds__(THREADS) mxfp4_narrow(const Arguments args) {
  let_next_kernel_start();
  const u32 surveys = ceil_div(args.n, 32), index = blockIdx.x;
  wait_for_previous_kernel();
  const bool misfit = __syncthreads_or(index < surveys ? survey_weights(args, index * 32)
                                                       : quantize_row(args, index - surveys));
  if (threadIdx.x == 0) args.misfits[index] = misfit;
  if (index == 0 && threadIdx.x < -gridDim.x % 16) args.misfits[gridDim.x + threadIdx.x] = 0;
}
