"""`linear` and `grouped_linear` in plain torch, on any device, with sums in float32."""

from functools import partial

import torch

from mxfp4_mm.backends.base import LinearKernel
from mxfp4_mm.backends.torch_backend import multiply_in_chunks
from mxfp4_mm.format import dequantize, quantize
from mxfp4_mm.fp8 import quantize_fp8
from mxfp4_mm.problem import Linear, LinearProblem


def _rounded(x: torch.Tensor, activations: str) -> torch.Tensor:
    if activations == "fp8":
        values, scales = quantize_fp8(x)
        largest = torch.finfo(torch.bfloat16).max  # for a value that rounds up to 2^128
        return (values.float() * scales).clamp_(-largest, largest)
    return x.bfloat16().float() if activations == "bf16" else dequantize(*quantize(x.bfloat16()))


def _linear(
    activations: str,
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor | None,
    ends: torch.Tensor | None = None,
) -> torch.Tensor:
    out = x.new_empty((*x.shape[:-1], codes.shape[-2])) if out is None else out
    values, start = _rounded(x.view(-1, x.shape[-1]), activations), 0
    if ends is None:
        multiply_in_chunks(values, codes, scales, bias, out.view(len(values), -1))
        return out
    for group, end in enumerate(ends.clamp(max=len(x)).tolist()):
        if end > start:
            offsets = None if bias is None else bias[group]
            rows = slice(start, end)
            multiply_in_chunks(values[rows], codes[group], scales[group], offsets, out[rows])
            start = end
    out[start:] = 0
    return out


def _serves(problem: LinearProblem) -> bool:
    return problem.target.device.type != "cuda"


def _refusal(problem: LinearProblem) -> str | None:
    device = problem.target.device
    return None if device.type in ("cpu", "cuda") else f"expected a CPU or a GPU, got {device}"


def _bind(problem: LinearProblem) -> Linear:
    return partial(_linear, problem.operation.activations)


TORCH_LINEAR = LinearKernel("torch", _serves, _refusal, _bind)
