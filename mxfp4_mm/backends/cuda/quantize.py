"""Quantizing x before a GEMM: `quantize_a.cu` to bf16, `quantize_8bit.cu` to 8 bits."""

from mxfp4_mm.backends.cuda.config import Arguments, Build, Launch, Multiply, operand_macros
from mxfp4_mm.layouts import ceil_div, round_up
from mxfp4_mm.problem import Problem
from mxfp4_mm.support.internals import borrow_on_gpu, give_back_on_gpu

_TO_BF16 = Arguments("pointer x quantized", "u32 m row_words", "Stack stack")
_TO_8_BITS = Arguments("pointer x scales quantized row_factors bases", "u32 m n", "Stack stack")


def build_to_bf16(problem: Problem) -> Build:
    k = problem.shape.k if problem.operation.activations == "fp8" else 32  # others need no rows
    macros = {name: operand_macros(problem)[name] for name in ("activations", "half_x", "gather")}
    return Build.of("quantize_a", problem, _TO_BF16, k=k, threads=256, shared_bytes=0, **macros)


def after_bf16(problem: Problem, quantize: Launch, then: Multiply) -> Multiply:
    k, by_rows, pack = problem.shape.k, problem.operation.activations == "fp8", _TO_BF16.pack
    groups = problem.operation.stacked
    panels = ceil_div(k, 128)  # of which a block takes 16, if not a row

    def multiply(
        stream: int, m: int, x: int, codes: int, scales: int, bias: int, out: int, ends: int
    ) -> None:
        grid = m if by_rows else -(-m * panels // 16)
        quantized = borrow_on_gpu(256 * panels * m, stream)
        try:
            quantize(stream, pack(x, quantized, m, k // 8, ends, groups), grid, 1, 1)
            then(stream, m, quantized, codes, scales, bias, out, ends)
        finally:
            give_back_on_gpu(quantized)

    return multiply


def _scan_rows(problem: Problem) -> int:
    """Weight rows whose scales each block scans. A stack has so many that more are faster."""
    return 128 if problem.operation.grouped else 32


def build_to_8_bits(problem: Problem) -> Build:
    macros = {name: operand_macros(problem)[name] for name in ("grouped", "half_x", "gather")}
    macros |= {"k": problem.shape.k, "scan_rows": _scan_rows(problem)}
    return Build.of("quantize_8bit", problem, _TO_8_BITS, threads=256, shared_bytes=0, **macros)


def after_8_bits(problem: Problem, quantize: Launch, then: Multiply) -> Multiply:
    """`quantize_8bit.cu` describes the path. One temporary holds all that it writes."""
    (_, n, k), groups, pack = problem.shape, problem.operation.stacked, _TO_8_BITS.pack
    scans = problem.operation.groups * ceil_div(n, _scan_rows(problem))
    row_bytes, base_bytes = round_up(k, 128), problem.operation.groups * n

    def multiply(
        stream: int, m: int, x: int, codes: int, scales: int, bias: int, out: int, ends: int
    ) -> None:
        factors = m * row_bytes
        bases = factors + (m // 8 + 33) * 16  # with room for a ragged tile
        start = borrow_on_gpu(bases + base_bytes, stream)
        factors, bases = start + factors, start + bases
        try:
            arguments = pack(x, scales, start, factors, bases, m, n, ends, groups)
            quantize(stream, arguments, scans + m, 1, 1)
            then(stream, m, start, codes, scales, bias, out, ends, (x, factors, bases))
        finally:
            give_back_on_gpu(start)

    return multiply
