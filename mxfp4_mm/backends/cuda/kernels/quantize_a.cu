// Quantize x once, to bf16, for a 16-bit GEMM. FP8 takes a block for each row. MXFP4 needs nothing
// from the rest of a row, so it takes a thread for each word.
//
// Parameters, which are macros set by quantize.py:
//
//   K            The length of a row of x. Only FP8 uses it.
//   ACTIVATIONS  What x is quantized to: FP8 or MXFP4, as in quantize.cuh.
//   HALF_X       Whether x is fp16, or else bf16.
//   THREADS      Threads of a block.
#include "ptx/launch.cuh"
#include "rows.cuh"

struct Arguments {
  const uint4* x;
  uint4* quantized;
  u64 words;
};

extern "C" __global__ void __launch_bounds__(THREADS) mxfp4_quantize_a(const Arguments args) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  if (ACTIVATIONS == MXFP4) {
    const u64 at = u64(blockIdx.x) * THREADS + threadIdx.x;
    const uint4 word = quantize_word<MXFP4, HALF_X>(at < args.words ? args.x[at] : uint4{}, 0);
    if (at < args.words) args.quantized[at] = word;
  } else {
    const u64 start = u64(blockIdx.x) * ROW_WORDS;
    Row row = {args.x + start};
    const float factor = fp8_factor(row.find_peak());
    row.for_each_word([&](u32 at, uint4 word) {
      if (at < ROW_WORDS) args.quantized[start + at] = quantize_word<FP8, HALF_X>(word, factor);
    });
  }
}
