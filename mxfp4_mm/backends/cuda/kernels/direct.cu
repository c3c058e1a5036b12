// Small M, where latency is everything: operands go from global memory straight to registers and
// into mma.sync. K is split over the warps of a cluster, which add up through shared memory.
//
// Weights are the 16-row operand and x the 8-column one, so a small M wastes little. In each step
// along K, lane (g, t) holds the t-th quarter of row g of x and of weight rows g and g + 8. That is
// half a block in the shuffled layout, and a whole block in the standard one.
//
// Parameters, which are macros set by DirectConfig in direct.py:
//
//   K             The length of a row of x, a multiple of 32.
//   TILE_M        Rows of x in a tile.
//   TILE_N        Weight rows in a tile.
//   WARPS         Warps of a block, which split K.
//   SPLIT         Blocks of a cluster that split K.
//   ACTIVATIONS   What x is multiplied as: BF16, MXFP4 or FP16, as in quantize.cuh.
//   SHUFFLED      Whether the weight has the task's shuffled layout, or the standard one.
//   GROUPED       Whether the weight is a stack, with a group of rows of x for each matrix.
//   GATHER        Whether the rows of x are yet to be sorted, as groups.cuh describes.
//   GATE          0, or how the weight holds the rows of a gate, as output.cuh describes.
//   SWIGLU        The gate's alpha, limit and shift.
//   HALF_X        Whether x is fp16, or else bf16.
//   HALF_OUT      Whether the bias and the output are fp16, or else bf16.
//   ALIGNED_N     Whether 4 divides N.
//   SHORT_N       Whether N is less than TILE_N.
//   THREADS       Threads of a block.
//   SHARED_BYTES  Dynamic shared memory of a block.
#include "decode.cuh"
#include "groups.cuh"
#include "output.cuh"
#include "ptx/launch.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"
#include "quantize.cuh"

struct Arguments {
  const uint4* x;
  const u8 *codes, *scales;
  const u16* bias;  // or null
  u16* out;
  u32 m, n;
  Stack stack;
};

constexpr u32 M_TILES = TILE_M / 8, N_TILES = TILE_N / 16, BLOCKS = K / 32;
constexpr u32 WORDS = SHUFFLED ? 2 : 4;  // of eight values, in a lane's part of a step
constexpr u32 STEPS = ceil_div(BLOCKS, WORDS), STRIDE = SPLIT * WARPS;
constexpr u32 ITERS = ceil_div(STEPS, STRIDE);
constexpr u32 SCALE_TILES = ceil_div(BLOCKS, 8);
constexpr bool IS_FP16 = ACTIVATIONS == FP16;
static_assert(STRIDE % 4 == 0, "a lane keeps its place within a tile of shuffled scales");

// A lane's part of one step: of 8 rows of x, and of 16 weight rows.
struct alignas(16) Activations {
  u32 pairs[4 * WORDS];
};

struct Weights {
  u32 codes[2][WORDS], scales[2];
};

// This is volatile, so that the compiler does not move the loads of x behind those of the weights.
DEVICE uint4 load_x(const uint4* source) {
  uint4 v;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(source));
  return v;
}

// Codes are read once, so they stay out of L1, and are the first to leave L2.
DEVICE void load_codes(u32 (&d)[4], const u8* source) {
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
               : "l"(source));
}

DEVICE void load_codes(u32 (&d)[2], const u8* source) {
  asm volatile("ld.global.L1::no_allocate.L2::128B.v2.u32 {%0, %1}, [%2];"
               : "=r"(d[0]), "=r"(d[1])
               : "l"(source));
}

// A lane's loads. Past the last row of x, that row is used again. A tile of weights is whole unless
// SHORT_N says that N is less than one, so most of their addresses differ by constants.
struct Reader {
  const uint4* x[M_TILES];
  const u8 *codes, *scales;
  u32 first_column, last_row, first_step, g, t;

