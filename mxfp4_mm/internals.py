"""Every private name of torch and os that the package uses, each with a public fallback.

They only save host time. If one is renamed, its fallback gives the same result more slowly.
"""

import os
import pkgutil
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch


def _private(name: str, fallback: Any) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return fallback


# The handle of a GPU's current stream. The public call builds an object, which outlasts a launch.
current_stream_handle: Callable[[int], int] = _private(
    "torch._C:_cuda_getCurrentRawStream",
    lambda device: torch.cuda.current_stream(device).cuda_stream,
)
# A new tensor on the current GPU, from torch's own pool, in a third of the public call's time.
allocate_on_gpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor] = _private(
    "torch._C:_dynamo.guards._empty_strided_cuda",
    lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, device="cuda"),
)
# Whether a dispatch mode may be watching. If so, calls go through the operator, as any call may.
in_dispatch_mode: Callable[[], bool] = _private(
    "torch.utils._python_dispatch:is_in_torch_dispatch_mode", lambda: True
)


def variables_reader(names: Sequence[str]) -> Callable[[], tuple[Hashable, ...]]:
    """A function whose result changes whenever one of these environment variables does."""
    # Six misses in os.environ take 8 µs, a third of a call's host time. Its dict takes 0.3.
    raw, encode = _private("os:environ._data", None), _private("os:environ.encodekey", None)
    if raw is None or encode is None:
        raw, encode = os.environ, str
    keys = tuple(map(encode, names))
    return lambda: tuple(map(raw.get, keys))
