"""Routes, such as `16x2112x7168:csv,1-32:asm,fused`: a strategy for each shape or range of M."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mxfp4_mm.errors import InputError
from mxfp4_mm.problem import Problem
from mxfp4_mm.shapes import MAX_ELEMENTS, Shape, require_shape
from mxfp4_mm.strategies.base import Strategy
from mxfp4_mm.strategies.candidates import plan_of


class Route(NamedTuple):
    strategy: str
    least_m: int = 1
    most_m: int = MAX_ELEMENTS
    n_and_k: tuple[int, int] | None = None  # None takes any

    def takes(self, shape: Shape) -> bool:
        return self.least_m <= shape.m <= self.most_m and self.n_and_k in (None, shape[1:])

    def __str__(self) -> str:
        if self.n_and_k:
            return f"{Shape(self.least_m, *self.n_and_k)}:{self.strategy}"
        if self.least_m == self.most_m:
            return f"{self.least_m}:{self.strategy}"
        if self.most_m < MAX_ELEMENTS:
            return f"{self.least_m}-{self.most_m}:{self.strategy}"
        return f"{self.least_m}-:{self.strategy}" if self.least_m > 1 else self.strategy


def _parse_route(text: str) -> Route:
    condition, colon, name = text.rpartition(":")
    if not colon:
        return Route(name)
    if match := re.fullmatch(r"(\d{1,10})x(\d{1,10})x(\d{1,10})", condition):
        m, n, k = require_shape(Shape(*map(int, match.groups())))
        return Route(name, m, m, (n, k))
    if not (match := re.fullmatch(r"(\d{1,10})|(\d{0,10})-(\d{0,10})", condition)):
        raise InputError("expected MxNxK, M, or a range such as 1-32 or 257-, before the colon")
    least, most = int(match[1] or match[2] or 1), int(match[1] or match[3] or MAX_ELEMENTS)
    if most < max(least, 1):
        raise InputError("it can never match, since no M lies in that range")
    return Route(name, max(least, 1), min(most, MAX_ELEMENTS))


def _is_covered(route: Route, earlier: Sequence[Route]) -> bool:
    next_m = route.least_m
    for other in sorted(earlier, key=lambda other: other.least_m):
        if other.n_and_k in (None, route.n_and_k) and other.least_m <= next_m:
            next_m = max(next_m, other.most_m + 1)
    return next_m > route.most_m


def unreachable_routes(routes: Sequence[Route]) -> list[Route]:
    """Those whose every shape an earlier route takes."""
    return [route for place, route in enumerate(routes) if _is_covered(route, routes[:place])]


def parse_routes(text: str, source: str) -> tuple[Route, ...]:
    """The routes in the order that they are tried. Together they take every shape."""
    routes = []
    # A bare name takes what the others leave, wherever it stands.
    parts = filter(None, "".join(text.lower().split()).split(","))
    for part in sorted(parts, key=lambda part: ":" not in part):
        try:
            routes.append(_parse_route(part))
        except InputError as error:
            raise InputError(f"{source}: route {part!r}: {error}") from error
    rest = Route("auto")
    return tuple(routes if _is_covered(rest, routes) else [*routes, rest])


def warn_of_unreachable(routes: Sequence[Route]) -> None:
    for route in unreachable_routes(routes):
        message = f"the route {route} can never match, since earlier routes take all its shapes"
        warnings.warn(message, stacklevel=1)


def route_for(routes: Sequence[Route], shape: Shape) -> Route:
    return next(route for route in routes if route.takes(shape))


def routed(routes: Sequence[Route], strategies: Mapping[str, Strategy]) -> Strategy:
    """One strategy that hands each problem to the first route that takes it."""

    def refusal(problem: Problem) -> str | None:
        route = route_for(routes, problem.shape)
        reason = strategies[route.strategy].refusal(problem)
        return reason and f"its route is {route}, and {reason}"

    return Strategy(
        ",".join(map(str, routes)),
        "a strategy for each shape",
        refusal,
        lambda problem: plan_of(strategies[route_for(routes, problem.shape).strategy], problem),
    )