  DEVICE Reader(const Arguments& args, u32 first_row, u32 first_column, u32 step, u32 g, u32 t)
      : first_column(first_column), last_row(args.n - 1), first_step(step), g(g), t(t) {
    UNROLL for (int i = 0; i < M_TILES; ++i) {
      const u32 row = args.stack.source_of(min(first_row + 8 * i + g, args.m - 1));
      x[i] = args.x + (row * (K / 8) + (step * 4 + t) * WORDS);
    }
    if (SHUFFLED) {  // docs/format.md describes these layouts.
      codes = args.codes + (first_column * (K / 2) + step * 512 + t / 2 * 256 + g * 16 + t % 2 * 8);
      scales = args.scales + ((first_column / 32 * SCALE_TILES + step / 4) * 256 + step % 2 * 128 +
                              t / 2 * 64 + g * 4 + (step & 2));
    } else {
      const u64 block =
          u64(SHORT_N ? 0 : stored_row(first_column + g, args.n)) * BLOCKS + step * 4 + t;
      codes = args.codes + block * 16, scales = args.scales + block;
    }
  }

  DEVICE bool has(u32 iter) const {
    return iter < STEPS / STRIDE || (iter < ITERS && first_step + iter * STRIDE < STEPS);
  }

  DEVICE bool past_k(u32 iter) const {
    return BLOCKS % WORDS && (first_step + iter * STRIDE) * 4 + t >= BLOCKS;
  }

  DEVICE void read(u32 iter, Activations (&rows)[M_TILES]) const {
    if (!has(iter)) return;
    UNROLL for (int i = 0; i < M_TILES; ++i) {
      UNROLL for (int word = 0; word < WORDS; ++word) {
        reinterpret_cast<uint4*>(rows[i].pairs)[word] =
            past_k(iter) ? uint4{} : load_x(x[i] + iter * STRIDE * 4 * WORDS + word);
      }
    }
  }

  DEVICE void read_tile(u32 iter, u32 tile, Weights& weights) const {
    if (past_k(iter)) {
      weights = {};
      if (IS_FP16) weights.scales[0] = weights.scales[1] = Fp16Decoder::BASE;
      return;
    }
    UNROLL for (u32 half = 0; half < 2; ++half) {
      if (SHUFFLED) {
        const u32 group = SHORT_N ? min(tile, last_row / 16) : tile;
        const u32 in_scales = first_column / 16 % 2 + group;  // two groups share their tiles
        load_codes(weights.codes[half], codes + group * K * 8 + iter * STRIDE * 512 + half * 128);
        weights.scales[half] = (scales + (in_scales / 2 * SCALE_TILES * 256 +
                                          in_scales % 2))[iter * STRIDE * 64 + half * 32];
      } else {
        const u32 column = 16 * tile + 8 * half;
        const u32 row = stored_row(SHORT_N ? min(column + g, last_row) : column, last_row + 1);
        weights.scales[half] = (scales + iter * STRIDE * 4)[u64(row) * BLOCKS];
        load_codes(weights.codes[half], codes + iter * STRIDE * 64 + u64(row) * BLOCKS * 16);
      }
    }
  }

  DEVICE void read(u32 iter, Weights (&weights)[N_TILES]) const {
    if (!has(iter)) return;
    UNROLL for (u32 tile = 0; tile < N_TILES; ++tile)
      read_tile(iter, tile, weights[tile]);
  }
};

// Order x as `decode_word` does, and round it to the format of the activations. The
// ordering comes first, or the assembler would delay it until the weights have arrived.
DEVICE void convert(const Activations (&loaded)[M_TILES], Activations (&x)[M_TILES]) {
  u32 exponents[M_TILES], top_exponent = 0;
  UNROLL for (int i = 0; i < M_TILES; ++i) {
    UNROLL for (int p = 0; p < 4 * WORDS; ++p)
      x[i].pairs[p] =
          as_bf16x2 < HALF_X && !IS_FP16 > (pair_of(loaded[i].pairs + p / 4 * 4, p % 4));
    if (ACTIVATIONS != MXFP4) continue;
    u32 peak = peak_of(x[i].pairs);
    if (SHUFFLED) peak = absmax2(peak, __shfl_xor_sync(ALL_LANES, peak, 1));
    exponents[i] = block_exponent(peak);
    top_exponent = max(top_exponent, exponents[i]);
  }
  if (RARELY(top_exponent > LARGE_EXPONENT)) {
    UNROLL for (int i = 0; i < M_TILES; ++i)
      quantize_values<true>(x[i].pairs, exponents[i]);
  } else if (ACTIVATIONS == MXFP4) {
    UNROLL for (int i = 0; i < M_TILES; ++i)
      quantize_values<false>(x[i].pairs, exponents[i]);
  }
}

