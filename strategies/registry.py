"""The strategies by name. Plug-ins join the built-in ones here."""

from mxfp4_mm.errors import InputError, UnsupportedError
from mxfp4_mm.problem import Plan, Problem
from mxfp4_mm.strategies.asm import ASM
from mxfp4_mm.strategies.auto import AUTO
from mxfp4_mm.strategies.base import Strategy
from mxfp4_mm.strategies.candidates import plan_of
from mxfp4_mm.strategies.csv import CSV
from mxfp4_mm.strategies.default import DEFAULT
from mxfp4_mm.strategies.expand import EXPAND
from mxfp4_mm.strategies.fused import FUSED
from mxfp4_mm.strategies.graph import GRAPH
from mxfp4_mm.strategies.routes import Route, parse_routes, routed, warn_of_unreachable

STRATEGIES = {each.name: each for each in (DEFAULT, ASM, CSV, GRAPH, FUSED, EXPAND, AUTO)}


def routes_named(text: object, source: str = "strategy") -> tuple[Route, ...]:
    """A name or routes, in any letter case. `source` is where it came from, for the error."""
    is_text = isinstance(text, str) and text.replace(",", "").strip()
    routes = parse_routes(str(text), source) if is_text else ()
    unknown = [route.strategy for route in routes if route.strategy not in STRATEGIES]
    if unknown or not routes:
        got = unknown[0] if unknown else text
        raise InputError(f"{source}: expected one of {', '.join(STRATEGIES)}, got {got!r}")
    warn_of_unreachable(routes)
    return routes


def strategy_named(name: object, source: str = "strategy") -> Strategy:
    if isinstance(name, str) and name in STRATEGIES:  # each new M comes this way, so it is quick
        return STRATEGIES[name]
    routes = routes_named(name, source)
    return STRATEGIES[routes[0].strategy] if len(routes) == 1 else routed(routes, STRATEGIES)


def plan_strategy(name: str, problem: Problem) -> Plan:
    strategy = strategy_named(name)
    if not strategy.takes(problem.operation):
        raise UnsupportedError(f"strategy {strategy.name} does not compute {problem.operation}")
    if reason := strategy.refusal(problem):
        raise UnsupportedError(f"strategy {strategy.name} cannot run {problem.shape}: {reason}")
    plan = plan_of(strategy, problem)
    if not isinstance(plan, Plan):
        raise InputError(f"strategy {strategy.name}: expected a Plan, got {type(plan).__name__}")
    return plan
