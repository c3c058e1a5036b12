"""The two ways of timing a call: cold, and in a CUDA graph."""

import statistics
from collections.abc import Callable, Sequence

import torch

Call = Callable[[], object]

# Four times the L2 of an H100, so that a graph finds no weight there.
_GRAPH_BYTES = 200e6


def copies_needed(weight_bytes: float) -> int:
    """How many copies of a weight a graph should go through."""
    return min(max(int(_GRAPH_BYTES / weight_bytes) + 1, 3), 256)


def event_times(prepare: Call, call: Call, runs: int) -> list[float]:
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
    for start, end in pairs:
        prepare()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in pairs]


def time_quickly_cold(call: Call, scratch: torch.Tensor, runs: int) -> float:
    """Median microseconds after a fill of `scratch`. It is far quicker than the task's method."""
    return statistics.median(event_times(scratch.normal_, call, runs))


def time_in_graph(calls: Sequence[Call], replays: int) -> float:
    """Median microseconds for each of `calls`, which follow each other in one graph.

    The current stream must not be the default one.
    """
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for call in calls:
        call()
    graph.capture_end()
    graph.replay()
    return statistics.median(event_times(lambda: None, graph.replay, replays)) / len(calls)
