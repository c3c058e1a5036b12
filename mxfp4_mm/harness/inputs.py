"""Seeded inputs as the task makes them."""

import torch

from mxfp4_mm.format import NAN_SCALE, quantize
from mxfp4_mm.layouts import shuffle_scales, shuffle_weight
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
