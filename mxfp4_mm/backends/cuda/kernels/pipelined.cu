// The task's call at middling M and short K, in one launch. Like `tiled.cu` it uses wgmma, with
// decoded weights as the register operand. But K is a constant, and A is reordered as it is
// quantized, which allows the cheaper decoding. A block computes the transpose of one tile of C:
//
// - The producer copies A, weights and scales into a ring of stages, one step of K to a stage.
// - Quantizers quantize A in place.
// - Consumers each decode 16 weight rows. TEAMS sets of them take turns at the steps.
//
// A cluster of SPLIT blocks shares K. Partial sums meet in shared memory, in a fixed order.
//
// Parameters, which are macros set by PipelinedConfig in pipelined.py:
//
//   K               The length of a row of A, a multiple of 64.
//   TILE_M          Rows of A in a tile.
//   TILE_N          Weight rows in a tile.
//   SPLIT           Blocks of a cluster that split K.
//   TEAMS           Sets of K-split warpgroups: consumers that split K within a block.
//   QUANTIZE_WARPS  Warps that quantize A.
//   STEP            K in each stage.
//   STAGES          Stages in the ring.
//   ALIGNED_N       Whether 4 divides N, which it does in the task's call.
//   SHARED_BYTES    Dynamic shared memory of a block.
//   SUM_OPERANDS    The accumulators of wgmma, as ptx/mma.cuh describes.
//   WGMMA_OPERANDS  The numbers of its operands, likewise.
#include "decode.cuh"
#include "output.cuh"
#include "ptx/launch.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"
#include "ptx/tma.cuh"
#include "quantize.cuh"

// There is one tensor map, because with more than 256 bytes of arguments every other launch can
// take 0.9 µs longer (measured on an H100).
struct Arguments {
  TensorMap a_map;
  const u8 *a, *codes, *scales;
  u16* out;
  u32 m, n;
};

constexpr u32 M_TILES = TILE_M / 8, GROUPS = TILE_N / 16, PANELS = STEP / 64;
constexpr u32 ALL_STEPS = (K + STEP - 1) / STEP, MAX_STEPS = (ALL_STEPS + SPLIT - 1) / SPLIT;
// The warps that share K for a group of weight rows each finish an equal share of the rows of A.
constexpr u32 PEERS = TEAMS * SPLIT, SHARE = M_TILES / PEERS;

// A tile of scales covers 256 values. Where one warp takes both of its steps, they form a RUN, and
// only the first brings the scales.
constexpr u32 RUN = TEAMS == 1 && STEP == 128 && ALL_STEPS % (2 * SPLIT) == 0 ? 2 : 1;

// If all steps fit the ring, the last warp fetches them before it takes its other role.
constexpr bool REFILL = MAX_STEPS > STAGES;
constexpr u32 FIRST_STEPS = REFILL ? STAGES : MAX_STEPS;
constexpr u32 CONSUMER_WARPS = TEAMS * GROUPS, WARPS = CONSUMER_WARPS + QUANTIZE_WARPS + REFILL;

// A step of A is so many pieces of one block for each lane, and so many warps share them.
constexpr u32 PIECES = M_TILES * STEP / 128,
              QUANTIZERS = QUANTIZE_WARPS < PIECES ? QUANTIZE_WARPS : PIECES;

// Offsets in shared memory. A stage's barriers say that raw A is FETCHED, that both operands are
// READY, and that it is EMPTY again. SUMMED says that a warp's partial sums have arrived.
constexpr u32 A_BYTES = TILE_M * STEP * 2, CODE_BYTES = TILE_N * STEP / 2, SCALE_BYTES = TILE_N * 8;
constexpr u32 PARTIAL_BYTES = SHARE * 512;
constexpr u32 CODES = STAGES * A_BYTES, SCALES = CODES + STAGES * CODE_BYTES,
              PARTIALS = SCALES + STAGES * SCALE_BYTES;
constexpr u32 FETCHED = PARTIALS + CONSUMER_WARPS * (PEERS - 1) * PARTIAL_BYTES;
constexpr u32 READY = FETCHED + STAGES * 8, EMPTY = READY + STAGES * 8, SUMMED = EMPTY + STAGES * 8;
static_assert(SUMMED + CONSUMER_WARPS * 8 == SHARED_BYTES);

struct Block {
  u32 base;  // of shared memory
  u32 rank, first_row, first_group, first_step, steps;

