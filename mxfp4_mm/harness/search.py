"""Finding the fastest right candidate for one problem, and remembering each one that was tried."""

import math
import os
import queue
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from mxfp4_mm.errors import InputError
from mxfp4_mm.harness.worker import JobError, Runner, Worker
from mxfp4_mm.problem import Problem, label_of
from mxfp4_mm.support.files import read_json, write_json

_FINALISTS = 3
_MOST_COMPILERS = 8
_SECONDS_PER_TIMING = 10.0  # which only a very slow device reaches


class Candidate(NamedTuple):
    label: str  # its name in the journal
    value: Any
    job: Callable[..., Any]  # (value, problem, runs, seconds) -> a row with a verdict
    precompile: Callable[..., None] | None = None  # (value, problem)
    in_process: bool = False


class Outcome(NamedTuple):
    best: Any  # None if no candidate was right
    times: dict[Any, float]  # the median of each that was right, in microseconds
    tried: int
    rejected: list[str]
    complete: bool  # False if time ran out


class Journal:
    """Each candidate's time, or why it failed. A search that is resumed repeats none of them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._all = read_json(path, "tuning journal") if path.exists() else {}
        parts = self._all.values() if isinstance(self._all, dict) else [None]
        if not all(
            isinstance(part, dict) and all(isinstance(v, str | float) for v in part.values())
            for part in parts
        ):
            raise InputError(f"tuning journal {path} is damaged; remove it")

    def of(self, problem: Problem) -> dict[str, float | str]:
        key = problem.race_key()
        label = label_of(key.shape, key.operation)
        return self._all.setdefault(f"{key.arch} {key.compute_units} {key.backend} {label}", {})

    def record(self, problem: Problem, label: str, result: float | str) -> None:
        self.of(problem)[label] = result
        write_json(self.path, self._all)


class Search:
    """It compiles in parallel processes, and times in one more."""

    def __init__(self, journal: Journal, runs: int, timeout: float) -> None:
        self.journal, self.runs, self.deadline = journal, runs, math.inf
        self.progress: Callable[[Sequence[Any], str], Iterable[Any]] = lambda items, label: items
        self.timer = Worker(timeout)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._compilers = [Worker(timeout) for _ in range(min(cores or 1, _MOST_COMPILERS))]

    def close(self) -> None:
        for worker in (self.timer, *self._compilers):
            worker.close()

    def has_time(self) -> bool:
        return time.monotonic() < self.deadline

    def _precompile(self, problem: Problem, candidates: Sequence[Candidate]) -> None:
        idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self._compilers:
            idle.put(worker)

        def compile_one(candidate: Candidate) -> str | None:
            worker = idle.get()
            try:
                if candidate.precompile and self.has_time():
                    worker.run(candidate.precompile, candidate.value, problem)
            except JobError as failure:
                return f"it does not compile: {failure.reason}"
            finally:
                idle.put(worker)
            return None

        pool = ThreadPoolExecutor(len(self._compilers))
        try:
            futures = [(candidate, pool.submit(compile_one, candidate)) for candidate in candidates]
            for candidate, future in self.progress(futures, f"Compiling for {problem.label}"):
                if reason := future.result():
                    self.journal.record(problem, candidate.label, reason)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _measure(self, problem: Problem, candidate: Candidate, runs: int) -> None:
        runner = Runner() if candidate.in_process else self.timer
        seconds = min(_SECONDS_PER_TIMING, self.timer.timeout / 4)
        try:
            row = runner.run(candidate.job, candidate.value, problem, runs, seconds)
            result = row.get("median_us") or f"{row['verdict']}: {row['reason']}"
        except JobError as failure:
            result = failure.reason
        self.journal.record(problem, candidate.label, result)

    def best(self, problem: Problem, candidates: Sequence[Candidate], built_in: Any) -> Outcome:
        """Time each candidate that is right. Then time the best few and `built_in` for longer."""
        known = self.journal.of(problem)
        new = [candidate for candidate in candidates if candidate.label not in known]
        if to_compile := [candidate for candidate in new if candidate.precompile]:
            self._precompile(problem, to_compile)
        for candidate in self.progress(new, f"Timing {problem.label}"):
            if candidate.label not in known and self.has_time():
                self._measure(problem, candidate, self.runs)

        def times() -> dict[Any, Any]:
            return {c.value: t for c in candidates if isinstance(t := known.get(c.label), float)}

        finalists = {*sorted(times(), key=times().__getitem__)[:_FINALISTS], built_in}
        finalists |= {candidate.value for candidate in candidates[:1]}
        for candidate in candidates:
            if candidate.value in finalists & times().keys() and self.has_time():
                self._measure(problem, candidate, 3 * self.runs)
        final = finalists & times().keys()
        tried = [(c.label, known[c.label]) for c in candidates if c.label in known]
        rejected = [f"{label}: {result}" for label, result in tried if isinstance(result, str)]
        best = min(
            [v for v in times() if v in final] or times(), key=times().__getitem__, default=None
        )
        return Outcome(best, times(), len(tried), rejected, len(tried) == len(candidates))
