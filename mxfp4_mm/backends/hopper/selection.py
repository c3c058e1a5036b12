"""Which Hopper kernel runs a shape: the variant with the lowest estimated time.

The estimates are in microseconds. Their coefficients are fitted to a sweep of every variant over
79 shapes on an H100, where the choice is within 1% of the best variant in geometric mean.
"""

import contextlib
import functools

from mxfp4_mm.backends.hopper.config import DirectConfig, HopperConfig, PipelinedConfig
from mxfp4_mm.errors import InputError
from mxfp4_mm.layouts import ceil_div
from mxfp4_mm.shapes import Shape

# Each variant is the fastest on some shape of that sweep.
_DIRECT = (
    # tile_m, tile_n, warps, split
    (8, 16, 8, 1),
    (8, 32, 16, 1),
    (8, 32, 28, 2),
    (16, 16, 8, 1),
    (16, 32, 8, 1),
    (16, 32, 16, 1),
    (16, 32, 24, 1),
    (16, 32, 28, 2),
)
_PIPELINED = (
    # tile_m, tile_n, split, teams, round_warps, step
    (16, 128, 1, 2, 4, 256),
    (32, 64, 2, 2, 8, 128),
    (32, 64, 4, 1, 8, 128),
    (32, 128, 1, 2, 4, 128),
    (32, 128, 2, 1, 8, 128),
    (64, 64, 2, 2, 8, 128),
    (64, 128, 1, 1, 8, 128),
    (64, 128, 2, 1, 8, 128),
    (64, 128, 4, 1, 8, 128),
    (64, 192, 2, 1, 8, 128),
    (64, 128, 1, 2, 0, 128),
    (128, 64, 1, 2, 0, 128),
    (128, 64, 2, 2, 0, 128),
    (128, 128, 1, 1, 0, 128),
    (128, 192, 1, 1, 0, 128),
    (256, 128, 1, 1, 0, 128),
)


def _with_ring(fields: tuple[int, ...], k: int) -> PipelinedConfig:
    """With a stage for every step, or else as many as shared memory holds."""
    valid = []
    for slots in range(2, 17):
        with contextlib.suppress(InputError):
            valid.append(PipelinedConfig(*(*fields, slots)))
    return next((config for config in valid if not config.refills(k)), valid[-1])


@functools.lru_cache(maxsize=64)
def hopper_variants(k: int) -> tuple[HopperConfig, ...]:
    """Every kernel that any M and N can get at this K."""
    direct = (DirectConfig(*fields) for fields in _DIRECT)
    return *direct, *(_with_ring(fields, k) for fields in _PIPELINED)


def _direct_time(config: DirectConfig, blocks: int, k: int, sms: int) -> float:
    per_sm, steps = ceil_div(blocks, sms), k / 64 / config.split
    resident = max(1, (24 if config.tile_m > 8 else 32) // config.warps)
    waits = ceil_div(per_sm, resident) * ceil_div(k, 64 * config.split * config.warps)
    decode_and_round = steps * (0.53e-3 * config.tile_n + 1.0e-3 * config.tile_m)
    add_up = 0.53e-4 * config.warps * config.tile_m * config.tile_n
    return 3.8 + 0.8 * (config.split > 1) + 0.67 * waits + per_sm * (decode_and_round + add_up)


def _pipelined_time(config: PipelinedConfig, blocks: int, k: int, sms: int) -> float:
    rows, columns, split = config.tile_m, config.tile_n, config.split
    usable = sms if split <= 2 else sms * 10 // 11  # a cluster must fit within one group of SMs
    panels = ceil_div(k, config.step * split) * config.step // 64
    fetch_and_round = (0.75e-3 + 2.5e-3 * bool(config.round_warps)) * rows
    per_panel = fetch_and_round + 0.83e-3 * columns + 1.2e-5 * rows * columns
    exchange = 0.86e-4 * rows * columns * (split - 1) / split
    waves = ceil_div(blocks, max(usable, 1))
    return 3.9 + 1.5 * (not config.round_warps) + waves * (0.82 + panels * per_panel + exchange)


def hopper_candidates(shape: Shape, sms: int) -> list[HopperConfig]:
    """Every variant, the most promising first."""

    def estimate(config: HopperConfig) -> float:
        blocks = ceil_div(shape.m, config.tile_m) * ceil_div(shape.n, config.tile_n) * config.split
        if isinstance(config, DirectConfig):
            return _direct_time(config, blocks, shape.k, sms)
        return _pipelined_time(config, blocks, shape.k, sms)

    return sorted(hopper_variants(shape.k), key=estimate)


def default_hopper_config(shape: Shape, sms: int) -> HopperConfig:
    return hopper_candidates(shape, sms)[0]
