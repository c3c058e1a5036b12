"""`linear` by the vendor's BLAS, on a weight that is expanded to bf16 a part at a time."""

import functools
from typing import Any

import torch

from mxfp4_mm.backends.torch.family import rounded
from mxfp4_mm.backends.triton.expand import checked_expand
from mxfp4_mm.backends.triton.launch import checked
from mxfp4_mm.backends.triton.linear import rounded_to_bf16
from mxfp4_mm.format import BLOCK
from mxfp4_mm.layouts import ceil_div, round_up
from mxfp4_mm.problem import Problem, Run
from mxfp4_mm.target import Target

Tensor = torch.Tensor
MOST_EXPANDED_BYTES = 128 << 20


@functools.cache
def _checked_rounding(target: Target, activations: str, k: int) -> Any:
    def rounds_rightly(run: Any) -> bool:
        x = torch.randn(5, k, generator=torch.Generator().manual_seed(0)).bfloat16()
        return torch.equal(run(x.to(target.device)).cpu().float(), rounded(x, activations))

    run = functools.partial(rounded_to_bf16, activations, target.capabilities)
    return checked(run, target, rounds_rightly)


def bind_blas(problem: Problem) -> Run:
    """For bf16 x and a matrix in the standard layout. This compiles and checks its kernels."""
    (_, n, k), target, activations = problem.shape, problem.target, problem.operation.activations
    expand = checked_expand(target, torch.bfloat16)
    blocks = torch.empty((1, BLOCK // 2), dtype=torch.uint8, device="meta")
    expand(blocks, blocks.new_empty((1, 1)), torch.bfloat16)
    if round_x := activations != "bf16" and _checked_rounding(target, activations, k):
        round_x(blocks.new_empty((1, k), dtype=torch.bfloat16))
    # Parts of one size fill the GPU alike, and multiples of 16 rows keep each operand aligned.
    step = round_up(ceil_div(n, ceil_div(2 * n * k, MOST_EXPANDED_BYTES)), 16)

    def run(x: Tensor, codes: Tensor, scales: Tensor, bias: Any, out: Any, ends: None) -> Tensor:
        out = x.new_empty((len(x), n)) if out is None else out
        x = round_x(x) if round_x else x
        for start in range(0, n, step):
            rows = slice(start, start + step)
            blocks = codes[rows].view(-1, BLOCK // 2), scales[rows].view(-1, 1)
            weight = expand(*blocks, torch.bfloat16).view(-1, k).T
            if bias is None:
                torch.mm(x, weight, out=out[:, rows])
            else:
                torch.addmm(bias[rows], x, weight, out=out[:, rows])
            del weight  # or two parts would be held at once
        return out

    return run