// Where fp16 cannot hold a weight, it is decoded to bf16, and x is taken as the sum of two bf16.
template <bool ANY_RANGE>
DEVICE void multiply(const Weights& weights, const Activations (&x)[M_TILES],
                     float (&acc)[M_TILES][4]) {
  UNROLL for (int word = 0; word < WORDS; ++word) {
    u32 w[2][4];
    UNROLL for (int half = 0; half < 2; ++half) {
      const u32 codes = weights.codes[half][word], scale = weights.scales[half];
      if (IS_FP16 && !ANY_RANGE) {
        Fp16Decoder::decode(codes, scale, w[half]);
      } else {
        decode_word<ANY_RANGE>(codes, decode_factors<ANY_RANGE>(scale * BOTH), w[half]);
      }
    }
    if constexpr (IS_FP16 && ANY_RANGE) {
      UNROLL for (int i = 0; i < M_TILES; ++i)
        mma_word_bf16<true>(acc[i], w, x[i].pairs + 4 * word, 1 / Fp16Decoder::GAIN);
    } else {
      UNROLL for (int p = 0; p < 4; p += 2) {
        UNROLL for (int i = 0; i < M_TILES; ++i) {
          const u32* pairs = x[i].pairs + 4 * word + p;
          mma_m16n8k16<IS_FP16>(acc[i], w[0][p], w[1][p], w[0][p + 1], w[1][p + 1], pairs[0],
                                pairs[1]);
        }
      }
    }
  }
}

DEVICE bool needs_any_range(const Weights (&weights)[N_TILES]) {
  u32 bits = 0, largest = 0;
  UNROLL for (const Weights& tile : weights) {
    bits |= tile.scales[0] | tile.scales[1];
    UNROLL for (u32 scale : tile.scales)
      largest = max(largest, scale - Fp16Decoder::BASE);
  }
  return __any_sync(ALL_LANES, IS_FP16 ? largest > Fp16Decoder::SPAN : bits & LARGE_SCALE);
}

// Add one step to `acc`. x usually arrives first, so it is converted before the wait for weights.
// If fp16 cannot hold its weights, this adds nothing and returns false.
DEVICE bool accumulate(const Activations (&loaded)[M_TILES], const Weights (&weights)[N_TILES],
                       float (&acc)[N_TILES][M_TILES][4]) {
  Activations x[M_TILES];
  convert(loaded, x);
  if (RARELY(needs_any_range(weights))) {
    if (IS_FP16) return false;
    UNROLL for (u32 j = 0; j < N_TILES; ++j)
      multiply<true>(weights[j], x, acc[j]);
  } else {
    UNROLL for (u32 j = 0; j < N_TILES; ++j)
      multiply<false>(weights[j], x, acc[j]);
  }
  return true;
}

// Add the steps that `accumulate` left out. Bit i of `noted` stands for the iterations i, i + 32
// and so on. Within the main loop, this would take the registers of a block or two from each SM.
DEVICE void add_outliers(const Reader& reader, u32 noted, float (&acc)[N_TILES][M_TILES][4]) {
#pragma unroll 1
  for (u32 iter = 0; reader.has(iter); ++iter) {
    if (!(noted >> iter % 32 & 1)) continue;
    Weights weights[N_TILES];
    reader.read(iter, weights);
    if (!needs_any_range(weights)) continue;
    UNROLL for (u32 j = 0; j < N_TILES; ++j) {
      Activations loaded[M_TILES], x[M_TILES];
      reader.read(iter, loaded);
      convert(loaded, x);
      multiply<true>(weights[j], x, acc[j]);
    }
  }
}

struct Shared {
  float partials[WARPS][TILE_M][TILE_N + 4];  // padded against bank conflicts
  u64 arrived;
  float2 from_others[SPLIT][TILE_M * TILE_N / 2];  // the last of these holds the bias instead

