"""Quantize A, then let the backend choose the GEMM kernel."""

from mxfp4_mm.backends.choice import BACKENDS, two_stage_backend, two_stage_refusal
from mxfp4_mm.problem import Plan, Problem
from mxfp4_mm.strategies.base import Strategy


def plan_default(problem: Problem) -> Plan:
    backend = two_stage_backend(problem)
    return Plan("default", backend, *BACKENDS[backend].plan(problem))


DEFAULT = Strategy(
    "default", "quantize, then the backend's kernel", two_stage_refusal, plan_default
)
