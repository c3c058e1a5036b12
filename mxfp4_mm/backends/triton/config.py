"""Configurations of the Triton kernels: a table for the task's shapes and a rule for the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mxfp4_mm.errors import InputError, require_choices
from mxfp4_mm.layouts import ceil_div
from mxfp4_mm.problem import Problem
from mxfp4_mm.shapes import Shape
from mxfp4_mm.target import MI355X, Capabilities

_CHOICES: dict[str, Sequence[int | str]] = {
    "block_m": (4, 8, 16, 32, 64, 128, 256),
    "block_n": (32, 64, 128, 256, 512),
    "block_k": (128, 256, 512, 1024, 2048),
    "num_warps": (2, 4, 8),  # with one wave, Triton 3.6 gives up the scaled MFMA
    "num_stages": (1, 2, 3, 4),
    "waves_per_eu": range(9),
    "unroll_k": range(1, 17),
    "split_k": range(1, 33),
    "fold_k": (1, 2, 4, 8),
    "chiplet_order": (False, True),
    "quantize_once": (False, True),
    "weight_cache_hint": ("", ".cg"),
    "store_cache_hint": ("", ".wt"),
}


@dataclass(frozen=True)
class FusedConfig:
    """How one problem is launched, by either kernel. Tuning tables store these fields by name."""

    block_m: int = 16
    block_n: int = 64
    block_k: int = 256
    num_warps: int = 4
    num_stages: int = 2  # depth of Triton's pipeline, where a loop over K remains
    waves_per_eu: int = 0  # the occupancy that AMD's compiler aims at; 0 lets it choose
    unroll_k: int = 1  # up to this many steps along K issue all their loads before using any
    split_k: int = 1  # up to this many workgroups share K, and a second launch adds them up
    fold_k: int = 1  # this many sets of waves in a workgroup share K, with no second launch
    chiplet_order: bool = False  # keep tiles that share weights on one of the MI355X's 8 chiplets
    quantize_once: bool = False  # quantize A to MXFP4 in a launch of its own
    weight_cache_hint: str = ""  # Triton's cache modifier for loads of B and its scales
    store_cache_hint: str = ""  # and for stores

    def __post_init__(self) -> None:
        require_choices(self, **_CHOICES)
        # Far beyond any GPU's registers, the compiler takes minutes and then spills.
        if (size := fused_thread_bytes(vars(self))) > 4096:
            raise InputError(
                "block_m, block_n, block_k, fold_k and unroll_k: expected at most 4096 bytes "
                f"for each thread of num_warps = {self.num_warps}, got {size}"
            )


def fused_thread_bytes(fields: dict[str, Any]) -> int:
    """One thread's share of the loads in flight and of the sums, in a wave of 64."""
    rows, columns, fold = fields["block_m"], fields["block_n"], fields["fold_k"]
    depth = fields["block_k"] * fields["unroll_k"] * fold
    loads = (rows * (1 if fields["quantize_once"] else 4) + columns) * depth // 2
    return (loads + 4 * rows * columns * fold**2) // (64 * fields["num_warps"])


# These start from what the leaderboard's rank 8 measured on an MI355X. K steps are
# widened or unrolled until a workgroup waits for memory once. At K = 512, tiles are 64 wide,
# which keeps B out of LDS or uses more compute units, still in one round.
_GFX950_TABLE = {
    Shape(4, 2880, 512): FusedConfig(4, 64, 512, waves_per_eu=2, weight_cache_hint=".cg"),
    Shape(16, 2112, 7168): FusedConfig(
        16, 128, 512, waves_per_eu=3, split_k=14, weight_cache_hint=".cg"
    ),
    Shape(32, 4096, 512): FusedConfig(8, 64, 512, waves_per_eu=3, weight_cache_hint=".cg"),
    Shape(32, 2880, 512): FusedConfig(8, 64, 512, waves_per_eu=2),
    # Its 224 workgroups put one wave on each SIMD. Aiming at two makes Triton 3.8 spill.
    Shape(64, 7168, 2048): FusedConfig(16, 128, 2048, waves_per_eu=1, weight_cache_hint=".cg"),
    Shape(256, 3072, 1536): FusedConfig(16, 256, 512, num_warps=8, waves_per_eu=2, unroll_k=3),
}


