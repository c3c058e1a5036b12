"""Which CUDA kernel runs a problem: the variant with the lowest estimated time.

A GPU's variants and the rates of `model.py` are in `tuned/`, where `benchmarks/fit_selection.py`
writes them.
"""

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

from mxfp4_mm.backends.cuda.config import CudaConfig
from mxfp4_mm.backends.cuda.direct import DirectConfig
from mxfp4_mm.backends.cuda.model import Rates, busy_groups
from mxfp4_mm.backends.cuda.pipelined import PipelinedConfig
from mxfp4_mm.backends.cuda.stream_k import StreamKConfig
from mxfp4_mm.backends.cuda.tiled import TiledConfig
from mxfp4_mm.problem import TASK_OPERATION, Operation, Problem
from mxfp4_mm.shapes import bucket_of
from mxfp4_mm.target import Target

CONFIGS = {
    "hopper-direct": DirectConfig,
    "hopper-pipelined": PipelinedConfig,
    "hopper-tiled": TiledConfig,
    "hopper-stream-k": StreamKConfig,
}
TUNED_FOLDER = Path(__file__).with_name("tuned")
# From here on the choice stays the same: in rows for a matrix, and in rows a group for a stack.
_LARGEST_BUCKET, _LARGEST_GROUP = 16384, 2048
# For a shape that none of the variants is eligible for.
_ANY = TiledConfig(128, 128)
# A gate's fields do not change the time, so this stands for any.
ANY_GATE = 1.0, None, 0.0, False


class Fit(NamedTuple):
    """What is known of one mode on one GPU."""

    sms: int
    rates: Rates
    variants: list[CudaConfig]
    winners: dict[tuple[int, ...], CudaConfig]  # by shape at M's bucket: timed, or between two


def mode_of(operation: Operation) -> str:
    """Which fit serves it. fp16 takes the same instructions as bf16."""
    activations = operation.activations.replace("fp16", "bf16")
    return "task" if operation == TASK_OPERATION else "grouped " * operation.grouped + activations


def tuned_file(target: Target) -> Path:
    """For a Hopper, the one that its name holds, or else the H100's. All others share one."""
    if not target.capabilities.warpgroup_matrix:
        return TUNED_FOLDER / "sm_80.json"
    named = (path for path in TUNED_FOLDER.glob("*.json") if path.stem in target.name.lower())
    return next(named, TUNED_FOLDER / "h100.json")


@functools.cache
def fit_for(target: Target, mode: str) -> Fit:
    stored = json.loads(tuned_file(target).read_text())
    fit = Fit(stored["sms"], Rates(**stored["rates"]), [], {})
    for entry in (each for each in stored["variants"] if mode in each["modes"]):
        fit.variants.append(config := CONFIGS[entry["kernel"]](**entry["config"]))
        fit.winners.update((tuple(shape), config) for shape in entry.get("wins", {}).get(mode, ()))
    return fit


def choice_m(m: int, groups: int) -> int:
    """The M whose choice serves `m`. There are about a hundred, so choices can be kept."""
    return min(bucket_of(m), _LARGEST_GROUP * groups or _LARGEST_BUCKET)


@functools.lru_cache(maxsize=4096)
def for_k(config: CudaConfig, k: int) -> Any:
    return config.for_k(k)


def is_eligible(config: CudaConfig, problem: Problem) -> bool:
    """Whether `config` may be chosen. The model is checked only where it may."""
    (m, n, k), groups = problem.shape, problem.operation.stacked
    if config.refusal(problem) or for_k(config, k).spills(problem):
        return False
    most_waves = 2 if config.split == 2 else 1  # since splitting K only helps to fill the SMs
    if config.split > 1 and config.blocks(problem) > most_waves * problem.target.compute_units:
        return False
    if groups:
        rows = m / busy_groups(problem)
        return min(rows / 2, 128) <= config.tile_m < 2 * rows + 16
    most_row_tiles = 8 if n * k < 2**23 else 4 if m > 64 else 2
    return min(m // most_row_tiles, 128) <= config.tile_m < 1.5 * m + 16


@functools.lru_cache(maxsize=16384)
def _ranked(problem: Problem) -> list[CudaConfig]:
    fit = fit_for(problem.target, mode_of(problem.operation))
    winner = fit.winners.get(problem.shape) if problem.target.compute_units == fit.sms else None
    eligible = [config for config in fit.variants if is_eligible(config, problem)]
    eligible.sort(key=lambda config: (config != winner, config.estimate(problem, fit.rates)))
    return [for_k(config, problem.shape.k) for config in eligible] or [_ANY]


def ranked_configs(problem: Problem) -> list[CudaConfig]:
    """The variants that may run `problem`, the most promising first."""
    m, operation = problem.shape.m, problem.operation
    gate = ANY_GATE if operation.gathers else None
    return _ranked(problem.at(choice_m(m, operation.stacked)).with_epilogue(gate))
