"""Graph capture beyond what a submission needs: several GPUs, and a caller's own graph.

The bundle leaves this module out, since the server allows no code that handles streams.
"""

import functools

import torch


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def capture_on_current_device(graph: torch.cuda.CUDAGraph) -> torch.cuda.graph:
    """torch's own capture stream stays on whichever GPU captured first."""
    stream = _capture_stream(torch.cuda.current_device())
    return torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")


def caller_is_capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()
