"""The configurations of the Triton kernels that the tuner tries."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import log2
from typing import Any

from mxfp4_mm.backends.triton.config import (
    FusedConfig,
    default_fused_config,
    default_linear_config,
    fused_thread_bytes,
    fused_workgroups,
    k_schedule,
)
from mxfp4_mm.layouts import ceil_div
from mxfp4_mm.problem import Problem
from mxfp4_mm.shapes import MAX_ELEMENTS, Shape
from mxfp4_mm.target import MI355X, Capabilities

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
    """Rank 8's, then that with the changes that won in another entrant's MI355X log."""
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


def _fused_variations(
    shape: Shape, base: FusedConfig, gpu: Capabilities
) -> Iterator[dict[str, Any]]:
    """Changes to `base`: first small ones, then other ways to cut the work."""
    (m, _, k), native = shape, gpu.fp4_conversion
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
        fits = native and fused_thread_bytes(tile) <= (768 if warps == 8 else 1000)
        return tile if fits else tile | {"unroll_k": 1}

    def busiest(tile: tuple[int, int], split: int = 1) -> float:
        """Bytes that the busiest compute unit loads for each unit of K."""
        rounds = ceil_div(fused_workgroups(shape, *tile) * split, MI355X.compute_units)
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
    if gpu.vendor == "amd":
        yield from ({"waves_per_eu": waves} for waves in (0, 1, 2))


def _distinct(shape: Shape, configs: Iterable[FusedConfig]) -> list[FusedConfig]:
    """Configurations that differ only in what the shape makes no use of give the same launches."""
    distinct: dict[object, FusedConfig] = {}
    for config in configs:
        split, trips, unroll = k_schedule(shape.k, config)
        stages = config.num_stages if trips > 1 else 1
        effective = vars(config) | {"split_k": split, "unroll_k": unroll, "num_stages": stages}
        if split * shape.m * shape.n <= MAX_ELEMENTS:
            distinct.setdefault(tuple(effective.values()), config)
    return list(distinct.values())


def fused_candidates(shape: Shape, gpu: Capabilities) -> list[FusedConfig]:
    """For the tuner: those measured on hardware, the default, then the rest."""
    base = default_fused_config(shape, gpu)
    measured = measured_gfx950_configs(shape) if gpu.kind == "gfx950" else []
    variations = [replace(base, **changes) for changes in _fused_variations(shape, base, gpu)]
    return _distinct(shape, measured + variations)


def _linear_variations(problem: Problem, base: FusedConfig) -> Iterator[dict[str, Any]]:
    """Changes to `base`: first to one setting, then other tiles, from the nearest on."""
    yield from ({}, {"split_k": min(2 * base.split_k, 32)}, {"split_k": max(base.split_k // 2, 1)})
    yield from ({"split_k": 1}, {"num_stages": 5 - base.num_stages})
    yield {"weight_cache_hint": "" if base.weight_cache_hint else ".cg"}
    yield from ({"chiplet_order": not base.chiplet_order}, {"store_cache_hint": ".wt"})
    if problem.operation.activations == "mxfp4" and base.block_m <= 32:
        yield {"quantize_once": not base.quantize_once}
    if problem.target.capabilities.vendor == "amd":
        yield {"waves_per_eu": 2 - base.waves_per_eu}
    tiles = [
        {"block_m": rows, "block_n": columns, "block_k": depth, "num_warps": warps}
        for rows in (base.block_m, min(2 * base.block_m, 256), max(base.block_m // 2, 16))
        for columns in (32, 64, 128, 256)
        for depth in (128, 256, 512)
        for warps in (2, 4, 8)
        if columns >= 16 * warps and rows * columns <= 8192 * warps
    ]

    def distance(tile: dict[str, int]) -> float:
        return sum(abs(log2(value / vars(base)[name])) for name, value in tile.items())

    yield from sorted(tiles, key=distance)[:40]


def linear_candidates(problem: Problem) -> list[FusedConfig]:
    """For the tuner: the default, then the rest."""
    base = default_linear_config(problem)
    changes = _linear_variations(problem, base)
    return _distinct(problem.shape, (replace(base, **each) for each in changes))