  DEVICE static u32 stage(u32 step) { return REFILL ? step % STAGES : step; }
  DEVICE u32 barrier(u32 kind, u32 step) const { return base + kind + stage(step) * 8; }
  DEVICE void wait(u32 kind, u32 step) const {
    mbarrier_wait(barrier(kind, step), REFILL ? step / STAGES % 2 : 0);
  }
};

struct Producer {
  static constexpr u32 GROUP_BYTES = STEP * 8;
  const Block& block;
  const Arguments& args;

  // Codes lie together for each group of 16 rows, and scales for each two groups. Past N the
  // last rows are used again. Past K the stage keeps what it had, which meets only zeros of A.
  DEVICE void fetch(u32 step) const {
    const u32 ready = block.barrier(READY, step), fetched = block.barrier(FETCHED, step);
    const u32 stage = block.stage(step), at = block.first_step + step;
    const u32 bytes = K % STEP ? min(GROUP_BYTES, K * 8 - at * GROUP_BYTES) : GROUP_BYTES;
    const bool has_scales = step % RUN == 0;
    if (elect_one_sync()) {
      mbarrier_arrive_expect_tx(fetched, A_BYTES);
      tma_load_3d(block.base + stage * A_BYTES, args.a_map, 0, block.first_row, at * PANELS,
                  fetched);
      mbarrier_arrive_expect_tx(ready, GROUPS * bytes + has_scales * SCALE_BYTES);
      const u32 last_group = args.n / 16 - 1;
      UNROLL for (u32 i = 0; i < GROUPS; ++i) {
        const u32 group = min(block.first_group + i, last_group);
        tma_load_1d(block.base + CODES + stage * CODE_BYTES + i * GROUP_BYTES,
                    args.codes + (group * (K * 8) + at * GROUP_BYTES), bytes, ready);
      }
      if (!has_scales) return;
      UNROLL for (u32 i = 0; i < GROUPS / 2; ++i) {
        const u32 pair = min(block.first_group / 2 + i, last_group / 2);
        tma_load_1d(block.base + SCALES + stage * SCALE_BYTES + i * 256,
                    args.scales + (pair * ceil_div(K, 256) + at * STEP / 256) * 256, 256, ready);
      }
    }
  }

  DEVICE void init_barriers(u32 step) const {
    if (!elect_one_sync()) return;
    mbarrier_init(block.barrier(FETCHED, step), 1);
    mbarrier_init(block.barrier(READY, step), 1 + QUANTIZERS);
    if (REFILL) mbarrier_init(block.barrier(EMPTY, step), 32 * GROUPS);
    fence_mbarrier_init();
  }

  // The first copies go out before the block meets.
  DEVICE void start() const {
    if (elect_one_sync()) prefetch_tensormap(args.a_map);
    init_barriers(0);
    named_barrier_sync<32>();
    griddepcontrol_wait();
    if (block.steps) fetch(0);
  }

  // The blocks that share rows of A each bring a few lines of its next steps into L2. Otherwise
  // those would queue behind the weights.
  DEVICE void prefetch_a(u32 lane) const {
    constexpr u32 LINES = 8;
    const u32 line = blockIdx.y * LINES + lane, row = block.first_row + line % TILE_M;
    const u32 panel = (block.first_step + 1) * PANELS + line / TILE_M;
    const u32 end = min((block.first_step + block.steps) * PANELS, K / 64);
    if (lane < LINES && row < args.m && panel < end)
      prefetch_l2(args.a + (row * (K * 2) + panel * 128));
  }

  // Two consumers, who would otherwise be idle, take turns at the other steps that fit the ring.
  DEVICE void fill_ring(u32 warp) const {
    if (warp >= 2) return;
    griddepcontrol_wait();
#pragma unroll 1
    for (u32 step = 1 + warp; step < min(FIRST_STEPS, block.steps); step += 2)
      fetch(step);
  }

  DEVICE void refill_ring() const {
#pragma unroll 1
    for (u32 step = STAGES; step < block.steps; ++step) {
      block.wait(EMPTY, step - STAGES);
      fetch(step);
    }
  }
};

