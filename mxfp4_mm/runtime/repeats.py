"""The short way to a kernel, for a `linear` call whose operands are of a kind seen before.

One comparison in torch's C++ stands in for all the checks, which would take as long as the launch.
Only kinds of tensor are kept, never their contents or addresses. Every line here costs host time.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import is_grad_enabled

from mxfp4_mm.internals import current_gpu, in_mode, tensors_matcher
from mxfp4_mm.problem import Linear, Settings
from mxfp4_mm.runtime.variables import current_settings

Tensor = torch.Tensor
_MOST_KEYS, _MOST_KINDS = 4096, 8

# The settings, whether gradients are on, the test of the operands, their call, their GPU if another
# could be current, and the most elements that x may have. A NamedTuple would take longer to unpack.
_Kind = tuple[Settings, bool, Callable[..., bool], Linear, int | None, int]
_KINDS: dict[tuple[Any, ...], tuple[_Kind, ...]] = {}


def repeat_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    ends: Tensor | None,
    k: int,
    activations: str,
) -> Tensor | None:
    """The result, or None if the call must go the long way."""
    if in_mode():
        return None
    tensors: Any = (x, codes, scales) if bias is None else (x, codes, scales, bias)
    if ends is not None:
        tensors += (ends,)
    kinds = _KINDS.get((k, activations, codes.numel(), bias is None, ends is None), ())
    for settings, has_grad, matches, run, gpu, most_elements in kinds:
        if has_grad is is_grad_enabled() and matches(*tensors) and settings is current_settings():
            is_ready = x.is_contiguous() and 0 < x.numel() <= most_elements
            if is_ready and (gpu is None or gpu == current_gpu()):
                return run(x, codes, scales, bias, None, ends)
            break
    return None


def remember_linear(
    run: Linear,
    most_elements: int,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    ends: Tensor | None,
    k: int,
    activations: str,
) -> None:
    """Note that `run` serves operands like these, which torch need not see, with any rows in x."""
    tensors = [tensor for tensor in (x, codes, scales, bias, ends) if tensor is not None]
    if not all(tensor.is_contiguous() and not tensor.is_neg() for tensor in tensors):
        return
    key = k, activations, codes.numel(), bias is None, ends is None
    state = current_settings(), is_grad_enabled()
    gpu = x.device.index if x.is_cuda and torch.cuda.device_count() > 1 else None
    others = [kind for kind in _KINDS.get(key, ()) if kind[:2] != state or not kind[2](*tensors)]
    if len(_KINDS) >= _MOST_KEYS:
        _KINDS.clear()
    new = *state, tensors_matcher(*tensors), run, gpu, most_elements
    _KINDS[key] = (new, *others[: _MOST_KINDS - 1])
