"""Strategies and submission files side by side, with one row for each on each shape."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from statistics import geometric_mean
from typing import Any

from mxfp4_mm.harness.jobs import (
    Build,
    Row,
    check_job,
    file_kernel,
    load_job,
    strategy_kernel,
    time_job,
)
from mxfp4_mm.harness.saved_runs import problem_label
from mxfp4_mm.harness.timing import Timing
from mxfp4_mm.harness.without_gpu import gpu_needed
from mxfp4_mm.harness.worker import JobError, Runner, Worker
from mxfp4_mm.problem import Problem
from mxfp4_mm.runtime.plugins import PLUGINS
from mxfp4_mm.strategies.registry import STRATEGIES, routes_named

_TURNS = 10
BASELINES = ("floor", "blas", "baseline")


def can_run_in_a_worker(strategy: str) -> bool:
    """Whether a new process would know it. One that only this process's code added is unknown."""

    def is_known(name: str) -> bool:
        if name in PLUGINS:
            return PLUGINS[name].entry is not None
        return getattr(STRATEGIES[name].plan, "__module__", "").startswith("mxfp4_mm.")

    return all(is_known(route.strategy) for route in routes_named(strategy))


class Entrant:
    """What `build` makes of a value, which is its name unless one is given, and what runs that."""

    def __init__(self, name: str, runner: Runner, build: Build, value: Any = None) -> None:
        self.name, self.runner, self.build = name, runner, build
        self.value = name if value is None else value
        self.failure: JobError | None = None  # that of the last row
        self.stopped: str | None = None  # why its other shapes are not tried

    def failed(self, failure: JobError, problem: Problem) -> Row:
        self.failure = failure
        if failure.kind == "hang":
            self.stopped = f"not run again after it failed on {problem.shape}"
        verdict = "skipped" if failure.kind in ("memory", "absent") else "fail"
        return {"verdict": verdict, "reason": failure.reason}

    def run(self, job: Callable[..., Any], problem: Problem, *more: Any) -> Any:
        return self.runner.run(job, self.build, self.value, problem, *more)

    def _check(self, problem: Problem) -> Row:
        return self.run(check_job, problem)

    def check(self, problem: Problem) -> Row:
        row: Row = {**problem.described(), "requested": self.name, "device": problem.target.name}
        row |= {"strategy": self.name, "backend": "file" if self.build is file_kernel else None}
        row |= {"kernel": None, "largest_error": None}
        if self.stopped:
            return row | {"verdict": "skipped", "reason": self.stopped}
        self.failure = None
        try:
            return row | self._check(problem)
        except JobError as failure:
            return row | self.failed(failure, problem)


class UsersEntrant(Entrant):
    """A plug-in or a file. One process runs it, and another follows it on GPUs that are absent."""

    def __init__(self, name: str, runner: Worker, build: Build) -> None:
        super().__init__(name, runner, build)
        self.elsewhere = Worker(runner.timeout, hides_gpus=True)

    def _check(self, problem: Problem) -> Row:
        is_loaded = self.build is not file_kernel
        try:
            if not is_loaded:
                self.runner.run(load_job, self.name)
            is_loaded = True
            return super()._check(problem)
        except JobError as here:
            failure = gpu_needed(self.elsewhere, self.build, self.name, problem, here) or here
            if failure.kind == "absent":
                # Each further shape would cost the start of a process, only to say the same.
                self.stopped = failure.reason if here.kind == "crash" or not is_loaded else None
            elif not is_loaded:
                self.stopped = f"not run again after it failed on {problem.shape}"
                failure = JobError(f"on import, {failure.reason}", failure.kind)
            raise failure from None


def _users_entrant(name: str, runner: Worker, build: Build, stack: ExitStack) -> UsersEntrant:
    stack.enter_context((entrant := UsersEntrant(name, runner, build)).elsewhere)
    return entrant


def strategy_entrant(name: str, worker: Worker, stack: ExitStack, isolate: bool = False) -> Entrant:
    """Plug-ins run in `worker`, and with `isolate` so do the built-in strategies."""
    if not can_run_in_a_worker(name):
        return Entrant(name, Runner(), strategy_kernel)
    if any(route.strategy in PLUGINS for route in routes_named(name)):
        return _users_entrant(name, worker, strategy_kernel, stack)
    return Entrant(name, worker if isolate else Runner(), strategy_kernel)


def file_entrant(path: str, timeout: float, stack: ExitStack) -> Entrant:
    return _users_entrant(path, stack.enter_context(Worker(timeout)), file_kernel, stack)


def time_in_turns(
    entrants: Sequence[Entrant], problem: Problem, runs: int, seconds: float, turns: int = _TURNS
) -> list[Row]:
    """Each one's times, or its failure. They take turns, so that a drift in speed falls on all."""
    turns = min(runs, turns)
    times: dict[Entrant, list[float]] = {entrant: [] for entrant in entrants}
    left, failures = dict.fromkeys(entrants, seconds), {}
    for turn in range(turns):
        share = len(range(turn, runs, turns))
        for entrant in entrants[:: -1 if turn % 2 else 1]:
            if entrant not in failures and (left[entrant] > 0 or len(times[entrant]) < 2):
                start = time.monotonic()
                try:
                    times[entrant] += entrant.run(time_job, problem, share, left[entrant])
                except JobError as failure:
                    failures[entrant] = entrant.failed(failure, problem)
                # The first turn may start a process, or compile.
                left[entrant] -= (time.monotonic() - start) * bool(turn)

    def figures(timing: Timing) -> Row:
        row = {f"{name}_us": getattr(timing, name) for name in ("mean", "median", "std", "best")}
        return row | {"runs": timing.runs, "gb_per_s": problem.bytes_needed / timing.mean / 1e3}

    return [failures.get(each) or figures(Timing.of(times[each])) for each in entrants]


def check_and_time(
    entrants: Sequence[Entrant], problem: Problem, runs: int, seconds: float = math.inf
) -> list[Row]:
    """A row for each. Those that are right are timed, unless `runs` is 0."""
    rows = {entrant: entrant.check(problem) for entrant in entrants}
    right = [entrant for entrant in entrants if runs and rows[entrant]["verdict"] == "pass"]
    for entrant, timed in zip(right, time_in_turns(right, problem, runs, seconds), strict=True):
        rows[entrant] |= timed
    return [*rows.values()]


def with_baselines(row: Row, times: Row) -> Row:
    if "mean_us" not in row or not times:
        return row
    return row | times | {"speedup": times["baseline_us"] / row["mean_us"]}


def geometric_means(rows: Sequence[Row]) -> dict[str, Row]:
    """For each entrant that failed nowhere. One that skipped some shapes says how many it has."""
    means: dict[str, Row] = {}
    autos = {problem_label(r): r.get("mean_us") for r in rows if r["requested"] == "auto"}
    for name in dict.fromkeys(row["requested"] for row in rows):
        own = [row for row in rows if row["requested"] == name]
        timed = [row for row in own if "mean_us" in row]
        if not timed or any(row["verdict"] == "fail" for row in own):
            continue
        keys = ("mean_us", "speedup", *(f"{other}_us" for other in BASELINES))
        shared = [key for key in keys if all(key in row for row in timed)]
        means[name] = {key: geometric_mean(row[key] for row in timed) for key in shared}
        if len(timed) < len(own):
            means[name] |= {"shapes": len(timed), "of_shapes": len(own)}
            if all(beside := [autos.get(problem_label(row)) or 0 for row in timed]):
                means[name]["auto_us"] = geometric_mean(beside)
    return means
