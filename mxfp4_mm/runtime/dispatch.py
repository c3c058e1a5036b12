"""From a problem to its plan: which strategy takes it, and in what form."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from mxfp4_mm.backends.base import Family
from mxfp4_mm.backends.families import family_for
from mxfp4_mm.layouts import K_MULTIPLE, N_MULTIPLE, round_up
from mxfp4_mm.problem import TASK_OPERATION, Plan, Problem, Run
from mxfp4_mm.runtime import adapters
from mxfp4_mm.shapes import MAX_ELEMENTS, Shape, bucket_of, require_shape
from mxfp4_mm.strategies.auto import auto_choice
from mxfp4_mm.strategies.base import Strategy
from mxfp4_mm.strategies.expand import EXPAND
from mxfp4_mm.strategies.fused import FUSED, fused_choice
from mxfp4_mm.strategies.registry import STRATEGIES, plan_strategy, routes_named
from mxfp4_mm.strategies.routes import Route, route_for


def task_shape(shape: Shape) -> Shape:
    """`shape` as the task's layout pads it. Routes are matched against this."""
    return Shape(shape.m, round_up(shape.n, N_MULTIPLE), round_up(shape.k, K_MULTIPLE))


def most_rows(problem: Problem) -> int:
    """How many rows one launch can take, since the kernels index with 32 bits."""
    return max(MAX_ELEMENTS // max(task_shape(problem.shape)[1:]), 1)


def forms_of(problem: Problem) -> Iterator[Problem]:
    """The problem itself, and then what an adapter can turn it into."""
    yield problem
    operation = problem.operation
    if operation.activations == "mxfp4" and not operation.grouped:
        yield problem._replace(shape=task_shape(problem.shape), operation=TASK_OPERATION)
    elif operation.layout == "shuffled":
        yield problem._replace(operation=operation._replace(layout="standard"))


def resolve(problem: Problem, routes: Sequence[Route]) -> tuple[str, Problem]:
    """The strategy that runs `problem`, and the form in which it takes it.

    A strategy that takes no form of it leaves it to auto. auto takes a standard weight as it is,
    unless the user has named a backend that has only the task's call.
    """
    for name in (route_for(routes, task_shape(problem.shape)).strategy, "auto"):
        forms = [form for form in forms_of(problem) if STRATEGIES[name].takes(form.operation)]
        if forms:
            break
    return name, forms[-1 if name == "auto" and not family_for(problem) else 0]


def _bucket_end(problem: Problem, routes: Sequence[Route]) -> int:
    """A bucket ends early at a route's bound, or at an M that has been tuned."""
    (m, n, k), _, settings = problem
    bounds = [bound for route in routes for bound in (route.least_m - 1, route.most_m)]
    keys = (*settings.tuned, *settings.winners)
    bounds += [key.shape.m for key in keys if key.shape[1:] == (n, k)]
    return min(bound for bound in (*bounds, bucket_of(m), most_rows(problem)) if bound >= m)


def planned_m(problem: Problem, routes: Sequence[Route]) -> int:
    """The M whose plan serves `problem`: its own for the task's call, or else its bucket's."""
    is_task = resolve(problem, routes)[1].operation == TASK_OPERATION
    return problem.shape.m if is_task else _bucket_end(problem, routes)


def plan_problem(problem: Problem, routes: Sequence[Route]) -> Plan:
    """A plan whose `run` takes all six operands of `problem`, with x of any rank."""
    name, form = resolve(problem, routes)
    if form.operation == TASK_OPERATION:
        require_shape(form.shape)
        if len(routes) > 1 and name == route_for(routes, form.shape).strategy:
            name = ",".join(map(str, routes))  # so that a refusal names the route
    plan = plan_strategy(name, form)
    # A view and its undoing take a sixth of a call's host time, so a kernel may do without them.
    run = plan.run if getattr(plan.run, "takes_any_rank", False) else None
    if form.operation == TASK_OPERATION and not (run and problem.operation == TASK_OPERATION):
        run = adapters.flattening(adapters.through_the_task(plan.run, problem))
    run = run or adapters.flattening(plan.run)
    if (problem.operation.layout, form.operation.layout) == ("shuffled", "standard"):
        run = adapters.unshuffling(run, problem)
    return plan._replace(run=run)


def plan_for(problem: Problem, strategy: str) -> Plan:
    """The plan that a call of this size would take under a strategy's name, or under routes."""
    routes = routes_named(strategy)
    return plan_problem(problem.at(planned_m(problem, routes)), routes)


def _taken_by(problem: Problem, routes: Sequence[Route]) -> tuple[Strategy, str, Problem]:
    """`resolve`, after the strategy that it comes down to. Strategies never see an epilogue."""
    name, form = resolve(problem.with_epilogue(None), routes)
    return auto_choice(form) if name == "auto" else STRATEGIES[name], name, form


def _own_kernel(problem: Problem, routes: Sequence[Route]) -> tuple[Family, Problem, Any] | None:
    """The family, the form and the configuration, if `fused` runs `problem`.

    The form keeps an epilogue only if the family fuses it.
    """
    strategy, name, form = _taken_by(problem, routes)
    if strategy is not FUSED:
        return None
    if FUSED.refusal(form):
        plan_strategy(name, form)  # which says why
    if problem.operation.epilogue and (family := family_for(form)) and family.fuses:
        form = problem
    family, config = fused_choice(form)
    return family, form, config


def gated_run(problem: Problem, routes: Sequence[Route]) -> Run | None:
    """The kernel that `problem` would take, with its epilogue, or None if it cannot have one."""
    own = _own_kernel(problem.at(_bucket_end(problem, routes)), routes)
    return own[0].build(*own[1:])[1] if own and own[1].operation.epilogue else None


def precompile_problems(problems: Iterable[Problem]) -> None:
    """Compile in parallel, and check, the kernels of ours that these would run at any M."""
    jobs: dict[Any, dict[Any, tuple[Problem, Any]]] = defaultdict(dict)
    for problem in dict.fromkeys(problems):
        routes, m, tuned = routes_named(problem.settings.strategy), 0, problem.settings.tuned
        # Past these, the choice of kernel stays the same.
        last = max(16384, 2048 * problem.operation.groups, *(4 * key.shape.m for key in tuned))
        while m < min(last, most_rows(problem)):
            m = _bucket_end(problem.at(m + 1), routes)
            if kernel := _own_kernel(problem.at(m), routes):
                family, form, config = kernel
                jobs[family.precompile, form.target.device][form.at(1), config] = form, config
            elif (taken := _taken_by(problem.at(m), routes))[0] is EXPAND:
                with torch.cuda.device(problem.target.device):
                    plan_strategy(*taken[1:])
    for (precompile, device), own in jobs.items():
        if precompile:
            with torch.cuda.device(device):
                precompile([*own.values()])
