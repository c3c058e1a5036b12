"""The launches of `linear` and `grouped_linear` in Triton."""

from collections.abc import Iterable
from typing import Any

import torch

from mxfp4_mm.backends.base import aligned
from mxfp4_mm.backends.triton.linear_kernels import fp8_quantize_kernel, mxfp4_linear_kernel
from mxfp4_mm.backends.triton.parallel import compile_all
from mxfp4_mm.backends.triton.plan import TRITON_OPTIONS, require_recent_triton
from mxfp4_mm.layouts import ceil_div
from mxfp4_mm.problem import LinearProblem

# The most rows that a weight has on average, and the tile for them: rows and columns.
_TILES = ((16, (16, 32)), (32, (32, 64)), (2**31, (64, 128)))


class TritonLinear:
    def __init__(self, problem: LinearProblem) -> None:
        require_recent_triton()
        self.problem, self.gpu = problem, problem.target.capabilities
        self.options: dict[str, Any] = dict(TRITON_OPTIONS)
        if self.gpu.vendor == "amd":
            self.options["matrix_instr_nonkdim"] = 16

    def _quantize(self, x: torch.Tensor, warmup: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Without a scaled matrix instruction, the FP8 values go to the bf16 one."""
        k, is_scaled = self.problem.k, self.gpu.scaled_matrix
        m = x.numel() // k
        values = torch.empty_like(x, dtype=torch.float8_e4m3fn if is_scaled else torch.bfloat16)
        scales = x.new_empty(m, dtype=torch.uint8) if is_scaled else None
        arguments = x, values, scales, k, 1024
        fp8_quantize_kernel.run(*arguments, grid=(m,), warmup=warmup, enable_fp_fusion=False)
        return values, scales

    def __call__(
        self,
        x: torch.Tensor,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor | None,
        ends: torch.Tensor | None = None,
        warmup: bool = False,
    ) -> torch.Tensor:
        n, k, operation = self.problem.n, self.problem.k, self.problem.operation
        x, codes, scales, bias, ends = aligned(x, codes, scales, bias, ends)
        m = x.numel() // k
        out = x.new_empty((*x.shape[:-1], n)) if out is None else out
        x, x_scales = self._quantize(x, warmup) if operation.activations == "fp8" else (x, None)
        rows, columns = next(tile for most, tile in _TILES if m <= most * operation.groups)
        # Each weight may end in a tile that is partly empty.
        tiles = ceil_div(m, rows) + (0 if ends is None else min(operation.groups, m))
        mxfp4_linear_kernel.run(
            *(x, codes, scales, out, m, x_scales, bias, ends),
            *(n, k, operation.groups, rows, columns, 256 if self.gpu.scaled_matrix else 128),
            *(operation.activations == "mxfp4", self.gpu.fp4_conversion, self.gpu.scaled_matrix),
            grid=(tiles * ceil_div(n, columns),),
            warmup=warmup,
            num_warps=2 if columns == 32 else 4,
            **self.options,
        )
        return out

    def precompile(self, m: int) -> None:
        n, k, operation = self.problem.n, self.problem.k, self.problem.operation
        x = torch.empty((m, k), dtype=self.problem.dtype, device="meta")
        weight = (x.new_empty((operation.groups, n, k // d), dtype=torch.uint8) for d in (2, 32))
        codes, scales = weight
        ends = x.new_empty(operation.groups, dtype=torch.int32) if self.problem.is_stack else None
        with torch.cuda.device(self.problem.target.device):
            self(x, codes, scales, x.new_empty(n) if operation.bias else None, None, ends, True)


def precompile_triton_linears(problems: Iterable[LinearProblem]) -> None:
    sizes = [1, *(most + 1 for most, _ in _TILES[:-1])]
    jobs = [(TritonLinear(p), m * p.operation.groups) for p in problems for m in sizes]
    compile_all(TritonLinear.precompile, jobs)
