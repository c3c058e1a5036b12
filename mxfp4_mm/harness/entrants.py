"""Strategies and submission files side by side, with one row for each on each shape."""

import math
from collections.abc import Sequence
from statistics import geometric_mean

from mxfp4_mm.harness.jobs import Row, file_job, load_job, strategy_job
from mxfp4_mm.harness.worker import JobError, Runner, Worker
from mxfp4_mm.problem import Problem
from mxfp4_mm.runtime.plugins import PLUGINS
from mxfp4_mm.strategies.registry import STRATEGIES, routes_named

BASELINES = ("floor", "blas", "baseline")


def can_run_in_a_worker(strategy: str) -> bool:
    """Whether a new process would know it. One that only this process's code added is unknown."""

    def is_known(name: str) -> bool:
        if name in PLUGINS:
            return PLUGINS[name].entry is not None
        return getattr(STRATEGIES[name].plan, "__module__", "").startswith("mxfp4_mm.")

    return all(is_known(route.strategy) for route in routes_named(strategy))


def uses_a_plugin(strategy: str) -> bool:
    return any(route.strategy in PLUGINS for route in routes_named(strategy))


class Entrant:
    """A strategy, or a file, with what runs it."""

    def __init__(self, name: str, runner: Runner, is_file: bool = False) -> None:
        self.name, self.runner, self.is_file = name, runner, is_file
        self.failure: JobError | None = None  # that of the last row
        self._stopped: str | None = None  # why its other shapes are not tried

    def row(self, problem: Problem, runs: int, seconds: float = math.inf) -> Row:
        """Check it on `problem`, and time it unless `runs` is 0."""
        row: Row = {**problem.described(), "requested": self.name, "device": problem.target.name}
        row |= {"strategy": self.name, "backend": "file" if self.is_file else None}
        row |= {"kernel": None, "largest_error": None}
        if self._stopped:
            return row | {"verdict": "skipped", "reason": self._stopped}
        self.failure, loaded = None, not self.is_file
        try:
            if self.is_file:
                self.runner.run(load_job, self.name)
            loaded, job = True, file_job if self.is_file else strategy_job
            return row | self.runner.run(job, self.name, problem, runs, seconds)
        except JobError as failure:
            self.failure = failure
        if self.failure.kind == "hang" or not loaded:
            self._stopped = f"not run again after it failed on {problem.shape}"
        verdict = "skipped" if self.failure.kind == "memory" else "fail"
        reason = self.failure.reason if loaded else f"on import, {self.failure.reason}"
        return row | {"verdict": verdict, "reason": reason}


def strategy_entrant(name: str, worker: Worker, isolate: bool) -> Entrant:
    return Entrant(name, worker if isolate and can_run_in_a_worker(name) else Runner())


def with_baselines(row: Row, times: Row) -> Row:
    if "mean_us" not in row or not times:
        return row
    return row | times | {"speedup": times["baseline_us"] / row["mean_us"]}


def geometric_means(rows: Sequence[Row]) -> dict[str, Row]:
    """For each entrant that was timed on every shape."""
    means = {}
    for name in dict.fromkeys(row["requested"] for row in rows):
        own = [row for row in rows if row["requested"] == name]
        keys = ("mean_us", "speedup", *(f"{other}_us" for other in BASELINES))
        shared = [key for key in keys if all(key in row for row in own)]
        if shared:
            means[name] = {key: geometric_mean(row[key] for row in own) for key in shared}
    return means
