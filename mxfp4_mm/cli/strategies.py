"""`mxfp4-mm strategies`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from mxfp4_mm.backends.choice import two_stage_backend
from mxfp4_mm.backends.families import family_for
from mxfp4_mm.cli.common import JsonOption, print_json, print_table
from mxfp4_mm.cli.selection import Selection, selecting
from mxfp4_mm.harness.jobs import Row, refusal_of, with_tables
from mxfp4_mm.harness.saved_runs import problem_label
from mxfp4_mm.harness.worker import JobError, Runner
from mxfp4_mm.problem import Problem
from mxfp4_mm.runtime.dispatch import resolve, task_shape
from mxfp4_mm.runtime.plugins import PLUGINS
from mxfp4_mm.shapes import TASK_SHAPES
from mxfp4_mm.strategies.auto import auto_choice
from mxfp4_mm.strategies.fused import FUSED
from mxfp4_mm.strategies.registry import STRATEGIES, routes_named
from mxfp4_mm.strategies.routes import Route, route_for, unreachable_routes


def _refusal(name: str, problem: Problem) -> str | None:
    try:
        return Runner().run(refusal_of, name, problem)
    except JobError as failure:
        return f"its refusal failed: {failure.reason}"


def _auto_row(problem: Problem) -> Row:
    choice, family = auto_choice(resolve(problem, [Route("auto")])[1]), family_for(problem)
    backend = family.backend if choice is FUSED and family else two_stage_backend(problem)
    return {
        **problem.described(),
        "strategy": choice.name,
        "backend": None if choice.name.lower() in PLUGINS else backend,
        "measured": problem.settings.winners.get(problem.race_key()) == choice.name.lower(),
    }


def _route_row(routes: Sequence[Route], problem: Problem) -> Row:
    route, name = route_for(routes, task_shape(problem.shape)), resolve(problem, routes)[0]
    taken = {"route": str(route), "strategy": name, "reason": _refusal(name, problem)}
    return problem.described() | taken


@selecting
def strategies(
    selection: Selection,
    strategy: Annotated[
        str | None, typer.Option(metavar="ROUTES", help="Default: MXFP4_STRATEGY, or auto.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show what can run here, why the rest cannot, each shape's route, and what auto picks."""
    problems = [*map(with_tables, selection.problems(TASK_SHAPES))]
    _, target, settings = problems[0]
    routes = routes_named(strategy or settings.strategy, "--strategy")
    known = []
    for name, each in STRATEGIES.items():
        reason = next(filter(None, (_refusal(name, problem) for problem in problems)), None)
        about = {"name": name, "summary": str(each.summary), "available": not reason}
        file = PLUGINS[name].file if name in PLUGINS else None
        known.append(about | {"reason": reason, "file": file})
    picks = [_auto_row(problem) for problem in problems]
    taken = [_route_row(routes, problem) for problem in problems]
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
                problem_label(pick),
                route["route"]
                + " (left to auto)" * (route["strategy"] not in route["route"])
                + " (cannot run here)" * bool(route["reason"]),
                pick["strategy"] + " (measured)" * pick["measured"],
                pick["backend"] or "-",
            )
            for pick, route in zip(picks, taken, strict=True)
        ],
        "".join(f"The route {route} can never match.\n" for route in unreachable)
        + f"Device: {target.name}. Selected: {selected}.",
    )
