"""Finding the fastest right candidate for one problem, and remembering each one that was tried."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mxfp4_mm.errors import InputError
from mxfp4_mm.harness.entrants import Entrant, time_in_turns
from mxfp4_mm.harness.jobs import Build, Row
from mxfp4_mm.harness.saved_runs import standing
from mxfp4_mm.harness.worker import JobError, Pool, Runner, Worker
from mxfp4_mm.problem import Problem, label_of
from mxfp4_mm.support.files import read_json, write_json

_FINALISTS = 3
_SECONDS_PER_TIMING = 10.0  # which only a very slow device reaches


class Candidate(NamedTuple):
    label: str  # its name in the journal
    value: Any
    build: Build
    precompile: Callable[[Build, Any, Problem], None] | None = None
    in_process: bool = False


class Outcome(NamedTuple):
    best: Any  # None if no candidate was right
    times: dict[Any, float]  # the median of each that was right, in microseconds
    tried: int
    rejected: list[str]
    tied: list[Any]  # the finalists whose time is within the noise of the best's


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
        self.timer, self._compilers = Worker(timeout), Pool(timeout)
        self.seconds = min(_SECONDS_PER_TIMING, timeout / 4)  # for the timings of one candidate
        self._compiled: set[tuple[str, str]] = set()

    def close(self) -> None:
        self.timer.close()
        self._compilers.close()

    def has_time(self) -> bool:
        return time.monotonic() < self.deadline

    def precompile(self, pairs: Iterable[tuple[Problem, Candidate]], title: str) -> None:
        """Compile those that are new, and record those that fail."""
        new = [
            (problem, each)
            for problem, each in pairs
            if each.precompile and each.label not in self.journal.of(problem)
            if (problem.label, each.label) not in self._compiled
        ]

        def compile_one(pair: tuple[Problem, Any]) -> str | None:
            problem, candidate = pair
            try:
                if self.has_time():
                    self._compilers.run(
                        candidate.precompile, candidate.build, candidate.value, problem
                    )
                    self._compiled.add((problem.label, candidate.label))
            except JobError as failure:
                # Several processes share the GPU's memory, so it may yet fit alone.
                return None if failure.kind == "memory" else failure.reason
            return None

        with self._compilers.spread(compile_one, new) as futures:
            for (problem, each), done in self.progress([*zip(new, futures, strict=True)], title):
                if reason := done.result():
                    self.journal.record(
                        problem, each.label, f"it does not compile or start: {reason}"
                    )

    def _entrant(self, candidate: Candidate) -> Entrant:
        runner = Runner() if candidate.in_process else self.timer
        return Entrant(candidate.label, runner, candidate.build, candidate.value)

    def _record(self, problem: Problem, candidate: Candidate, row: Row) -> None:
        result = row.get("median_us") or f"{row['verdict']}: {row['reason']}"
        self.journal.record(problem, candidate.label, result)

    def _time_again(self, problem: Problem, finalists: Sequence[Candidate]) -> dict[Any, Row]:
        entrants = [*map(self._entrant, finalists)]
        rows = time_in_turns(entrants, problem, 3 * self.runs, self.seconds)
        for candidate, row in zip(finalists, rows, strict=True):
            self._record(problem, candidate, row)
        return {c.value: row for c, row in zip(finalists, rows, strict=True) if "mean_us" in row}

    def _final(
        self, problem: Problem, finalists: Sequence[Candidate], built_in: Any
    ) -> tuple[Any, list[Any]]:
        """The winner, and those that tie with it.

        The fastest of several that are equal is ahead by luck, so it must win a further timing too.
        """
        rows = self._time_again(problem, finalists)
        best = min(rows, key=lambda value: rows[value]["mean_us"], default=None)
        if built_in in rows and standing(rows[best], rows[built_in]) == "faster":
            pair = [each for each in finalists if each.value in (best, built_in)]
            rows = {v: row for v, row in rows.items() if v not in (best, built_in)}
            rows |= self._time_again(problem, pair)
        if built_in in rows and not (
            best in rows and standing(rows[best], rows[built_in]) == "faster"
        ):
            best = built_in
        if best not in rows:
            return None, []
        return best, [v for v in rows if v != best and standing(rows[v], rows[best]) == "tie"]

    def best(self, problem: Problem, candidates: Sequence[Candidate], built_in: Any) -> Outcome:
        """Time each candidate that is right, and then the best few in turns with `built_in`.

        Once time has run out, it tries no more, but still decides among those that it has timed.
        """
        known = self.journal.of(problem)
        self.precompile([(problem, each) for each in candidates], f"Compiling for {problem.label}")
        new = [candidate for candidate in candidates if candidate.label not in known]
        new.sort(key=lambda candidate: candidate.value != built_in)
        for candidate in self.progress(new, f"Timing {problem.label}"):
            if self.has_time():
                entrant = self._entrant(candidate)
                if (row := entrant.check(problem))["verdict"] == "pass":
                    (row,) = time_in_turns([entrant], problem, self.runs, self.seconds, turns=1)
                self._record(problem, candidate, row)

        def times() -> dict[Any, Any]:
            return {c.value: t for c in candidates if isinstance(t := known.get(c.label), float)}

        chosen = {*sorted(times(), key=times().__getitem__)[:_FINALISTS], built_in} & times().keys()
        finalists = [candidate for candidate in candidates if candidate.value in chosen]
        is_untried = any(each.value == built_in and each.label not in known for each in candidates)
        best, tied = (None, []) if is_untried else self._final(problem, finalists, built_in)
        tried = [(c.label, known[c.label]) for c in candidates if c.label in known]
        rejected = [f"{label}: {result}" for label, result in tried if isinstance(result, str)]
        return Outcome(best, times(), len(tried), rejected, tied)
