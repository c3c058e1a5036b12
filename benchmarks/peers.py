"""Time our modes beside Humming, Marlin and cuBLAS in one run, cold and in a graph.

The operands are a trained model's. It prints the tables of docs/performance.md, and saves every
time for `benchmarks.tables` and `benchmarks.plot`.
"""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import race
from benchmarks.layers import HELD_OUT
from benchmarks.operands import Expected, weight_copies
from benchmarks.tables import METHODS
from benchmarks.timing import copies_needed, time_in_graph
from benchmarks.trained import Trained, trained_operands
from mxfp4_mm import MXFP4Weight, gemm, linear
from mxfp4_mm.harness.baseline_kernels import quantize_to_bf16
from mxfp4_mm.harness.timing import time_call
from mxfp4_mm.runtime.variables import current_settings

LAYERS = ((4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192))
MS = (1, 8, 16, 32, 64, 128, 256, 1024, 4096)
# Each entrant's format of activations, and the packages that it needs.
_ENTRANTS = {
    "bf16": ("bf16", ()),
    "fp8": ("fp8", ()),
    "fp16": ("fp16", ()),
    "gemm": ("mxfp4", ()),
    "Humming bf16": ("bf16", ("humming",)),
    "Humming FP8": ("fp8", ("humming",)),
    "Humming fp16": ("fp16", ("humming",)),
    "Marlin": ("bf16", ("vllm",)),
    "cuBLAS bf16": ("bf16", ()),
    "quantize + cuBLAS": ("mxfp4", ()),
}
_OLDER_GPU = ("bf16", "Marlin", "cuBLAS bf16")  # those that MXFP4_ARCH runs by default
# The trained data's sums reach 80,000 at K = 25,600, which fp16 cannot hold. A factor that is no
# power of two also gives x the bits that bf16 lacks.
_FP16_FACTOR = 0.05


class Cell(NamedTuple):
    m: int
    n: int
    k: int


class Layer:
    """One weight, in the form of each entrant that has asked for it."""

    def __init__(self, data: Path, n: int, k: int, is_timed: bool) -> None:
        self.data = Trained(*(each.cuda() for each in trained_operands(data)))
        self.weight = weight_copies(*self.data.weight(n, k), 256 if is_timed else 1)
        self._forms: dict[tuple[str, int], Sequence[Callable[..., torch.Tensor]]] = {}

    def _make(self, name: str, padding: int) -> Sequence[Callable[..., torch.Tensor]]:
        """A function of x for each copy of the weight."""
        weight, activations = self.weight, _ENTRANTS[name][0]
        if name.startswith("Humming"):
            from benchmarks.humming_peer import humming_layers

            return humming_layers(weight.standard, activations, padding)
        if name == "Marlin":
            from benchmarks.marlin_peer import marlin_layer

            return [marlin_layer(*each) for each in weight.standard]
        if "cuBLAS" in name:
            copies = [weight.values.clone().T for _ in range(copies_needed(weight.values.nbytes))]
            multiply = torch.mm if activations == "bf16" else _quantize_and_multiply
            return [partial(multiply, mat2=each) for each in copies]
        if name == "gemm":
            return [partial(_gemm, each) for each in weight.shuffled]
        ours = (MXFP4Weight.from_packed(*each) for each in weight.standard)
        return [partial(linear, weight=each, activations=activations) for each in ours]

    def calls(self, job: race.Job, x: torch.Tensor) -> race.Calls:
        if (key := (job.name, job.padding)) not in self._forms:
            self._forms[key] = self._make(*key)
        copies, options = self._forms[key], {}
        if job.name.startswith("Humming"):
            from benchmarks.humming_peer import humming_options

            options = humming_options(copies[0], len(x), job.overlap)
        return [partial(each, x, **options) for each in copies]


def _gemm(weight: Sequence[torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    return gemm(x, *weight)


def _quantize_and_multiply(x: torch.Tensor, mat2: torch.Tensor) -> torch.Tensor:
    return quantize_to_bf16(x) @ mat2


_layer_of = functools.lru_cache(maxsize=1)(Layer)


def _prepare(data: Path, job: race.Job, is_timed: bool) -> race.Calls:
    (m, n, k), activations = job.cell, _ENTRANTS[job.name][0]
    layer = _layer_of(data, n, k, is_timed)
    x = layer.data.rows(m, k)
    if activations == "fp16":
        x = (x.float() * _FP16_FACTOR).half()
    calls = layer.calls(job, x)
    if is_timed:
        Expected(x, layer.weight, activations).require(calls[0](), "the result")
    return calls


def _measure(options: argparse.Namespace, cell: Cell, calls: race.Calls) -> dict[str, float]:
    is_long, times = cell.m * cell.n * cell.k > 5e10, {}
    time.sleep(0.1 * is_long)  # so that none inherits the low clock of a hot GPU
    if "cold" in options.methods:
        runs = max(options.runs // 3, 1) if is_long else options.runs
        times["cold"] = time_call(calls[0], torch.device("cuda", 0), runs).median
    if "graph" in options.methods:
        times["graph"] = time_in_graph(calls, 3 if is_long else 7)
    return times


def _n_and_k(text: str) -> tuple[int, int]:
    n, k = text.lower().split("x")
    return int(n), int(k)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--held-out", action="store_true", help="those of benchmarks/layers.py")
    parser.add_argument("--layers", type=_n_and_k, nargs="+", metavar="NxK")
    parser.add_argument("--m", type=int, nargs="+", help="in place of each layer's own values")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--runs", type=int, default=21, help="of each cold timing")
    parser.add_argument("--data", type=Path, help="a file from benchmarks.trained")
    race.add_arguments(parser, [*_ENTRANTS])
    options = parser.parse_args()

    layers = HELD_OUT if options.held_out else dict.fromkeys(options.layers or LAYERS, MS)
    if unknown := [each for each in options.layers or () if each not in layers]:
        parser.error(f"{unknown} are not among the held-out layers")
    offered = _OLDER_GPU if current_settings().arch and not options.entrants else _ENTRANTS
    names = race.chosen_entrants({name: _ENTRANTS[name][1] for name in offered}, options.entrants)
    jobs = [
        job
        for n, k in options.layers or layers
        for m in options.m or layers[n, k]
        for job in race.jobs_of(Cell(m, n, k), [n], names, options)
    ]
    race.require_work(jobs, options.output)
    with tempfile.TemporaryDirectory() as folder:
        # Humming's kernel depends on the weight's scales, so its compilers read the same data.
        data = options.data or Path(folder, "trained.pt")
        if not options.data:
            torch.save(tuple(trained_operands(None)), data)
        prepare = partial(_prepare, data)
        race.compile_in_parallel(prepare, [job for job in jobs if "cuBLAS" not in job.name])
        race.race(prepare, partial(_measure, options), jobs, options.output)


if __name__ == "__main__":
    main()
