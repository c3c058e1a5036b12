"""A layer of gpt-oss-20b's experts in a CUDA graph, router included, beside bf16 and Humming.

Run it as `python -m benchmarks.experts`. With `--model` it times the whole model instead.
"""

import argparse
import copy
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.functional import linear, pad

from benchmarks.timing import time_in_graph
from mxfp4_mm import MXFP4Experts, MXFP4Weight, Swiglu, precompile
from mxfp4_mm.harness.oracle import exact_activations
from mxfp4_mm.ops.moe import sort_rows, sum_rows
from mxfp4_mm.support.files import write_atomically

Tensor = torch.Tensor
EXPERTS, CHOICES, HIDDEN, INTERMEDIATE = 32, 4, 2880, 2880
GATE = Swiglu(1.702, 7.0, 1.0, interleaved=True)
OURS = ("bf16", "fp8", "mxfp4")
ENTRANTS = (*OURS, "torch", "transformers", "humming-bf16", "humming-fp8")
# The error allowed, as a share of the result's norm. FP8 is judged against inputs that are not
# rounded, because libraries round them in different ways.
_ERRORS = {"bf16": 0.01, "fp8": 0.08, "mxfp4": 0.04}
# Calls take turns between copies of the weights. One token reads 53 MB of each, which is more
# than the L2 of an H100 holds.
_COPIES = 2


class Entrant(NamedTuple):
    copies: Sequence[Callable[[Tensor, Tensor, Tensor], Tensor]]  # as transformers calls experts
    activations: str = "bf16"
    has_bias: bool = True
    first_expert: int = 0  # its number in the router's output


