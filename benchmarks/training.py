"""`dequantize`, and a LoRA step through one layer beside the same step in bf16."""

import statistics
from functools import partial

import torch
from torch import nn

from benchmarks.operands import random_rows
from benchmarks.peers import LAYERS
from benchmarks.timing import event_times, time_in_graph
from mxfp4_mm import MXFP4Linear
from mxfp4_mm.harness.timing import time_call

RANK, TOKENS = 16, (512, 2048, 8192)


def step_times(layer: nn.Module, x: torch.Tensor, n: int) -> tuple[float, float]:
    """The forward pass, and the gradients of x and of the adapter: eager, and in a graph."""
    down, up = (x.new_ones(size).requires_grad_() for size in ((x.shape[1], RANK), (RANK, n)))
    gradient = random_rows(len(x), n)
    x = x.detach().requires_grad_()

    def step() -> None:
        torch.autograd.grad(layer(x) + x @ down @ up, (x, down, up), gradient)

    step()
    return statistics.median(event_times(lambda: None, step, 15)), time_in_graph([step] * 2, 3)


def main() -> None:
    torch.cuda.set_stream(torch.cuda.Stream())
    steps = " | ".join(f"{tokens:,} tokens" for tokens in TOKENS)
    print(f"| N x K | `dequantize` | Filling its result | {steps} |\n" + "|---" * 6 + "|")
    for n, k in LAYERS:
        dense = nn.Linear(k, n, False, "cuda", torch.bfloat16).requires_grad_(False)
        ours = MXFP4Linear.from_linear(dense, activations="bf16")
        expand = partial(ours.mxfp4_weight.dequantize, torch.bfloat16)
        calls = expand, expand().zero_
        cells = [f"{time_call(call, dense.weight.device, 9).median:.0f}" for call in calls]
        for tokens in TOKENS:
            times = [step_times(each, random_rows(tokens, k), n) for each in (ours, dense)]
            cells += [" / ".join(f"{own / plain:.2f}" for own, plain in zip(*times, strict=True))]
        print(f"| {n}x{k} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
