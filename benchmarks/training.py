"""`dequantize`, and a LoRA step through one layer beside the same step in bf16."""

from functools import partial

import torch
from torch import nn

from benchmarks.operands import random_rows
from benchmarks.peers import LAYERS
from mxfp4_mm import MXFP4Linear
from mxfp4_mm.harness.timing import time_call

RANK, TOKENS = 16, (512, 2048, 8192)


def step_time(layer: nn.Module, x: torch.Tensor, n: int) -> float:
    """The forward pass, and the gradients of the input and of the adapter."""
    down, up = (x.new_ones(size).requires_grad_() for size in ((x.shape[1], RANK), (RANK, n)))
    gradient = random_rows(len(x), n)
    x = x.detach().requires_grad_()

    def step() -> None:
        torch.autograd.grad(layer(x) + x @ down @ up, (x, down, up), gradient)

    return time_call(step, x.device, 9).median


def main() -> None:
    steps = " | ".join(f"A step of {tokens:,} tokens" for tokens in TOKENS)
    print(f"| N x K | `dequantize` | Filling its result | {steps} |\n" + "|---" * 6 + "|")
    for n, k in LAYERS:
        dense = nn.Linear(k, n, False, "cuda", torch.bfloat16).requires_grad_(False)
        ours = MXFP4Linear.from_linear(dense, activations="bf16")
        expand = partial(ours.mxfp4_weight.dequantize, torch.bfloat16)
        cells = [
            f"{time_call(call, dense.weight.device, 9).median:.0f}"
            for call in (expand, expand().zero_)
        ]
        for tokens in TOKENS:
            own, plain = (step_time(each, random_rows(tokens, k), n) for each in (ours, dense))
            cells += [f"{own / plain:.2f}"]
        print(f"| {n}x{k} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
