// Small M, where latency is everything: operands go from global memory straight to registers and
// into mma.sync. K is split over the warps of a cluster, which add up through shared memory.
//
// Weights are the 16-row operand and A the 8-column one, so a small M wastes little. In a step of
// 64 along K, lane (g, t) holds values 16 t .. 16 t + 15 of row g of A and of weight rows g, g + 8.
//
// Compile-time constants: K, and the fields of DirectConfig in config.py.
#include "async.cuh"

constexpr u32 M_TILES = TILE_M / 8, N_TILES = TILE_N / 16, STEPS = K / 64;
constexpr u32 STRIDE = SPLIT * WARPS, TURNS = (STEPS + STRIDE - 1) / STRIDE;

struct Step {
  alignas(16) u32 a[M_TILES][8];
  uint2 weights[N_TILES][2];
  u32 scales[N_TILES][2];
};

// Where a lane reads its first step.
struct Reader {
  const uint4* a[M_TILES];
  const uint2* weights[N_TILES];
  const u8* scales[N_TILES];
  u32 first_step;

  DEVICE bool has(u32 turn) const {
    return turn < STEPS / STRIDE || (turn < TURNS && first_step + turn * STRIDE < STEPS);
  }

  DEVICE void read(u32 turn, Step& step) const {
    if (!has(turn)) return;
    UNROLL for (int i = 0; i < M_TILES; ++i) {
      UNROLL for (int word = 0; word < 2; ++word)
        reinterpret_cast<uint4*>(step.a[i])[word] = __ldg(a[i] + turn * STRIDE * 8 + word);
    }
    UNROLL for (int j = 0; j < N_TILES; ++j) {
      UNROLL for (int half = 0; half < 2; ++half) {
        step.weights[j][half] = __ldg(weights[j] + turn * STRIDE * 64 + 16 * half);
        step.scales[j][half] = __ldg(scales[j] + turn * STRIDE * 64 + 32 * half);
      }
    }
  }
};
static_assert(STRIDE % 4 == 0, "a lane keeps its place within a tile of scales");