class Mixture:
    """Random weights, every entrant's layer on them, and the check of a result."""

    def __init__(self, device: str) -> None:
        self.random = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
        shapes = (EXPERTS, 2 * INTERMEDIATE, HIDDEN), (EXPERTS, HIDDEN, INTERMEDIATE)
        self.weights = [MXFP4Weight.from_float(self.random(s) / s[2] ** 0.5) for s in shapes]
        self.values = [weight.dequantize(torch.bfloat16) for weight in self.weights]
        self.biases = [self.random(shape[:2]) / 4 for shape in shapes]
        weight, bias = self.random(EXPERTS, HIDDEN) / HIDDEN**0.5, self.random(EXPERTS) / 8
        # Humming wants a zero before the ends. An expert that is never chosen gives it one with
        # no further launch, and seven more keep the router's rows aligned.
        shifted = pad(weight, (0, 0, 1, 7)), pad(bias, (1, 7), value=-torch.inf)
        self._routers = {0: (weight, bias), 1: shifted}

    def route(self, x: Tensor, first_expert: int = 0) -> tuple[Tensor, Tensor]:
        logits, index = linear(x, *self._routers[first_expert]).topk(CHOICES)
        return index, logits.softmax(1)

    def ours(self, activations: str) -> Entrant:
        up, down = self.weights
        layer = MXFP4Experts(up, down, *self.biases, act_fn=GATE, activations=activations)
        return Entrant([copy.deepcopy(layer) for _ in range(_COPIES)], activations)

    def in_torch(self) -> Entrant:
        """torch's grouped matmul between our kernels. It takes no bias, so it adds none."""
        from torch.nn.functional import grouped_mm  # which came with torch 2.10

        def layer(up: Tensor, down: Tensor, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
            rows, ends, places = sort_rows(x, index, EXPERTS)
            rows = GATE(grouped_mm(rows, up.mT, offs=ends))
            return sum_rows(grouped_mm(rows, down.mT, offs=ends), places, weights, ends)

        copies = [functools.partial(layer, *map(torch.clone, self.values)) for _ in range(_COPIES)]
        return Entrant(copies, has_bias=False)

    def in_transformers(self) -> Entrant:
        from transformers.models.gpt_oss.modeling_gpt_oss import GptOssConfig, GptOssExperts

        sizes = {"hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE}
        config = GptOssConfig(num_local_experts=EXPERTS, **sizes)
        config._experts_implementation = "grouped_mm"
        with torch.device("meta"):
            layer = GptOssExperts(config)
        names = "gate_up_proj", "down_proj"
        state: dict[str, Tensor] = {}
        for name, values, bias in zip(names, self.values, self.biases, strict=True):
            state |= {name: values.mT.contiguous(), f"{name}_bias": bias}
        layer.load_state_dict(state, assign=True)
        return Entrant([copy.deepcopy(layer) for _ in range(_COPIES)])

    def in_humming(self, activations: str, padding: int) -> Iterator[Entrant]:
        """Humming's grouped kernel between our kernels, without and with dependent launch."""
        from benchmarks.humming_experts import HummingStack

        def layer(stacks: Any, overlap: bool, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
            rows, offsets, places = sort_rows(x, index, EXPERTS + 1)
            rows = GATE(stacks[0](rows, offsets, overlap, follows_sort=True))
            return sum_rows(stacks[1](rows, offsets, overlap), places, weights, offsets)

        pairs = zip(self.weights, self.biases, strict=True)
        stacks = [HummingStack(*pair, activations == "fp8", padding) for pair in pairs]
        copies = [copy.deepcopy(stacks) for _ in range(_COPIES)]
        for overlap in (False, True):
            layers = [functools.partial(layer, each, overlap) for each in copies]
            yield Entrant(layers, activations, first_expert=1)

    def require(self, name: str, entrant: Entrant, x: Tensor, y: Tensor) -> None:
        """Compare some tokens' results with a loop in float32."""
        index, weights = self.route(x, entrant.first_expert)
        some = slice(None, None, len(x) // 13 + 1)
        x, y, index, weights = x[some], y[some], index[some] - entrant.first_expert, weights[some]

        def product(rows: Tensor, which: int, expert: int) -> Tensor:
            if entrant.activations == "mxfp4":
                rows = exact_activations(rows.bfloat16()).to(x.device)
            bias = self.biases[which][expert].float() * entrant.has_bias
            return linear(rows.float(), self.values[which][expert].float(), bias).bfloat16().float()

        expected = torch.zeros_like(y, dtype=torch.float32)
        for expert in index.unique().tolist():
            both = product(x, 0, expert)
            gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
            share = (weights.float() * (index == expert)).sum(1, keepdim=True)
            expected += share * product(gate * (1.702 * gate).sigmoid() * (up + 1), 1, expert)
        error = ((y - expected).norm() / expected.norm()).item()
        if not error < _ERRORS[entrant.activations]:
            raise SystemExit(f"{name} is wrong, by {error:.3g} of the result's norm")

    def measure(self, name: str, entrant: Entrant, inputs: Sequence[Tensor]) -> float:
        def call(turn: int) -> Tensor:
            x = inputs[turn]
            return entrant.copies[turn % _COPIES](x, *self.route(x, entrant.first_expert))

        for turn in range(_COPIES):
            self.require(name, entrant, inputs[turn], call(turn))
        return time_in_graph([functools.partial(call, turn) for turn in range(len(inputs))], 15)


def measure_layer(options: argparse.Namespace, device: str) -> Iterator[tuple[str, list[float]]]:
    """Each entrant's microseconds at each number of tokens."""
    mixture, names = Mixture(device), [name for name in ENTRANTS if name in options.entrants]
    inputs = [
        [mixture.random(tokens, HIDDEN) for _ in range(16 if tokens <= 256 else 4)]
        for tokens in options.tokens
    ]

    def row(name: str, *variants: Entrant) -> tuple[str, list[float]]:
        return name, [min(mixture.measure(name, each, xs) for each in variants) for xs in inputs]

    ours = {name: mixture.ours(name) for name in names if name in OURS}
    layers: list[Any] = [entrant.copies[0] for entrant in ours.values()]
    precompile(layers)
    routers = [[functools.partial(mixture.route, x) for x in xs] for xs in inputs]
    for calls in routers:
        calls[0]()
    yield "the router alone", [time_in_graph(calls, 15) for calls in routers]
    for name, entrant in ours.items():
        yield row(name, entrant)
    for name, make in (("torch", mixture.in_torch), ("transformers", mixture.in_transformers)):
        if name in names:
            yield row(name, make())
    if modes := [name.removeprefix("humming-") for name in names if "humming" in name]:
        from benchmarks.humming_experts import compile_stacks

        shapes, ms = [[*w.shape] for w in mixture.weights], [CHOICES * t for t in options.tokens]
        compile_stacks(shapes, [mode == "fp8" for mode in modes], ms, options.humming_padding)
        for mode in modes:
            yield row(f"humming-{mode}", *mixture.in_humming(mode, options.humming_padding))


def show_layer(options: argparse.Namespace, device: str) -> dict[str, Any]:
    def show(title: str, cells: Sequence[str]) -> None:
        print(f"{title:<34}{''.join(f'{cell:>10}' for cell in cells)}", flush=True)

    show("Microseconds, by tokens", [*map(str, options.tokens)])
    times = {}
    for name, row in measure_layer(options, device):
        times[name] = row
        show(name, [f"{each:.1f}" for each in row])
    for peer in (name for name in ENTRANTS if name in times and name not in OURS):
        for name in (name for name in OURS if name in times):
            ratios = (theirs / own for theirs, own in zip(times[peer], times[name], strict=True))
            show(f"{name}'s speed over {peer}", [f"{each:.2f}" for each in ratios])
    return {"tokens": options.tokens, "microseconds": times}


@torch.no_grad()
def main() -> None:
    installed = [name for name in ENTRANTS if name in OURS or find_spec(name.split("-")[0])]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entrants", nargs="+", choices=ENTRANTS, default=installed)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 32, 1024, 4096])
    parser.add_argument(
        "--humming-padding", type=int, default=128, help="Humming pads N to a multiple of this"
    )
    parser.add_argument("--model", action="store_true", help="it needs 50 GiB of GPU memory")
    parser.add_argument("-o", "--output", type=Path, help="a JSON file for the figures")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    if left_out := [name for name in ENTRANTS if name not in options.entrants]:
        print(f"Left out: {', '.join(left_out)}.")
    print(gpu := torch.cuda.get_device_name(), "torch", torch.__version__)
    torch.manual_seed(0)
    with torch.cuda.stream(torch.cuda.Stream()):
        if options.model:
            from benchmarks.experts_model import show_model

            figures = show_model(options.entrants, "cuda")
        else:
            figures = show_layer(options, "cuda")
    if options.output:
        figures = {"gpu": gpu, "torch": torch.__version__, **figures}
        write_atomically(options.output, json.dumps(figures, indent=1).encode())


if __name__ == "__main__":
    main()
