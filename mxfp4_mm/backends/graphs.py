"""The graphs of the `graph` strategy: when one may be captured, and which are kept.

While a graph is being captured, the driver fails a synchronization of the whole device on any
thread, and torch fails random numbers on that GPU. So a call captures unasked only if the process
has no other thread. A call that has no graph launches the same kernels one by one.
"""

import itertools
import threading
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

import torch

from mxfp4_mm.backends.capture import recording
from mxfp4_mm.problem import Gemm, Problem

# Each graph holds buffers the size of its inputs and output.
MAX_GRAPHS = 16
# A capture costs as much as dozens of calls, so a graph gives way only after this many pass it by.
IDLE_CALLS = 4096

_MAY_CAPTURE: ContextVar[bool | None] = ContextVar("may_capture", default=None)


@contextmanager
def capture_permission(granted: bool) -> Iterator[None]:
    token = _MAY_CAPTURE.set(granted)
    try:
        yield
    finally:
        _MAY_CAPTURE.reset(token)


def capture_graphs() -> AbstractContextManager[None]:
    """Within this block, this thread's `graph` calls capture every problem that has no graph yet.

    Until it ends, no other thread may synchronize the whole GPU or draw random numbers on it.
    """
    return capture_permission(True)


class Replay:
    """One graph and its buffers."""

    def __init__(self, gemm: Gemm, inputs: tuple[torch.Tensor, ...]) -> None:
        # Buffers made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            self.inputs = [tensor.clone() for tensor in inputs]
            gemm(*self.inputs)  # compiling and loading kernels cannot be captured
            self.graph = torch.cuda.CUDAGraph()
            with recording(self.graph):
                self.output = gemm(*self.inputs)
        self.finished = torch.cuda.Event()
        self.last_call = 0

    def __call__(self, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        self.finished.wait()  # the last caller's GPU work may still be using the buffers
        for buffer, tensor in zip(self.inputs, inputs, strict=True):
            buffer.copy_(tensor)
        self.graph.replay()
        result = self.output.clone()
        self.finished.record()
        return result


class GraphCache:
    def __init__(self) -> None:
        self.replays: OrderedDict[Problem, Replay] = OrderedDict()  # the least recently used first
        self._lock = threading.Lock()
        self._calls = itertools.count()
        self._warned: set[str] = set()

    def run(self, problem: Problem, gemm: Gemm, *inputs: torch.Tensor) -> torch.Tensor:
        with self._lock:
            call = next(self._calls)
            if problem not in self.replays and self._admit(call):
                self.replays[problem] = Replay(gemm, inputs)
            if replay := self.replays.get(problem):
                self.replays.move_to_end(problem)
                replay.last_call = call
                return replay(inputs)
        return gemm(*inputs)

    def clear(self) -> None:
        with self._lock:
            while self.replays:
                self._drop_oldest()

    def _drop_oldest(self) -> None:
        self.replays.popitem(last=False)[1].finished.synchronize()

    def _admit(self, call: int) -> bool:
        """Whether to capture a new graph now. This makes room for it."""
        if (granted := _MAY_CAPTURE.get()) is not None:
            return granted
        if threading.active_count() > 1:
            return self._decline("other threads are running, and a capture could break them")
        if len(self.replays) >= MAX_GRAPHS:
            if call - next(iter(self.replays.values())).last_call < IDLE_CALLS:
                return self._decline(f"{MAX_GRAPHS} graphs are already in use")
            self._drop_oldest()
        return True

    def _decline(self, reason: str) -> bool:
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(
                f"the graph strategy launches new shapes without a graph: {reason}. "
                "To capture them, call each one first inside `with capture_graphs():`",
                stacklevel=2,
            )
        return False


GRAPHS = GraphCache()
