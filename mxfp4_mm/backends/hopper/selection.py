"""Which Hopper kernel runs a product: the variant with the lowest estimated time.

An estimate is a weighted sum of `costs_of`. `benchmarks/fit_selection.py` times every variant, fits
the weights, drops the variants that never win, and writes the rest to `fitted.py`. It also lists
the measured winner for those of its shapes where the estimates would choose a slower variant.
"""

import contextlib
import functools
import math
import operator
from dataclasses import replace
from statistics import NormalDist, fmean

from mxfp4_mm.backends.hopper.config import (
    DirectConfig,
    HopperConfig,
    PipelinedConfig,
    TiledConfig,
)
from mxfp4_mm.backends.hopper.fitted import MEASURED_SMS, VARIANTS, WINNERS
from mxfp4_mm.backends.hopper.product import Product
from mxfp4_mm.errors import InputError
from mxfp4_mm.layouts import ceil_div

# From here on the choice stays the same: in rows for a matrix, and in rows a group for a stack.
_LARGEST_BUCKET, _LARGEST_GROUP = 16384, 2048
# Up to here, a sum of products of two int8 values of at most 96 stays within 32 bits.
_MAX_INTEGER_K = 2**31 // 96**2
# For a shape that none of the variants is eligible for.
_ANY = TiledConfig(128, 128)
# Splitting K only helps to fill the SMs.
_MAX_SPLIT_BLOCKS = 384
# Routing is known only on the device. Estimates take groups to differ in popularity by this share.
ROUTING_SPREAD = 0.25
_QUANTILES = [NormalDist().inv_cdf((i + 0.5) / 16) for i in range(16)]


def bucket_of(m: int, groups: int = 0) -> int:
    """The M whose choice serves `m`. There are about a hundred, so choices can be kept."""
    if m <= 8:
        return m
    if m >= (largest := _LARGEST_GROUP * groups or _LARGEST_BUCKET):
        return largest
    return m + -m % (8 if m <= 256 else 1 << m.bit_length() - 5)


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


def refusal_of(config: HopperConfig, product: Product) -> str | None:
    """Why `config` would not give the right result, or None if it would."""
    if isinstance(config, PipelinedConfig) and product != Product(product.n, product.k):
        return "it serves only the task's call"
    is_narrow = isinstance(config, TiledConfig) and config.bits == 8
    if is_narrow and product.activations == "bf16":
        return "activations that are not quantized need 16 bits"
    if is_narrow and product.activations == "mxfp4" and product.groups:
        return "a stack has no integer path"
    if is_narrow and product.activations == "mxfp4" and product.k > _MAX_INTEGER_K:
        return f"its integer sums could overflow above K = {_MAX_INTEGER_K}"
    return None


def _lacks_registers(config: HopperConfig, product: Product) -> bool:
    """Whether the assembler would have to spill, or to serialize the kernel's wgmma."""
    k = product.k
    if isinstance(config, DirectConfig) and product.groups and config.tile_n == 16:
        return k % 128 > 0
    if isinstance(config, DirectConfig) and config.warps > 16 and config.tile_m > 8:
        turn = 64 * config.warps * config.split
        return k > 2 * turn and k % turn > 0
    return isinstance(config, PipelinedConfig) and config.tile_m >= 64 and config.threads(k) > 640


