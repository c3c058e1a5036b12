"""Seeded inputs, as the task makes them or for another operation."""

from collections.abc import Sequence
from typing import Any

import torch

from mxfp4_mm.format import NAN_SCALE, byte_view, quantize
from mxfp4_mm.layouts import shuffle_scales, shuffle_weight
from mxfp4_mm.problem import Problem
from mxfp4_mm.runtime.machine import default_device
from mxfp4_mm.shapes import Shape, require_shape

TaskInput = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


def make_inputs(
    m: int, n: int, k: int, seed: int, device: torch.device | str | None = None
) -> TaskInput:
    """`(A, B, B_q, B_shuffle, B_scale_sh)`, with A and B standard normal.

    The task leaves scale padding uninitialised. Here it is NaN, so that a leak shows.
    """
    require_shape(Shape(m, n, k))
    device = default_device() if device is None else device
    generator = torch.Generator(device).manual_seed(seed)
    a = torch.randn((m, k), dtype=torch.bfloat16, device=device, generator=generator)
    b = torch.randn((n, k), dtype=torch.bfloat16, device=device, generator=generator)
    packed, scales = quantize(b)
    return (
        a,
        b,
        packed.view(torch.float4_e2m1fn_x2),
        shuffle_weight(packed).view(torch.float4_e2m1fn_x2),
        shuffle_scales(scales, fill=NAN_SCALE).view(torch.float8_e8m0fnu),
    )


def with_new_signs(
    data: Sequence[torch.Tensor], result: torch.Tensor, generator: torch.Generator
) -> tuple[TaskInput, torch.Tensor]:
    """The task's input with random rows of A and of B negated, and its result. FP4 is uint8.

    MXFP4 rounds both signs alike, so this gives new operands without a new float64 product.
    """
    a, b, b_q, b_shuffle, b_scale_sh = *data[:2], *map(byte_view, data[2:])
    random: Any = {"dtype": torch.uint8, "device": a.device, "generator": generator}
    rows, columns = (torch.randint(2, (len(each), 1), **random) for each in (a, b))
    a_signs, b_signs, bits = 1 - 2 * rows.bfloat16(), 1 - 2 * columns.bfloat16(), columns * 0x88
    b_shuffle = (b_shuffle.view(len(b) // 16, -1, 16, 16) ^ bits.view(-1, 1, 16, 1)).view_as(b_q)
    new = a * a_signs, b * b_signs, b_q ^ bits, b_shuffle, b_scale_sh
    return new, result * a_signs * b_signs.T


def make_operands(problem: Problem, seed: int) -> tuple[Any, ...]:
    """What a `Run` takes for a standard weight, whose results are then of about unit size."""
    (m, n, k), operation, device = problem.shape, problem.operation, problem.target.device
    random: Any = {"device": device, "generator": torch.Generator(device).manual_seed(seed)}
    rows, top = (operation.groups, n) if operation.grouped else (n,), 126 - k.bit_length() // 2
    x = torch.randn(m, k, **random).to(getattr(torch, operation.dtype))
    codes = torch.randint(256, (*rows, k // 2), dtype=torch.uint8, **random)
    scales = torch.randint(top - 2, top, (*rows, k // 32), dtype=torch.uint8, **random)
    bias = torch.randn(rows, **random).to(x.dtype) if operation.bias else None
    counts = torch.randint(operation.groups, (m,), **random).bincount(minlength=operation.groups)
    return x, codes, scales, bias, None, counts.cumsum(0).int() if operation.grouped else None