def fused_workgroups(shape: Shape, block_m: int, block_n: int) -> int:
    return ceil_div(shape.m, block_m) * ceil_div(shape.n, block_n)


_TILES = ((32, 64), (32, 128), (64, 64), (64, 128), (128, 128), (128, 256), (256, 256))


def cheapest_cut(
    shape: Shape, tiles: Sequence[tuple[int, int]], x_bytes: float, units: int, groups: int = 1
) -> tuple[int, int, int]:
    """The rows, columns and split of K that leave the busiest compute unit the least work."""
    m, n, k = shape

    def work(cut: tuple[int, int, int]) -> float:
        """In bytes loaded. A byte of x times 170 columns counts as one, and a launch as 2^17."""
        rows, columns, split = cut
        rounds = ceil_div(groups * fused_workgroups(shape, rows, columns) * split, units)
        loop = (rows * x_bytes * (1 + columns / 170) + columns / 2) * k / split
        return rounds * loop + (split > 1) * (2**17 + 16 * split * groups * m * n / units)

    few = [tile for tile in tiles if m < 2048 and groups * fused_workgroups(shape, *tile) < units]
    splits = [(*tile, split) for tile in few for split in (2, 4, 8, 16) if k >= 1024 * split]
    return min([(*tile, 1) for tile in tiles] + splits, key=work)


def takes_scaled(gpu: Capabilities, rows: int, warps: int) -> bool:
    """Elsewhere Triton has a software product of its own, which is wrong at extreme scales."""
    return gpu.scaled_matrix and rows >= gpu.scaled_rows and (warps >= 4 or gpu.scaled_rows < 64)


