"""The jobs that check and time one thing on one problem. Each can run in a worker's process."""

import functools
import math
import sys
from pathlib import Path
from typing import Any

from mxfp4_mm.errors import InputError
from mxfp4_mm.format import byte_view
from mxfp4_mm.harness.baselines import baselines, dense_baselines
from mxfp4_mm.harness.compare import compare
from mxfp4_mm.harness.task_files import reference, task, utils
from mxfp4_mm.harness.timing import time_call
from mxfp4_mm.harness.trials import WrongResultError, as_custom_kernel, trial_for
from mxfp4_mm.problem import Problem
from mxfp4_mm.runtime.dispatch import plan_for, resolve
from mxfp4_mm.runtime.plugins import run_file
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.strategies.registry import STRATEGIES, routes_named

Row = dict[str, Any]  # as `check` and `bench` print it in JSON


def with_tables(problem: Problem) -> Problem:
    """`problem` under this process's own settings, which also loads the plug-ins."""
    return problem._replace(settings=current_settings())


def judge(
    kernel: Any, problem: Problem, runs: int, seconds: float = math.inf, renew: bool = False
) -> Row:
    """Check `kernel`, and if it is right time it `runs` times, with new inputs if `renew`."""
    trial = trial_for(problem)
    result = trial.check(kernel)
    row: Row = {"largest_error": result.largest_error, "verdict": "pass", "reason": None}
    if not result.passed:
        return row | {"verdict": "fail", "reason": "; ".join(result.details)}
    if not runs:
        return row
    try:
        timing = (trial.time_on_new_inputs if renew else trial.time)(kernel, runs, seconds)
    except WrongResultError as error:
        return row | {"verdict": "fail", "reason": str(error)}
    times = {f"{name}_us": getattr(timing, name) for name in ("mean", "median", "std", "best")}
    return row | times | {"runs": timing.runs, "gb_per_s": problem.bytes_needed / timing.mean / 1e3}


def refusal_of(name: str, problem: Problem) -> str | None:
    """Why a call under this strategy, or these routes, would not run on it."""
    routes = routes_named(name)
    taken, form = resolve(problem, routes)
    # One that MXFP4_STRATEGY names stands for what a call would do, whichever strategy that takes.
    if len(routes) == 1 and taken != routes[0].strategy and name != problem.settings.strategy:
        return "it does not compute this operation, and leaves it to auto"
    reason = STRATEGIES[taken].refusal(form)
    return str(reason) if reason else None


def strategy_job(name: str, problem: Problem, runs: int, seconds: float = math.inf) -> Row:
    if reason := refusal_of(name, problem := with_tables(problem)):
        return {"verdict": "skipped", "reason": reason}
    plan = plan_for(problem, name)
    ran = {field: str(getattr(plan, field)) for field in ("strategy", "backend", "kernel")}
    return ran | judge(as_custom_kernel(plan.run, problem), problem, runs, seconds)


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


def file_job(path: str, problem: Problem, runs: int, seconds: float = math.inf) -> Row:
    return judge(load_submission(path).custom_kernel, problem, runs, seconds, renew=True)


def baselines_job(problem: Problem, runs: int, seconds: float = math.inf) -> Row:
    trial = trial_for(problem)
    data, expected = trial.sets[0]
    if problem.operation.grouped:
        return {}  # a loop over the experts would be too easy to beat
    if trial.is_task:
        calls = baselines(data[0], *map(byte_view, data[3:]))
    else:
        calls = dense_baselines(problem.operation.activations, *data[:4])
    row = {f"{n}_us": time_call(f, trial.device, runs, seconds).mean for n, f in calls.items()}
    is_fp8 = problem.operation.activations == "fp8"  # which the baseline does not round to
    return row | {"baseline_passed": is_fp8 or compare(calls["baseline"](), expected).passed}
