"""Finding the fastest correct kernel for one problem."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

from mxfp4_mm.backends.aiter.faults import tile_fault
from mxfp4_mm.backends.choice import BACKENDS, two_stage_backend
from mxfp4_mm.backends.kernels import kernels_for
from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.harness.timing import time_call
from mxfp4_mm.harness.trials import Trial
from mxfp4_mm.layouts import round_up
from mxfp4_mm.problem import Gemm, Problem
from mxfp4_mm.strategies.fused import plan_fused
from mxfp4_mm.tiles import ASM_TILES

_FINALISTS = 3


class Space(NamedTuple):
    """Candidates, the built-in choice first, and how to make each one runnable."""

    candidates: list[Any]
    build: Callable[[Any], Gemm]


class Outcome(NamedTuple):
    best: Any  # None if no candidate was right
    microseconds: float | None
    first_microseconds: float | None
    rejected: list[str]


def fused_space(problem: Problem) -> Space:
    lists = [kernel.candidates(problem) for kernel in kernels_for(problem) if kernel.candidates]
    candidates = [config for rank in zip_longest(*lists) for config in rank if config]
    return Space(candidates, lambda config: plan_fused(problem, config).run)


def tile_space(problem: Problem) -> Space:
    """aiter's tiles that are right for the shape, smallest first."""
    m, n, _ = problem.shape
    tiles = [
        tile
        for tile in sorted(ASM_TILES, key=lambda tile: tile[0] * tile[1])
        if tile[0] <= 2 * round_up(m, 32) and not tile_fault(tile, n)
    ]
    backend = BACKENDS[two_stage_backend(problem)]
    return Space(tiles, lambda tile: backend.plan(problem, tile)[1])


def search(
    problem: Problem, candidates: Iterable[Any], build: Callable[[Any], Gemm], runs: int
) -> Outcome:
    """Time each candidate that gives right results, then the best few again for longer."""
    device = problem.target.device
    trial = Trial(problem.shape, device)
    calls, times, rejected = {}, {}, []
    first = None
    for candidate in candidates:
        first = first or candidate
        try:
            run = build(candidate)
            result = trial.check(run)
        except UnsupportedError as error:
            rejected.append(f"{candidate!r}: {error}")
            continue
        if not result.passed:
            rejected.append(f"{candidate!r}: wrong result ({result.details[0]})")
            continue
        calls[candidate] = partial(run, *trial.operands[0])
        times[candidate] = time_call(calls[candidate], device, runs).median
    leaders = sorted(times, key=times.__getitem__)[:_FINALISTS]
    finalists = [c for c in times if c == first or c in leaders]
    final = {c: time_call(calls[c], device, 3 * runs).median for c in finalists}
    best = min(final, key=final.__getitem__, default=None)
    return Outcome(best, final.get(best), final.get(first), rejected)
