"""The short way to a kernel, for a `linear` call whose operands are of a kind seen before.

One comparison in torch's C++ stands in for all the checks, which would take as long as the launch.
Only kinds of tensor are kept, never their contents or addresses. Every line here costs host time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import is_grad_enabled

from mxfp4_mm.internals import current_gpu, in_forward_mode, tensors_matcher
from mxfp4_mm.problem import Linear, Settings
from mxfp4_mm.runtime.variables import current_settings

Tensor = torch.Tensor
_MOST_KEYS, _MOST_KINDS = 4096, 8


class _Kind(NamedTuple):
    settings: Settings
    has_grad: bool
    matches: Callable[..., bool]
    run: Linear
    gpu: int | None
    most_elements: int  # of x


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
    tensors: Any = (x, codes, scales) if bias is None else (x, codes, scales, bias)
    tensors = tensors if ends is None else (*tensors, ends)
    kinds = _KINDS.get((k, activations, codes.numel(), bias is None, ends is None), ())
    for settings, has_grad, matches, run, gpu, most_elements in kinds:
        if (
            has_grad != is_grad_enabled()
            or not matches(*tensors)
            or settings is not current_settings()
        ):
            continue
        addresses = 0
        for tensor in tensors:
            addresses |= tensor.data_ptr()
        is_ready = not addresses % 16 and x.is_contiguous() and 0 < x.numel() <= most_elements
        if is_ready and (gpu is None or gpu == current_gpu()) and not in_forward_mode():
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
    state, gpu = (current_settings(), is_grad_enabled()), x.device.index if x.is_cuda else None
    others = [
        kind for kind in _KINDS.get(key, ()) if kind[:2] != state or not kind.matches(*tensors)
    ]
    if len(_KINDS) >= _MOST_KEYS:
        _KINDS.clear()
    new = _Kind(*state, tensors_matcher(*tensors), run, gpu, most_elements)
    _KINDS[key] = (new, *others[: _MOST_KINDS - 1])
