"""Fit the heuristic's estimates to the times of `benchmarks.sweep`, and write a file of `tuned/`.

Modes that the sweep left out stay as they are. This needs no GPU.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from benchmarks.candidates import CANDIDATES, is_benchmark
from mxfp4_mm.backends.cuda.config import CudaConfig
from mxfp4_mm.backends.cuda.heuristic import (
    CONFIGS,
    TUNED_FOLDER,
    choice_m,
    costs_of,
    is_eligible,
    mode_of,
)
from mxfp4_mm.problem import Operation, Problem, Settings, Shape, Target
from mxfp4_mm.support.files import write_atomically

# A variant is dropped if that slows the geometric mean of the estimates' choices by less than the
# first, and leaves every shape a variant within the second of its best.
_MEAN_LOSS, _WORST_LOSS = 0.002, 0.06
# A measured winner is listed if it beats the estimates' choice by this much.
_WINNING_MARGIN = 0.03
# Microseconds that are added for each launch, which stand for its cost on the host.
_LAUNCH = 0.5
# M = 1 counts this many times.
_EMPHASIS = 5

Times = dict[CudaConfig, dict[Problem, float]]


def read_sweep(path: Path) -> tuple[dict, dict[str, Times], Times]:
    """The run's header, each mode's means of cold and graph times, and the task's scored times."""
    header, *records = map(json.loads, path.read_text().splitlines())
    target, settings = (
        Target(torch.device("cuda"), header["gpu"], "sm_90", header["sms"]),
        Settings(),
    )
    known = {(mode, repr(config)): config for mode in CANDIDATES for config in CANDIDATES[mode]}
    times: dict[str, Times] = defaultdict(lambda: defaultdict(dict))
    scored: Times = defaultdict(dict)
    for record in records:
        operation = Operation(**record.get("operation", {}))
        problem = Problem(Shape(*map(record.get, "mnk")), target, settings, operation)
        config = known.get((mode_of(operation), record["config"]))
        if config and is_eligible(config, problem):
            time = (record["cold"] + record["graph"]) / 2 + _LAUNCH * len(config.builds(problem))
            times[mode_of(operation)][config][problem] = time
            if is_benchmark(problem):
                scored[config][problem] = record["cold"]
    return header, times, scored


def _as_chosen(problem: Problem) -> Problem:
    return problem.at(choice_m(problem.shape.m, problem.operation.stacked))


def nonnegative_fit(rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Least squares with no negative weight, by exact steps along one weight at a time."""
    gram, moments = rows.T @ rows, rows.T @ targets
    weights = np.zeros(len(gram))
    for _ in range(3000):
        for i in np.flatnonzero(gram.diagonal()):
            weights[i] = max(0, weights[i] + (moments[i] - gram[i] @ weights) / gram[i, i])
    return weights


class ModeFit:
    """One mode's measured and estimated times, as matrices of variants by shapes."""

    def __init__(self, times: Times, scored: Times) -> None:
        self.configs = list(times)
        self.shapes = list(dict.fromkeys(shape for own in times.values() for shape in own))
        self.measured = np.array(
            [[own.get(s, np.inf) for s in self.shapes] for own in times.values()]
        )
        self.best = self.measured.min(axis=0)
        self.counts = np.array([_EMPHASIS if each.shape.m == 1 else 1 for each in self.shapes])
        # Winners are chosen by these times, and must win by these margins.
        self.decisive, self.margins = self.measured.copy(), _WINNING_MARGIN / self.counts
        for column, cell in enumerate(self.shapes):
            if is_benchmark(cell):
                self.decisive[:, column] = [scored[c].get(cell, np.inf) for c in self.configs]
                self.margins[column] = 0
        self.estimated = np.full_like(self.measured, np.inf)
        self.weights = [self._fit(index) for index in range(len(self.configs))]

    def _fit(self, index: int) -> dict[str, float]:
        """Errors are relative, and count most where the variant is close to the best."""
        timed = np.isfinite(self.measured[index])
        config, measured = self.configs[index], self.measured[index, timed]
        cells = (cell for cell, is_timed in zip(self.shapes, timed, strict=True) if is_timed)
        named = [costs_of(config, _as_chosen(cell)) for cell in cells]
        costs = np.array([[*each.values()] for each in named])
        closeness = np.maximum((self.best[timed] / measured) ** 3, 0.1)
        importance = self.counts[timed] * closeness / measured
        weights = nonnegative_fit(costs * importance[:, None], measured * importance)
        weights = np.array([float(f"{weight:.3g}") for weight in weights.round(4)])
        self.estimated[index, timed] = costs @ weights
        return {name: each for name, each in zip(named[0], weights.tolist(), strict=True) if each}

    def chosen(self, kept: list[int]) -> np.ndarray:
        return np.array(kept)[self.estimated[kept].argmin(axis=0)]

    def losses(self, kept: list[int]) -> np.ndarray:
        """For each shape, the logarithm of the estimates' choice's time over the best one's."""
        return np.log(self.measured[self.chosen(kept), range(len(self.shapes))] / self.best)

    def prune(self) -> list[int]:
        """The variants that are worth compiling."""
        kept = list(range(len(self.configs)))
        limits = self.decisive.min(axis=0) * (1 + self.margins * _WORST_LOSS / _WINNING_MARGIN)
        while True:
            before, harms = self.losses(kept), {}
            for index in kept:
                others = [i for i in kept if i != index]
                harm = (self.counts * (self.losses(others) - before)).mean()
                if harm < _MEAN_LOSS and (self.decisive[others].min(axis=0) <= limits).all():
                    harms[index] = harm
            if not harms:
                return kept
            kept.remove(min(harms, key=harms.__getitem__))

    def winners(self, kept: list[int]) -> Iterator[tuple[Problem, CudaConfig]]:
        for column, chosen in enumerate(self.chosen(kept)):
            times = self.decisive[:, column]
            best = min(kept, key=times.__getitem__)
            if times[chosen] > times[best] * (1 + self.margins[column]):
                yield self.shapes[column], self.configs[best]


def _fit_mode(mode: str, fit: ModeFit) -> Iterator[dict]:
    kept = fit.prune()
    losses = fit.losses(kept)
    print(
        f"{mode}: {len(kept)} variants; on {len(losses)} shapes the estimates' choice is "
        f"{np.expm1(losses.mean()):.1%} slower than the best candidate in geometric mean, "
        f"and at worst {np.expm1(losses.max()):.0%}"
    )
    winners = list(fit.winners(kept))
    for index in kept:
        config = fit.configs[index]
        wins = [[*_as_chosen(p).shape, p.operation.stacked] for p, won in winners if won == config]
        if wins or index in fit.chosen(kept):
            kernel = next(name for name, kind in CONFIGS.items() if kind is type(config))
            entry = {"mode": mode, "kernel": kernel, "config": asdict(config)}  # type: ignore[call-overload]
            yield entry | {"weights": fit.weights[index], "wins": wins}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=TUNED_FOLDER / "h100.json")
    options = parser.parse_args()

    header, times, scored = read_sweep(options.sweep)
    old = json.loads((TUNED_FOLDER / "h100.json").read_text())["variants"]
    entries = [entry for mode in times for entry in _fit_mode(mode, ModeFit(times[mode], scored))]
    lines = ",\n".join(
        map(json.dumps, entries + [each for each in old if each["mode"] not in times])
    )
    write_atomically(
        options.output, f'{json.dumps(header)[:-1]}, "variants": [\n{lines}\n]}}\n'.encode()
    )


if __name__ == "__main__":
    main()
