"""Plain torch, on any device: dequantize both operands and multiply in float32."""

import torch

from mxfp4_mm.backends.base import Backend
from mxfp4_mm.format import dequantize, quantize
from mxfp4_mm.layouts import unpack_weight
from mxfp4_mm.problem import Gemm, Problem
from mxfp4_mm.tiles import Tile

# Weights are expanded this many at a time, so they are never all held in float32.
_TORCH_CHUNK_VALUES = 1 << 22


def multiply_in_chunks(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    step = max(64, _TORCH_CHUNK_VALUES // x.shape[1])
    for start in range(0, len(codes), step):
        rows = slice(start, start + step)
        with torch.autocast(x.device.type, enabled=False):  # it would multiply in 16 bits
            sums = x @ dequantize(codes[rows], scales[rows]).T
        out[:, rows] = sums if bias is None else sums + bias[rows]


def torch_gemm(a: torch.Tensor, b_shuffle: torch.Tensor, b_scale_sh: torch.Tensor) -> torch.Tensor:
    rounded = dequantize(*quantize(a))
    packed, scales = unpack_weight(b_shuffle, b_scale_sh)
    out = a.new_empty((len(a), len(packed)))
    multiply_in_chunks(rounded, packed, scales, None, out)
    return out


class TorchBackend(Backend):
    has_tiles = False

    def refusal(self, problem: Problem) -> str | None:
        if problem.target.device.type not in ("cpu", "cuda"):
            return f"expected tensors on a CPU or a GPU, got {problem.target.device}"
        return None

    def plan(self, problem: Problem, tile: Tile | None = None) -> tuple[str, Gemm]:
        return "float32 matmul", torch_gemm
