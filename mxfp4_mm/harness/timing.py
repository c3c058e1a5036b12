"""Timing a call the way the task's harness does."""

import statistics
import time
from collections.abc import Callable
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


def time_call(call: Callable[[], object], device: torch.device, runs: int) -> Timing:
    """On a GPU every launch and every cold read counts, and the fill hides the host's time."""
    once = _time_on_gpu if device.type == "cuda" else _time_on_cpu
    once(call)  # the first may compile, or make the allocator ask the driver for memory
    times = [once(call) for _ in range(runs)]
    return Timing(
        statistics.fmean(times), statistics.median(times), statistics.pstdev(times), min(times)
    )