  DEVICE u32* bias() { return reinterpret_cast<u32*>(from_others[SPLIT - 1]); }
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// Bring the start of the tile's rows, and their scales, into L2 while the previous kernel ends.
DEVICE void prefetch_weights(const Arguments& args, u32 first_column) {
  const u32 rows = SHORT_N ? args.n : TILE_N, i = threadIdx.x;
  const u64 first_block = u64(stored_row(first_column, args.n)) * BLOCKS;
  if (const u32 row = i / PREFETCH_LINES, at = i % PREFETCH_LINES * 128; row < rows && at < K / 2)
    prefetch_l2(args.codes + first_block * 16 + (stored_row(row, args.n) * (K / 2) + at));
  constexpr u32 RUNS = GATE == HALVES ? 2 : 1;  // of rows that lie together
  if (const u32 at = i / RUNS * 64; at < rows / RUNS * BLOCKS)
    prefetch_l2(args.scales + first_block + (stored_row(i % RUNS, args.n) * BLOCKS + at));
}

// The blocks each bring a few lines of x into L2, or else its later loads would queue behind the
// weights. It pays only where x is cold and K is long.
DEVICE void prefetch_x(const Arguments& args) {
  constexpr u32 LINES = 16;
  const u32 word = ((blockIdx.y * gridDim.x + blockIdx.x) * LINES + threadIdx.x) * 8;
  if (threadIdx.x < LINES && word < args.m * (K / 8)) prefetch_l2(args.x + word);
}

// A block's place in the output. The last tile along N moves back to end at N, and leaves the
// columns before `own_column` to others.
struct Place {
  u32 first_row, own_column;

  DEVICE u32 first_column(u32 n) const { return SHORT_N ? 0 : min(own_column, n - TILE_N); }
};

// Tiles along N take two dimensions of the grid, because its y alone would stop at 65,535.
DEVICE Place place_in_matrix() {
  return {blockIdx.x / SPLIT * TILE_M, (blockIdx.z * 32768 + blockIdx.y) * TILE_N};
}

// Restrict `args` to the weight and the rows of this block's group. It returns false if there is
// nothing to multiply, and has then written any zeros that are due.
DEVICE bool place_in_stack(Arguments& args, Place& place) {
  GroupCursor at = {blockIdx.x / SPLIT};
  args.m = at.seek(args.stack, args.m, TILE_M, ceil_div(args.n, TILE_N));
  if (!args.m) return false;
  const u32 row_tiles = ceil_div(args.m - at.first_row, TILE_M);
  place = {at.first_row, at.index * TILE_N};
  if (row_tiles > 1)
    place = {at.first_row + at.index % row_tiles * TILE_M, at.index / row_tiles * TILE_N};
  if (RARELY(at.group == args.stack.groups)) {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < TILE_M * TILE_N; i += THREADS) {
      const u32 row = place.first_row + i / TILE_N, column = place.own_column + i % TILE_N;
      if (row < args.m && column < args.n) *result_at(args.out, row, column, args.n) = 0;
    }
    return false;
  }
  const u64 rows_before = u64(at.group) * args.n;
  args.codes += rows_before * (K / 2), args.scales += rows_before * BLOCKS;
  if (args.bias) args.bias += rows_before;
  return true;
}

extern "C" __global__ void
// Without a number of blocks for each SM, the assembler saves registers by delaying loads.
#if THREADS > 512
__launch_bounds__(THREADS, 1)
#elif SHUFFLED && K <= 64 * SPLIT * WARPS && THREADS <= 256 && TILE_M * TILE_N <= 1024
__launch_bounds__(THREADS, 2)
#elif ACTIVATIONS == 3 /* FP16 */ && TILE_M == 8 && TILE_N <= 64 && THREADS == 128
__launch_bounds__(THREADS, 4)  // Left to itself, the assembler spills or fits too few.
#elif GATE && TILE_N == 16 && THREADS <= 256
__launch_bounds__(THREADS, 3)
#else
__launch_bounds__(THREADS)
#endif
#if SPLIT > 1
    __cluster_dims__(SPLIT, 1, 1)
