"""When a call may skip its operator, and what the operators need under torch's transforms."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from mxfp4_mm.runtime.binding import Call, find
from mxfp4_mm.support.internals import in_function_transform, in_mode

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_traced(*tensors: torch.Tensor | None) -> bool:
    """Whether a compiler, a mode, a transform or a subclass must see the call's operator."""
    if torch.compiler.is_compiling():
        return True
    for each in tensors:
        if each is not None and (type(each) not in _PLAIN or each.is_meta):
            return True
    return in_mode() or in_function_transform() or torch.jit.is_tracing()


def needs_gradient(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def is_observed(*tensors: torch.Tensor | None) -> bool:
    """Whether torch must see the call. If not, skipping its dispatcher saves host time."""
    return is_traced(*tensors) or needs_gradient(*tensors)


def run_directly(
    call: Call, x: Any, codes: Any, scales: Any, bias: Any = None, ends: Any = None, out: Any = None
) -> torch.Tensor | None:
    """The result, or None if the call must go through its operator."""
    if is_dynamo_compiling() or type(codes) not in _PLAIN or in_mode():
        return None
    binding = find(call, x, codes, scales, bias, ends, False)
    if binding is None or not binding.is_direct:
        if is_observed(x, codes, scales, bias, ends):
            return None
        binding = find(call, x, codes, scales, bias, ends)
        binding.is_direct = True
    return binding.run(x, codes, scales, bias, out, ends)


def is_transformed() -> bool:
    """Whether the call needs an autograd.Function, since operators lack forward-mode rules."""
    return not torch.compiler.is_compiling() and in_function_transform()


def batching_rule(
    operator: Callable[..., torch.Tensor], takes_any_rows: Callable[..., bool]
) -> Any:
    """For vmap: one call if only the first operand is batched, and a loop otherwise."""

    def rule(info: Any, dims: Sequence[int | None], *operands: Any) -> tuple[torch.Tensor, int]:
        if all(dim is None for dim in dims[1:]) and takes_any_rows(*operands):
            return operator(operands[0].movedim(dims[0], 0), *operands[1:]), 0
        pairs = list(zip(operands, dims, strict=False))
        results = [
            operator(*(value if dim is None else value.select(dim, i) for value, dim in pairs))
            for i in range(info.batch_size)
        ]
        return torch.stack(results), 0

    return rule
