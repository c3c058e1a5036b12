// Round x once, to bf16 values, for a 16-bit GEMM. FP8 takes a block for each row. The other
// formats need nothing from the rest of a row, so they take a thread for each word. They also pad
// rows to whole panels of 128 values, and put each in the order of `multiply_reordered` in
// consumer.cuh.
//
// Parameters, which are macros set by quantize.py:
//
//   K            The length of a row of x. Only FP8 uses it.
//   ACTIVATIONS  What x is rounded to, as in quantize.cuh. With FP16, rows are only gathered.
//   GATHER       Whether the rows of x are yet to be sorted, as groups.cuh describes.
//   HALF_X       Whether x is fp16, or else bf16.
//   THREADS      Threads of a block.
#include "decode.cuh"
#include "groups.cuh"
#include "ptx/launch.cuh"
#include "rows.cuh"

struct Arguments {
  const uint4* x;
  uint4* quantized;
  u32 m, row_words;  // of eight values
  Stack stack;
};

// Word j of a panel's block b goes in pairs: pair p becomes pair b of the panel's word 4 p + j.
DEVICE void quantize_into_panel(const Arguments& args, u32 at) {
  u32 from = at;
  bool inside = at < args.m * args.row_words, is_stored = inside;
  if (GATHER || args.row_words % 16) {
    const u32 padded = ceil_div(args.row_words, 16) * 16, row = at / padded, column = at % padded;
    is_stored = row < args.m;
    inside = is_stored && column < args.row_words;
    from = (GATHER && !inside ? 0 : args.stack.source_of(row)) * args.row_words + column;
    if (ACTIVATIONS == FP16) {
      if (inside) args.quantized[row * args.row_words + column] = args.x[from];
      return;
    }
  }
  const uint4 word = quantize_word<ACTIVATIONS, HALF_X>(inside ? args.x[from] : uint4{}, 0);
  u32* pairs = reinterpret_cast<u32*>(args.quantized + (at / 16 * 16 + at % 4)) + at / 4 % 4;
  UNROLL for (u32 p = 0; p < 4 && is_stored; ++p)
    pairs[16 * p] = pair_of(reinterpret_cast<const u32*>(&word), p);
}

extern "C" __global__ void __launch_bounds__(THREADS) mxfp4_quantize_a(const Arguments args) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  if (ACTIVATIONS != FP8) {
    quantize_into_panel(args, blockIdx.x * THREADS + threadIdx.x);
  } else {
    const u64 start = u64(blockIdx.x) * ROW_WORDS;
    Row row = {args.x + u64(args.stack.source_of(blockIdx.x)) * ROW_WORDS};
    const float factor = fp8_factor(row.find_peak());
    row.for_each_word([&](u32 at, uint4 word) {
      if (at < ROW_WORDS) args.quantized[start + at] = quantize_word<FP8, HALF_X>(word, factor);
    });
  }
}
