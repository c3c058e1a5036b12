"""Always ask for the 64x256 tile."""

from mxfp4_mm.backends.choice import BACKENDS, two_stage_backend, two_stage_refusal
from mxfp4_mm.problem import Plan, Problem
from mxfp4_mm.strategies.base import Strategy


def plan_wide(problem: Problem) -> Plan:
    backend = two_stage_backend(problem)
    return Plan("wide", backend, *BACKENDS[backend].plan(problem, (64, 256)))


WIDE = Strategy("wide", "quantize, then the 64x256 tile", two_stage_refusal, plan_wide)
