"""Launch settings of the Triton kernel: a table for the task's shapes and a rule for the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mxfp4_mm.errors import InputError
from mxfp4_mm.layouts import ceil_div
from mxfp4_mm.shapes import MAX_ELEMENTS, Shape

MI355X_COMPUTE_UNITS = 256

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
        for name, choices in _FUSED_CHOICES.items():
            value = getattr(self, name)
            if type(value) is not type(choices[0]) or value not in choices:
                expected = f"one of {choices}"
                if isinstance(choices, range):
                    expected = f"an integer from {choices[0]} to {choices[-1]}"
                raise InputError(f"{name}: expected {expected}, got {value!r}")
        # Far beyond any GPU's registers, the compiler takes minutes and then spills.
        if (size := _fused_thread_bytes(vars(self))) > 4096:
            raise InputError(
                "block_m, block_n, block_k, fold_k and unroll_k: expected at most 4096 bytes "
                f"for each thread of num_warps = {self.num_warps}, got {size}"
            )


def _fused_thread_bytes(fields: dict[str, Any]) -> int:
    """One thread's share of the loads in flight and of the sums, in a wave of 64."""
    rows, columns, fold = fields["block_m"], fields["block_n"], fields["fold_k"]
    depth = fields["block_k"] * fields["unroll_k"] * fold
    loads = (rows * (1 if fields["quantize_once"] else 4) + columns) * depth // 2
    return (loads + 4 * rows * columns * fold**2) // (64 * fields["num_warps"])


# These start from the settings that the leaderboard's rank 8 measured on an MI355X. K steps are
# widened or unrolled until a workgroup waits for memory once. At K = 512, tiles are 64 wide,
# which keeps B out of LDS or uses more compute units, still in one round.
_GFX950_TABLE = {
    Shape(4, 2880, 512): FusedConfig(4, 64, 512, waves_per_eu=2, weight_cache_hint=".cg"),
    Shape(16, 2112, 7168): FusedConfig(
        16, 128, 512, waves_per_eu=3, split_k=14, weight_cache_hint=".cg"
    ),
    Shape(32, 4096, 512): FusedConfig(8, 64, 512, waves_per_eu=3, weight_cache_hint=".cg"),
    Shape(32, 2880, 512): FusedConfig(8, 64, 512, waves_per_eu=2),
    # One wave on each SIMD is all that its 224 workgroups use. Room for two spills in Triton 3.8.
    Shape(64, 7168, 2048): FusedConfig(16, 128, 2048, waves_per_eu=1, weight_cache_hint=".cg"),
    Shape(256, 3072, 1536): FusedConfig(16, 256, 512, num_warps=8, waves_per_eu=2, unroll_k=3),
}


# What the leaderboard's rank 8 measured on an MI355X, with a kernel of its own.
_RANK_8_TABLE = {
    Shape(4, 2880, 512): FusedConfig(4, 128, 256, 4, 2, 1, weight_cache_hint=".cg"),
    Shape(16, 2112, 7168): FusedConfig(16, 128, 512, 4, 2, 3, split_k=14, weight_cache_hint=".cg"),
    Shape(32, 4096, 512): FusedConfig(16, 32, 256, 4, 3, 3, weight_cache_hint=".cg"),
    Shape(32, 2880, 512): FusedConfig(8, 128, 256, 4, 2, 2),
    Shape(64, 7168, 2048): FusedConfig(16, 128, 512, 4, 2, 2, weight_cache_hint=".cg"),
    Shape(256, 3072, 1536): FusedConfig(16, 256, 512, 8, 2, 2),
}


def measured_gfx950_configs(shape: Shape) -> list[FusedConfig]:
    """Rank 8's settings, then those with the changes that won in another entrant's MI355X log."""
    if (rank_8 := _RANK_8_TABLE.get(shape)) is None:
        return []
    changes: dict[str, Any] = {}
    if shape.k == 512:
        changes |= {"block_k": 256, "num_stages": 2}  # two pipelined steps beat one of 512
    if shape.k == 7168:
        changes |= {"split_k": 7}
    if shape.m == 32:
        changes |= {"block_m": 8, "block_n": 128}
    return list(dict.fromkeys([rank_8, replace(rank_8, **changes)]))


def _fused_workgroups(shape: Shape, block_m: int, block_n: int) -> int:
    return ceil_div(shape.m, block_m) * ceil_div(shape.n, block_n)


