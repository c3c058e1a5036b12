"""Timing a call the way the task's harness does."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

# Far larger than any GPU's caches, and slow enough to outlast the launch that follows it.
_FILL_FLOATS = 2**29


class Timing(NamedTuple):
    """Microseconds. The task scores the mean."""

    mean: float
    median: float
    std: float
    best: float
    runs: int

    @classmethod
    def of(cls, times: Sequence[float]) -> "Timing":
        mean, median = statistics.fmean(times), statistics.median(times)
        return cls(mean, median, statistics.pstdev(times), min(times), len(times))


def evict_caches() -> None:
    """Start a 2 GiB random fill on the current GPU, without waiting for it."""
    torch.randn(_FILL_FLOATS, device="cuda")


def _time_on_gpu(call: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    evict_caches()
    start.record()
    call()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end) * 1e3


def _time_on_cpu(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e6


def times_of(
    call: Callable[[], object],
    device: torch.device,
    runs: int,
    seconds: float = math.inf,
    between: Callable[[], object] = lambda: None,
) -> list[float]:
    """On a GPU every launch and every cold read counts, and the fill hides the host's time.

    It stops early once `seconds` have passed and it has two timings. `between` runs after each
    call, outside the timing.
    """
    once = _time_on_gpu if device.type == "cuda" else _time_on_cpu
    times: list[float] = []
    end = time.monotonic() + seconds
    while len(times) <= runs and (len(times) <= 2 or time.monotonic() < end):
        times.append(once(call))
        between()
    return times[1:]  # the first may compile, or make the allocator ask the driver for memory


def time_call(call: Callable[[], object], device: torch.device, runs: int) -> Timing:
    return Timing.of(times_of(call, device, runs))
