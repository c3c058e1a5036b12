"""Streams that nothing else can be using: to record a graph, and to work while one is recorded."""

import ctypes
import functools
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import torch

from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.problem import Gemm

_NON_BLOCKING, _RELAXED = 1, 2


@functools.cache
def _loaded_library(stem: str) -> ctypes.CDLL:
    """The copy that torch has loaded. Only its CUDA builds put that among the global symbols."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    if not (found := re.search(rf"/(.*/)?{stem}[^/\n]*\.so[.\d]*$", maps, re.MULTILINE)):
        raise UnsupportedError(f"this process has not loaded {stem}, the GPU's runtime")
    return ctypes.CDLL(found[0])


def _call_runtime(function: str, *arguments: object) -> None:
    prefix, library = ("hip", "libamdhip64") if torch.version.hip else ("cuda", "libcudart")
    if status := getattr(_loaded_library(library), prefix + function)(*arguments):
        raise UnsupportedError(f"{prefix}{function} failed with status {status}")


@functools.cache
def _own_stream(device: int, purpose: str) -> torch.cuda.Stream:
    """`torch.cuda.Stream()` comes from a pool of 32, so a caller's stream could be the same one."""
    handle = ctypes.c_void_p()
    _call_runtime("StreamCreateWithFlags", ctypes.byref(handle), _NON_BLOCKING)
    return torch.cuda.ExternalStream(handle.value, device)


def apart_from_captures() -> AbstractContextManager:
    """Let a thread that will soon end allocate, launch and wait while any other one captures."""
    _call_runtime("ThreadExchangeStreamCaptureMode", ctypes.byref(ctypes.c_int(_RELAXED)))
    return torch.cuda.stream(_own_stream(torch.cuda.current_device(), "apart"))


@contextmanager
def recording(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """Unlike `torch.cuda.graph`, this neither waits for the GPU nor empties torch's memory pool."""
    with torch.cuda.stream(_own_stream(torch.cuda.current_device(), "capture")):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            yield
        finally:
            graph.capture_end()


def unless_capturing(replay: Gemm, launch: Gemm) -> Gemm:
    """Graphs do not nest, so inside a caller's own capture, that graph gets the kernels."""
    return lambda *inputs: (launch if torch.cuda.is_current_stream_capturing() else replay)(*inputs)
