"""Set the model's rates from the times of `benchmarks.sweep`, and write the GPU's file in `tuned/`.

Modes that the sweep left out keep their variants and winners. This needs no GPU.
"""

import argparse
import json
import lzma
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch

from benchmarks.candidates import MODES, candidates_of, is_benchmark, is_held_out
from mxfp4_mm.backends.cuda.config import CudaConfig
from mxfp4_mm.backends.cuda.direct import DirectConfig
from mxfp4_mm.backends.cuda.heuristic import (
    ANY_GATE,
    CONFIGS,
    choice_m,
    fit_for,
    is_eligible,
    mode_of,
    tuned_file,
)
from mxfp4_mm.backends.cuda.model import Rates
from mxfp4_mm.problem import Operation, Problem, Settings, Shape, Target
from mxfp4_mm.support.files import write_atomically

# A variant is dropped if that slows the geometric mean of the model's choices by less than the
# first, and no shape by more than the second.
_MEAN_LOSS, _WORST_LOSS = 0.0005, 0.03
_IMAGINED_SHAPES = 3000
# With few rows, registers decide what the model cannot see. A winner is kept if it gains so much.
_FEW_ROWS, _LEAST_GAIN = 16, 0.02
# A model runs in a graph, so a cold call's time counts for less.
_COLD_SHARE = 0.25
# Errors beyond this share count less than their squares, and rates that nothing shows stay put.
_USUAL_ERROR, _DAMPING = 0.05, 0.05

Times = dict[Problem, dict[CudaConfig, float]]
Winners = dict[tuple[int, ...], CudaConfig]


def read_sweep(path: Path) -> tuple[Target, Times, Times]:
    """The GPU, the weighted means of cold and graph times, and the task's scored times."""
    header, *records = map(json.loads, lzma.decompress(path.read_bytes()).splitlines())
    target = Target(torch.device("cuda"), header["gpu"], header["arch"], header["sms"])
    known = {(mode, repr(each)): each for mode in MODES for each in candidates_of(mode, target)}
    times: Times = defaultdict(dict)
    scored: Times = defaultdict(dict)
    settings = Settings()
    for record in records:
        gate = ANY_GATE if record.get("gated") else None
        operation = Operation(**record.get("operation", {}), epilogue=gate)
        problem = Problem(Shape(*map(record.get, "mnk")), target, settings, operation)
        config = known.get((mode_of(operation), record["config"]))
        if config and is_eligible(config, problem):
            cold, graph = record["cold"], record["graph"]
            times[problem][config] = _COLD_SHARE * cold + (1 - _COLD_SHARE) * graph
            if is_benchmark(problem):
                scored[problem][config] = cold
    return target, times, scored


def _as_chosen(problem: Problem) -> Problem:
    return problem.at(choice_m(problem.shape.m, problem.operation.stacked))


def fit_rates(times: Times, start: Rates, rounds: int = 12) -> Rates:
    """By Gauss-Newton on logarithms. Errors count most where a variant is close to the best."""
    cases = [(_as_chosen(problem), config) for problem, own in times.items() for config in own]
    measured = np.array([time for own in times.values() for time in own.values()])
    best = np.array([min(own.values()) for own in times.values() for _ in own])

    def errors(logs: np.ndarray) -> np.ndarray:
        """For each row of rates. An estimate takes arrays as well as numbers."""
        rates = Rates(*np.exp(logs).T)
        return np.log([config.estimate(problem, rates) for problem, config in cases]).T - log_times

    logs, log_times, nudge = np.log(start), np.log(measured), 0.02
    for _ in range(rounds):
        now, *nudged = errors(logs + nudge * np.eye(len(logs) + 1, len(logs), -1))
        slopes = (np.array(nudged) - now) / nudge
        slopes[Rates._fields.index("memory")] = 0  # or `blend` would trade with it
        weights = np.maximum((best / measured) ** 6, 0.01) / np.hypot(1, now / _USUAL_ERROR)
        normal = slopes * weights @ slopes.T + _DAMPING * np.eye(len(logs))
        logs -= np.linalg.solve(normal, slopes * weights @ now).clip(-0.3, 0.3)
    return Rates(*(float(f"{rate:.3g}") for rate in np.exp(logs)))


class Choices:
    """One mode's measured and estimated times, as matrices of variants by shapes."""

    def __init__(self, times: Times, configs: Sequence[CudaConfig], rates: Rates) -> None:
        self.measured = np.array([[own.get(c, np.inf) for own in times.values()] for c in configs])
        self.estimated = np.array(
            [[c.estimate(_as_chosen(problem), rates) for problem in times] for c in configs]
        )
        self.estimated[np.isinf(self.measured)] = np.inf

    def losses(self, kept: list[int]) -> np.ndarray:
        """For each shape, the logarithm of the time of the model's choice over the best one's."""
        chosen = np.array(kept)[self.estimated[kept].argmin(axis=0)]
        return np.log(self.measured[chosen, range(len(chosen))] / self.measured.min(axis=0))

    def prune(self, needed: list[int]) -> list[int]:
        """The variants that are worth compiling."""
        kept = list(range(len(self.measured)))
        limits = np.maximum(self.losses(kept), _WORST_LOSS)
        while True:
            before, harms = self.losses(kept), {}
            for index in (each for each in kept if each not in needed and len(kept) > 1):
                after = self.losses([each for each in kept if each != index])
                if (harm := (after - before).mean()) < _MEAN_LOSS and (after <= limits).all():
                    harms[index] = harm
            if not harms:
                return kept
            kept.remove(min(harms, key=harms.__getitem__))


