// The first kernel of the 8-bit path. Some blocks each choose the bases of SCAN_ROWS weight rows,
// from their scales. The others each quantize a row of x to e4m3.
//
// Parameters, which are macros set by quantize.py:
//
//   K          The length of a row of x, a multiple of 32.
//   HALF_X     Whether x is fp16, or else bf16.
//   GROUPED    Whether the weight is a stack, with a group of rows of x for each matrix.
//   GATHER     Whether the rows of x are yet to be sorted, as groups.cuh describes.
//   SCAN_ROWS  Weight rows for each block that scans scales, a multiple of 32.
//   THREADS    Threads of a block.
#include "decode.cuh"
#include "groups.cuh"
#include "ptx/launch.cuh"
#include "rows.cuh"

struct Arguments {
  const uint4* x;
  const u8* scales;
  uint2* quantized;  // M rows, with zeros up to a whole number of panels of 128 values
  u16* row_factors;  // [M]: the bf16 power of two that multiplies each row of `quantized`
  u8* bases;         // [E, N]: the base scale byte of each weight row, as `E4m3` takes it
  u32 m, n;
  Stack stack;
};

constexpr u32 BLOCKS = K / 32, PITCH = ceil_div(K, 128) * 16;  // in words of eight values

// ---- Weights ----

// Bases stay within these, so that an accumulator times the factor of its column fits fp32.
constexpr u32 LOWEST = 127 - 108, HIGHEST = 127 + 80;

// Pieces of a row of scales are as wide as the rows' alignment allows.
constexpr u32 PIECE = BLOCKS % 16 == 0 ? 16 : BLOCKS % 2 == 0 ? 2 : 1, PIECES = BLOCKS / PIECE;

// Raise the halves of `highs` so that the larger is no less than any byte of piece `at`.
DEVICE void add_piece(u32& highs, const u8* row, u32 at) {
  const auto add = [&](u32 bytes) { highs = __vmaxu2(highs, __byte_perm(bytes, 0, 0x4140)); };
  if (PIECE == 1) return add(row[at]);
  if (PIECE == 2) return add(reinterpret_cast<const u16*>(row)[at]);
  const uint4 word = reinterpret_cast<const uint4*>(row)[at];
  const u32 quads[4] = {word.x, word.y, word.z, word.w};
  UNROLL for (u32 quad : quads)
    add(quad), add(quad >> 16);
}

// A row's span ends at its largest scale. But if that is far above the rest, it becomes an outlier,
// which is cheaper than all others being so. Eight neighbouring threads each bring two maxima.
DEVICE u32 base_of(u32 highs) {
  u32 first = max(highs & 0xFFFF, highs >> 16), second = min(highs & 0xFFFF, highs >> 16);
  UNROLL for (u32 distance = 1; distance < 8; distance *= 2) {
    const u32 other = __shfl_xor_sync(ALL_LANES, first << 16 | second, distance);
    second = max(min(first, other >> 16), max(second, other & 0xFFFF));
    first = max(first, other >> 16);
  }
  const u32 top = first > second + 8 ? second : first;
  return min(max(top, LOWEST + E4m3::SPAN) - E4m3::SPAN, HIGHEST);
}

DEVICE void scan_scales(const Arguments& args, u32 index) {
  constexpr u32 SETS = SCAN_ROWS / 32;
  const u32 of_each = ceil_div(args.n, SCAN_ROWS), group = GROUPED ? index / of_each : 0;
  if (GROUPED) {  // A weight that has no rows of x is not read.
    const int end = min(args.stack.ends[group], int(args.m));
    if (end <= int(end_of_groups(args.stack, group, args.m))) return;
  }
  const u64 rows_before = u64(group) * args.n;
  const u32 row = (index - group * of_each) * SCAN_ROWS + threadIdx.x / 8;
  u32 highs[SETS] = {};
#pragma unroll(PIECE == 16 ? ceil_div(4, SETS) : 8 / SETS)
  for (u32 first = 0; first < PIECES; first += 8) {
    UNROLL for (u32 set = 0; set < SETS; ++set) {
      const u8* const scales =
          args.scales + (rows_before + min(row + 32 * set, args.n - 1)) * BLOCKS;
      if (first + threadIdx.x % 8 < PIECES) add_piece(highs[set], scales, first + threadIdx.x % 8);
    }
  }
  UNROLL for (u32 set = 0; set < SETS; ++set) {
    const u32 base = base_of(highs[set]), own = row + 32 * set;
    if (own < args.n && threadIdx.x % 8 == 0) args.bases[rows_before + own] = base;
  }
}

// ---- Activations ----

// Store word j of a panel's block t where wgmma number j takes it from lane t: one half at byte
// 32 j + 4 t, and the other 16 bytes later. Two lanes trade halves, so each stores 8 bytes.
DEVICE void store_word(uint2* row, u32 at, u32 first, u32 second) {
  const u32 j = at % 4, t = at / 4 % 4;
  const u32 traded = __shfl_xor_sync(ALL_LANES, t % 2 ? first : second, 4);
  if (at < PITCH)
    row[at / 16 * 16 + j * 4 + t % 2 * 2 + t / 2] =
        t % 2 ? uint2{traded, second} : uint2{first, traded};
}

// A row that is not finite gets NaN as its factor, which reaches only its own results.
DEVICE void quantize_row(const Arguments& args, u32 index) {
  Row row = {args.x + u64(args.stack.source_of(index)) * ROW_WORDS};
  const float factor = fp8_factor(row.find_peak());
  const auto quad = [&](u32 low, u32 high) {
    return to_e4m3x2<HALF_X>(low, factor) | u32(to_e4m3x2<HALF_X>(high, factor)) << 16;
  };
  row.for_each_word([&](u32 at, uint4 word) {
    store_word(args.quantized + u64(index) * PITCH, at, quad(word.x, word.y), quad(word.z, word.w));
  });
  // A row of no group gives zeros, whatever it holds.
  const bool is_unused = GROUPED && RARELY(factor != factor) &&
                         index >= end_of_groups(args.stack, args.stack.groups, args.m);
  if (threadIdx.x == 0) args.row_factors[index] = is_unused ? 0 : __float_as_uint(factor) >> 16;
}

extern "C" __global__ void __launch_bounds__(THREADS) mxfp4_quantize_8bit(const Arguments args) {
  griddepcontrol_launch_dependents();
  const u32 index = blockIdx.x, scan_blocks = gridDim.x - args.m;
  griddepcontrol_wait();
  if (index < scan_blocks) return scan_scales(args, index);
  quantize_row(args, index - scan_blocks);
}
