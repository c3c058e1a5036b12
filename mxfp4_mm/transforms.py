"""What our operators need in order to work under torch's compiler and its function transforms."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from mxfp4_mm.internals import in_function_transform, in_mode


def is_observed(*tensors: torch.Tensor | None) -> bool:
    """Whether torch must see the call. If not, skipping its dispatcher saves host time."""
    if torch.compiler.is_compiling():
        return True
    for each in tensors:
        if each is not None and (
            type(each) not in (torch.Tensor, torch.nn.Parameter)
            or (each.requires_grad and torch.is_grad_enabled())
            or each.is_meta
        ):
            return True
    return in_mode() or in_function_transform() or torch.jit.is_tracing()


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
