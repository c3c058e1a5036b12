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
# Bytes from the same pool for a stream's kernels, without a tensor. They may be given back as
# soon as those are launched.
borrow_on_gpu: Callable[[int, int], int] = _private(
    "torch._C:_cuda_cudaCachingAllocator_raw_alloc",
    lambda size, stream: torch.cuda.caching_allocator_alloc(size, stream=stream),
)
give_back_on_gpu: Callable[[int], None] = _private(
    "torch._C:_cuda_cudaCachingAllocator_raw_delete", torch.cuda.caching_allocator_delete
)
current_gpu: Callable[[], int] = _private("torch._C:_cuda_getDevice", None) or (
    lambda: torch.cuda.current_device()
)
# Whether autocast may be on, for any kind of device.
any_autocast: Callable[[], bool] = _private("torch._C:_is_any_autocast_enabled", lambda: True)
_in_functorch = _private("torch._C:_are_functorch_transforms_active", lambda: True)
_forward_ad = vars(torch.autograd.forward_ad)
_dispatch_modes = _private("torch._C:_len_torch_dispatch_stack", lambda: 1)
_function_modes = _private("torch._C:_len_torch_function_stack", lambda: 2)
_function_mode_at = _private("torch._C:_get_function_stack_at", lambda place: None)
_DefaultDevice = _private("torch.utils._device:DeviceContext", None)


def in_mode() -> bool:
    """Whether a dispatch mode, a function mode or forward-mode autograd may be watching.

    A default device is a function mode too, but it concerns only the functions that make tensors.
    """
    return (
        _dispatch_modes() > 0
        or ((count := _function_modes()) > 1)
        or (count == 1 and type(_function_mode_at(0)) is not _DefaultDevice)
        or _forward_ad.get("_current_level", 0) >= 0
    )


def in_function_transform() -> bool:
    """Whether forward-mode autograd, or one of torch.func's transforms, may be under way."""
    return _in_functorch() or _forward_ad.get("_current_level", 0) >= 0


_TensorGuards = _private("torch._C:_dynamo.guards.TensorGuards", None)


def _kinds_of(*tensors: Any) -> list[Any] | None:
    if not all(isinstance(each, torch.Tensor) for each in tensors):
        return None
    kinds = [(type(t), t.dtype, t.device, t.layout, t.requires_grad, t.is_neg()) for t in tensors]
    sizes = [
        (tensors[0].ndim, tensors[0].shape[-1:]),
        *((t.shape, t.stride()) for t in tensors[1:]),
    ]
    return [*kinds, *sizes, _in_functorch(), torch.jit.is_tracing()]


def tensors_matcher(first: torch.Tensor, *others: torch.Tensor) -> Callable[..., bool]:
    """A test that is true only of tensors like these, while torch's dispatcher is as it is now.

    It compares type, dtype, device, dispatch keys, `requires_grad`, sizes and strides. Of `first`
    it leaves out the strides and all sizes but the last. It keeps no tensor alive.
    """
    if _TensorGuards is None:
        kinds = _kinds_of(first, *others)
        return lambda *tensors: _kinds_of(*tensors) == kinds
    free = [None] * first.ndim
    sizes = [[*free[1:], first.shape[-1]], *(list(tensor.shape) for tensor in others)]
    strides = [free, *(list(tensor.stride()) for tensor in others)]
    return _TensorGuards(
        first, *others, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    ).check


def variables_reader(names: Sequence[str]) -> Callable[[], tuple[Hashable, ...]]:
    """A function whose result changes whenever one of these environment variables does."""
    # Six misses in os.environ take 8 µs, a third of a call's host time. Its dict takes 0.3.
    raw, encode = _private("os:environ._data", None), _private("os:environ.encodekey", None)
    if raw is None or encode is None:
        raw, encode = os.environ, str
    keys, lacks = tuple(map(encode, names)), raw.keys().isdisjoint
    return lambda: () if lacks(keys) else tuple(map(raw.get, keys))