def _imagined(times: Times, configs: Sequence[CudaConfig], rates: Rates) -> Times:
    """Estimates for other mixtures of the same sizes, which need variants that few shapes show."""
    problems, random, imagined = [*times], Random(0), {}
    for _ in range(_IMAGINED_SHAPES):
        first, second, third = random.choices(problems, k=3)
        problem = _as_chosen(
            first._replace(shape=Shape(first.shape.m, second.shape.n, third.shape.k))
        )
        own = {c: c.estimate(problem, rates) for c in configs if is_eligible(c, problem)}
        imagined[problem] = own
    return {problem: own for problem, own in imagined.items() if own}


def choose_variants(
    mode: str, times: Times, rates: Rates, winners: Sequence[CudaConfig]
) -> list[CudaConfig]:
    """It prints how well the model then chooses."""
    configs = list(dict.fromkeys(config for own in times.values() for config in own))
    fitted = {problem: own for problem, own in times.items() if not is_held_out(problem)}
    kept = Choices(_imagined(fitted, configs, rates) | fitted, configs, rates).prune(
        [*map(configs.index, winners)]
    )
    losses, held_out = (
        Choices(times, configs, rates).losses(kept),
        np.array([*map(is_held_out, times)]),
    )
    for name, own in (("fitted", losses[~held_out]), ("held-out", losses[held_out])):
        if len(own):
            print(
                f"{mode}, {len(kept)} variants, {len(own)} {name} shapes: the choice is "
                f"{np.expm1(own.mean()):.1%} slower than the best candidate in geometric mean, "
                f"and at worst {np.expm1(own.max()):.0%}"
            )
    return [configs[index] for index in kept]


def few_row_winners(times: Times, variants: Sequence[CudaConfig], rates: Rates) -> Winners:
    """For the fitted weights on which the model chooses badly among `variants`."""
    buckets = defaultdict(list)
    for problem, own in times.items():
        is_plain = problem.operation.dtype == "bfloat16"
        if problem.shape.m <= _FEW_ROWS and is_plain and not is_held_out(problem):
            buckets[_as_chosen(problem)].append(own)
    winners: Winners = {}
    for problem, cells in buckets.items():
        timed = [config for config in variants if all(config in own for own in cells)]
        totals = {config: sum(own[config] for own in cells) for config in timed}
        chosen = min((config.estimate(problem, rates), totals[config]) for config in timed)[1]
        if chosen > (1 + _LEAST_GAIN) * min(totals.values()):
            winners[problem.shape] = min(totals, key=totals.__getitem__)
    shapes = sorted((problem.shape for problem in buckets), key=lambda shape: shape[::-1])
    for low, high in pairwise(shapes):  # The winner of both also gets the untimed M between them.
        if low[1:] == high[1:] and low in winners and winners[low] == winners.get(high):
            winners |= {low._replace(m=choice_m(m, 0)): winners[low] for m in range(low.m, high.m)}
    return winners


def write_fit(
    path: Path, target: Target, rates: Rates, variants: dict[str, list[CudaConfig]],
    winners: dict[str, Winners],
) -> None:  # fmt: skip
    entries = []
    for config in dict.fromkeys(config for own in variants.values() for config in own):
        kernel = next(name for name, kind in CONFIGS.items() if kind is type(config))
        entry: dict[str, Any] = {"kernel": kernel, "config": asdict(config)}  # type: ignore[call-overload]
        entry["modes"] = [mode for mode, own in variants.items() if config in own]
        for mode, own in winners.items():
            if wins := sorted(shape for shape, winner in own.items() if winner == config):
                entry.setdefault("wins", {})[mode] = wins
        entries.append(json.dumps(entry))
    head = {"gpu": target.name, "sms": target.compute_units, "rates": rates._asdict()}
    lines = ",\n".join(sorted(entries))
    write_atomically(
        path, f'{json.dumps(head, indent=0)[:-2]},\n"variants": [\n{lines}\n]}}\n'.encode()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path)
    parser.add_argument("-o", "--output", type=Path, help="by default, the file that the GPU reads")
    options = parser.parse_args()

    target, times, scored = read_sweep(options.sweep)
    fitted = {problem: own for problem, own in times.items() if not is_held_out(problem)}
    rates = fit_rates(fitted, fit_for(target, "task").rates)
    variants = {mode: fit_for(target, mode).variants for mode in MODES}
    winners = {mode: fit_for(target, mode).winners for mode in MODES}
    for mode in MODES:
        if own := {p: each for p, each in times.items() if mode_of(p.operation) == mode}:
            best = {
                _as_chosen(p).shape: min(t, key=t.__getitem__)
                for p, t in scored.items()
                if p in own
            }
            few_rows = few_row_winners(own, candidates_of(mode, target), rates).values()
            direct = [each for each in few_rows if isinstance(each, DirectConfig)]
            variants[mode] = choose_variants(mode, own, rates, [*best.values(), *direct])
            winners[mode] = few_row_winners(own, variants[mode], rates) | best
    write_fit(options.output or tuned_file(target), target, rates, variants, winners)


if __name__ == "__main__":
    main()
