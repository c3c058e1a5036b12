"""Plain torch, on any device: dequantize both operands and multiply in float32."""

import torch

from mxfp4_mm.backends.base import Backend
from mxfp4_mm.format import dequantize, quantize
from mxfp4_mm.layouts import unpack_weight
from mxfp4_mm.problem import Gemm, Problem
from mxfp4_mm.tiles import Tile

# Weights are expanded this many at a time, so they are never all held in float32.
_TORCH_CHUNK_VALUES = 1 << 22


def torch_gemm(a: torch.Tensor, b_shuffle: torch.Tensor, b_scale_sh: torch.Tensor) -> torch.Tensor:
    rounded = dequantize(*quantize(a))
    packed, scales = unpack_weight(b_shuffle, b_scale_sh)
    out = a.new_empty((len(a), len(packed)))
    step = max(64, _TORCH_CHUNK_VALUES // a.shape[1])
    for start in range(0, len(packed), step):
        rows = slice(start, start + step)
        with torch.autocast(a.device.type, enabled=False):  # it would multiply in 16 bits
            out[:, rows] = rounded @ dequantize(packed[rows], scales[rows]).T
    return out


class TorchBackend(Backend):
    has_tiles = False

    def refusal(self, problem: Problem) -> str | None:
        if problem.target.device.type not in ("cpu", "cuda"):
            return f"expected tensors on a CPU or a GPU, got {problem.target.device}"
        return None

    def plan(self, problem: Problem, tile: Tile | None = None) -> tuple[str, Gemm]:
        return "float32 matmul", torch_gemm
