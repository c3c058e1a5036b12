"""Recording a graph on a stream that nothing else can be using."""

import ctypes
import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.problem import Gemm

_NON_BLOCKING = 1


def _loaded_library(stem: str) -> ctypes.CDLL:
    """The copy that torch has loaded. Only its CUDA builds put that among the global symbols."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    if not (found := re.search(rf"/(.*/)?{stem}[^/\n]*\.so[.\d]*$", maps, re.MULTILINE)):
        raise UnsupportedError(f"cannot capture a graph: this process has not loaded {stem}")
    return ctypes.CDLL(found[0])


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """`torch.cuda.Stream()` comes from a pool of 32, so a caller's stream could be the same one."""
    prefix, library = ("hip", "libamdhip64") if torch.version.hip else ("cuda", "libcudart")
    name, handle = f"{prefix}StreamCreateWithFlags", ctypes.c_void_p()
    if status := getattr(_loaded_library(library), name)(ctypes.byref(handle), _NON_BLOCKING):
        raise UnsupportedError(f"cannot capture a graph: {name} failed with status {status}")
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
