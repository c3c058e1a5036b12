"""Configurations of the Triton kernels: a table for the task's shapes and a rule for the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mxfp4_mm.errors import InputError, require_choices
from mxfp4_mm.layouts import ceil_div
from mxfp4_mm.problem import Problem, Run
from mxfp4_mm.shapes import Shape
from mxfp4_mm.target import MI355X, Capabilities

_FUSED_CHOICES: dict[str, Sequence[int | str]] = {
    "block_m": (4, 8, 16, 32, 64, 128),
    "block_n": (32, 64, 128, 256, 512),
    "block_k": (256, 512, 1024, 2048),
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
    """How one shape is launched. Tuning tables store these fields by name."""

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
    quantize_once: bool = False  # quantize A in a launch of its own
    weight_cache_hint: str = ""  # Triton's cache modifier for loads of B and its scales
    store_cache_hint: str = ""  # and for stores

    def __post_init__(self) -> None:
        require_choices(self, **_FUSED_CHOICES)
        # Far beyond any GPU's registers, the compiler takes minutes and then spills.
        if (size := fused_thread_bytes(vars(self))) > 4096:
            raise InputError(
                "block_m, block_n, block_k, fold_k and unroll_k: expected at most 4096 bytes "
                f"for each thread of num_warps = {self.num_warps}, got {size}"
            )

    def bind(self, problem: Problem) -> Run:
        from mxfp4_mm.backends.triton.fused import bind_fused

        return bind_fused(problem, self)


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


def default_fused_config(shape: Shape, gpu: Capabilities) -> FusedConfig:
    """The configuration for an untuned shape."""
    if gpu.scaled_matrix and shape in _GFX950_TABLE:
        return _GFX950_TABLE[shape]
    # Only the power of two above M counts, so that a new M seldom needs a new kernel.
    shape = shape._replace(m=1 << (shape.m - 1).bit_length())
    m, _, k = shape
    if not gpu.scaled_matrix:
        block_m = min(max(m, 16), 64)
        split = min(256 // fused_workgroups(shape, block_m, 64), k // 512, 16) if k >= 2048 else 1
        return FusedConfig(block_m, 64, split_k=max(split, 1), quantize_once=m > 64)
    # Each column of tiles quantizes all of A, which rules out tall tiles. Large problems need them.
    if m > 256 or (m > 32 and fused_workgroups(shape, 16, 256) > MI355X.compute_units):
        tall = m > 64 and fused_workgroups(shape, 128, 128) >= MI355X.compute_units
        return FusedConfig(128 if tall else 64, 128, quantize_once=True)
    block_m = min(max(m, 4), 16)
    # The narrowest tile that gives no compute unit a second workgroup.
    fitting = (n for n in (64, 128) if fused_workgroups(shape, block_m, n) <= MI355X.compute_units)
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


def fused_k_schedule(k: int, config: FusedConfig) -> tuple[int, int, int]:
    """How K is really divided: among workgroups, trips of a loop, and steps in a trip."""
    steps = ceil_div(k, config.block_k * config.fold_k)
    share = ceil_div(steps, config.split_k)
    trips = ceil_div(share, config.unroll_k)
    unroll = ceil_div(share, trips)
    return ceil_div(steps, trips * unroll), trips, unroll


@dataclass(frozen=True)
class LinearConfig:
    """How a weight in the standard layout is multiplied. The fields are as in `FusedConfig`."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int

    def __post_init__(self) -> None:
        own = {"block_m": (16, 32, 64, 128), "block_k": (128, 256, 512)}
        require_choices(self, **{name: own.get(name, _FUSED_CHOICES[name]) for name in vars(self)})

    def bind(self, problem: Problem) -> Run:
        from mxfp4_mm.backends.triton.linear import bind_linear

        return bind_linear(problem, self)


def default_linear_config(problem: Problem) -> LinearConfig:
    """The tile follows the rows that a weight has on average."""
    rows, gpu = problem.shape.m / problem.operation.groups, problem.target.capabilities
    block_m = 16 if rows <= 16 else 32 if rows <= 32 else 64
    depth, stages = 256 if gpu.scaled_matrix else 128, 2 if gpu.vendor == "amd" else 3
    return LinearConfig(block_m, 2 * block_m, depth, 2 if block_m == 16 else 4, stages)
