"""Set the model's rates from the times of `benchmarks.sweep`, and write the GPU's file in `tuned/`.

Modes that the sweep left out keep their variants. This needs no GPU.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.candidates import MODES, candidates_of, is_benchmark, is_held_out
from mxfp4_mm.backends.cuda.config import CudaConfig
from mxfp4_mm.backends.cuda.heuristic import (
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
_MEAN_LOSS, _WORST_LOSS = 0.001, 0.05
# Microseconds that are added for each launch, which stand for its cost on the host.
_LAUNCH = 0.5
# Errors beyond this share count less than their squares, and rates that nothing shows stay put.
_USUAL_ERROR, _DAMPING = 0.05, 0.05

Times = dict[Problem, dict[CudaConfig, float]]


def read_sweep(path: Path) -> tuple[Target, Times, Times]:
    """The GPU, the means of cold and graph times, and the task's scored times."""
    header, *records = map(json.loads, path.read_text().splitlines())
    target = Target(torch.device("cuda"), header["gpu"], header["arch"], header["sms"])
    known = {repr(config): config for mode in MODES for config in candidates_of(mode, target)}
    times: Times = defaultdict(dict)
    scored: Times = defaultdict(dict)
    settings = Settings()
    for record in records:
        operation = Operation(**record.get("operation", {}))
        problem = Problem(Shape(*map(record.get, "mnk")), target, settings, operation)
        if (config := known.get(record["config"])) and is_eligible(config, problem):
            launches = len(config.builds(problem))
            times[problem][config] = (record["cold"] + record["graph"]) / 2 + _LAUNCH * launches
            if is_benchmark(problem):
                scored[problem][config] = record["cold"]
    return target, times, scored


def _as_chosen(problem: Problem) -> Problem:
    return problem.at(choice_m(problem.shape.m, problem.operation.stacked))


def fit_rates(times: Times, start: Rates, rounds: int = 8) -> Rates:
    """By Gauss-Newton on logarithms. Errors count most where a variant is close to the best."""
    cases = [(_as_chosen(problem), config) for problem, own in times.items() for config in own]
    measured = np.array([time for own in times.values() for time in own.values()])
    best = np.array([min(own.values()) for own in times.values() for _ in own])

    def errors(logs: np.ndarray) -> np.ndarray:
        rates = Rates(*np.exp(logs).tolist())
        return np.log([config.estimate(problem, rates) for problem, config in cases] / measured)

    logs, nudge = np.log(start), 0.02
    for _ in range(rounds):
        now = errors(logs)
        slopes = np.stack([errors(logs + nudge * unit) - now for unit in np.eye(len(logs))]) / nudge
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


def choose_variants(
    mode: str, times: Times, rates: Rates, winners: Sequence[CudaConfig]
) -> list[CudaConfig]:
    """It prints how well the model then chooses."""
    configs = list(dict.fromkeys(config for own in times.values() for config in own))
    fitted = {problem: own for problem, own in times.items() if not is_held_out(problem)}
    kept = Choices(fitted, configs, rates).prune([*map(configs.index, winners)])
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


def write_fit(
    path: Path, target: Target, rates: Rates, variants: dict[str, list[CudaConfig]],
    winners: dict[tuple[int, ...], CudaConfig],
) -> None:  # fmt: skip
    entries = []
    for config in dict.fromkeys(config for own in variants.values() for config in own):
        kernel = next(name for name, kind in CONFIGS.items() if kind is type(config))
        entry: dict[str, Any] = {"kernel": kernel, "config": asdict(config)}  # type: ignore[call-overload]
        entry["modes"] = [mode for mode, own in variants.items() if config in own]
        if wins := [shape for shape, winner in winners.items() if winner == config]:
            entry["wins"] = wins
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
    rates = fit_rates(fitted, (old := fit_for(target, "task")).rates)
    winners = old.winners | {
        _as_chosen(problem).shape: min(own, key=own.__getitem__) for problem, own in scored.items()
    }
    variants = {mode: fit_for(target, mode).variants for mode in MODES}
    for mode in MODES:
        if own := {p: each for p, each in times.items() if mode_of(p.operation) == mode}:
            needed = [*winners.values()] if mode == "task" else []
            variants[mode] = choose_variants(mode, own, rates, needed)
    write_fit(options.output or tuned_file(target), target, rates, variants, winners)


if __name__ == "__main__":
    main()
