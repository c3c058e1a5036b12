"""Time our three modes beside Humming and cuBLAS in one run, cold and in a graph.

The operands are a trained model's. It prints the tables of docs/performance.md, and saves every
time for `benchmarks.plot`.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import date
from functools import partial
from pathlib import Path

import torch

from benchmarks.operands import Expected, Weight, weight_copies
from benchmarks.tables import METHODS, Record, print_tables
from benchmarks.timing import copies_needed, time_in_graph
from benchmarks.trained import Trained, trained_operands
from mxfp4_mm import MXFP4Weight, gemm, linear, precompile
from mxfp4_mm.harness.baseline_kernels import quantize_to_bf16
from mxfp4_mm.harness.timing import time_call

LAYERS = ((4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192))
MS = (1, 8, 16, 32, 64, 128, 256, 1024, 4096)
_MODES = ("bf16", "fp8")

Calls = Sequence[Callable[[], torch.Tensor]]  # one for each copy of the weight


class Contenders:
    """Everything that is timed on one weight."""

    def __init__(self, weight: Weight, with_humming: bool) -> None:
        self._weight = weight
        count = copies_needed(weight.values.nbytes)
        self._dense = [weight.values.clone().T for _ in range(count)]
        self._ours = [MXFP4Weight.from_packed(*each) for each in weight.standard]
        for mode in _MODES:
            precompile(self._ours[0], activations=mode)
        self._humming = {}
        if with_humming:
            from benchmarks.humming_peer import humming_layers

            self._humming = {fp8: humming_layers(weight.standard, fp8) for fp8 in (False, True)}

    def of(self, x: torch.Tensor) -> Iterator[tuple[str, str, Calls]]:
        """Each one's name, its format of activations and its calls. A name may come twice."""
        for mode in _MODES:
            yield mode, mode, [partial(linear, x, each, activations=mode) for each in self._ours]
        yield "gemm", "mxfp4", [partial(gemm, x, *each) for each in self._weight.shuffled]
        for fp8, layers in self._humming.items():
            from benchmarks.humming_peer import humming_calls

            name, mode = ("Humming FP8", "fp8") if fp8 else ("Humming bf16", "bf16")
            for overlap in (False, True):
                yield name, mode, humming_calls(layers, x, overlap)
        yield "cuBLAS bf16", "bf16", [partial(torch.mm, x, each) for each in self._dense]
        baselines = [partial(_quantize_and_multiply, x, each) for each in self._dense]
        yield "quantize + cuBLAS", "mxfp4", baselines


def _quantize_and_multiply(x: torch.Tensor, dense: torch.Tensor) -> torch.Tensor:
    return quantize_to_bf16(x) @ dense


def measure(
    data: Trained, n: int, k: int, ms: Sequence[int], runs: int, with_humming: bool
) -> Iterator[Record]:
    weight = weight_copies(*data.weight(n, k))
    contenders = Contenders(weight, with_humming)
    for m in ms:
        x, is_long = data.rows(m, k), m * n * k > 5e10
        expected = {mode: Expected(x, weight, mode) for mode in ("bf16", "fp8", "mxfp4")}
        times: dict[str, list[tuple[float, float]]] = {}
        for name, mode, calls in contenders.of(x):
            expected[mode].require(calls[0](), f"{name} at {m}x{n}x{k}")
            time.sleep(0.1 * is_long)  # so that none inherits the low clock of a hot GPU
            cold = time_call(calls[0], x.device, runs // 3 if is_long else runs).median
            times.setdefault(name, []).append((cold, time_in_graph(calls, 3 if is_long else 7)))
        for name, pairs in times.items():
            cold, graph = map(min, zip(*pairs, strict=True))
            yield {"name": name, "m": m, "n": n, "k": k, "cold": cold, "graph": graph}
        torch.cuda.empty_cache()


def _layer(text: str) -> tuple[int, int]:
    n, k = text.lower().split("x")
    return int(n), int(k)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=_layer, nargs="+", default=LAYERS, metavar="NxK")
    parser.add_argument("--m", type=int, nargs="+", default=MS)
    parser.add_argument("--runs", type=int, default=21, help="of each cold timing")
    parser.add_argument("-o", "--output", type=Path, help="a JSON file for every time")
    parser.add_argument("--data", type=Path, help="a file from benchmarks.trained")
    parser.add_argument("--no-humming", action="store_true")
    options = parser.parse_args()

    data = trained_operands(options.data)
    if with_humming := not options.no_humming:
        from benchmarks.humming_peer import compile_humming

        compile_humming(options.layers, options.m)
    torch.cuda.set_stream(torch.cuda.Stream())
    records = [
        record
        for n, k in options.layers
        for record in measure(data, n, k, options.m, options.runs, with_humming)
    ]
    print_tables(records)
    if options.output:
        run = {
            "gpu": torch.cuda.get_device_name(),
            "torch": torch.__version__,
            "date": date.today(),
        }
        rounded = [each | {key: round(each[key], 2) for key in METHODS} for each in records]
        lines = ",\n".join(map(json.dumps, rounded))
        options.output.write_text(
            f'{{"run": {json.dumps(run, default=str)}, "times": [\n{lines}\n]}}\n'
        )


if __name__ == "__main__":
    main()
