"""The GEMM kernel, which can quantize A as it goes, and the kernel that ends a split of K.

B is loaded as rows of 1,024 bytes, one wave's load each. Triton deals the rows to the waves in
turn, so each lane gets the very bytes that its MFMA takes, and B never passes through shared
memory. That is only a matter of speed: where Triton picks another layout, it moves the data.

`FOLD` stacks parts of K as extra rows and columns of one product, and keeps its diagonal. Up to 16
rows that costs no MFMA, and it needs no counter in memory, which two streams could not share.
"""

import triton
import triton.language as tl

from mxfp4_mm.backends.triton.format import tl_multiply, tl_quantize, tl_scale_offset


@triton.jit
def tl_own_tile(
    tiles_m: tl.tensor,
    TILES_N: tl.constexpr,
    SPLIT: tl.constexpr,
    CHIPLETS: tl.constexpr,
    MANY_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's part of K, and the row and column of its tile."""
    program, tiles_m = tl.program_id(0).to(tl.uint32), tl.cast(tiles_m, tl.uint32)  # to divide fast
    if CHIPLETS > 1:
        # Programs go to the chiplets in turn. Give each chiplet a run of tiles, down the columns
        # of a band 8 tiles high, so that those that run together share both operands in its L2.
        count, chiplet = tiles_m * TILES_N * SPLIT, program % CHIPLETS
        program = program // CHIPLETS + chiplet * (count // CHIPLETS)
        program += tl.minimum(chiplet, count % CHIPLETS)
        top, place = program // (8 * TILES_N * SPLIT) * 8, program % (8 * TILES_N * SPLIT)
        height = tl.minimum(tiles_m - top, 8)
        tile_m, tile_n = top + place % height, place // height % TILES_N
        part = place // height // TILES_N % SPLIT
    else:
        part, tile_n, tile_m = program % SPLIT, program // SPLIT, 0
        if MANY_ROWS:
            tile_m, tile_n = tile_n // TILES_N, tile_n % TILES_N
    return part.to(tl.int32), tl.cast(tile_m, tl.int32), tile_n.to(tl.int32)


@triton.jit
def tl_load(
    pointers: tl.tensor, inside: tl.tensor, RAGGED: tl.constexpr, CACHE: tl.constexpr
) -> tl.tensor:
    if RAGGED:
        values = tl.load(pointers, inside, other=0.0, cache_modifier=CACHE)
    else:
        values = tl.load(pointers, cache_modifier=CACHE)
    return values


@triton.jit
def _tl_load_input(
    a_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    K: tl.constexpr,
    STEP: tl.constexpr,
    RAGGED_K: tl.constexpr,
) -> tl.tensor:
    """`STEP` columns of A: bf16, or packed and with their scales if `scale_ptr` is given."""
    if scale_ptr is None:
        k = start + tl.arange(0, STEP)
        a = tl_load(a_ptr + (rows * K + k), k < K, RAGGED_K, "")
    else:
        pairs, blocks = start // 2 + tl.arange(0, STEP // 2), start // 32 + tl.arange(0, STEP // 32)
        a = (
            tl_load(a_ptr + (rows * (K // 2) + pairs), pairs < K // 2, RAGGED_K, ""),
            tl_load(scale_ptr + tl_scale_offset(rows, blocks, K), blocks < K // 32, RAGGED_K, ""),
        )
    return a


@triton.jit
def _tl_wave_loads(
    tile_n: tl.tensor,
    start: tl.tensor,
    DEPTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    FOLD: tl.constexpr,
    WAVES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each load of 16 rows by `DEPTH`: its group of 32 rows, which half, and where along K."""
    GROUPS: tl.constexpr = BLOCK_N // 32
    DEPTHS: tl.constexpr = BLOCK_K // DEPTH
    load = tl.arange(0, FOLD * GROUPS * DEPTHS * 2)[:, None]  # (round, depth, half, wave)
    slot = load // (DEPTHS * 2 * WAVES) * WAVES + load % WAVES
    k = start + slot // GROUPS * BLOCK_K + load // (2 * WAVES) % DEPTHS * DEPTH
    return tile_n * GROUPS + slot % GROUPS, load // WAVES % 2, k


@triton.jit
def _tl_load_weights(
    b_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    tile_n: tl.tensor,
    start: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    FOLD: tl.constexpr,
    WAVES: tl.constexpr,
    RAGGED_K: tl.constexpr,
    CACHE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Packed `[FOLD * BLOCK_N, BLOCK_K/2]` and its scales, from `start` along K.

    Rows come in the order (round, half, wave, 16 rows). This gives a wave both halves of a group
    of 32 rows, whose scales share a word.
    """
    ROWS: tl.constexpr = FOLD * BLOCK_N
    ROUNDS: tl.constexpr = ROWS // 32 // WAVES

    group, half, k = _tl_wave_loads(tile_n, start, 256, BLOCK_N, BLOCK_K, FOLD, WAVES)
    if N % BLOCK_N:  # rows past N repeat the last ones, and are never stored
        group = tl.minimum(group, (N - 1) // 32)
    offsets = group * ((K + 255) // 256 * 256) + k + tl.arange(0, 256)
    offsets = tl.max_contiguous(offsets, [1, 4])  # one word for each lane
    words = tl_load(scale_ptr + offsets, k < K, RAGGED_K, CACHE)
    first, second = words.reshape(words.shape[0], 128, 2).split()
    scales = tl.where(half == 0, first, second)
    if RAGGED_K:  # padding may be NaN, which a zero would not cancel
        index = tl.arange(0, 128)
        scales = tl.where(k + index % 2 * 128 + index // 32 * 32 < K, scales, 0)
    scales = scales.reshape(ROUNDS, BLOCK_K // 256, 2 * WAVES, 4, 16, 2).permute(0, 2, 4, 1, 5, 3)

    group, half, k = _tl_wave_loads(tile_n, start, 128, BLOCK_N, BLOCK_K, FOLD, WAVES)
    panel = group * 2 + half
    if N % BLOCK_N:
        panel = tl.minimum(panel, N // 16 - 1)
    offsets = k * 8 + tl.arange(0, 1024)
    packed = tl_load(b_ptr + (panel * (8 * K) + offsets), offsets < 8 * K, RAGGED_K, CACHE)
    packed = packed.reshape(ROUNDS, BLOCK_K // 128, 2 * WAVES, 4, 16, 16).permute(0, 2, 4, 1, 3, 5)
    return packed.reshape(ROWS, BLOCK_K // 2), scales.reshape(ROWS, BLOCK_K // 32)


@triton.jit
def _tl_halve_diagonal(x: tl.tensor) -> tl.tensor:
    """Halve the last two axes, adding neighbours on their diagonal.

    A masked `tl.sum` would be shorter, but Triton 3.6 gets it wrong for some layouts of the waves.
    """
    HALF: tl.constexpr = x.shape[3] // 2
    blocks = x.reshape(x.shape[0], x.shape[1], HALF, 2, HALF, 2).permute(0, 1, 2, 4, 3, 5)
    left, right = blocks.split()
    return left.split()[0] + right.split()[1]


@triton.jit(do_not_specialize=["m"])
def mxfp4_gemm_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    b_scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    m: tl.tensor,
    a_scale_ptr: tl.tensor,
    FIXED_M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT: tl.constexpr,
    FOLD: tl.constexpr,
    UNROLL: tl.constexpr,
    TRIPS: tl.constexpr,
    WAVES: tl.constexpr,
    CHIPLETS: tl.constexpr,
    LOAD_CACHE: tl.constexpr,
    STORE_CACHE: tl.constexpr,
    FP4_CONVERSION: tl.constexpr,
    SCALED_MATRIX: tl.constexpr,
    IN_FLOAT32: tl.constexpr,
) -> None:
    """One tile of `out [SPLIT, m, N]`. A is bf16 if `a_scale_ptr` is None, and packed otherwise."""
    STEP: tl.constexpr = FOLD * BLOCK_K
    RAGGED_K: tl.constexpr = SPLIT * TRIPS * UNROLL * STEP != K
    RAGGED_M: tl.constexpr = FIXED_M == 0 or FIXED_M % BLOCK_M != 0
    TILES_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    if FIXED_M:
        m = FIXED_M
    MANY_ROWS: tl.constexpr = FIXED_M == 0 or FIXED_M > BLOCK_M
    part, tile_m, tile_n = tl_own_tile(tl.cdiv(m, BLOCK_M), TILES_N, SPLIT, CHIPLETS, MANY_ROWS)

    rows = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    a_rows = tl.minimum(rows, m - 1) if RAGGED_M else rows
    total = tl.zeros((BLOCK_M * FOLD, FOLD * BLOCK_N), tl.float32)
    for trip in range(TRIPS):
        start = (part * TRIPS + trip) * (UNROLL * STEP)
        # Every load of a trip is issued before any is used, so that their latencies overlap.
        # A goes first: loads return in order, and it is quantized while B is on its way.
        inputs: tl.tuple = ()
        weights: tl.tuple = ()
        operands: tl.tuple = ()
        for step in tl.static_range(UNROLL):
            k = start + step * STEP
            inputs += (_tl_load_input(a_ptr, a_scale_ptr, a_rows, k, K, STEP, RAGGED_K),)
        for step in tl.static_range(UNROLL):
            weights += (
                _tl_load_weights(
                    b_ptr, b_scale_ptr, tile_n, start + step * STEP,
                    N, K, BLOCK_N, BLOCK_K, FOLD, WAVES, RAGGED_K, LOAD_CACHE,
                ),
            )  # fmt: skip
        for step in tl.static_range(UNROLL):
            operands += (
                tl_quantize(inputs[step], FP4_CONVERSION) if a_scale_ptr is None else inputs[step],
            )
        for step in tl.static_range(UNROLL):
            a = operands[step][0].reshape(BLOCK_M * FOLD, BLOCK_K // 2)
            a_scales = operands[step][1].reshape(BLOCK_M * FOLD, BLOCK_K // 32)
            b, b_scales = weights[step]
            total = tl_multiply(a, a_scales, b, b_scales, total, SCALED_MATRIX, IN_FLOAT32)

    index = tl.arange(0, BLOCK_N)
    if FOLD > 1:
        # Every stretch of A met every stretch of B. Only those at the same place in K count.
        total = total.reshape(BLOCK_M, FOLD, FOLD * BLOCK_N // 32 // WAVES, 2, WAVES, 16)
        total = total.permute(0, 1, 2, 4, 3, 5).reshape(BLOCK_M, FOLD, FOLD, BLOCK_N)
        total = total.permute(0, 3, 1, 2)
        for _ in tl.static_range(3):  # FOLD is 8 at most
            if total.shape[3] > 1:
                total = _tl_halve_diagonal(total)
        total = total.reshape(BLOCK_M, BLOCK_N)
    else:
        panel = index // 16
        group = panel // (2 * WAVES) * WAVES + panel % WAVES
        index = group * 32 + panel // WAVES % 2 * 16 + index % 16
    columns = tile_n * BLOCK_N + index
    inside = (rows < m if RAGGED_M else True) & (columns < N if N % BLOCK_N else True)
    pointers = out_ptr + ((part * m + rows) * N + columns)
    tl.store(pointers, total.to(out_ptr.dtype.element_ty), inside, cache_modifier=STORE_CACHE)


@triton.jit(do_not_specialize=["m"])
def mxfp4_reduce_kernel(
    parts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    m: tl.tensor,
    FIXED_M: tl.constexpr,
    N: tl.constexpr,
    SPLIT: tl.constexpr,
    SIZE: tl.constexpr,
    STORE_CACHE: tl.constexpr,
) -> None:
    """Add float32 `parts [SPLIT, m, N]`, always in the same order."""
    count = (FIXED_M if FIXED_M else m) * N
    index = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    inside = None if FIXED_M and FIXED_M * N % SIZE == 0 else index < count
    total = tl.load(parts_ptr + index, inside)
    for part in tl.static_range(1, SPLIT):
        total += tl.load(parts_ptr + (part * count + index), inside)
    tl.store(out_ptr + index, total, inside, cache_modifier=STORE_CACHE)  # which rounds it
