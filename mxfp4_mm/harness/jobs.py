"""The jobs that check and time one thing on one shape. Each can run in a worker's process."""

import functools
import math
import sys
from pathlib import Path
from typing import Any

from mxfp4_mm.errors import InputError
from mxfp4_mm.format import byte_view
from mxfp4_mm.harness.baselines import baselines
from mxfp4_mm.harness.compare import compare
from mxfp4_mm.harness.task_files import reference, task, utils
from mxfp4_mm.harness.timing import time_call
from mxfp4_mm.harness.trials import CustomKernel, WrongResultError, as_custom_kernel, trial_for
from mxfp4_mm.problem import Problem
from mxfp4_mm.runtime.machine import default_device
from mxfp4_mm.runtime.plugins import run_file
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.shapes import Shape
from mxfp4_mm.strategies.registry import plan_strategy, strategy_named
from mxfp4_mm.target import target_of

Row = dict[str, Any]  # as `check` and `bench` print it in JSON


def local_problem(shape: Shape) -> Problem:
    return Problem(shape, target_of(default_device()), current_settings())


def judge(
    kernel: CustomKernel, shape: Shape, runs: int, seconds: float = math.inf, renew: bool = False
) -> Row:
    """Check `kernel`, and if it is right time it `runs` times, with new inputs if `renew`."""
    trial = trial_for(shape, default_device())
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
    return row | times | {"runs": timing.runs, "gb_per_s": shape.bytes_needed / timing.mean / 1e3}


def strategy_job(name: str, shape: Shape, runs: int, seconds: float = math.inf) -> Row:
    problem = local_problem(shape)
    if reason := strategy_named(name).refusal(problem):
        return {"verdict": "skipped", "reason": str(reason)}
    plan = plan_strategy(name, problem)
    ran = {field: str(getattr(plan, field)) for field in ("strategy", "backend", "kernel")}
    return ran | judge(as_custom_kernel(plan.run), shape, runs, seconds)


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


def file_job(path: str, shape: Shape, runs: int, seconds: float = math.inf) -> Row:
    return judge(load_submission(path).custom_kernel, shape, runs, seconds, renew=True)


def baselines_job(shape: Shape, runs: int, seconds: float = math.inf) -> Row:
    trial = trial_for(shape, default_device())
    (a, _, _, *weight), expected = trial.sets[0]
    calls = baselines(a, *map(byte_view, weight))
    row = {f"{name}_us": time_call(f, a.device, runs, seconds).mean for name, f in calls.items()}
    return row | {"baseline_passed": compare(calls["baseline"](), expected).passed}
