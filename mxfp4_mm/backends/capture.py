"""Recording a graph on a stream that nothing else can be using."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.problem import Gemm

_NON_BLOCKING = 1


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """`torch.cuda.Stream()` comes from a pool of 32, so a caller's stream could be the same one."""
    name = f"{'hip' if torch.version.hip else 'cuda'}StreamCreateWithFlags"
    handle = ctypes.c_void_p()
    # torch loads the GPU's runtime into the process's global symbols.
    create = getattr(ctypes.CDLL(None), name, None)
    if create is None or create(ctypes.byref(handle), _NON_BLOCKING):
        raise UnsupportedError(f"cannot capture a graph: {name} is missing or failed")
    return torch.cuda.ExternalStream(handle.value, device)


@contextmanager
def recording(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """Unlike `torch.cuda.graph`, this neither waits for the GPU nor empties torch's memory pool."""
    with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            yield
        finally:
            graph.capture_end()


def unless_capturing(replay: Gemm, launch: Gemm) -> Gemm:
    """Graphs do not nest, so inside a caller's own capture, that graph gets the kernels."""
    return lambda *inputs: (launch if torch.cuda.is_current_stream_capturing() else replay)(*inputs)