#endif
        mxfp4_direct(Arguments args) {
  extern __shared__ Shared shared[];
  const u32 warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const u32 rank = blockIdx.x % SPLIT;
  Place place = place_in_matrix();
  if (GROUPED) {
    griddepcontrol_wait();
    if (!place_in_stack(args, place)) return;
  }
  const auto [first_row, own_column] = place;
  const u32 first_column = place.first_column(args.n);
  const Reader reader(args, first_row, first_column, rank * WARPS + warp, g, t);
  // The prefetch of x is skipped when K has a partial last iteration, where it would spill.
  if (SHUFFLED && SPLIT > 1 && STEPS % STRIDE == 0) prefetch_x(args);
  if (!GROUPED && !SHUFFLED) prefetch_weights(args, first_column);
  if (!GROUPED) griddepcontrol_wait();
  Activations loaded[M_TILES];
  Weights weights[N_TILES];
  reader.read(0, loaded), reader.read(0, weights);
  // The bias waits in shared memory, where it takes no register. The task's call has none.
  if (!SHUFFLED && threadIdx.x < TILE_N / 2) {
    const u32 column = first_column + 2 * threadIdx.x;
    shared->bias()[threadIdx.x] = args.bias ? load_bias(args.bias, column, args.n) : 0;
  }
  // The next kernel starts after the loop, or its blocks would crowd on the few SMs that have room
  // for them. With a split of K it starts here: otherwise the assembler predicates the setup of the
  // barrier below, and racecheck warns of one thread's own two accesses. To expect the sums later
  // avoids that too, but costs the task's 16x2112x7168 1 to 3% on an H100.
  constexpr bool STARTS_EARLY = SPLIT > 1 && ITERS > 1;
  if (STARTS_EARLY) griddepcontrol_launch_dependents();

  const u32 arrived = cvta_to_shared(&shared->arrived);
  if (SPLIT > 1) {
    if (threadIdx.x == 0) {
      mbarrier_init(arrived, 1);
      mbarrier_arrive_expect_tx(arrived, (SPLIT - 1) * TILE_M * TILE_N * 4);
      fence_mbarrier_init();
    }
    __syncwarp();
    cluster_arrive();
  }

  float acc[N_TILES][M_TILES][4] = {};
  u32 noted = 0;
  constexpr u32 UNROLLED = ITERS * N_TILES <= 8 ? ITERS : 1;
#pragma unroll UNROLLED
  for (u32 iter = 0; iter < ITERS; ++iter) {
    if (reader.has(iter) && !accumulate(loaded, weights, acc)) noted |= 1 << iter % 32;
    reader.read(iter + 1, loaded);
    reader.read(iter + 1, weights);
  }
  if (IS_FP16 && RARELY(noted)) add_outliers(reader, noted, acc);
  if (!STARTS_EARLY) griddepcontrol_launch_dependents();

  UNROLL for (int j = 0; j < N_TILES; ++j) {
    UNROLL for (int i = 0; i < M_TILES; ++i) {
      UNROLL for (int r = 0; r < 4; ++r)
        shared->partials[warp][8 * i + 2 * t + r % 2][16 * j + 8 * (r / 2) + g] = acc[j][i][r];
    }
  }
  if (SPLIT > 1) cluster_wait();
  __syncthreads();
  constexpr u32 PAIRS = TILE_M * TILE_N / 2;
  UNROLL for (u32 first = 0; first < PAIRS; first += THREADS) {
    const u32 index = first + threadIdx.x;
    if (first + THREADS > PAIRS && index >= PAIRS) break;
    const u32 row = index / (TILE_N / 2), column = index % (TILE_N / 2) * 2;
    const u32 out_row = first_row + row, out_column = first_column + column;
    float2 sum = reinterpret_cast<const float2&>(shared->partials[0][row][column]);
    UNROLL for (int source = 1; source < WARPS; ++source) {
      const float2 part = reinterpret_cast<const float2&>(shared->partials[source][row][column]);
      sum = {sum.x + part.x, sum.y + part.y};
    }
    if (rank > 0) {
      st_async(mapa(0, cvta_to_shared(&shared->from_others[rank - 1][index])), sum,
               mapa(0, arrived));
      continue;
    }
    if (SPLIT > 1) mbarrier_wait(arrived, 0);
    UNROLL for (int other = 0; other < SPLIT - 1; ++other) {
      const float2 part = shared->from_others[other][index];
      sum = {sum.x + part.x, sum.y + part.y};
    }
    if (IS_FP16) sum = {sum.x * Fp16Decoder::GAIN, sum.y * Fp16Decoder::GAIN};
    const float2 bias = SHUFFLED ? float2{} : to_floats<HALF_OUT>(shared->bias()[column / 2]);
    // If N is odd, the last tile's first pair can begin one column early. That repeats a result.
    const bool owns_column = out_column + !ALIGNED_N >= own_column;
    const bool wanted = out_row < args.m && out_column < args.n && owns_column;
    epilogue_pair<HALF_OUT, !SHUFFLED>(sum, bias, wanted, [&](u32 pair) {
      store_pair(result_at(args.out, out_row, out_column, args.n), pair, out_column, args.n);
    });
  }
}
