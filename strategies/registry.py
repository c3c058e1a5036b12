"""The strategies by name. A new one is a module and an entry here."""

from mxfp4_mm.errors import InputError, UnsupportedError
from mxfp4_mm.problem import Plan, Problem
from mxfp4_mm.strategies.asm import ASM
from mxfp4_mm.strategies.auto import AUTO
from mxfp4_mm.strategies.base import Strategy
from mxfp4_mm.strategies.csv import CSV
from mxfp4_mm.strategies.default import DEFAULT
from mxfp4_mm.strategies.fused import FUSED
from mxfp4_mm.strategies.graph import GRAPH

STRATEGIES = {strategy.name: strategy for strategy in (DEFAULT, ASM, CSV, GRAPH, FUSED, AUTO)}


def strategy_named(name: object, source: str = "strategy") -> Strategy:
    """Look `name` up in any letter case. `source` is where it came from, for the error."""
    strategy = STRATEGIES.get(name.strip().lower()) if isinstance(name, str) else None
    if strategy is None:
        raise InputError(f"{source}: expected one of {', '.join(STRATEGIES)}, got {name!r}")
    return strategy


def plan_strategy(name: str, problem: Problem) -> Plan:
    strategy = strategy_named(name)
    if problem.operation not in strategy.operations:
        raise UnsupportedError(f"strategy {strategy.name} does not compute {problem.operation}")
    if reason := strategy.refusal(problem):
        raise UnsupportedError(f"strategy {strategy.name} cannot run {problem.shape}: {reason}")
    return strategy.plan(problem)
