"""Which CUDA kernel runs a problem: the variant with the lowest estimated time.

An estimate is a weighted sum of `costs_of`. The variants and their weights are in `tuned/`, where
`benchmarks/fit_selection.py` writes them, with the measured winner for those of its shapes where
the estimates would choose a slower variant.
"""

import functools
import json
import math
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any, NamedTuple

from mxfp4_mm.backends.cuda.config import CudaConfig
from mxfp4_mm.backends.cuda.direct import DirectConfig
from mxfp4_mm.backends.cuda.pipelined import PipelinedConfig
from mxfp4_mm.backends.cuda.tiled import TiledConfig
from mxfp4_mm.layouts import ceil_div
from mxfp4_mm.problem import TASK_OPERATION, Operation, Problem
from mxfp4_mm.shapes import bucket_of

CONFIGS = {
    "hopper-direct": DirectConfig,
    "hopper-pipelined": PipelinedConfig,
    "hopper-tiled": TiledConfig,
}
TUNED_FOLDER = Path(__file__).with_name("tuned")
# From here on the choice stays the same: in rows for a matrix, and in rows a group for a stack.
_LARGEST_BUCKET, _LARGEST_GROUP = 16384, 2048
# For a shape that none of the variants is eligible for.
_ANY = TiledConfig(128, 128)
# Splitting K only helps to fill the SMs.
_MAX_SPLIT_BLOCKS = 384
# Routing is known only on the device. Estimates take groups to differ in popularity by this share.
ROUTING_SPREAD = 0.25
_QUANTILES = [NormalDist().inv_cdf((i + 0.5) / 16) for i in range(16)]


class Fit(NamedTuple):
    """What was measured for one mode on one GPU."""

    sms: int
    variants: dict[CudaConfig, dict[str, float]]  # each one's microseconds for a unit of each cost
    winners: dict[tuple[int, ...], CudaConfig]  # by M's bucket, N, K and the number of groups


def mode_of(operation: Operation) -> str:
    return (
        "task"
        if operation == TASK_OPERATION
        else "grouped " * operation.grouped + operation.activations
    )


@functools.cache
def fit_for(gpu_name: str, mode: str) -> Fit:
    """From the file that the GPU's name holds, or else from the H100's."""
    named = (path for path in TUNED_FOLDER.glob("*.json") if path.stem in gpu_name.lower())
    stored = json.loads(next(named, TUNED_FOLDER / "h100.json").read_text())
    fit = Fit(stored["sms"], {}, {})
    for entry in (each for each in stored["variants"] if each["mode"] == mode):
        fit.variants[config := CONFIGS[entry["kernel"]](**entry["config"])] = entry["weights"]
        fit.winners.update(dict.fromkeys(map(tuple, entry["wins"]), config))
    return fit


def choice_m(m: int, groups: int) -> int:
    """The M whose choice serves `m`. There are about a hundred, so choices can be kept."""
    return min(bucket_of(m), _LARGEST_GROUP * groups or _LARGEST_BUCKET)


def _busy_groups(m: int, groups: int) -> float:
    """How many weights are expected to have rows. A token never picks the same one twice."""
    return max(groups * -math.expm1(-m / groups), min(m, groups / 4), 1) if groups else 1


def _row_tiles(m: int, tile_m: int, groups: int) -> int:
    """How many tiles of rows to expect."""
    if not groups:
        return ceil_div(m, tile_m)
    mean = m / groups
    deviation = math.sqrt(mean + (ROUTING_SPREAD * mean) ** 2) * (groups > 1)
    further = (max(math.ceil((mean + deviation * z - 0.5) / tile_m) - 1, 0) for z in _QUANTILES)
    return round(_busy_groups(m, groups) + groups * fmean(further))


@functools.lru_cache(maxsize=4096)
def for_k(config: CudaConfig, k: int) -> Any:
    return config.for_k(k)


def is_eligible(config: CudaConfig, problem: Problem) -> bool:
    """Whether `config` may be chosen. Estimates are fitted only where it may."""
    (m, n, k), groups = problem.shape, problem.operation.stacked
    if config.refusal(problem) or for_k(config, k).spills(problem):
        return False
    blocks = _row_tiles(m, config.tile_m, groups) * config.blocks_along(n)
    if config.split > 1 and blocks > _MAX_SPLIT_BLOCKS:
        return False
    if groups:
        rows = m / _busy_groups(m, groups)
        return min(rows / 2, 128) <= config.tile_m < 2 * rows + 16
    most_row_tiles = 8 if n * k < 2**23 else 4 if m > 64 else 2
    return min(m // most_row_tiles, 128) <= config.tile_m < 1.5 * m + 16


def costs_of(config: CudaConfig, problem: Problem) -> dict[str, float]:
    """The quantities that a call's time grows with. K is in thousands, and sizes in millions."""
    (m, n, k), groups, sms = problem.shape, problem.operation.stacked, problem.target.compute_units
    row_tiles, weights = _row_tiles(m, config.tile_m, groups), _busy_groups(m, groups)
    blocks, step = row_tiles * config.blocks_along(n), config.step_of(problem)
    # A cluster must fit within one group of SMs, which leaves some idle if it has more than two.
    waves = ceil_div(blocks, max(sms if config.split <= 2 else sms * 10 // 11, 1))
    # Steps past K cost less than others, and unaligned rows of scales slow a stack down.
    block_k, true_k = ceil_div(k, step * config.split) * step / 1e3, k / config.split / 1e3
    return {
        "launch": 1,
        "waves": waves,
        "blocks_per_sm": blocks / sms,
        "waves_k": waves * block_k,
        "blocks_per_sm_k": blocks * block_k / sms,
        "waves_true_k": waves * true_k,
        "unaligned_scales": waves * true_k * (k % 512 > 0 and groups > 0),
        "weight_values": weights * n * k / 1e6,
        "x_values": m * k / 1e6,
        "out_values": m * n / 1e6,
        **config.own_costs(m / weights, row_tiles / weights, waves, block_k),
    }


@functools.lru_cache(maxsize=16384)
def _ranked(problem: Problem) -> list[CudaConfig]:
    fit = fit_for(problem.target.name, mode_of(problem.operation))
    winner = fit.winners.get((*problem.shape, problem.operation.stacked))
    winner = winner if problem.target.compute_units == fit.sms else None

    def estimate(config: CudaConfig) -> float:
        costs = costs_of(config, problem)
        return sum(costs[name] * weight for name, weight in fit.variants[config].items())

    eligible = [config for config in fit.variants if is_eligible(config, problem)]
    eligible.sort(key=lambda config: (config != winner, estimate(config)))
    return [for_k(config, problem.shape.k) for config in eligible] or [_ANY]


def ranked_configs(problem: Problem) -> list[CudaConfig]:
    """The variants that may run `problem`, the most promising first."""
    return _ranked(problem.at(choice_m(problem.shape.m, problem.operation.stacked)))
