"""The strategy that `tune` measured as the fastest, or else one by device and M."""

import warnings

from mxfp4_mm.problem import TASK_OPERATION, Plan, Problem
from mxfp4_mm.strategies.base import Strategy
from mxfp4_mm.strategies.candidates import plan_of
from mxfp4_mm.strategies.default import DEFAULT
from mxfp4_mm.strategies.fused import FUSED, fused_accepts

# Public MI355X results favour fusing at the task's sizes. Above them, aiter has large tiles.
# A shuffled weight makes `linear` the task's call, so this is its bound too.
LARGEST_FUSED_M = 256
# Expanding a weight takes about as long as multiplying it by 350 rows.
LARGEST_MMA_M = 512


def _choice_for_a_layer(problem: Problem) -> Strategy:
    """The BLAS beats tiles of mma.sync, if the result fills the GPU. If not, it would split K."""
    from mxfp4_mm.strategies.registry import STRATEGIES  # so that no bundle holds it

    (m, n, _), target, settings = problem
    gpu, operation, expand = target.capabilities, problem.operation, STRATEGIES["expand-blas"]
    is_fast = gpu.vendor != "nvidia" or gpu.warpgroup_matrix or gpu.scales(operation.activations)
    is_small = m <= LARGEST_MMA_M or m * n < target.compute_units * 128 * 128
    if is_fast or is_small or settings.backend or not expand.takes(operation):
        return FUSED
    return FUSED if expand.refusal(problem) else expand


def untuned_choice(problem: Problem) -> Strategy:
    shape, target, settings = problem
    if problem.operation != TASK_OPERATION:  # The two-stage strategies would shuffle on every call.
        return _choice_for_a_layer(problem)
    if target.capabilities.vendor is None:
        return DEFAULT
    two_stage_first = target.kind == "gfx950" and shape.m > LARGEST_FUSED_M
    if not two_stage_first and settings.backend is None:
        return FUSED  # if it lacks a library, say so rather than run something slower
    # The second is for what the first does not take: a named backend, or a shape that aiter fails.
    choices = (DEFAULT, FUSED) if two_stage_first else (FUSED, DEFAULT)
    return next((choice for choice in choices if choice.refusal(problem) is None), choices[0])


def auto_choice(problem: Problem) -> Strategy:
    from mxfp4_mm.strategies.registry import STRATEGIES

    name = problem.settings.winners.get(problem.race_key())
    is_for_others = name in STRATEGIES and not STRATEGIES[name].takes(problem.operation)
    if name is not None and name != "auto" and not is_for_others:
        reason = STRATEGIES[name].refusal(problem) if name in STRATEGIES else "it is not loaded"
        if not reason:
            return STRATEGIES[name]
        message = f"auto cannot take {name}, the measured winner for {problem.shape}: {reason}"
        warnings.warn(message, stacklevel=1)
    return untuned_choice(problem)


def auto_refusal(problem: Problem) -> str | None:
    return auto_choice(problem).refusal(problem)


def plan_auto(problem: Problem) -> Plan:
    return plan_of(auto_choice(problem), problem)


AUTO = Strategy(
    "auto",
    "the measured winner, or a choice by device and M",
    auto_refusal,
    plan_auto,
    accepts=fused_accepts,
)