DEVICE void quantize_steps(const Block& block, u32 quantizer, u32 lane) {
  // A piece is 2048 bytes: 16 rows of a panel.
  u32 own = block.base + lane / 16 * 1024 + lane % 8 * 128 + (lane / 8 % 2 * 4 ^ lane % 8) * 16;
  pin(own);
#pragma unroll 1
  for (u32 step = quantizer / QUANTIZERS; step < block.steps; step += QUANTIZE_WARPS / QUANTIZERS) {
    block.wait(FETCHED, step);
#pragma unroll 1
    for (u32 iter = 0; iter < PIECES / QUANTIZERS; ++iter) {
      const u32 first =
          own + block.stage(step) * A_BYTES + (iter * QUANTIZERS + quantizer % QUANTIZERS) * 2048;
      alignas(16) u32 x[16];
      UNROLL for (int w = 0; w < 4; ++w)
        reinterpret_cast<uint4*>(x)[w] = ld_shared_v4(first ^ w * 16);
      quantize_any(x, block_exponent(peak_of(x)));
      UNROLL for (int p = 0; p < 4; ++p)
        st_shared_v4(first ^ p * 16,
                     {pair_of(x, p), pair_of(x + 4, p), pair_of(x + 8, p), pair_of(x + 12, p)});
    }
    fence_proxy_async_shared();
    __syncwarp();
    if (elect_one_sync()) mbarrier_arrive(block.barrier(READY, step));
  }
}

// Lane (g, t) works on weight rows 2 g and 2 g + 1, so that its results are neighbours in C.
// For g >= 4 they are swapped, which keeps ldmatrix free of bank conflicts.
DEVICE u32 weight_row(u32 g, u32 half) {
  return 2 * g + (half ^ g / 4);
}

using Accumulators = float[M_TILES * 4];

struct Consumer {
  // Blocks of 32 decoded for each wgmma group. Large blocks have registers for only one.
  static constexpr u32 BATCH = TILE_M >= 128 || WARPS > 20 ? 1 : 2;
  const Block& block;
  u32 codes_at, scales_at, scan_at, selector;

  DEVICE Consumer(const Block& block, u32 group, u32 lane) : block(block) {
    pin(codes_at = block.base + CODES + group * STEP * 8 + lane / 16 * 256 +
                   weight_row(lane % 8, lane / 8 % 2) * 16);
    pin(scales_at = block.base + SCALES + group / 2 * 256 + lane / 4 * 8);
    pin(scan_at = block.base + SCALES + group / 4 * 512 + lane * 16);
    // With this, prmt takes each row's scale byte, and copies its top bit into the byte above.
    pin(selector = (lane < 16 ? 0xC480 : 0x80C4) + group % 2 * 0x1111);
  }

  // What a lane reads of a step before it multiplies.
  struct Loaded {
    u32 codes[4];     // of the first panel, indexed by 2 * block + row
    uint2 scales[4];  // word c of each row holds the scales of blocks c and c + 4
  };

  // Wait for a run, and say whether it has a large scale. All four warps of a warpgroup scan the
  // same bytes, because they must run the same wgmma instructions.
  DEVICE bool load(u32 step, Loaded& loaded) const {
    const u32 stage = block.stage(step);
    block.wait(READY, step);
    const uint4 scanned = ld_shared_v4(scan_at + stage * SCALE_BYTES);
    ldmatrix_x4(loaded.codes, codes_at + stage * CODE_BYTES);
    UNROLL for (int c = 0; c < 4; ++c)
      loaded.scales[c] = ld_shared_v2(scales_at + stage * SCALE_BYTES + c * 64);
    const u32 bits = scanned.x | scanned.y | scanned.z | scanned.w;
    return __any_sync(ALL_LANES, bits & LARGE_SCALE * 0x01010101);
  }

