"""Two launches: quantize A as aiter does, then one of aiter's GEMM kernels."""

from collections.abc import Callable, Sequence

import torch

from mxfp4_mm.backends.aiter.faults import output_rows, shape_fault, tile_fault
from mxfp4_mm.backends.aiter.gpus import bind_aiter_to, second_gpu_fault
from mxfp4_mm.backends.aiter.table import aiter_correction, aiter_own_row, confirm_injected_row
from mxfp4_mm.backends.base import Backend, is_installed
from mxfp4_mm.errors import InputError, UnsupportedError
from mxfp4_mm.problem import Gemm, Problem
from mxfp4_mm.tiles import ASM_KERNELS, ASM_TILES, Tile, TileRow, asm_kernel_name, find_tile_row


def aiter_is_installed() -> bool:
    """Whether `aiter` is AMD's library. PyPI has an unrelated one of that name."""
    return is_installed("aiter", "ops")


def aiter_multiply(problem: Problem, tile: Tile | None) -> Callable[..., torch.Tensor]:
    """The product of A's codes and scales with B's, by the kernel for `tile` or aiter's choice."""
    import aiter

    bind_aiter_to(problem.target.device)
    fp4, e8m0 = aiter.dtypes.fp4x2, aiter.dtypes.fp8_e8m0
    m, n, _ = problem.shape
    kernel, rows = tile and asm_kernel_name(tile), output_rows(tile, m)

    def multiply(
        a: torch.Tensor, a_scale_sh: torch.Tensor, b: torch.Tensor, b_scale_sh: torch.Tensor
    ) -> torch.Tensor:
        operands = a.view(fp4), b.view(fp4), a_scale_sh.view(e8m0), b_scale_sh.view(e8m0)
        if kernel is None:
            return aiter.gemm_a4w4(*operands, dtype=torch.bfloat16, bpreshuffle=True)
        out = a.new_empty((rows, n), dtype=torch.bfloat16)
        aiter.gemm_a4w4_asm(*operands, out, kernel, bpreshuffle=True, log2_k_split=0)
        return out[:m]

    return multiply


class AiterBackend(Backend):
    def refusal(self, problem: Problem) -> str | None:
        if problem.target.arch != "gfx950":
            return f"the aiter backend needs a gfx950 GPU, got {problem.target.arch}"
        if not aiter_is_installed():
            return "AMD's aiter is not installed; see https://github.com/ROCm/aiter"
        if fault := shape_fault(problem.shape):
            return f"{fault}; the fused strategy and the triton backend take this shape"
        return second_gpu_fault(problem.target.device)

    def plan(self, problem: Problem, tile: Tile | None = None) -> tuple[str, Gemm]:
        if tile is not None and (tile := (tile[0], tile[1])) not in ASM_TILES:
            raise InputError(f"tile: expected one of aiter's 34, such as (32, 128), got {tile}")
        if fault := shape_fault(problem.shape) or tile_fault(tile, problem.shape.n):
            raise UnsupportedError(f"the aiter backend cannot run {problem.shape}: {fault}")
        from aiter.ops.triton.quant import _mxfp4_quant_op

        from mxfp4_mm.backends.aiter.quantize import checked_quantizer

        correction = aiter_correction(problem)  # this also loads the table, which names the version
        tile = tile or correction
        quantize, multiply = (
            checked_quantizer(problem, _mxfp4_quant_op),
            aiter_multiply(problem, tile),
        )

        def run(a: torch.Tensor, b_shuffle: torch.Tensor, b_scale_sh: torch.Tensor) -> torch.Tensor:
            return multiply(*quantize(a), b_shuffle, b_scale_sh)

        return "{}x{}".format(*tile) if tile else "own choice", run

    def plan_from_table(self, problem: Problem, gaps: Sequence[TileRow]) -> tuple[str, Gemm]:
        """The user's rows replace aiter's own. Those of `gaps` count only where aiter has none."""
        shape, target, settings = problem
        rows = [row for row in settings.tile_rows if row.is_for("gfx950", target.compute_units)]
        if settings.tile_rows and not rows:
            raise InputError(
                f"MXFP4_CONFIG_CSV: no row is for this GPU (gfx950, cu_num {target.compute_units})"
            )
        own = aiter_own_row(shape)
        row = find_tile_row(rows, shape) or (None if own else find_tile_row(gaps, shape))
        if row is None or (own and own["kernelName"] == row.kernel):
            return self.plan(problem)
        if row.kernel not in ASM_KERNELS:
            raise UnsupportedError(
                f"the row for {shape} names {row.kernel}, but aiter fixes its choice of "
                "Composable Kernel tiles when it is built; name an assembly kernel"
            )
        confirm_injected_row(shape, row)
        return self.plan(problem, ASM_KERNELS[row.kernel])
