"""Seeded inputs, as the task makes them or for another operation."""

from typing import Any

import torch

from mxfp4_mm.format import NAN_SCALE, quantize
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
