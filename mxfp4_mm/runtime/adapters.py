"""Adapters around a plan's `run`, for operands that are not quite what it takes.

Each gives another `Run`. No family of kernels and no strategy knows of them.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import pad

from mxfp4_mm.layouts import shuffle_padded, unpack_weight
from mxfp4_mm.problem import Gemm, Problem, Run

Tensor = torch.Tensor


def _adapted(body: Run) -> Run:
    """`body`, with the defaults of a `Run`."""
    return lambda x, codes, scales, bias=None, out=None, ends=None: body(
        x, codes, scales, bias, out, ends
    )


def group_of_rows(ends: Tensor, rows: int) -> Tensor:
    """Each row's expert, or E for the rows past the last end."""
    places = torch.arange(rows, dtype=ends.dtype, device=ends.device)
    return torch.searchsorted(ends.cummax(0).values, places, right=True)


def flattening(run: Run) -> Run:
    """x of any rank becomes a matrix."""

    def body(x: Tensor, codes: Tensor, scales: Tensor, bias: Any, out: Any, ends: Any) -> Tensor:
        if x.ndim == 2:
            return run(x, codes, scales, bias, out, ends)
        rows = None if out is None else out.view(-1, out.shape[-1])
        y = run(x.view(-1, x.shape[-1]), codes, scales, bias, rows, ends)
        return out if y is rows else y.view(*x.shape[:-1], -1)

    return _adapted(body)


def through_the_task(gemm: Gemm, problem: Problem) -> Run:
    """The task's call in the place of one with a bias, fp16, or a weight that is yet to shuffle."""
    n, is_standard = problem.shape.n, problem.operation.layout == "standard"

    def run(x: Tensor, codes: Tensor, scales: Tensor, bias: Any, *others: Any) -> Tensor:
        a = x.bfloat16()
        if is_standard:
            codes, scales = shuffle_padded(codes, scales)
            a = pad(a, (0, 2 * codes.shape[1] - a.shape[1]))
        y = gemm(a, codes, scales)
        y = (y if n == len(codes) else y[:, :n].contiguous()).to(x.dtype)
        return y if bias is None else y + bias

    return run


def unshuffling(run: Run, problem: Problem) -> Run:
    """A copy of a shuffled weight in the standard layout, on every call."""
    warnings.warn(
        f"no kernel multiplies {problem.operation.activations} activations by a shuffled weight, "
        'so each call copies it; `to_layout("standard")` does that once',
        stacklevel=1,
    )
    return lambda x, codes, scales, *others: run(x, *unpack_weight(codes, scales), *others)


def padding(run: Run, k: int) -> Run:
    """x gets zeros up to the weight's padded K."""
    return lambda x, *others: run(pad(x, (0, k - x.shape[-1])), *others)


def converting(run: Run) -> Run:
    """The bias takes the dtype of x. A wider x is rounded to bf16, and gets its bias afterwards."""

    def body(x: Tensor, codes: Tensor, scales: Tensor, bias: Any, out: Any, ends: Any) -> Tensor:
        if x.itemsize == 2:
            return run(x, codes, scales, bias.to(x.dtype), out, ends)
        y = run(x.bfloat16(), codes, scales, None, None, ends).to(x.dtype)
        if bias is not None and ends is not None:
            bias = pad(bias, (0, 0, 0, 1))[group_of_rows(ends, len(x))]
        return y if bias is None else y.add_(bias)

    return _adapted(body)


def splitting(run_for: Callable[[int], Run], n: int, most_rows: int) -> Run:
    """More rows than one launch takes go in pieces, each to the `run_for` its number of rows."""
    step = most_rows // 8 * 8 or most_rows  # which keeps each piece aligned

    def body(x: Tensor, codes: Tensor, scales: Tensor, bias: Any, out: Any, ends: Any) -> Tensor:
        out = x.new_empty((len(x), n)) if out is None else out
        for start in range(0, len(x), step):
            rows, into = x[start : start + step], out[start : start + step]
            own = None if ends is None else (ends.long() - start).clamp(min=0).int()
            if (y := run_for(len(rows))(rows, codes, scales, bias, into, own)) is not into:
                into.copy_(y)
        return out

    return flattening(body)
