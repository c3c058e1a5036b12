"""The jobs that check and time one thing on one problem. Each can run in a worker's process."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

from mxfp4_mm.errors import InputError
from mxfp4_mm.format import byte_view
from mxfp4_mm.harness.baselines import baselines, dense_baselines
from mxfp4_mm.harness.compare import compare
from mxfp4_mm.harness.inputs import make_inputs, make_operands
from mxfp4_mm.harness.task_files import reference, task, utils
from mxfp4_mm.harness.trials import (
    REUSES_OUTPUT,
    CustomKernel,
    WrongResultError,
    as_custom_kernel,
    trial_for,
)
from mxfp4_mm.harness.worker import JobError
from mxfp4_mm.problem import TASK_OPERATION, Problem
from mxfp4_mm.runtime.dispatch import plan_for, resolve
from mxfp4_mm.runtime.plugins import run_file
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.strategies.registry import STRATEGIES, routes_named

Row = dict[str, Any]  # as `check` and `bench` print it in JSON
# From a name or a configuration, what a row says of it and its kernel, or None if it refuses.
Built = tuple[Row, CustomKernel | None]
Build = Callable[[Any, Problem], Built]


def with_tables(problem: Problem) -> Problem:
    """`problem` under this process's own settings, which also loads the plug-ins."""
    return problem._replace(settings=current_settings())


def judge(kernel: CustomKernel, problem: Problem, is_file: bool = False) -> Row:
    """The task lets a file return one tensor each time, but `gemm` owes its caller a new one."""
    result = trial_for(problem).check(kernel)
    row: Row = {"largest_error": result.largest_error, "verdict": "pass", "reason": None}
    if is_file and result.details == [REUSES_OUTPUT]:
        return row | {"note": f"{REUSES_OUTPUT}, which the task allows"}
    return row if result.passed else row | {"verdict": "fail", "reason": "; ".join(result.details)}


def check_job(build: Build, value: Any, problem: Problem) -> Row:
    about, kernel = build(value, problem)
    if kernel is None:
        return about
    trial_for(problem).kernels[build, value] = kernel
    return about | judge(kernel, problem, build is file_kernel)


def time_job(build: Build, value: Any, problem: Problem, runs: int, seconds: float) -> list[float]:
    """Time what `check_job` has passed."""
    trial = trial_for(problem)
    if (build, value) not in trial.kernels:  # this process is new, or has had another problem
        about, kernel = build(value, problem)
        if kernel is None:
            raise JobError(about["reason"], "refusal")
        trial.kernels[build, value] = kernel
    try:
        return trial.time(trial.kernels[build, value], runs, seconds)
    except WrongResultError as error:
        raise JobError(str(error), "error") from error


def warm_job(build: Build, value: Any, problem: Problem) -> None:
    """Call it once, so that whatever compiles it has filled its cache on disk."""
    if kernel := build(value, problem)[1]:
        is_task = problem.operation == TASK_OPERATION
        device = problem.target.device
        kernel(make_inputs(*problem.shape, 0, device) if is_task else make_operands(problem, 0))


def refusal_of(name: str, problem: Problem) -> str | None:
    """Why a call under this strategy, or these routes, would not run on it."""
    routes = routes_named(name)
    taken, form = resolve(problem, routes)
    # One that MXFP4_STRATEGY names stands for what a call would do, whichever strategy that takes.
    if len(routes) == 1 and taken != routes[0].strategy and name != problem.settings.strategy:
        return "it does not compute this operation, and leaves it to auto"
    reason = STRATEGIES[taken].refusal(form)
    return str(reason) if reason else None


def strategy_kernel(name: str, problem: Problem) -> Built:
    if reason := refusal_of(name, problem := with_tables(problem)):
        return {"verdict": "skipped", "reason": reason}, None
    plan = plan_for(problem, name)
    ran = {field: str(getattr(plan, field)) for field in ("strategy", "backend", "kernel")}
    return ran, as_custom_kernel(plan.run, problem)


@functools.cache
def load_submission(path: str) -> Any:
    """Execute the file as the server does: as `submission`, beside the task's three modules."""
    sys.modules.update(task=task, reference=reference, utils=utils)
    module = run_file(Path(path).absolute(), "submission")
    if not callable(getattr(module, "custom_kernel", None)):
        raise InputError("it does not define custom_kernel")
    return module


def load_job(path: str) -> None:
    load_submission(path)


def file_kernel(path: str, problem: Problem) -> Built:
    return {"backend": "file"}, load_submission(path).custom_kernel


def baselines_job(problem: Problem, runs: int, seconds: float) -> Row:
    """They keep their own operands, but get the same work between their calls as an entrant."""
    trial = trial_for(problem)
    data, expected = trial.sets[0]
    if problem.operation.grouped:
        return {}  # a loop over the experts would be too easy to beat
    if trial.is_task:
        calls = baselines(data[0], *map(byte_view, data[3:]))
    else:
        calls = dense_baselines(problem.operation.activations, *data[:4])

    def mean_time(call: Callable[[], Any]) -> float:
        return fmean(trial.time(lambda data: call(), runs, seconds, is_checked=False))

    row = {f"{name}_us": mean_time(call) for name, call in calls.items()}
    is_fp8 = problem.operation.activations == "fp8"  # which the baseline does not round to
    return row | {"baseline_passed": is_fp8 or compare(calls["baseline"](), expected).passed}
