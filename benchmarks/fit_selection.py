"""Fit the selection's estimates to the times of `benchmarks.sweep`, and write `fitted.py`.

This needs no GPU.
"""

import argparse
import json
from collections import defaultdict
from dataclasses import MISSING, fields
from pathlib import Path

import numpy as np

from benchmarks.candidates import CANDIDATES, product_of
from mxfp4_mm.backends.hopper import fitted
from mxfp4_mm.backends.hopper.builds import builds_of
from mxfp4_mm.backends.hopper.config import HopperConfig
from mxfp4_mm.backends.hopper.selection import bucket_of, costs_of
from mxfp4_mm.shapes import BENCHMARK_SHAPES, Shape

# A variant is dropped if that slows the geometric mean and the worst shape by less than these.
# The second is tripled if dropping it makes the mean faster.
_MEAN_LOSS, _WORST_LOSS = 0.002, 0.05
# Microseconds that are added for each launch, which stand for its cost on the host.
_LAUNCH = 0.5
# The task's own shapes count this many times in its mode, and so does M = 1 in every mode.
_EMPHASIS = 5

_HEADER = '''"""Each mode's variants, and the weights of `costs_of` that estimate their times.

Written by `python -m benchmarks.fit_selection` from times measured on an {gpu}.
"""

from mxfp4_mm.backends.hopper.builds import builds_of
from mxfp4_mm.backends.hopper.config import DirectConfig, HopperConfig, PipelinedConfig, TiledConfig

# fmt: off
VARIANTS: dict[str, dict[HopperConfig, tuple[float, ...]]] = {{
'''

Times = dict[HopperConfig, dict[Shape, float]]


def read_sweep(path: Path) -> tuple[dict, dict[str, Times]]:
    """The run's header, and each mode's times: the means of the cold one and the graph's."""
    header, *records = map(json.loads, path.read_text().splitlines())
    known = {(mode, repr(config)): config for mode in CANDIDATES for config in CANDIDATES[mode]}
    times: dict[str, Times] = {mode: defaultdict(dict) for mode in CANDIDATES}
    for record in records:
        if config := known.get((record["mode"], record["config"])):
            shape, product = (
                Shape(*record["shape"]),
                product_of(record["mode"], *record["shape"][1:]),
            )
            launches = len(builds_of(config, product))
            time = (record["cold"] + record["graph"]) / 2 + _LAUNCH * launches
            times[product.mode][config][shape] = time
    return header, times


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

    def __init__(self, times: Times, mode: str, sms: int) -> None:
        self.configs = list(times)
        self.shapes = sorted({shape for own in times.values() for shape in own})
        self.measured = np.array(
            [[own.get(s, np.inf) for s in self.shapes] for own in times.values()]
        )
        self.best = self.measured.min(axis=0)
        matters = [s.m == 1 or (mode == "task" and s in BENCHMARK_SHAPES) for s in self.shapes]
        self.counts = np.where(matters, _EMPHASIS, 1)
        self.estimated = np.full_like(self.measured, np.inf)
        self.weights = [self._fit(index, sms) for index in range(len(self.configs))]

    def _fit(self, index: int, sms: int) -> np.ndarray:
        """Errors are relative, and count most where the variant is close to the best."""
        timed = np.isfinite(self.measured[index])
        config, measured = self.configs[index], self.measured[index, timed]
        costs = np.array([costs_of(config, bucket_of(m), n, k, sms) for m, n, k in self.shapes])[
            timed
        ]
        closeness = np.maximum((self.best[timed] / measured) ** 6, 0.1)
        importance = self.counts[timed] * closeness / measured
        weights = nonnegative_fit(costs * importance[:, None], measured * importance)
        weights = np.array([float(f"{weight:.3g}") for weight in weights.round(4)])
        self.estimated[index, timed] = costs @ weights
        return weights

    def losses(self, kept: list[int]) -> np.ndarray:
        """For each shape, the logarithm of the chosen variant's time over the best one's."""
        chosen = np.array(kept)[self.estimated[kept].argmin(axis=0)]
        return np.log(self.measured[chosen, range(len(self.shapes))] / self.best)

    def prune(self) -> list[int]:
        """The variants that are worth compiling."""
        kept = list(range(len(self.configs)))
        while True:
            before, harms = self.losses(kept), {}
            for index in kept:
                change = self.counts * (self.losses([i for i in kept if i != index]) - before)
                worst_loss = _WORST_LOSS * (3 if change.mean() < 0 else 1)
                if change.mean() < _MEAN_LOSS and change.max() < worst_loss:
                    harms[index] = change.mean()
            if not harms:
                return kept
            kept.remove(min(harms, key=harms.__getitem__))


def _source_of(config: HopperConfig) -> str:
    """A call that makes `config`, without the fields that have their defaults."""
    values = [(field, getattr(config, field.name)) for field in fields(config)]
    arguments = [
        str(value) if field.default is MISSING else f"{field.name}={value}"
        for field, value in values
        if value != field.default
    ]
    return f"{type(config).__name__}({', '.join(arguments)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path(fitted.__file__))
    options = parser.parse_args()

    header, times = read_sweep(options.sweep)
    text = _HEADER.format(gpu=header["gpu"])
    for mode in CANDIDATES:
        fit = ModeFit(times[mode], mode, header["sms"])
        kept = fit.prune()
        text += f'    "{mode}": {{\n'
        for index in kept:
            weights = ", ".join(f"{weight:g}" for weight in fit.weights[index])
            text += f"        {_source_of(fit.configs[index])}:\n            ({weights}),\n"
        text += "    },\n"
        losses = fit.losses(kept)
        print(
            f"{mode}: {len(kept)} variants; on {len(losses)} shapes the choice is "
            f"{np.expm1(losses.mean()):.1%} slower than the best candidate in geometric mean, "
            f"and at worst {np.expm1(losses.max()):.0%}, at {fit.shapes[losses.argmax()]}"
        )
    options.output.write_text(text + "}\n")


if __name__ == "__main__":
    main()
