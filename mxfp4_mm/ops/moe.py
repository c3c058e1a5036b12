"""The steps around the experts' two products, and the torch.library operators behind them.

On a GPU each step is a Triton kernel. Its twin in plain torch serves the CPU, float64 and
gradients. Neither reads the routing on the host. Where the first product's kernel can gather its
rows and apply the gate, only the routing is left to do before it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from mxfp4_mm.backends.base import is_installed
from mxfp4_mm.backends.graphs import capture_permission
from mxfp4_mm.backends.torch import experts as torch_experts
from mxfp4_mm.backends.triton.family import triton_serves
from mxfp4_mm.errors import InputError
from mxfp4_mm.format import require_tensor
from mxfp4_mm.ops.transforms import is_observed, is_transformed, needs_gradient
from mxfp4_mm.problem import Settings
from mxfp4_mm.runtime.binding import find
from mxfp4_mm.runtime.machine import target_under
from mxfp4_mm.runtime.operands import kernel_ready
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.support.internals import current_gpu
from mxfp4_mm.target import Target
from mxfp4_mm.weight import FLOAT_DTYPES

Tensor = torch.Tensor
_INDEX_DTYPES = (torch.int64, torch.int32)


@functools.lru_cache(maxsize=64)
def triton_target(device: torch.device, settings: Settings) -> Target | None:
    """What the small Triton kernels are compiled for, or None if plain torch takes their place."""
    target = target_under(settings, device)
    uses_triton = settings.backend != "torch" and triton_serves(target) and is_installed("triton")
    return target if uses_triton else None


@functools.lru_cache(maxsize=64)
def _steps_for(device: torch.device, settings: Settings) -> Any:
    if not (target := triton_target(device, settings)):
        return None
    from mxfp4_mm.backends.triton.experts import TritonSteps

    return TritonSteps(target)


def _require_shapes(*operands: tuple[str, Tensor, tuple[torch.dtype, ...], str]) -> None:
    """Each is a name, a tensor, its dtypes and its sizes by name. Sizes of one name must agree."""
    sizes: dict[str, int] = {}
    for name, tensor, dtypes, form in operands:
        shape, names = require_tensor(name, tensor, dtypes).shape, form.split()
        expected = [sizes.get(each, size) for each, size in zip(names, shape, strict=False)]
        if len(shape) != len(names) or list(shape) != expected:
            known = ", ".join(str(sizes.get(each, each)) for each in names)
            raise InputError(f"{name}: expected shape [{known}], got {list(shape)}")
        if tensor.device != (device := operands[0][1].device):
            raise InputError(f"{name}: expected device {device}, got {tensor.device}")
        sizes.update(zip(names, shape, strict=True))


def _run(step: str, tensors: tuple[Tensor, ...], *values: Any) -> Any:
    first = tensors[0]
    steps = _steps_for(first.device, current_settings())
    if steps is None or first.dtype is torch.float64 or not all(t.numel() for t in tensors):
        return getattr(torch_experts, step)(*tensors, *values)
    if first.device.index != current_gpu():
        with torch.cuda.device(first.device):
            return _run(step, tensors, *values)
    return steps.run(step, [*map(kernel_ready, tensors)], values)


def _gated_rows(
    x: Tensor, index: Tensor, codes: Tensor, scales: Tensor, bias: Any, activations: str, *gate: Any
) -> tuple[Tensor, Tensor, Tensor]:
    experts, call = len(codes), (x.shape[1], activations, "standard", None)
    binding = find(call, x, codes, scales, bias, x.new_empty(experts, dtype=torch.int32))
    if gated := binding.gated(index.numel(), gate):
        routing, places = _run("route", (index,), experts)
        return binding.run(x, codes, scales, bias, None, routing, gated), routing[:experts], places
    rows, ends, places = _run("sort_rows", (x, index), experts)
    rows = binding.run(rows, codes, scales, bias, None, ends)
    return _run("swiglu", (rows,), *gate), ends, places


# Operators, so that the compiler calls the kernels as they are.
@torch.library.custom_op("mxfp4_mm::sort_rows", mutates_args=())
def _sort_rows_op(x: Tensor, index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    _require_shapes(
        ("x", x, FLOAT_DTYPES, "tokens K"), ("index", index, _INDEX_DTYPES, "tokens choices")
    )
    if experts < 1:
        raise InputError(f"experts: expected at least 1, got {experts}")
    return _run("sort_rows", (x, index), experts)


@torch.library.custom_op("mxfp4_mm::swiglu", mutates_args=())
def _swiglu_op(
    rows: Tensor, alpha: float, limit: float | None, shift: float, interleaved: bool
) -> Tensor:
    return _run("swiglu", (_require_gate_and_up(rows),), alpha, limit, shift, interleaved)


@torch.library.custom_op("mxfp4_mm::gated_rows", mutates_args=())
def _gated_rows_op(
    x: Tensor, index: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, activations: str,
    alpha: float, limit: float | None, shift: float, interleaved: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    _require_shapes(
        ("x", x, FLOAT_DTYPES, "tokens K"), ("index", index, _INDEX_DTYPES, "tokens choices")
    )
    if codes.ndim != 3 or codes.shape[1] % 2:
        raise InputError(f"codes: expected shape [E, 2 I, K/2], got {list(codes.shape)}")
    with capture_permission(False):  # see `gemm_op`
        gate = alpha, limit, shift, interleaved
        return _gated_rows(x, index, codes, scales, bias, activations, *gate)


@torch.library.custom_op("mxfp4_mm::sum_routed_rows", mutates_args=())
def _sum_routed_rows_op(rows: Tensor, places: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    _require_shapes(
        ("rows", rows, FLOAT_DTYPES, "M N"),
        ("places", places, _INDEX_DTYPES, "tokens choices"),
        ("weights", weights, FLOAT_DTYPES, "tokens choices"),
        ("ends", ends, (torch.int32,), "experts"),
    )
    return _run("sum_rows", (rows, places, weights, ends))


@torch.library.custom_op("mxfp4_mm::sum_rows", mutates_args=())
def _sum_rows_op(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """Graphs that 0.2.0 exported call this, for which every row has an expert."""
    ends = places.new_full((1,), len(rows), dtype=torch.int32)
    return _sum_routed_rows_op(rows, places, weights, ends)


@_sort_rows_op.register_fake
def _(x: Tensor, index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    ends = x.new_empty(experts, dtype=torch.int32)
    return x.new_empty((index.numel(), x.shape[1])), ends, ends.new_empty(index.shape)


@_gated_rows_op.register_fake
def _(x: Tensor, index: Tensor, codes: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    ends = x.new_empty(codes.shape[0], dtype=torch.int32)
    return x.new_empty((index.numel(), codes.shape[1] // 2)), ends, ends.new_empty(index.shape)


@_swiglu_op.register_fake
def _(rows: Tensor, *gate: Any) -> Tensor:
    return rows.new_empty((*rows.shape[:-1], rows.shape[-1] // 2))


@_sum_rows_op.register_fake
@_sum_routed_rows_op.register_fake
def _(rows: Tensor, places: Tensor, *others: Tensor) -> Tensor:
    return rows.new_empty((places.shape[0], rows.shape[1]))


def takes_kernels(first: Tensor, *others: Tensor | None) -> bool:
    """If not, the steps are plain torch, which has gradients and works under any transform."""
    return first.is_cuda and not needs_gradient(first, *others) and not is_transformed()


def _apply(step: str, operator: Any, tensors: tuple[Tensor, ...], *values: Any) -> Any:
    if not takes_kernels(*tensors):
        return getattr(torch_experts, step)(*tensors, *values)
    return operator(*tensors, *values) if is_observed(*tensors) else _run(step, tensors, *values)


def _require_gate_and_up(rows: Tensor) -> Tensor:
    if require_tensor("rows", rows, FLOAT_DTYPES).ndim == 0 or rows.shape[-1] % 2:
        raise InputError(f"rows: expected shape [..., 2 I], got {list(rows.shape)}")
    return rows


def sort_rows(x: Tensor, index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """A copy of a row of `x [T, K]` for each choice in `index [T, C]`, in the order of the experts.

    Returns the rows `[T C, K]`, int32 `ends [experts]`, and each choice's row as int32 `[T, C]`.
    The sort is stable. Choices that name no expert come after the last end.
    """
    return _apply("sort_rows", _sort_rows_op, (x, index), experts)


def gated_rows(
    x: Tensor, index: Tensor, codes: Tensor, scales: Tensor, bias: Any, *values: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """`sort_rows`, the first product and `swiglu` in one, for operands that `takes_kernels`.

    `values` are the activations and the fields of a `Swiglu`.
    """
    tensors = x, index, codes, scales, bias
    return (_gated_rows_op if is_observed(*tensors) else _gated_rows)(*tensors, *values)


def sum_rows(rows: Tensor, places: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """For each token, the sum in float32 of its rows times their `weights [T, C]`.

    A row past the last of `ends` has no expert and adds nothing, whatever its weight.
    """
    return _apply("sum_rows", _sum_routed_rows_op, (rows, places, weights, ends))


def swiglu(rows: Tensor, *gate: Any) -> Tensor:
    """`gate` is the fields of a `Swiglu`."""
    return _apply("swiglu", _swiglu_op, (_require_gate_and_up(rows),), *gate)


def precompile_routing(
    device: torch.device, dtype: torch.dtype, sizes: tuple[int, int, int], gate: Sequence[Any]
) -> None:
    """Compile for any number of tokens. `sizes` are the experts, and the two widths of a row."""
    steps = _steps_for(device, current_settings())
    if steps is not None and dtype is not torch.float64:
        with torch.cuda.device(device):
            steps.precompile(dtype, *sizes, gate)