def default_fused_config(shape: Shape, gpu: Capabilities) -> FusedConfig:
    """The configuration for an untuned shape."""
    if gpu.kind == "gfx950" and shape in _GFX950_TABLE:
        return _GFX950_TABLE[shape]
    # Only the power of two above M counts, so that a new M seldom needs a new kernel.
    shape = shape._replace(m=1 << (shape.m - 1).bit_length())
    m, n, k = shape
    if not gpu.fp4_conversion:
        # On gfx942, large tiles halve the decoding, so it takes them once they fill the GPU.
        is_large = gpu.vendor == "amd" and fused_workgroups(shape, 128, 128) >= 256
        rows = max(min(m, 128 if gpu.scaled_matrix or is_large else 64), 16, gpu.scaled_rows)
        columns, warps = (128, 8) if min(m, rows) == 128 else (64, 4)
        split = min(256 // fused_workgroups(shape, rows, columns), k // 512, 16) if k >= 2048 else 1
        once = m > 64 or rows > 64
        return FusedConfig(rows, columns, 256, warps, split_k=max(split, 1), quantize_once=once)
    # Each column of tiles quantizes all of A, which rules out tall tiles. Large problems need them.
    if m > 256 or (m > 16 and m * n * k > 1.5e9):
        rows, columns, split = cheapest_cut(shape, _TILES[:-1], 0.5, MI355X.compute_units)
        # With two stages, Triton 3.6 waits for a trip's loads before it issues the trip's MFMAs.
        return FusedConfig(
            rows, columns, 256 if rows > 64 or k < 2048 else 512, 8 if columns > 128 else 4, 3, 2,
            split_k=split, chiplet_order=True, quantize_once=True,
        )  # fmt: skip
    block_m = min(max(m, 4), 16)
    # The narrowest tile that gives no compute unit a second workgroup.
    fitting = (w for w in (64, 128) if fused_workgroups(shape, block_m, w) <= MI355X.compute_units)
    block_n = next(fitting, 256)
    block_k, split = 512 if k > 256 else 256, 1
    if k >= 4096:  # a second launch pays only for long K
        spare = MI355X.compute_units // fused_workgroups(shape, block_m, block_n)
        split = max(1, min(spare, k // 512, 16))
    steps = ceil_div(k, block_k * split)
    return FusedConfig(
        block_m,
        block_n,
        block_k,
        num_warps=8 if block_n == 256 else 4,
        # Aiming low leaves registers for the loads, but also caps the waves that can run at once.
        waves_per_eu=2 if fused_workgroups(shape, block_m, block_n) <= MI355X.compute_units else 0,
        unroll_k=steps if steps <= 4 else 1,
        split_k=split,
    )


def k_schedule(k: int, config: FusedConfig) -> tuple[int, int, int]:
    """How K is really divided: among workgroups, trips of a loop, and steps in a trip."""
    steps = ceil_div(k, config.block_k * config.fold_k)
    share = ceil_div(steps, config.split_k)
    trips = ceil_div(share, config.unroll_k)
    unroll = ceil_div(share, trips)
    return ceil_div(steps, trips * unroll), trips, unroll


# In these, Triton gives each wave columns of its own, so no weight is looked up twice.
_LOOKUP_TILES = ((32, 64), (32, 128), (64, 128), (64, 256))


def _largest_tiles_warps() -> int:
    """Triton 3.6 spills with four waves, and Triton 3.7 and 3.9 spill with eight."""
    import triton

    return 8 if triton.__version__.startswith("3.6.") else 4


def default_linear_config(problem: Problem) -> FusedConfig:
    """The configuration for an untuned layer. It follows the rows that a weight has on average."""
    (m, n, k), operation, target = problem.shape, problem.operation, problem.target
    gpu, units = target.capabilities, target.compute_units
    # Only powers of two count, and only so far, so that a new M seldom needs a new kernel.
    groups = min(operation.groups, 1 << (m - 1).bit_length())
    most = 2048 if operation.grouped else 16384
    shape = Shape(min(1 << (ceil_div(m, groups) - 1).bit_length(), most), n, k)

    def filling_split(rows: int, columns: int) -> int:
        """Where tiles alone leave compute units idle, this gives each two workgroups."""
        tiles = groups * fused_workgroups(shape, rows, columns)
        return max(min(2 * units // tiles, k // 1024, 16), 1) if tiles < units else 1

    is_fp4 = operation.activations == "mxfp4"
    if gpu.vendor != "amd":
        if gpu.scaled_matrix and operation.activations in ("mxfp4", "fp8"):
            rows, depth = min(max(shape.m, 16), 128), 256 if is_fp4 else 128
            columns, warps = max(128 if rows > 32 else 64, gpu.scaled_rows), 8 if rows > 64 else 4
        else:
            rows, depth = min(max(shape.m, 16), 64), 128
            columns, warps = 2 * rows, rows // 8
        split = filling_split(rows, columns) if m <= 256 else 1
        return FusedConfig(rows, columns, depth, warps, 3, split_k=split, quantize_once=is_fp4)

    # A few rows are quantized in the loop, if there is an instruction for it, to save a launch.
    once = is_fp4 and (shape.m > 16 or not gpu.fp4_conversion)
    x_bytes = 0.5 if once else 1 if operation.activations == "fp8" else 2
    x_bytes = x_bytes if gpu.scaled_matrix else 2
    if shape.m <= 16:  # the time goes on waiting for the weights
        wide = groups * ceil_div(n, 128) * filling_split(16, 128) >= 1.5 * units
        rows, columns = 16, 128 if wide and gpu.scaled_matrix else 64
        split = filling_split(rows, columns)
    else:  # wider operands leave no registers for the largest tile
        tiles = _TILES if x_bytes < 1 else _TILES[:-1] if gpu.scaled_matrix else _LOOKUP_TILES
        rows, columns, split = cheapest_cut(shape, tiles, x_bytes, units, groups)
    # A step takes about 16 KiB of x. Weights that are expanded need more registers.
    expands = operation.activations in ("bf16", "fp16") and columns > 64
    deepest = 512 if gpu.scaled_matrix and k >= 2048 and not expands else 256
    depth = min(max(int(16384 / x_bytes) // rows, 256 if x_bytes < 1 else 128), deepest)
    return FusedConfig(
        rows,
        columns,
        depth,
        num_warps=_largest_tiles_warps() if rows == 256 else 8 if columns > 128 else 4,
        num_stages=2,
        # Left to choose, the compiler moves the sums of four waves between registers in each trip.
        waves_per_eu=2 if rows > 16 and columns <= 128 else 0,
        split_k=split,
        chiplet_order=shape.m > 16,
        quantize_once=once,
        weight_cache_hint=".cg" if gpu.scaled_matrix and shape.m <= rows and depth > 128 else "",
    )
