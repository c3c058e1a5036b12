"""Time the candidate configurations on many shapes, for `benchmarks.fit_selection`."""

import argparse
import itertools
import json
import lzma
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.candidates import MODES, candidates_of, cells_of, is_benchmark
from benchmarks.operands import Expected, random_rows, random_weight
from benchmarks.timing import time_in_graph, time_quickly_cold
from mxfp4_mm.backends.cuda.config import CudaConfig
from mxfp4_mm.backends.cuda.driver import launcher, load_kernels
from mxfp4_mm.backends.cuda.heuristic import fit_for, is_eligible, mode_of
from mxfp4_mm.backends.cuda.model import ROUTING_SPREAD
from mxfp4_mm.backends.torch.experts import route
from mxfp4_mm.harness.timing import time_call
from mxfp4_mm.problem import TASK_OPERATION, Problem
from mxfp4_mm.runtime.machine import default_device, target_under
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.support.files import write_atomically

# For each call of a graph: the codes, the scales, and the address of a stack's ends or 0.
Inputs = Sequence[tuple[torch.Tensor, torch.Tensor, int]]


def _eligible(problem: Problem) -> list[CudaConfig]:
    """Of the many tiles for a matrix on Hopper, only those that the model puts near the best."""
    mode, target, m = mode_of(problem.operation), problem.target, problem.shape.m
    configs = [each for each in candidates_of(mode, target) if is_eligible(each, problem)]
    is_few = problem.operation.grouped or not target.capabilities.warpgroup_matrix
    if is_few or is_benchmark(problem):
        return configs
    times = {each: each.estimate(problem, fit_for(target, mode).rates) for each in configs}
    limit = min(times.values(), default=0) * (1.45 if m <= 64 else 1.28 if m < 1000 else 1.17)
    near = sorted((each for each in configs if times[each] <= limit), key=times.__getitem__)
    return near[: 30 if m <= 64 else 22 if m < 1000 else 14]


def _time_cell(
    problem: Problem, x: torch.Tensor, inputs: Inputs, require: Callable[[torch.Tensor, str], None]
) -> Iterator[dict[str, Any]]:
    """Every eligible candidate. `require` checks a result for the first of `inputs`."""
    m, n, k = problem.shape
    scratch, stream = torch.empty(2**26, device="cuda"), torch.cuda.current_stream().cuda_stream
    is_gated, is_long = problem.operation.gathers, m * n * k > 5e10
    out, tokens = x.new_empty(m, n // (1 + is_gated)), [len(x)] * is_gated
    addresses = [
        (x.data_ptr(), codes.data_ptr(), scales.data_ptr(), 0, out.data_ptr(), ends, *tokens)
        for codes, scales, ends in inputs[: 3 if is_long else None]
    ]
    for config in _eligible(problem):
        launches = [launcher(each, problem.target) for each in config.for_k(k).builds(problem)]
        multiply = config.for_k(k).bind(problem, launches)
        calls = [partial(multiply, stream, m, *each) for each in addresses]
        out.fill_(torch.nan)
        if is_benchmark(problem):
            cold = time_call(calls[0], x.device, 60).median
        else:
            cold = time_quickly_cold(calls[0], scratch, 1 if is_long else 5)
        require(out, f"{config!r} on {problem.label}")
        graph = time_in_graph(calls, 1 if is_long else 3)
        times = {"config": repr(config), "cold": round(cold, 2), "graph": round(graph, 2)}
        yield problem.described() | ({"gated": True} if is_gated else {}) | times


def _sweep_matrix(problems: Sequence[Problem]) -> Iterator[dict[str, Any]]:
    (_, n, k), operation = problems[0].shape, problems[0].operation
    weight = random_weight(n, k, most_copies=24)
    inputs = [
        (*each, 0) for each in (weight.shuffled if operation == TASK_OPERATION else weight.standard)
    ]
    for problem in problems:
        x = random_rows(problem.shape.m, k).to(getattr(torch, operation.dtype))
        yield from _time_cell(
            problem, x, inputs, Expected(x, weight, operation.activations).require
        )


def _random_choices(m: int, groups: int) -> torch.Tensor:
    """For each token, up to eight groups of unequal popularity."""
    picks = math.gcd(m, 8 if groups > 32 else 4 if groups > 8 else 2)
    popularity = (torch.randn(groups, device="cuda") * ROUTING_SPREAD).exp()
    return torch.multinomial(popularity.expand(m // picks, groups), picks)


def _sweep_stack(problems: Sequence[Problem]) -> Iterator[dict[str, Any]]:
    """Weight e is the first with its rows rolled by e, within each half if it has a gate.

    Each call of a graph has its own routing.
    """
    (_, n, k), operation = problems[0].shape, problems[0].operation
    groups, is_gated = operation.groups, operation.gathers
    weight, width = random_weight(n, k, most_copies=1), n // (1 + is_gated)
    parts = [each.unflatten(0, (-1, width)) for each in weight.standard[0]]
    stack = [torch.stack([each.roll(e, 1) for e in range(groups)]) for each in parts]
    for problem in problems:
        m = problem.shape.m
        choices = [_random_choices(m, groups) for _ in range(8 if m < groups else 3)]
        routings = [route(each, groups)[0] for each in choices]
        x = random_rows(len(choices[0]) if is_gated else m, k)
        rows = x[routings[0][groups:]] if is_gated else x
        expected = Expected(rows, weight, operation.activations, is_gated)
        shifts = choices[0].flatten().sort().values[:, None]
        columns = (torch.arange(width, device="cuda") + shifts) % width

        def require(
            out: torch.Tensor, name: str, columns: Any = columns, of: Any = expected
        ) -> None:
            of.require(out.gather(1, columns), name)

        inputs = [(stack[0], stack[1], ends.data_ptr()) for ends in routings]
        yield from _time_cell(problem, x, inputs, require)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a file of JSON lines, compressed by xz")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    options = parser.parse_args()

    target = target_under(current_settings(), default_device())
    cells = [
        problem
        for mode in options.modes
        for problem in cells_of(mode, target)
        if _eligible(problem)
    ]
    builds = (
        b for p in cells for config in _eligible(p) for b in config.for_k(p.shape.k).builds(p)
    )
    load_kernels(builds, target.device.index, None)
    torch.cuda.set_stream(torch.cuda.Stream())
    records: list[dict[str, Any]] = [
        {"gpu": target.name, "arch": target.arch, "sms": target.compute_units}
    ]
    saved = b""  # a stream for each weight, so that a run that is cut short keeps its times
    for first, own in itertools.groupby(cells, lambda problem: problem.at(1)):
        records += (_sweep_stack if first.operation.grouped else _sweep_matrix)([*own])
        saved += lzma.compress("".join(f"{json.dumps(each)}\n" for each in records).encode())
        write_atomically(options.output, saved)
        records.clear()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