def is_eligible(config: HopperConfig, product: Product, m: int) -> bool:
    """Whether the selection may choose `config`. Estimates are fitted only where it may."""
    if _lacks_registers(with_ring(config, product.k), product):
        return False
    tiles = _row_tiles(m, config.tile_m, product.groups) * ceil_div(product.n, config.tile_n)
    if config.split > 1 and tiles * config.split > _MAX_SPLIT_BLOCKS:
        return False
    if product.groups:
        rows = m / _busy_groups(m, product.groups)
        is_near = min(rows / 2, 128) <= config.tile_m < 2 * rows + 16
        return is_near and refusal_of(config, product) is None
    most_row_tiles = 8 if product.n * product.k < 2**23 else 4 if m > 64 else 2
    is_near = min(m // most_row_tiles, 128) <= config.tile_m < 1.5 * m + 16
    return is_near and refusal_of(config, product) is None


@functools.lru_cache(maxsize=1024)
def with_ring(config: HopperConfig, k: int) -> HopperConfig:
    """Give a pipelined kernel a stage for every step, or else as many as shared memory holds."""
    if not isinstance(config, PipelinedConfig):
        return config
    valid = []
    for slots in range(2, 17):
        with contextlib.suppress(InputError):
            valid.append(replace(config, slots=slots))
    return next((each for each in valid if not each.refills(k)), valid[-1])


def costs_of(config: HopperConfig, product: Product, m: int, sms: int) -> tuple[float, ...]:
    """The quantities that a call's time grows with. K is in thousands, and sizes in millions."""
    n, k, row_tiles = product.n, product.k, _row_tiles(m, config.tile_m, product.groups)
    weights = _busy_groups(m, product.groups)
    pair = getattr(config, "multicast", 1)
    blocks = row_tiles * ceil_div(n, config.tile_n * pair) * pair * config.split
    # A cluster must fit within one group of SMs, which leaves some idle if it has more than two.
    usable = sms if config.split <= 2 else sms * 10 // 11
    per_sm = ceil_div(blocks, max(usable, 1))
    # A warp of the direct kernel takes two blocks of the shuffled layout at a time, or else four.
    warp_step = 64 if product.shuffled else 128
    step = warp_step * config.warps if isinstance(config, DirectConfig) else config.step
    own_k = ceil_div(k, step * config.split) * step / 1e3
    if isinstance(config, DirectConfig):
        # Only rows of x that exist cost loads, and blocks on one SM wait for memory side by side.
        resident = (32 if config.tile_m * config.tile_n <= 256 else 16) // config.warps
        rows = min(m / weights, config.tile_m) / config.tile_m
        special = per_sm * own_k * rows, ceil_div(per_sm, max(resident, 1)) * own_k, 0.0
    else:
        # The first wave reads from memory what later ones find in L2. The unused part of a
        # tall tile is multiplied all the same.
        unused = max(row_tiles - m / config.tile_m, 0) / weights if config.tile_m > 64 else 0
        special = min(per_sm, 2), own_k, own_k * unused
    sizes = weights * n * k / 1e6, m * k / 1e6, m * n / 1e6
    # Steps past K cost less than others, and unaligned rows of scales slow a stack down.
    true_k = per_sm * k / config.split / 1e3
    ragged = true_k * (k % 512 > 0 and product.groups > 0)
    work = per_sm * own_k, blocks * own_k / sms, true_k, ragged
    return 1, per_sm, blocks / sms, *work, *special, *sizes


def variants_of(product: Product) -> list[HopperConfig]:
    """Every configuration that any M can get."""
    return [with_ring(config, product.k) for config in VARIANTS[product.mode]]


def ranked_configs(product: Product, m: int, sms: int) -> list[HopperConfig]:
    """The variants that may run at this M, the most promising first."""
    variants = VARIANTS[product.mode]

    def estimate(config: HopperConfig) -> float:
        costs = costs_of(config, product, m, sms)
        return sum(map(operator.mul, costs, variants[config]))

    eligible = [config for config in variants if is_eligible(config, product, m)]
    key = m, product.n, product.k, product.groups
    winner = WINNERS[product.mode].get(key) if sms == MEASURED_SMS else None
    eligible.sort(key=lambda config: (config != winner, estimate(config)))
    return [with_ring(config, product.k) for config in eligible] or [_ANY]


@functools.lru_cache(maxsize=16384)
def best_config(product: Product, bucket: int, sms: int) -> HopperConfig:
    """The choice for a value of `bucket_of`."""
    return ranked_configs(product, bucket, sms)[0]


def reachable_configs(product: Product, sms: int) -> list[HopperConfig]:
    """The configurations that some M does get."""
    buckets = [1]
    while (bucket := bucket_of(buckets[-1] + 1, product.groups)) > buckets[-1]:
        buckets.append(bucket)
    return list(dict.fromkeys(best_config(product, bucket, sms) for bucket in buckets))
