"""Which Hopper kernel runs a product: the variant with the lowest estimated time.

An estimate is a weighted sum of `costs_of`. `benchmarks/fit_selection.py` times every variant, fits
the weights, drops the variants that never win, and writes the rest to `fitted.py`.
"""

import contextlib
import functools
import operator
from dataclasses import replace

from mxfp4_mm.backends.hopper.config import (
    DirectConfig,
    HopperConfig,
    PipelinedConfig,
    TiledConfig,
)
from mxfp4_mm.backends.hopper.fitted import VARIANTS
from mxfp4_mm.backends.hopper.product import Product
from mxfp4_mm.errors import InputError
from mxfp4_mm.layouts import ceil_div

_LARGEST_BUCKET = 16384
# Up to here, a sum of products of two int8 values of at most 96 stays within 32 bits.
_MAX_INTEGER_K = 2**31 // 96**2
# For a shape that none of the variants is eligible for.
_ANY = TiledConfig(128, 128)
# Splitting K only helps to fill the SMs.
_MAX_SPLIT_BLOCKS = 384


def bucket_of(m: int) -> int:
    """The M whose choice serves `m`. There are about a hundred, so choices can be kept."""
    if m <= 8:
        return m
    if m >= _LARGEST_BUCKET:
        return _LARGEST_BUCKET
    return m + -m % (8 if m <= 256 else 1 << m.bit_length() - 5)


def refusal_of(config: HopperConfig, product: Product) -> str | None:
    """Why `config` would not give the right result, or None if it would."""
    if isinstance(config, PipelinedConfig) and product != Product(product.n, product.k):
        return "it serves only the task's call"
    is_narrow = isinstance(config, TiledConfig) and config.bits == 8
    if is_narrow and product.activations == "bf16":
        return "activations that are not quantized need 16 bits"
    if is_narrow and product.activations == "mxfp4" and product.k > _MAX_INTEGER_K:
        return f"its integer sums could overflow above K = {_MAX_INTEGER_K}"
    return None


def _lacks_registers(config: HopperConfig, k: int) -> bool:
    """Whether the assembler would have to serialize the kernel's wgmma."""
    return isinstance(config, PipelinedConfig) and config.tile_m >= 64 and config.threads(k) > 640


def is_eligible(config: HopperConfig, product: Product, m: int) -> bool:
    """Whether the selection may choose `config`. Estimates are fitted only where it may."""
    if _lacks_registers(with_ring(config, product.k), product.k):
        return False
    tiles = ceil_div(m, config.tile_m) * ceil_div(product.n, config.tile_n)
    if config.split > 1 and tiles * config.split > _MAX_SPLIT_BLOCKS:
        return False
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


def costs_of(config: HopperConfig, m: int, n: int, k: int, sms: int) -> tuple[float, ...]:
    """The quantities that a call's time grows with. K is in thousands, and sizes in millions."""
    blocks = ceil_div(m, config.tile_m) * ceil_div(n, config.tile_n) * config.split
    # A cluster must fit within one group of SMs, which leaves some idle if it has more than two.
    usable = sms if config.split <= 2 else sms * 10 // 11
    per_sm = ceil_div(blocks, max(usable, 1))
    step = 64 * config.warps if isinstance(config, DirectConfig) else config.step
    own_k = ceil_div(k, step * config.split) * step / 1e3
    if isinstance(config, DirectConfig):
        # Only rows of x that exist cost loads, and blocks on one SM wait for memory side by side.
        resident = (32 if config.tile_m * config.tile_n <= 256 else 16) // config.warps
        rows = min(m, config.tile_m) / config.tile_m
        special = per_sm * own_k * rows, ceil_div(per_sm, max(resident, 1)) * own_k, 0.0
    else:
        # The first wave reads from memory what later ones find in L2. Tall tiles were measured
        # to be slower where much of them lies past M.
        unused = -m % config.tile_m / config.tile_m if config.tile_m > 64 else 0
        special = min(per_sm, 2), own_k, own_k * unused
    sizes = n * k / 1e6, m * k / 1e6, m * n / 1e6
    return 1, per_sm, per_sm * own_k, *special, blocks * own_k / sms, *sizes


def variants_of(product: Product) -> list[HopperConfig]:
    """Every configuration that any M can get."""
    return [with_ring(config, product.k) for config in VARIANTS[product.mode]]


def ranked_configs(product: Product, m: int, sms: int) -> list[HopperConfig]:
    """The variants that may run at this M, the most promising first."""
    variants = VARIANTS[product.mode]

    def estimate(config: HopperConfig) -> float:
        costs = costs_of(config, m, product.n, product.k, sms)
        return sum(map(operator.mul, costs, variants[config]))

    eligible = [config for config in variants if is_eligible(config, product, m)]
    return [with_ring(config, product.k) for config in sorted(eligible, key=estimate)] or [_ANY]


@functools.lru_cache(maxsize=16384)
def best_config(product: Product, bucket: int, sms: int) -> HopperConfig:
    """The choice for a value of `bucket_of`."""
    return ranked_configs(product, bucket, sms)[0]


def reachable_configs(product: Product, sms: int) -> list[HopperConfig]:
    """The configurations that some M does get."""
    buckets = [1]
    while buckets[-1] < _LARGEST_BUCKET:
        buckets.append(bucket_of(buckets[-1] + 1))
    return list(dict.fromkeys(best_config(product, bucket, sms) for bucket in buckets))
