"""Quantize A, then use the tile that a table in aiter's CSV format names."""

from mxfp4_mm.backends.choice import BACKENDS, two_stage_backend, two_stage_refusal
from mxfp4_mm.problem import Plan, Problem
from mxfp4_mm.shapes import Shape
from mxfp4_mm.strategies.base import Strategy
from mxfp4_mm.tiles import TileRow, asm_kernel_name

# The benchmark shapes that aiter's own table lacks: kernelId 21 and 29, with no split of K.
SHIPPED_ROWS = (
    TileRow(Shape(4, 2880, 512), asm_kernel_name((32, 128))),
    TileRow(Shape(16, 2112, 7168), asm_kernel_name((32, 128))),
    TileRow(Shape(32, 4096, 512), asm_kernel_name((64, 128))),
    TileRow(Shape(32, 2880, 512), asm_kernel_name((64, 128))),
)


def plan_csv(problem: Problem) -> Plan:
    backend = two_stage_backend(problem)
    return Plan("csv", backend, *BACKENDS[backend].plan_from_table(problem, SHIPPED_ROWS))


CSV = Strategy("csv", "quantize, then the tile that a table names", two_stage_refusal, plan_csv)
