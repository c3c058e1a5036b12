// Round x once, for a GEMM that does not do it itself. FP8 takes some warps for each row. The
// other formats need nothing from the rest of a row, so they take a thread for each word.
//
// Parameters, which are macros set by quantize.py:
//
//   K            The length of a row of x. Only FP8 uses it.
//   ACTIVATIONS  What x is rounded to, as in quantize.cuh. BF16 and FP16 may need no rounding.
//   BITS         The width of what is written: 16, or 8 for FP8 as e4m3.
//   PANELS       Whether rows are padded to whole panels of 128 values, each in the order in which
//                consumer.cuh multiplies it. Only FP8 in 16 bits can go without.
//   GATHER       Whether to sort the rows of x too, as groups.cuh describes.
//   HALF_X       Whether x is fp16, or else bf16.
//   THREADS      Threads of a block.
//   ROW_THREADS  Those of one row. Only FP8 uses it.
#include "decode.cuh"
#include "groups.cuh"
#include "ptx/launch.cuh"
#include "rows.cuh"

struct Arguments {
  const uint4* x;
  uint4* quantized;
  float* row_factors;  // with 8 bits, the power of two that multiplies each row of `quantized`
  u32 m, row_words;    // of eight values
  Stack stack;
};

constexpr u32 PITCH = PANELS ? ceil_div(K, 128) * 16 : ROW_WORDS;  // in words of eight values

// Word j of a panel's block b goes in pairs: pair p becomes pair b of the panel's word 4 p + j.
DEVICE void store_in_panel(uint4* panels, u32 at, uint4 word) {
  u32* pairs = reinterpret_cast<u32*>(panels + (at / 16 * 16 + at % 4)) + at / 4 % 4;
  UNROLL for (u32 p = 0; p < 4; ++p)
    pairs[16 * p] = pair_of(reinterpret_cast<const u32*>(&word), p);
}

DEVICE void quantize_into_panel(const Arguments& args, u32 at) {
  u32 from = at;
  bool inside = at < args.m * args.row_words, is_stored = inside;
  if (GATHER || args.row_words % 16) {
    const u32 padded = ceil_div(args.row_words, 16) * 16, row = at / padded, column = at % padded;
    is_stored = row < args.m;
    inside = is_stored && column < args.row_words;
    from = (GATHER && !inside ? 0 : args.stack.source_of(row)) * args.row_words + column;
  }
  const uint4 word = quantize_word<ACTIVATIONS, HALF_X>(inside ? args.x[from] : uint4{}, 0);
  if (is_stored) store_in_panel(args.quantized, at, word);
}

// Store word j of a panel's block t where wgmma number j takes it from lane t: one half at byte
// 32 j + 4 t, and the other 16 bytes later. Two lanes trade halves, so each stores 8 bytes.
DEVICE void store_e4m3(const Arguments& args, u32 index, u32 at, uint4 word, float factor) {
  const auto quad = [&](u32 low, u32 high) {
    return to_e4m3x2<HALF_X>(low, factor) | u32(to_e4m3x2<HALF_X>(high, factor)) << 16;
  };
  const u32 first = quad(word.x, word.y), second = quad(word.z, word.w), j = at % 4, t = at / 4 % 4;
  const u32 traded = __shfl_xor_sync(ALL_LANES, t % 2 ? first : second, 4);
  uint2* const panel = reinterpret_cast<uint2*>(args.quantized) + u64(index) * PITCH + at / 16 * 16;
  if (at < PITCH)
    panel[j * 4 + t % 2 * 2 + t / 2] = t % 2 ? uint2{traded, second} : uint2{first, traded};
}

// A row that is not finite gets NaN as its factor, which reaches only its own results.
DEVICE void quantize_row(const Arguments& args, u32 index) {
  Row row = {args.x + u64(args.stack.source_of(min(index, args.m - 1))) * ROW_WORDS};
  const float factor = fp8_factor(row.find_peak());
  if (index >= args.m) return;
  row.for_each_word([&](u32 at, uint4 word) {
    if constexpr (BITS == 8) {
      store_e4m3(args, index, at, word, factor);
    } else if (at < PITCH) {
      uint4* const target = args.quantized + u64(index) * PITCH;
      word = quantize_word<FP8, HALF_X>(word, factor);
      if (PANELS) store_in_panel(target, at, word);
      if (!PANELS) target[at] = word;
    }
  });
  if (BITS == 8 && threadIdx.x % ROW_THREADS == 0) args.row_factors[index] = factor;
}

extern "C" __global__ void __launch_bounds__(THREADS) mxfp4_quantize_a(const Arguments args) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  if (ACTIVATIONS == FP8)
    return quantize_row(args, blockIdx.x * (THREADS / ROW_THREADS) + threadIdx.x / ROW_THREADS);
  quantize_into_panel(args, blockIdx.x * THREADS + threadIdx.x);
}