  template <bool ANY_RANGE>
  DEVICE void multiply(u32 step, u32 within_run, const Loaded& loaded, Accumulators& acc) const {
    const u32 stage = block.stage(step), at = block.first_step + step;
    const u64 panels = wgmma_descriptor((block.base & 0x3FFFF) / 16 + stage * (A_BYTES / 16));
    u32 codes[PANELS][4] = {{loaded.codes[0], loaded.codes[1], loaded.codes[2], loaded.codes[3]}};
    UNROLL for (u32 first = 0; first < 2 * PANELS; first += BATCH) {
      const u32 p = first / 2;
      if (first % 2 == 0 && p + 1 < PANELS)
        ldmatrix_x4(codes[p + 1], codes_at + stage * CODE_BYTES + (p + 1) * 512);
      // This frees the registers of the batch before last.
      if (first >= 2 * BATCH || !REFILL) wgmma_wait<1>();
      u32 w[BATCH][2][4];
      UNROLL for (u32 b = 0; b < BATCH; ++b) {
        const uint2 word = loaded.scales[(first + b) % 4];
        const u32 upper_half = STEP == 256 ? p / 2 : RUN > 1 ? within_run : at % 2;
        u32 bytes = prmt(word.x, word.y, selector + upper_half * 0x2222);
        // Past K, A is zero, but a padding scale of NaN would still get through.
        if (ANY_RANGE) bytes &= K % STEP == 0 || at * PANELS + p < K / 64 ? 0xFF * BOTH : 0;
        const u32 factors = decode_factors<ANY_RANGE>(bytes);
        UNROLL for (int row = 0; row < 2; ++row) {
          decode_word<ANY_RANGE>(codes[p][(first + b) % 2 * 2 + row], both_halves(factors, row),
                                 w[b][row]);
          UNROLL for (u32& pair : w[b][row])
            pin(pair);
        }
      }
      wgmma_fence();
      UNROLL for (u32 i = 0; i < 2 * BATCH; ++i) {
        const u32 *upper = w[i / 2][0] + i % 2 * 2, *lower = w[i / 2][1] + i % 2 * 2;
        wgmma<16>(acc, upper, lower, panels + (p * TILE_M * 8 + first % 2 * 4 + i * 2));
      }
      wgmma_commit();
    }
    // Unless its stage is needed again, a step runs on into the next.
    if (REFILL) finish(acc), mbarrier_arrive(block.barrier(EMPTY, step));
  }

  static DEVICE void finish(Accumulators& acc) {
    wgmma_wait<0>();
    UNROLL for (float& value : acc)
      pin(value);
  }

  template <bool ANY_RANGE>
  DEVICE void multiply_run(u32 step, Loaded& loaded, Accumulators& acc) const {
    multiply<ANY_RANGE>(step, 0, loaded, acc);
    if (RUN == 1) return;
    block.wait(READY, step + 1);
    ldmatrix_x4(loaded.codes, codes_at + block.stage(step + 1) * CODE_BYTES);
    multiply<ANY_RANGE>(step + 1, 1, loaded, acc);
  }

  // The fast decoding serves until the first large scale.
  DEVICE void multiply_all(u32 team, Accumulators& acc) const {
    Loaded loaded;
    u32 step = team;
    // ptxas 12.8 to 13.5 miscompile the unrolled loop if the teams have unequal numbers of steps.
#pragma unroll(REFILL || MAX_STEPS % TEAMS ? 1 : 2 / RUN)
    for (; step < block.steps && !load(step, loaded); step += TEAMS * RUN)
      multiply_run<false>(step, loaded, acc);
    finish(acc);
#pragma unroll 1
    for (; RARELY(step < block.steps); step += TEAMS * RUN) {
      load(step, loaded);
      multiply_run<true>(step, loaded, acc);
      finish(acc);
    }
  }
};

using Share = float[SHARE * 4];

// Send each peer its share of `acc`, and add what the peers send to this warp's own.
DEVICE void reduce_split_k(const Block& block, u32 team, u32 group, u32 lane,
                           const Accumulators& acc, Share& own) {
  const auto inbox = [&](u32 team) {
    return block.base + PARTIALS + (team * GROUPS + group) * (PEERS - 1) * PARTIAL_BYTES +
           lane * 16;
  };
  const auto summed = [&](u32 team) { return block.base + SUMMED + (team * GROUPS + group) * 8; };
  const u32 self = block.rank * TEAMS + team;
  UNROLL for (u32 peer = 0; peer < PEERS; ++peer) {
    const float* share = acc + peer * SHARE * 4;
    const auto bits = [&](u32 i) -> uint4 {
      const float* v = share + 4 * i;
      return {__float_as_uint(v[0]), __float_as_uint(v[1]), __float_as_uint(v[2]),
              __float_as_uint(v[3])};
    };
    const u32 target = inbox(peer % TEAMS) + (self - (self > peer)) * PARTIAL_BYTES;
    if (peer == self) {
      UNROLL for (u32 i = 0; i < SHARE * 4; ++i)
        own[i] = share[i];
    } else if (TEAMS > 1 && peer / TEAMS == block.rank) {
      UNROLL for (u32 i = 0; i < SHARE; ++i)
        st_shared_v4(target + i * 512, bits(i));
      mbarrier_arrive(summed(peer % TEAMS));
    } else {
      const u32 remote = mapa(peer / TEAMS, target),
                barrier = mapa(peer / TEAMS, summed(peer % TEAMS));
      UNROLL for (u32 i = 0; i < SHARE; ++i)
        st_async(remote + i * 512, bits(i), barrier);
    }
  }
  if (PEERS == 1) return;
  if (elect_one_sync()) mbarrier_arrive_expect_tx(summed(team), (PEERS - TEAMS) * PARTIAL_BYTES);
  mbarrier_wait(summed(team), 0);
  UNROLL for (u32 other = 1; other < PEERS; ++other) {
    UNROLL for (u32 i = 0; i < SHARE; ++i) {
      const uint4 part = ld_shared_v4(inbox(team) + (other - 1) * PARTIAL_BYTES + i * 512);
      own[4 * i] += __uint_as_float(part.x), own[4 * i + 1] += __uint_as_float(part.y);
      own[4 * i + 2] += __uint_as_float(part.z), own[4 * i + 3] += __uint_as_float(part.w);
    }
  }
}

