// Quantize x once, to bf16, for a 16-bit GEMM. FP8 takes a block for each row. MXFP4 needs nothing
// from the rest of a row, so it takes a thread for each word.
#include "rows.cuh"

struct Arguments {
  const uint4* x;
  uint4* quantized;
  u64 words;
};

extern "C" __global__ void __launch_bounds__(THREADS) mxfp4_quantize_a(const Arguments args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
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
