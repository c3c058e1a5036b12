"""Pick a strategy by device and M."""

from math import inf

from mxfp4_mm.problem import Plan, Problem
from mxfp4_mm.strategies.base import Strategy
from mxfp4_mm.strategies.default import DEFAULT
from mxfp4_mm.strategies.fused import FUSED

# The first row that matches counts. Its second choice is for what the first does not take: a
# backend that the user named, or a shape or a GPU that aiter cannot serve.
AUTO_TABLE = (
    # device   largest M  choices
    ("gfx950", 256, (FUSED, DEFAULT)),  # the task's sizes, where public results favour fusing
    ("gfx950", inf, (DEFAULT, FUSED)),  # aiter's large assembly tiles
    ("hopper", inf, (FUSED, DEFAULT)),
    ("nvidia", inf, (FUSED, DEFAULT)),
    ("cpu", inf, (DEFAULT,)),
    ("unsupported", inf, (DEFAULT,)),
)


def auto_choice(problem: Problem) -> Strategy:
    shape, target, settings = problem
    choices = next(row[2] for row in AUTO_TABLE if row[0] == target.kind and shape.m <= row[1])
    if choices[0] is FUSED and settings.backend is None:
        return FUSED  # if it lacks a library, say so rather than run something slower
    return next((choice for choice in choices if choice.refusal(problem) is None), choices[0])


def auto_refusal(problem: Problem) -> str | None:
    return auto_choice(problem).refusal(problem)


def plan_auto(problem: Problem) -> Plan:
    return auto_choice(problem).plan(problem)


AUTO = Strategy("auto", "the fastest for the device and M", auto_refusal, plan_auto)
