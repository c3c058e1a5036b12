"""`mxfp4-mm strategies`."""

from typing import Annotated

import typer

from mxfp4_mm.backends.choice import two_stage_backend
from mxfp4_mm.backends.kernels import fused_backend
from mxfp4_mm.cli.common import (
    JsonOption,
    ShapesOption,
    parse_shapes,
    print_json,
    print_table,
    shape_label,
)
from mxfp4_mm.harness.jobs import Row, local_problem
from mxfp4_mm.harness.worker import JobError, Runner
from mxfp4_mm.problem import Problem
from mxfp4_mm.runtime.plugins import PLUGINS
from mxfp4_mm.shapes import TASK_SHAPES
from mxfp4_mm.strategies.auto import auto_choice
from mxfp4_mm.strategies.fused import FUSED
from mxfp4_mm.strategies.registry import STRATEGIES, routes_named
from mxfp4_mm.strategies.routes import Route, route_for, unreachable_routes


def _refusal(name: str, problem: Problem) -> str | None:
    try:
        reason = Runner().run(STRATEGIES[name].refusal, problem)
    except JobError as failure:
        return f"its refusal failed: {failure.reason}"
    return str(reason) if reason else None


def _auto_row(problem: Problem) -> Row:
    choice = auto_choice(problem)
    backend = (fused_backend if choice is FUSED else two_stage_backend)(problem)
    return {
        **problem.shape._asdict(),
        "strategy": choice.name,
        "backend": None if choice.name.lower() in PLUGINS else backend,
        "measured": problem.settings.winners.get(problem.race_key()) == choice.name.lower(),
    }


def _route_row(route: Route, problem: Problem) -> Row:
    taken = {"route": str(route), "strategy": route.strategy}
    return problem.shape._asdict() | taken | {"reason": _refusal(route.strategy, problem)}


def strategies(
    shapes: ShapesOption = None,
    strategy: Annotated[
        str | None, typer.Option(metavar="ROUTES", help="Default: MXFP4_STRATEGY, or auto.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show what can run here, why the rest cannot, each shape's route, and what auto picks."""
    problems = [local_problem(shape) for shape in parse_shapes(shapes, TASK_SHAPES)]
    _, target, settings = problems[0]
    routes = routes_named(strategy or settings.strategy, "--strategy")
    known = []
    for name, each in STRATEGIES.items():
        reason = next(filter(None, (_refusal(name, problem) for problem in problems)), None)
        about = {"name": name, "summary": str(each.summary), "available": not reason}
        file = PLUGINS[name].file if name in PLUGINS else None
        known.append(about | {"reason": reason, "file": file})
    picks = [_auto_row(problem) for problem in problems]
    taken = [_route_row(route_for(routes, problem.shape), problem) for problem in problems]
    selected, unreachable = ",".join(map(str, routes)), [*map(str, unreachable_routes(routes))]
    if as_json:
        about = {"device": target.name, "selected": selected, "strategies": known, "auto": picks}
        print_json(about | {"routes": taken, "unreachable_routes": unreachable})
        return
    print_table(
        ("strategy", "does", "runs here"),
        [(s["name"], s["summary"], f"no: {s['reason']}" if s["reason"] else "yes") for s in known],
    )
    print_table(
        ("M x N x K", "route", "auto picks", "backend"),
        [
            (
                shape_label(pick),
                route["route"] + " (cannot run here)" * bool(route["reason"]),
                pick["strategy"] + " (measured)" * pick["measured"],
                pick["backend"] or "-",
            )
            for pick, route in zip(picks, taken, strict=True)
        ],
        "".join(f"The route {route} can never match.\n" for route in unreachable)
        + f"Device: {target.name}. Selected: {selected}.",
    )
