"""`default`, captured once per problem and replayed as a HIP or CUDA graph."""

import threading
from collections import OrderedDict

import torch

from mxfp4_mm.backends.choice import two_stage_refusal
from mxfp4_mm.problem import Gemm, Plan, Problem
from mxfp4_mm.strategies.base import Strategy
from mxfp4_mm.strategies.default import plan_default

# Each graph holds buffers the size of its inputs and output.
MAX_GRAPHS = 16


class Replay:
    """One graph and its buffers."""

    def __init__(self, gemm: Gemm, inputs: tuple[torch.Tensor, ...], bundled: bool) -> None:
        # Buffers made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            self.inputs = [tensor.clone() for tensor in inputs]
            gemm(*self.inputs)  # compiling and loading kernels cannot be captured
            self.graph = torch.cuda.CUDAGraph()
            if bundled:
                capture = torch.cuda.graph(self.graph, capture_error_mode="thread_local")
            else:
                from mxfp4_mm.capture import capture_on_current_device

                capture = capture_on_current_device(self.graph)
            with capture:
                self.output = gemm(*self.inputs)
        self.finished = torch.cuda.Event()

    def __call__(self, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        self.finished.wait()  # the last caller may be using the buffers from another GPU queue
        for buffer, tensor in zip(self.inputs, inputs, strict=True):
            buffer.copy_(tensor)
        self.graph.replay()
        result = self.output.clone()
        self.finished.record()
        return result


REPLAYS: OrderedDict[Problem, Replay] = OrderedDict()
_REPLAYS_LOCK = threading.Lock()


def graph_refusal(problem: Problem) -> str | None:
    if problem.target.device.type != "cuda":
        return f"graphs need a GPU, got {problem.target.device}"
    return two_stage_refusal(problem)


def plan_graph(problem: Problem) -> Plan:
    inner, bundled = plan_default(problem), problem.settings.bundled

    def run(*inputs: torch.Tensor) -> torch.Tensor:
        if not bundled:
            from mxfp4_mm.capture import caller_is_capturing

            if caller_is_capturing():  # graphs do not nest: the caller's gets the same kernels
                return inner.run(*inputs)
        with _REPLAYS_LOCK:
            if problem not in REPLAYS:
                if len(REPLAYS) == MAX_GRAPHS:
                    REPLAYS.popitem(last=False)[1].finished.synchronize()
                REPLAYS[problem] = Replay(inner.run, inputs, bundled)
            REPLAYS.move_to_end(problem)
            return REPLAYS[problem](inputs)

    return inner._replace(strategy="graph", run=run)


GRAPH = Strategy("graph", "default, replayed as a graph", graph_refusal, plan_graph)