def default_fused_config(shape: Shape, native: bool) -> FusedConfig:
    """The settings for an untuned shape, on gfx950 if `native` and on any other GPU if not."""
    if native and shape in _GFX950_TABLE:
        return _GFX950_TABLE[shape]
    # Only the power of two above M counts, so that a new M seldom needs a new kernel.
    shape = shape._replace(m=1 << (shape.m - 1).bit_length())
    m, _, k = shape
    if not native:
        block_m = min(max(m, 16), 64)
        split = min(256 // _fused_workgroups(shape, block_m, 64), k // 512, 16) if k >= 2048 else 1
        return FusedConfig(block_m, 64, split_k=max(split, 1), quantize_once=m > 64)
    # Each column of tiles quantizes all of A, which rules out tall tiles. Large problems need them.
    if m > 256 or (m > 32 and _fused_workgroups(shape, 16, 256) > MI355X_COMPUTE_UNITS):
        tall = m > 64 and _fused_workgroups(shape, 128, 128) >= MI355X_COMPUTE_UNITS
        return FusedConfig(128 if tall else 64, 128, quantize_once=True)
    block_m = min(max(m, 4), 16)
    # The narrowest tile that gives no compute unit a second workgroup.
    fitting = (n for n in (64, 128) if _fused_workgroups(shape, block_m, n) <= MI355X_COMPUTE_UNITS)
    block_n = next(fitting, 256)
    block_k, split = 512 if k > 256 else 256, 1
    if k >= 4096:  # a second launch pays only for long K
        spare = MI355X_COMPUTE_UNITS // _fused_workgroups(shape, block_m, block_n)
        split = max(1, min(spare, k // 512, 16))
    steps = ceil_div(k, block_k * split)
    return FusedConfig(
        block_m,
        block_n,
        block_k,
        num_warps=8 if block_n == 256 else 4,
        # Aiming low leaves registers for the loads, but also caps the waves that can run at once.
        waves_per_eu=2 if _fused_workgroups(shape, block_m, block_n) <= MI355X_COMPUTE_UNITS else 0,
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


def _fused_variations(shape: Shape, base: FusedConfig, native: bool) -> Iterator[dict[str, Any]]:
    """Changes to `base`: first small ones, then other ways to cut the work."""
    m, _, k = shape
    hint = {"weight_cache_hint": "" if base.weight_cache_hint else ".cg"}
    yield from ({}, {"store_cache_hint": ".wt"}, hint, {"chiplet_order": True})
    yield {"store_cache_hint": ".wt", "weight_cache_hint": ".cg", "chiplet_order": True}
    other_warps = 8 if base.num_warps == 4 and base.block_n > 64 else base.num_warps // 2
    yield {"num_warps": other_warps, "waves_per_eu": 0}
    yield {"block_n": 128 if base.block_n == 64 else base.block_n // 2}

    def cut(rows: int, columns: int, split: int, fold: int, once: bool) -> dict[str, Any]:
        warps = 8 if columns * fold > 128 or rows * fold > 64 else min(columns * fold // 16, 4)
        depth = 512 if native and fold == 1 and k > 256 else 256
        tile = {"block_m": rows, "block_n": columns, "block_k": depth, "num_warps": warps}
        tile |= {"split_k": split, "fold_k": fold, "quantize_once": once, "waves_per_eu": 0}
        # Load everything at once if registers can hold it. Software decoding leaves them no room.
        tile["unroll_k"] = min(ceil_div(k, depth * fold * split), 16)
        fits = native and _fused_thread_bytes(tile) <= (768 if warps == 8 else 1000)
        return tile if fits else tile | {"unroll_k": 1}

    def busiest(tile: tuple[int, int], split: int = 1) -> float:
        """Bytes that the busiest compute unit loads for each unit of K."""
        rounds = ceil_div(_fused_workgroups(shape, *tile) * split, MI355X_COMPUTE_UNITS)
        return rounds * (2 * tile[0] + tile[1] / 2) / split

    heights = [rows for rows in (4, 8, 16, 32, 64) if rows < 2 * m or rows == 4]
    widths = (32, 64, 128, 256) if native else (32, 64, 128)
    tiles = [(rows, columns) for rows in heights for columns in widths if rows <= columns]
    for tile in sorted(tiles, key=lambda tile: busiest(tile, base.split_k))[:10]:
        yield cut(*tile, base.split_k, 1, False)
    for rows, columns, fold in ((8, 32, 4), (4, 32, 4), (4, 64, 4), (4, 32, 8), (16, 32, 2)):
        if rows in heights and k >= 256 * fold and (native or fold * columns <= 128):
            yield cut(rows, columns, 1, fold, False)
    for rows, columns in ((heights[-1], 64), (min(heights[-1], 32), 128), (heights[-1], 128)):
        yield cut(rows, columns, base.split_k, 1, True)
    for split in (1, 2, 4, 7, 14, 28):
        if k >= 256 * split:
            for tile in sorted(tiles, key=lambda tile: busiest(tile, split))[:2]:
                yield cut(*tile, split, 1, False) | ({"block_k": 256} if k < 512 * split else {})
    for depth, stages in ((512, 2), (256, 2), (256, 3), (256, 1)):
        yield {"block_k": depth, "unroll_k": 1, "num_stages": stages}
    yield {"block_k": min(base.block_k, 512), "unroll_k": 4 if native else 2}
    if native:
        yield from ({"waves_per_eu": waves} for waves in (0, 1, 2))


def fused_candidates(shape: Shape, native: bool) -> list[FusedConfig]:
    """Settings for the tuner to try: those measured on hardware, the default, then the rest."""
    base = default_fused_config(shape, native)
    distinct: dict[object, FusedConfig] = {}
    variations = (replace(base, **changes) for changes in _fused_variations(shape, base, native))
    for config in (*(measured_gfx950_configs(shape) if native else ()), *variations):
        split, trips, unroll = fused_k_schedule(shape.k, config)
        stages = config.num_stages if trips > 1 else 1
        # Settings that differ only in what the shape makes no use of give the same launches.
        effective = vars(config) | {"split_k": split, "unroll_k": unroll, "num_stages": stages}
        if split * shape.m * shape.n <= MAX_ELEMENTS:
            distinct.setdefault(tuple(effective.values()), config)
    return list(distinct.values())
