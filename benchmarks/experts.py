"""Time whole layers of experts in a CUDA graph, from the chosen experts on, beside the peers."""

import argparse
import functools
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from benchmarks import race
from benchmarks.experts_bf16 import in_torch, in_transformers
from benchmarks.mixtures import (
    MIXTURES,
    ROUTINGS,
    Call,
    Expected,
    Routed,
    Weights,
    random_tokens,
    random_weights,
)
from benchmarks.timing import time_in_graph
from mxfp4_mm import MXFP4Experts, MXFP4Weight

TOKENS = (1, 16, 64, 256, 1024, 4096)
# Each entrant's format of activations, and the packages that it needs.
_ENTRANTS = {
    "bf16": ("bf16", ()),
    "fp8": ("fp8", ()),
    "mxfp4": ("mxfp4", ()),
    "Humming bf16": ("bf16", ("humming", "vllm")),
    "Humming FP8": ("fp8", ("humming", "vllm")),
    "Marlin": ("bf16", ("vllm",)),
    "triton_kernels": ("bf16", ("vllm",)),
    "torch": ("bf16", ()),
    "transformers": ("bf16", ("transformers",)),
}
_UNQUANTIZED = {"torch": in_torch, "transformers": in_transformers}
# Calls take turns between copies of the weights, each call with tokens of its own, so that few of
# them find an expert in L2.
_COPIES = 2


class Cell(NamedTuple):
    m: int
    mixture: str
    routing: str


def _ours(weights: Weights, activations: str) -> Callable[[Routed], Call]:
    mixture, up, down = weights
    stacks = MXFP4Weight(*up[:2], mixture.hidden), MXFP4Weight(*down[:2], mixture.intermediate)
    layer = MXFP4Experts(*stacks, up.bias, down.bias, act_fn=mixture.gate, activations=activations)
    return lambda routed: partial(layer, routed.x, routed.chosen, routed.shares)


def _make(name: str, padding: int, weights: Weights) -> Callable[..., Call]:
    """A function from routed tokens to the call. What it does before the call is not timed."""
    if name.startswith("Humming"):
        from benchmarks.humming_experts import HummingExperts

        return HummingExperts(weights, _ENTRANTS[name][0], padding)
    if name == "Marlin":
        from benchmarks.marlin_peer import MarlinExperts

        return MarlinExperts(weights)
    if name == "triton_kernels":
        from benchmarks.triton_kernels_peer import TritonKernelsExperts

        return TritonKernelsExperts(weights)
    return _UNQUANTIZED[name](weights) if name in _UNQUANTIZED else _ours(weights, name)


class Layer:
    """One mixture, in the form of each entrant that has asked for it."""

    def __init__(self, mixture: str, is_timed: bool) -> None:
        self._is_timed = is_timed
        self._copies = [
            random_weights(MIXTURES[mixture]) for _ in range(_COPIES if is_timed else 1)
        ]
        self._forms: dict[tuple[str, int], list[Callable[..., Call]]] = {}
        self._expected: dict[tuple[Any, ...], Expected] = {}

    def calls(self, job: race.Job) -> race.Calls:
        (tokens, _, routing), weights = job.cell, self._copies[0]
        if not self._is_timed:
            self._forms.clear()  # because many processes share the GPU's memory
        if (key := (job.name, job.padding)) not in self._forms:
            self._forms[key] = [_make(*key, each) for each in self._copies]
        forms, calls = self._forms[key], []
        options = {"overlap": job.overlap} if job.name.startswith("Humming") else {}
        for turn in range((16 if tokens <= 256 else 4) if self._is_timed else 1):
            routed = random_tokens(weights.mixture, tokens, routing, seed=turn + 1)
            calls.append(forms[turn % len(forms)](routed, **options))
            if self._is_timed and turn < len(forms):
                how = _ENTRANTS[job.name][0], job.name != "torch"
                if (case := (job.cell, turn, *how)) not in self._expected:
                    self._expected[case] = Expected(weights, routed, *how)
                self._expected[case].require(calls[turn](), job.name)
        return calls


_layer_of = functools.lru_cache(maxsize=1)(Layer)


def _prepare(job: race.Job, is_timed: bool) -> race.Calls:
    return _layer_of(job.cell.mixture, is_timed).calls(job)


def _measure(cell: Cell, calls: race.Calls) -> dict[str, float]:
    time.sleep(0.1 * (cell.m >= 1024))  # so that none inherits the low clock of a hot GPU
    return {"graph": time_in_graph(calls, 7)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mixtures", nargs="+", choices=MIXTURES, default=MIXTURES)
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--routings", nargs="+", choices=ROUTINGS, default=ROUTINGS)
    race.add_arguments(parser, [*_ENTRANTS])
    options = parser.parse_args()

    needs = {name: packages for name, (_, packages) in _ENTRANTS.items()}
    names = race.chosen_entrants(needs, options.entrants)
    jobs = [
        job
        for name, own in ((name, MIXTURES[name]) for name in options.mixtures)
        for routing in options.routings
        for tokens in options.tokens
        for job in race.jobs_of(
            Cell(tokens, name, routing), [2 * own.intermediate, own.hidden], names, options
        )
        if job.name != "transformers" or name.startswith("gpt-oss")  # whose layer it is
    ]
    race.require_work(jobs, options.output)
    # No kernel depends on the routing.
    first = [job for job in jobs if job.cell.routing == jobs[0].cell.routing]
    race.compile_in_parallel(_prepare, [job for job in first if job.name not in _UNQUANTIZED])
    race.race(_prepare, _measure, jobs, options.output)


if __name__ == "__main__":
    main()
