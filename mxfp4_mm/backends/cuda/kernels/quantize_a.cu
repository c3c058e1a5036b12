// Quantize x once, to bf16, for a 16-bit GEMM. FP8 takes a block for each row. MXFP4 needs nothing
// from the rest of a row, so it takes a thread for each word. It also pads rows to whole panels of
// 128 values, and puts each in the order of `multiply_reordered` in tiled/consumer.cuh.
//
// Parameters, which are macros set by quantize.py:
//
//   K            The length of a row of x. Only FP8 uses it.
//   ACTIVATIONS  What x is quantized to: FP8 or MXFP4, as in quantize.cuh.
//   HALF_X       Whether x is fp16, or else bf16.
//   THREADS      Threads of a block.
#include "decode.cuh"
#include "ptx/launch.cuh"
#include "rows.cuh"

struct Arguments {
  const uint4* x;
  uint4* quantized;
  u32 m, row_words;  // of eight values
};

// Word j of a panel's block b goes in pairs: pair p becomes pair b of the panel's word 4 p + j.
DEVICE void quantize_into_panel(const Arguments& args, u32 at) {
  u32 from = at;
  bool inside = at < args.m * args.row_words, is_stored = inside;
  if (args.row_words % 16) {
    const u32 padded = ceil_div(args.row_words, 16) * 16, row = at / padded, column = at % padded;
    from = row * args.row_words + column;
    is_stored = row < args.m;
    inside = is_stored && column < args.row_words;
  }
  const uint4 word = quantize_word<MXFP4, HALF_X>(inside ? args.x[from] : uint4{}, 0);
  u32* pairs = reinterpret_cast<u32*>(args.quantized + (at / 16 * 16 + at % 4)) + at / 4 % 4;
  UNROLL for (u32 p = 0; p < 4 && is_stored; ++p)
    pairs[16 * p] = pair_of(reinterpret_cast<const u32*>(&word), p);
}

extern "C" __global__ void __launch_bounds__(THREADS) mxfp4_quantize_a(const Arguments args) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  if (ACTIVATIONS == MXFP4) {
    quantize_into_panel(args, blockIdx.x * THREADS + threadIdx.x);
  } else {
    const u64 start = u64(blockIdx.x) * ROW_WORDS;
    Row row = {args.x + start};
    const float factor = fp8_factor(row.find_peak());
    row.for_each_word([&](u32 at, uint4 word) {
      if (at < ROW_WORDS) args.quantized[start + at] = quantize_word<FP8, HALF_X>(word, factor);
    });
  }
}