// WHOLE says that all of the rows lie within M.
template <bool WHOLE>
DEVICE void store_share(u16* out, u32 m, u32 n, u32 first_row, u32 first_column, u32 lane,
                        const Share& acc) {
  const u32 row = first_row + lane % 4 * 2,
            order = lane < 16 ? 0x3210 : 0x1032;  // see `weight_row`
  u16* target = out + (row * n + first_column + lane / 4 * 2);
  UNROLL for (int i = 0; i < 2 * SHARE; ++i) {
    const u32 below = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
    const u32 pair = __byte_perm(to_bf16x2(acc[at], acc[at + 2]), 0, order);
    store_pair_if(WHOLE || row + below < m, target + u64(n) * below, pair);
  }
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, 1)
#if SPLIT > 1
    __cluster_dims__(SPLIT, 1, 1)
#endif
        mxfp4_pipelined(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) u8 shared[];
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const u32 rank = blockIdx.x % SPLIT, first_step = rank * ALL_STEPS / SPLIT;
  const u32 steps = ALL_STEPS % SPLIT ? (rank + 1) * ALL_STEPS / SPLIT - first_step : MAX_STEPS;
  const Block block = {cvta_to_shared(shared),
                       rank,
                       blockIdx.x / SPLIT * TILE_M,
                       (blockIdx.z * 32768 + blockIdx.y) * GROUPS,
                       first_step,
                       steps};
  const Producer producer = {block, args};

  if (warp == WARPS - 1) {
    producer.start();
  } else {
    if (warp == WARPS - 2) producer.prefetch_a(lane);
#pragma unroll 1
    for (u32 step = 1 + warp; step < FIRST_STEPS; step += WARPS - 1)
      producer.init_barriers(step);
  }
  if (PEERS > 1 && warp < CONSUMER_WARPS && elect_one_sync()) {
    mbarrier_init(block.base + SUMMED + warp * 8, 1 + 32 * (TEAMS - 1));
    fence_mbarrier_init();
  }
  __syncthreads();
  if (SPLIT > 1) cluster_arrive();
  producer.fill_ring(warp);
  if (SPLIT > 1) cluster_wait();  // from here on, the other blocks' barriers exist
  if (REFILL && warp == WARPS - 1) return producer.refill_ring();
  if (warp >= CONSUMER_WARPS) return quantize_steps(block, warp - CONSUMER_WARPS, lane);

  const u32 team = TEAMS > 1 ? warp / GROUPS : 0, group = TEAMS > 1 ? warp % GROUPS : warp;
  Accumulators acc = {};
  Consumer(block, group, lane).multiply_all(team, acc);
  griddepcontrol_launch_dependents();
  Share own;
  reduce_split_k(block, team, group, lane, acc, own);
  const u32 row = block.first_row + (rank * TEAMS + team) * SHARE * 8,
            column = (block.first_group + group) * 16;
  if (column >= args.n) return;
  if (row + 8 * SHARE <= args.m)
    return store_share<true>(args.out, args.m, args.n, row, column, lane, own);
  store_share<false>(args.out, args.m, args.n, row, column, lane, own);
}
