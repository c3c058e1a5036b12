"""Fit the selection's estimates to the times of `benchmarks.sweep`, and write `fitted.py`.

This needs no GPU.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import MISSING, fields
from pathlib import Path

import numpy as np

from benchmarks.candidates import CANDIDATES, is_benchmark
from mxfp4_mm.backends.hopper import fitted
from mxfp4_mm.backends.hopper.builds import builds_of
from mxfp4_mm.backends.hopper.config import HopperConfig
from mxfp4_mm.backends.hopper.product import Product
from mxfp4_mm.backends.hopper.selection import bucket_of, costs_of, is_eligible
from mxfp4_mm.files import write_atomically

# A variant is dropped if that slows the geometric mean of the estimates' choices by less than the
# first, and leaves every shape a variant within the second of its best.
_MEAN_LOSS, _WORST_LOSS = 0.002, 0.06
# A measured winner is listed if it beats the estimates' choice by this much.
_WINNING_MARGIN = 0.03
# Microseconds that are added for each launch, which stand for its cost on the host.
_LAUNCH = 0.5
# M = 1 counts this many times.
_EMPHASIS = 5

_HEADER = '''"""Each mode's variants, the weights of `costs_of` for each, and measured winners.

Written by `python -m benchmarks.fit_selection` from times measured on an {gpu}.
"""

from mxfp4_mm.backends.hopper.config import DirectConfig, HopperConfig, PipelinedConfig, TiledConfig

# fmt: off
MEASURED_SMS = {sms}
'''

Cell = tuple[Product, int]  # and an M
Times = dict[HopperConfig, dict[Cell, float]]


def read_sweep(path: Path) -> tuple[dict, dict[str, Times], Times]:
    """The run's header, each mode's means of cold and graph times, and the task's scored times."""
    header, *records = map(json.loads, path.read_text().splitlines())
    known = {(mode, repr(config)): config for mode in CANDIDATES for config in CANDIDATES[mode]}
    times: dict[str, Times] = {mode: defaultdict(dict) for mode in CANDIDATES}
    scored: Times = defaultdict(dict)
    for record in records:
        product = Product(*record["product"])
        config = known.get((product.mode, record["config"]))
        if config and is_eligible(config, product, record["m"]):
            launches = len(builds_of(config, product))
            time = (record["cold"] + record["graph"]) / 2 + _LAUNCH * launches
            times[product.mode][config][product, record["m"]] = time
            if is_benchmark(product, record["m"]):
                scored[config][product, record["m"]] = record["cold"]
    return header, times, scored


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

    def __init__(self, times: Times, scored: Times, sms: int) -> None:
        self.configs = list(times)
        self.shapes = sorted({shape for own in times.values() for shape in own})
        self.measured = np.array(
            [[own.get(s, np.inf) for s in self.shapes] for own in times.values()]
        )
        self.best = self.measured.min(axis=0)
        self.counts = np.array([_EMPHASIS if m == 1 else 1 for _, m in self.shapes])
        # Winners are chosen by these times, and must win by these margins.
        self.decisive, self.margins = self.measured.copy(), _WINNING_MARGIN / self.counts
        for column, cell in enumerate(self.shapes):
            if is_benchmark(*cell):
                self.decisive[:, column] = [scored[c].get(cell, np.inf) for c in self.configs]
                self.margins[column] = 0
        self.estimated = np.full_like(self.measured, np.inf)
        self.weights = [self._fit(index, sms) for index in range(len(self.configs))]

    def _fit(self, index: int, sms: int) -> np.ndarray:
        """Errors are relative, and count most where the variant is close to the best."""
        timed = np.isfinite(self.measured[index])
        config, measured = self.configs[index], self.measured[index, timed]
        cells = (cell for cell, is_timed in zip(self.shapes, timed, strict=True) if is_timed)
        costs = np.array([costs_of(config, p, bucket_of(m, p.groups), sms) for p, m in cells])
        closeness = np.maximum((self.best[timed] / measured) ** 3, 0.1)
        importance = self.counts[timed] * closeness / measured
        weights = nonnegative_fit(costs * importance[:, None], measured * importance)
        weights = np.array([float(f"{weight:.3g}") for weight in weights.round(4)])
        self.estimated[index, timed] = costs @ weights
        return weights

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

    def winners(self, kept: list[int]) -> Iterator[tuple[Cell, HopperConfig]]:
        for column, chosen in enumerate(self.chosen(kept)):
            times = self.decisive[:, column]
            best = min(kept, key=times.__getitem__)
            if times[chosen] > times[best] * (1 + self.margins[column]):
                yield self.shapes[column], self.configs[best]


def _source_of(config: HopperConfig) -> str:
    """A call that makes `config`, without the fields that have their defaults."""
    values = [(field, getattr(config, field.name)) for field in fields(config)]
    arguments = [
        str(value) if field.default is MISSING else f"{field.name}={value}"
        for field, value in values
        if value != field.default
    ]
    return f"{type(config).__name__}({', '.join(arguments)})"


def _fit_mode(mode: str, fit: ModeFit) -> tuple[dict, dict]:
    kept = fit.prune()
    losses = fit.losses(kept)
    print(
        f"{mode}: {len(kept)} variants; on {len(losses)} shapes the estimates' choice is "
        f"{np.expm1(losses.mean()):.1%} slower than the best candidate in geometric mean, "
        f"and at worst {np.expm1(losses.max()):.0%}"
    )
    winners = {(bucket_of(m, p.groups), p.n, p.k, p.groups): c for (p, m), c in fit.winners(kept)}
    used = [i for i in kept if i in fit.chosen(kept) or fit.configs[i] in winners.values()]
    return {fit.configs[index]: fit.weights[index] for index in used}, winners


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path(fitted.__file__))
    options = parser.parse_args()

    header, times, scored = read_sweep(options.sweep)
    variants = ["VARIANTS: dict[str, dict[HopperConfig, tuple[float, ...]]] = {"]
    winners = [
        "# By M's bucket, N, K and the number of groups.",
        "WINNERS: dict[str, dict[tuple[int, int, int, int], HopperConfig]] = {",
    ]
    for mode in CANDIDATES:
        weights, won = fitted.VARIANTS[mode], fitted.WINNERS[mode]
        if times[mode]:  # the others stay as they are
            weights, won = _fit_mode(mode, ModeFit(times[mode], scored, header["sms"]))
        variants.append(f'    "{mode}": {{')
        winners.append(variants[-1])
        for config, own in weights.items():
            numbers = ", ".join(f"{weight:g}" for weight in own)
            variants.append(f"        {_source_of(config)}:\n            ({numbers}),")
        winners += [f"        {key}: {_source_of(config)}," for key, config in won.items()]
        variants.append("    },")
        winners.append("    },")
    lines = [_HEADER.format(**header), *variants, "}\n", *winners, "}\n"]
    write_atomically(options.output, "\n".join(lines).encode())


if __name__ == "__main__":
    main()
