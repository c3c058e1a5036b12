"""Quantize A, then ask for one small tile by name when M is small."""

from mxfp4_mm.backends.aiter.faults import tile_fault
from mxfp4_mm.backends.choice import BACKENDS, two_stage_backend, two_stage_refusal
from mxfp4_mm.problem import Plan, Problem
from mxfp4_mm.strategies.base import Strategy
from mxfp4_mm.tiles import Tile


def _asm_tile(problem: Problem) -> Tile | None:
    return problem.settings.asm_tile if problem.shape.m <= problem.settings.asm_max_m else None


def asm_refusal(problem: Problem) -> str | None:
    return two_stage_refusal(problem) or tile_fault(_asm_tile(problem), problem.shape.n)


def plan_asm(problem: Problem) -> Plan:
    backend = two_stage_backend(problem)
    return Plan("asm", backend, *BACKENDS[backend].plan(problem, _asm_tile(problem)))


ASM = Strategy("asm", "quantize, then one named tile at small M", asm_refusal, plan_asm)
