"""How the warps of `tiled.cu` share an SM's registers."""

from mxfp4_mm.layouts import ceil_div
from mxfp4_mm.problem import Problem

_REGISTERS = 512  # for each lane of each quarter of an SM
# What a slab needs beside its accumulators: for each block in a batch, and for the rest.
_BLOCK_REGISTERS, _OTHER_REGISTERS = 28, 36
MOST_WHOLE_TOTALS = 80  # see `Totals` in tiled/consumer.cuh


def share_registers(
    problem: Problem, consumer_warps: int, slabs: int, sums: int, *, promotes: bool,
    gathers: bool, converters: int, exchanges: bool, shares_tiles: bool,
) -> dict[str, int]:  # fmt: skip
    """The macros for the block's warps, the length of a batch, and the registers of each role.

    A consumer's lane has `sums` accumulators. Registers of 0 mean equal shares. Only whole
    warpgroups can hand theirs over, so that pads the block with idle warps.
    """
    has_tma, is_stack = problem.target.capabilities.warpgroup_matrix, problem.operation.grouped
    plans = has_tma and is_stack and not (exchanges or converters)
    producers = 1 + gathers if has_tma else 4
    roles = {"producers": producers, "converters": converters, "planners": int(plans)}
    warps = consumer_warps + sum(roles.values())
    totals = (sums if sums <= MOST_WHOLE_TOTALS else sums // 2) * promotes
    groups, consumers = ceil_div(warps, 4), consumer_warps // 4
    equal = _REGISTERS // groups // 8 * 8
    is_lean = promotes and sums > 64 and not is_stack  # a stack's producer needs more
    others = 56 if gathers else 24 if is_lean else 40 if consumers <= 2 or converters else 32
    raised = min(240, (equal * groups - others * (groups - consumers)) // consumers // 8 * 8)
    outliers = 24 * (problem.operation.activations == "fp16")

    def needed(batch: int) -> int:
        return sums + totals + outliers + (batch * _BLOCK_REGISTERS + _OTHER_REGISTERS) * slabs

    raised *= has_tma  # no other GPU moves registers between warps
    batch = 2 if has_tma and slabs == 1 and needed(2) <= max(equal, raised) else 1
    if needed(batch) + 8 * shares_tiles <= equal or raised <= equal or (converters and warps % 4):
        raised = others = 0
    if is_stack and promotes and slabs == 1 and sums <= MOST_WHOLE_TOTALS:
        batch = 2  # which halves the branches on a tile's height, for eight more registers
    shares = {"batch": batch, "consumer_registers": raised, "producer_registers": others}
    return {"threads": 32 * (4 * groups if raised else warps), **roles, **shares}
