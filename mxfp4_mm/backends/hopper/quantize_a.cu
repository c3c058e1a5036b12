// Quantize A once, for problems where many blocks of `pipelined.cu` would otherwise each repeat it.
// The result is in the order of `quantize_block`. Four lanes share a block, so loads are
// contiguous.
#include "format.cuh"

extern "C" __global__ void __launch_bounds__(256)
    mxfp4_quantize_a(const uint4* __restrict__ a, u32* __restrict__ quantized, u32 blocks) {
  asm volatile("griddepcontrol.launch_dependents;");  // the GEMM can start loading weights
  const u32 index = blockIdx.x * 256 + threadIdx.x, block = index / 4;
  const uint4 word = block < blocks ? __ldg(a + index) : uint4{};
  u32 x[4] = {word.x, word.y, word.z, word.w};
  u32 peak = peak_of(x);
  peak = absmax2(peak, __shfl_xor_sync(ALL_LANES, peak, 1));
  peak = absmax2(peak, __shfl_xor_sync(ALL_LANES, peak, 2));
  quantize_values<true>(x, block_exponent(peak));
  if (block >= blocks) return;
  UNROLL for (int p = 0; p < 4; ++p)
    quantized[block * 16 + p * 4 + index % 4] = pair_of(x, p);
}