DEVICE void mma(float (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

template <bool ANY_RANGE>
DEVICE void multiply(const Step& step, float (&acc)[N_TILES][M_TILES][4]) {
  UNROLL for (int word = 0; word < 2; ++word) {
    UNROLL for (int j = 0; j < N_TILES; ++j) {
      u32 w[2][4];
      UNROLL for (int half = 0; half < 2; ++half) {
        const uint2 codes = step.weights[j][half];
        decode_word<ANY_RANGE>(word ? codes.y : codes.x,
                               decode_factors<ANY_RANGE>(step.scales[j][half] * BOTH), w[half]);
      }
      UNROLL for (int p = 0; p < 4; p += 2) {
        UNROLL for (int i = 0; i < M_TILES; ++i) {
          const u32* a = step.a[i] + 4 * word;
          mma(acc[j][i], w[0][p], w[1][p], w[0][p + 1], w[1][p + 1], pair_of(a, p),
              pair_of(a, p + 1));
        }
      }
    }
  }
}

// A usually arrives first, so it is quantized before anything waits for the weights.
DEVICE void accumulate(Step& step, float (&acc)[N_TILES][M_TILES][4]) {
  u32 exponents[M_TILES], top_exponent = 0, scale_bits = 0;
  UNROLL for (int i = 0; i < M_TILES; ++i) {
    const u32 peak = peak_of(step.a[i]);
    exponents[i] = block_exponent(absmax2(peak, __shfl_xor_sync(ALL_LANES, peak, 1)));
    top_exponent = max(top_exponent, exponents[i]);
  }
  if (RARELY(top_exponent > LARGE_EXPONENT)) {
    UNROLL for (int i = 0; i < M_TILES; ++i)
      quantize_values<true>(step.a[i], exponents[i]);
  } else {
    UNROLL for (int i = 0; i < M_TILES; ++i)
      quantize_values<false>(step.a[i], exponents[i]);
  }
  UNROLL for (auto& pair : step.scales)
    scale_bits |= pair[0] | pair[1];
  if (RARELY(__any_sync(ALL_LANES, scale_bits >= LARGE_SCALE))) {
    multiply<true>(step, acc);
  } else {
    multiply<false>(step, acc);
  }
}

struct Shared {
  float partials[WARPS][TILE_M][TILE_N + 4];  // padded against bank conflicts
  u64 arrived;
  float2 from_others[SPLIT][TILE_M * TILE_N / 2];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(WARPS * 32)
#if SPLIT > 1
    __cluster_dims__(SPLIT, 1, 1)
#endif
        mxfp4_direct(const uint4* __restrict__ a, const uint2* __restrict__ weights,
                     const u8* __restrict__ scales, u16* __restrict__ out, u32 m, u32 n) {
  extern __shared__ Shared shared[];
  const u32 warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4,
            rank = blockIdx.x % SPLIT;
  const u32 first_row = blockIdx.x / SPLIT * TILE_M, first_group = n_tile_index() * N_TILES;
  const u32 step = rank * WARPS + warp;

  // Past an edge, the last row is used again and the results are dropped.
  Reader reader;
  reader.first_step = step;
  UNROLL for (int i = 0; i < M_TILES; ++i)
    reader.a[i] = a + (min(first_row + 8 * i + g, m - 1) * (K / 8) + step * 8 + t * 2);
  UNROLL for (int j = 0; j < N_TILES; ++j) {
    const u32 group = min(first_group + j, n / 16 - 1),
              tile = group / 2 * ((K + 255) / 256) + step / 4;
    // See docs/format.md for the layouts.
    reader.weights[j] = weights + (group * K + step * 64 + t / 2 * 32 + g * 2 + t % 2);
    reader.scales[j] =
        scales + (tile * 256 + step % 2 * 128 + t / 2 * 64 + g * 4 + (step & 2) + group % 2);
  }
  Step loaded;
  reader.read(0, loaded);

  const u32 arrived = address_of(&shared->arrived);
  if (SPLIT > 1) {
    if (threadIdx.x == 0) {
      barrier_init(arrived, 1);
      barrier_expect(arrived, (SPLIT - 1) * TILE_M * TILE_N * 4);
      publish_barriers();
    }
    __syncwarp();
    cluster_arrive();
  }

  float acc[N_TILES][M_TILES][4] = {};
#pragma unroll(TURNS <= 4 ? TURNS : 1)
  for (u32 turn = 0; turn < TURNS; ++turn) {
    if (reader.has(turn)) accumulate(loaded, acc);
    reader.read(turn + 1, loaded);
  }

  UNROLL for (int j = 0; j < N_TILES; ++j) {
    UNROLL for (int i = 0; i < M_TILES; ++i) {
      UNROLL for (int r = 0; r < 4; ++r)
        shared->partials[warp][8 * i + 2 * t + r % 2][16 * j + 8 * (r / 2) + g] = acc[j][i][r];
    }
  }
  if (SPLIT > 1) cluster_wait();
  __syncthreads();
  UNROLL for (u32 first = 0; first < TILE_M * TILE_N / 2; first += WARPS * 32) {
    const u32 index = first + threadIdx.x, row = index / (TILE_N / 2),
              column = index % (TILE_N / 2) * 2;
    if (first + WARPS * 32 > TILE_M * TILE_N / 2 && index >= TILE_M * TILE_N / 2) break;
    float2 sum = reinterpret_cast<const float2&>(shared->partials[0][row][column]);
    UNROLL for (int source = 1; source < WARPS; ++source) {
      const float2 part = reinterpret_cast<const float2&>(shared->partials[source][row][column]);
      sum = {sum.x + part.x, sum.y + part.y};
    }
    if (rank > 0) {
      send_8(in_block(0, address_of(&shared->from_others[rank - 1][index])), sum,
             in_block(0, arrived));
      continue;
    }
    if (SPLIT > 1) barrier_wait(arrived, 0);
    UNROLL for (int other = 0; other < SPLIT - 1; ++other) {
      const float2 part = shared->from_others[other][index];
      sum = {sum.x + part.x, sum.y + part.y};
    }
    const u32 out_row = first_row + row, out_column = first_group * 16 + column;
    if (out_row < m && out_column < n)
      reinterpret_cast<u32&>(out[out_row * n + out_column]) = to_bf16x2(sum.x, sum.y);
  }
}
