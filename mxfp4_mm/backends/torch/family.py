"""Every operation in plain torch, with sums in float32."""

from functools import partial
from typing import Any

import torch

from mxfp4_mm.backends.base import Family
from mxfp4_mm.format import dequantize, quantize, quantize_fp8
from mxfp4_mm.problem import TASK_OPERATION, Problem, Run, Target

Tensor = torch.Tensor
# Weights are expanded this many at a time, so they are never all held in float32.
_TORCH_CHUNK_VALUES = 1 << 22


def multiply_in_chunks(
    x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    step = max(64, _TORCH_CHUNK_VALUES // x.shape[1])
    for start in range(0, len(codes), step):
        rows = slice(start, start + step)
        with torch.autocast(x.device.type, enabled=False):  # it would multiply in 16 bits
            sums = x @ dequantize(codes[rows], scales[rows]).T
        out[:, rows] = sums if bias is None else sums + bias[rows]


def rounded(x: Tensor, activations: str) -> Tensor:
    if activations == "fp16":
        return x.float()
    if activations == "fp8":
        values, scales = quantize_fp8(x)
        largest = torch.finfo(torch.bfloat16).max  # for a value that rounds up to 2^128
        return (values.float() * scales).clamp_(-largest, largest)
    return x.bfloat16().float() if activations == "bf16" else dequantize(*quantize(x.bfloat16()))


def torch_linear(
    activations: str, x: Any, codes: Any, scales: Any, bias: Any, out: Any = None, ends: Any = None
) -> Tensor:
    out = x.new_empty((len(x), codes.shape[-2])) if out is None else out
    values, start = rounded(x, activations), 0
    if ends is None:
        is_late = activations == "mxfp4" and bias is not None  # which keeps 0.1.0's very bits
        multiply_in_chunks(values, codes, scales, None if is_late else bias, out)
        return out.add_(bias) if is_late else out
    for group, end in enumerate(ends.clamp(max=len(x)).tolist()):
        if end > start:
            offsets = None if bias is None else bias[group]
            rows = slice(start, end)
            multiply_in_chunks(values[rows], codes[group], scales[group], offsets, out[rows])
            start = end
    out[start:] = 0
    return out


def device_refusal(problem: Problem) -> str | None:
    if problem.target.device.type not in ("cpu", "cuda"):
        return f"expected tensors on a CPU or a GPU, got {problem.target.device}"
    return None


def _refusal(problem: Problem) -> str | None:
    if problem.operation != TASK_OPERATION or device_refusal(problem):
        return device_refusal(problem)
    if problem.target.kind == "cpu":  # where the task's call is left to the two-stage strategies
        return "the fused kernels need a GPU, got cpu"
    return "the torch backend has no fused kernel; unset MXFP4_BACKEND"


def _build(problem: Problem, config: str) -> tuple[str, Run]:
    return config, partial(torch_linear, problem.operation.activations)


def _serves(target: Target) -> bool:
    return target.device.type != "cuda" and target.capabilities.vendor is None


TORCH = Family("torch", {}, _serves, _refusal, lambda problem: "float32 matmul", _build)
