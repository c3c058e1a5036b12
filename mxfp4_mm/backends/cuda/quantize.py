"""`quantize_a.cu`: rounding x before a GEMM, to 16 bits or to 8."""

from mxfp4_mm.backends.cuda.config import Arguments, Build, Launch, Multiply, x_macros
from mxfp4_mm.layouts import ceil_div
from mxfp4_mm.problem import Problem
from mxfp4_mm.support.internals import borrow_on_gpu, give_back_on_gpu

_ARGUMENTS = Arguments("pointer x quantized row_factors", "u32 m row_words", "Stack stack")
_BLOCK_PANELS = 16  # for the formats but FP8


def _rows_of_block(k: int) -> tuple[int, int]:
    """For FP8, how many rows a block takes, and the threads of each.

    Three words a thread keep short rows in flight. An H100 starts under one block a nanosecond.
    """
    threads = min(32 * ceil_div(k, 32 * 8 * 3), 256)
    return 256 // threads, threads


def quantizing_build(problem: Problem, panels: bool, bits: int = 16, sorts: bool = False) -> Build:
    k, rows, threads = 32, 1, 16 * _BLOCK_PANELS
    if problem.operation.activations == "fp8":
        k = problem.shape.k
        rows, threads = _rows_of_block(k)
    macros = {"k": k, "bits": bits, "panels": panels, "gather": sorts}
    macros |= {"threads": rows * threads, "row_threads": threads, "shared_bytes": 0}
    return Build.of("quantize_a", problem, _ARGUMENTS, **x_macros(problem), **macros)


def after_quantizing(
    problem: Problem, quantize: Launch, then: Multiply, bits: int = 16, sorts: bool = False
) -> Multiply:
    """`then` also gets the addresses of x as it was and of its rows' factors."""
    k, by_rows, pack = problem.shape.k, problem.operation.activations == "fp8", _ARGUMENTS.pack
    groups = problem.operation.stacked
    panels = ceil_div(k, 128)
    block_panels = _rows_of_block(k)[0] * panels if by_rows else _BLOCK_PANELS

    def multiply(
        stream: int, m: int, x: int, codes: int, scales: int, bias: int, out: int, ends: int,
        tokens: int = 0,
    ) -> None:  # fmt: skip
        count = m if sorts else tokens or m
        grid, size = -(-count * panels // block_panels), 16 * bits * panels * count
        rows = borrow_on_gpu(size + 4 * count * (bits == 8), stream)  # and then their factors
        try:
            quantize(stream, pack(x, rows, rows + size, count, k // 8, ends, groups), grid, 1, 1)
            then(stream, m, rows, codes, scales, bias, out, ends, tokens, x, rows + size)
        finally:
            give_back_on_gpu(rows)

    return multiply
