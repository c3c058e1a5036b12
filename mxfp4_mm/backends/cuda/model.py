"""What a kernel's time is made of. Each configuration counts its own cycles from these rates."""

import math
from statistics import NormalDist, fmean
from typing import NamedTuple

from mxfp4_mm.layouts import ceil_div
from mxfp4_mm.problem import Problem

CYCLES_A_MICROSECOND = 1750
# Routing is known only on the device. Estimates take groups to differ in popularity by this share.
ROUTING_SPREAD = 0.25
_QUANTILES = [NormalDist().inv_cdf((i + 0.5) / 16) for i in range(16)]


class Rates(NamedTuple):
    """What one GPU takes for each part of a call. `benchmarks/fit_selection.py` sets them."""

    # The whole GPU
    first_launch: float  # microseconds
    further_launch: float  # microseconds
    memory: float  # terabytes a second, from the data sheet; the fit leaves it
    copying: float  # the same for a launch that prepares x
    blend: float  # the power of the norm that joins memory's time and the SMs'; 1 would add them
    # `direct.cu`, in cycles of one SM
    direct_decode: float  # for 1,024 weights
    direct_decode_shuffled: float
    direct_multiply: float  # for 1,024 products
    direct_x: float  # to load 1,024 values of x
    direct_quantize: float  # to round 1,024 values of x to MXFP4
    direct_latency: float  # of each round of loads
    direct_chain: float  # of a round, for each cycle of one warp's own issue
    direct_seek: float  # to find a block's place in a stack, before its first loads
    direct_sum: float  # to add up the warps' sums, while one block's share of the SM reads nothing
    # The kernels with a ring of stages, in cycles of one SM
    multiply_16: float  # for 1,024 products
    multiply_8: float
    decode_in_order: float  # for 1,024 weights
    decode_reordered: float
    decode_pipelined: float
    decode_8: float
    quantize: float  # to round 1,024 values of x to MXFP4
    load: float  # for 1,024 bytes from L2
    first_stage: float  # for 1,024 bytes of it, while the consumers have nothing to do
    gather: float  # for each row of a stage, if threads gather x
    begin_tile: float  # to find a tile, and to fill and drain the tensor cores
    store: float  # for 1,024 results
    exchange: float  # to add up a tile whose K was split
    sending: float  # for 1,024 of its results, if the parts are in different blocks
    share_tiles: float  # to wait for Stream-K's partial sums
    partials: float  # to write 1,024 of Stream-K's partial sums, and to read them again
    overlap: float  # the power of the norm that joins the parts of a stage
    # And as shares
    short_reads: float  # by which memory is slower if it gives 128 weights of a row at a time
    stream_k: float  # by which a step is slower in a kernel that can share tiles
    shared_steps: float  # and a shared one further if x fills L2, as tiles read it apart
    direct_lines: float  # by which 32 rows for each warp are slower if they begin within 64 bytes
    shorter: float  # by which an 8-bit step is slower for each height that a tile passes over
    packed_totals: float  # by which the tallest 8-bit tiles are slower; see consumer.cuh
    fp16_in_order: float  # by which decoding in order is slower for fp16
    lone_warp_stall: float  # by which decoding is slower with one warp for each scheduler
    unaligned_scales: float  # by which a step is slower if 128 does not divide K


def busy_groups(problem: Problem) -> float:
    """How many weights are expected to have rows. A token never picks the same one twice."""
    m, groups = problem.shape.m, problem.operation.stacked
    return max(groups * -math.expm1(-m / groups), min(m, groups / 4), 1) if groups else 1


def _group_sizes(problem: Problem) -> list[float]:
    """Equally likely numbers of rows for a weight of a stack."""
    mean, groups = problem.shape.m / problem.operation.groups, problem.operation.groups
    deviation = math.sqrt(mean + (ROUTING_SPREAD * mean) ** 2) * (groups > 1)
    return [max(mean + deviation * z - 0.5, 0.5) for z in _QUANTILES]


def row_tiles(problem: Problem, tile_m: int) -> int:
    """How many tiles of rows to expect."""
    m, groups = problem.shape.m, problem.operation.stacked
    if not groups:
        return ceil_div(m, tile_m)
    further = (math.ceil(size / tile_m) - 1 for size in _group_sizes(problem))
    return round(busy_groups(problem) + groups * fmean(further))


def mean_height(problem: Problem, heights: range) -> float:
    """The rows that a tile multiplies, if a group's last takes the least of these that will do."""
    if len(heights) == 1:
        return heights[0]
    parts = [divmod(size, heights[0]) for size in _group_sizes(problem)]
    rows = (full * heights[0] + min(h for h in heights if h >= rest) for full, rest in parts)
    return sum(rows) / sum(full + 1 for full, _ in parts)


def waves(problem: Problem, blocks: int, cluster: int) -> float:
    """How many blocks the busiest SM runs. For a stack that is an average over routings."""
    sms = problem.target.compute_units
    # A cluster must fit within one group of SMs, which leaves some idle if it has more than two.
    sms = max(sms if cluster <= 2 else sms * 8 // 9, 1)
    return max(blocks / sms + 0.5, 1) if problem.operation.grouped else ceil_div(blocks, sms)


def _joined(power: float, *times: float) -> float:
    """Of things that overlap. It is their sum for a power of 1, and nears the longest beyond."""
    return sum(each**power for each in times) ** (1 / power)


def paced(consumers: float, producers: float) -> float:
    """The slower role all but sets a stage's time."""
    return _joined(4, consumers, producers)


def ring_cycles(
    rates: Rates, multiply: float, decode: float, quantize: float, load: float, warps: int
) -> float:
    """The tensor cores, instruction issue and L2 share a stage, and overlap only in part."""
    stalled = decode * (1 + rates.lone_warp_stall * 4 / warps)
    return _joined(rates.overlap, multiply, stalled + quantize, load)


def microseconds(
    problem: Problem, rates: Rates, launches: int, copies: float, cycles: float, apart: float,
    step: float = math.inf,
) -> float:  # fmt: skip
    """The time of a call whose busiest SM takes `cycles`, and `apart` more with memory idle.

    A launch before it makes so many 16-bit `copies` of x. It reads a `step` of each row at a time.
    """
    m, n, k = problem.shape
    memory = (busy_groups(problem) * n * k * 17 / 32 + 2 * m * (k + n)) / (rates.memory * 1e6)
    memory = memory * (1 + rates.short_reads * 128 / step)
    busy = cycles / CYCLES_A_MICROSECOND
    before = rates.first_launch + (launches - 1) * rates.further_launch
    copying = copies * 4 * m * k / (rates.copying * 1e6)
    return before + copying + apart / CYCLES_A_MICROSECOND + _joined(rates.blend, busy, memory)
