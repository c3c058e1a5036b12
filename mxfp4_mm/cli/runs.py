"""The loop over shapes and strategies that `check` and `bench` share."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import typer

from mxfp4_mm.cli.common import progress
from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.harness.trials import Trial, require_memory
from mxfp4_mm.problem import Plan, Problem
from mxfp4_mm.runtime.machine import default_device
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.shapes import Shape
from mxfp4_mm.strategies.registry import STRATEGIES, plan_strategy, strategy_named
from mxfp4_mm.target import target_of

StrategyOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="A strategy, or all. Default: MXFP4_STRATEGY, or auto."),
]
Report = dict[str, Any]


class Checked(NamedTuple):
    report: Report
    plan: Plan | None  # None unless it passed


def _check(name: str, problem: Problem, trial: Trial) -> Checked:
    report: Report = {**problem.shape._asdict(), "requested": name, "device": problem.target.name}
    if reason := STRATEGIES[name].refusal(problem):
        blank = dict.fromkeys(("backend", "kernel", "largest_error"))
        skipped = {"strategy": name, **blank, "verdict": "skipped", "reason": reason}
        return Checked(report | skipped, None)
    plan = plan_strategy(name, problem)
    result = trial.check(plan.run)
    report |= {
        "strategy": plan.strategy,
        "backend": plan.backend,
        "kernel": plan.kernel,
        "largest_error": result.largest_error,
        "verdict": "pass" if result.passed else "fail",
        "reason": None if result.passed else "; ".join(result.details),
    }
    return Checked(report, plan if result.passed else None)


def checked_runs(
    shapes: Sequence[Shape], strategy: str | None, label: str
) -> Iterator[tuple[Trial, list[Checked]]]:
    """Check each strategy on each shape. Only `all` may skip one that cannot run."""
    settings, target = current_settings(), target_of(default_device())
    if strategy and strategy.strip().lower() == "all":
        names = list(STRATEGIES)
    else:
        names = [strategy_named(strategy or settings.strategy, "--strategy").name]
    problems = [Problem(shape, target, settings) for shape in shapes]
    for problem in problems:
        require_memory(problem.shape, target.device)
        reasons = [STRATEGIES[name].refusal(problem) for name in names]
        if all(reasons):
            raise UnsupportedError(f"strategy {names[0]} cannot run {problem.shape}: {reasons[0]}")
    for problem in progress(problems, label):
        trial = Trial(problem.shape, target.device)
        yield trial, [_check(name, problem, trial) for name in names]


def shape_label(report: Report) -> str:
    return str(Shape(report["m"], report["n"], report["k"]))


def strategy_label(report: Report) -> str:
    """The strategy that was asked for, and the one that ran if that is another."""
    return ": ".join(dict.fromkeys((report["requested"], report["strategy"])))


def problems_found(reports: Sequence[Report]) -> list[str]:
    """A line for each failure and each reason for skipping."""
    lines = (
        f"{r['requested']} skipped: {r['reason']}"
        if r["verdict"] == "skipped"
        else f"{r['requested']} FAILED on {shape_label(r)}: {r['reason']}"
        for r in reports
        if r["reason"]
    )
    return list(dict.fromkeys(lines))


def exit_code(reports: Sequence[Report]) -> int:
    return int(any(report["verdict"] == "fail" for report in reports))
