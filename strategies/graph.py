"""`default`, captured once per problem and replayed as a HIP or CUDA graph."""

from functools import partial

from mxfp4_mm.backends.capture import unless_capturing
from mxfp4_mm.backends.choice import two_stage_refusal
from mxfp4_mm.backends.graphs import GRAPHS
from mxfp4_mm.problem import Plan, Problem
from mxfp4_mm.strategies.base import Strategy
from mxfp4_mm.strategies.default import plan_default


def graph_refusal(problem: Problem) -> str | None:
    if problem.target.device.type != "cuda":
        return f"graphs need a GPU, got {problem.target.device}"
    return two_stage_refusal(problem)


def plan_graph(problem: Problem) -> Plan:
    inner = plan_default(problem)
    replay = partial(GRAPHS.run, problem, inner.run)
    return inner._replace(strategy="graph", run=unless_capturing(replay, inner.run))


GRAPH = Strategy("graph", "default, replayed as a graph", graph_refusal, plan_graph)
