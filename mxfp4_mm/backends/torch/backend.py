"""The task's call in two stages: dequantize both operands, and multiply in float32."""

import torch

from mxfp4_mm.backends.base import Backend
from mxfp4_mm.backends.torch.family import device_refusal, multiply_in_chunks
from mxfp4_mm.format import dequantize, quantize
from mxfp4_mm.layouts import unpack_weight
from mxfp4_mm.problem import Gemm, Problem
from mxfp4_mm.tiles import Tile


def torch_gemm(a: torch.Tensor, b_shuffle: torch.Tensor, b_scale_sh: torch.Tensor) -> torch.Tensor:
    out = a.new_empty((len(a), len(b_shuffle)))
    multiply_in_chunks(dequantize(*quantize(a)), *unpack_weight(b_shuffle, b_scale_sh), None, out)
    return out


class TorchBackend(Backend):
    has_tiles = False

    def refusal(self, problem: Problem) -> str | None:
        return device_refusal(problem)

    def plan(self, problem: Problem, tile: Tile | None = None) -> tuple[str, Gemm]:
        return "float32 matmul", torch_gemm
