"""`linear`, `grouped_linear` and `plan`, and the torch.library operator behind them.

The operator takes shuffled codes in their own shape, `[N/16, K/32, 16, 16]`, which tells it their
layout.
"""

from typing import Any

import torch
from torch.nn.functional import pad

from mxfp4_mm.backends.graphs import capture_permission
from mxfp4_mm.errors import InputError
from mxfp4_mm.format import dequantize, require_tensor
from mxfp4_mm.layouts import unshuffle_padded
from mxfp4_mm.ops import expand  # noqa: F401  (which gives `dequantize` its kernel)
from mxfp4_mm.ops.transforms import (
    batching_rule,
    is_observed,
    is_traced,
    is_transformed,
    run_directly,
)
from mxfp4_mm.problem import Plan, require_activations
from mxfp4_mm.runtime.adapters import group_of_rows
from mxfp4_mm.runtime.binding import Binding, find
from mxfp4_mm.runtime.operands import check_linear, check_out, overlaps
from mxfp4_mm.weight import FLOAT_DTYPES, MXFP4Weight, check_weight

Tensor = torch.Tensor


def _with_layout(codes: Tensor) -> tuple[Tensor, str]:
    if codes.ndim == 4:
        return codes.reshape(16 * len(codes), -1), "shuffled"
    return codes, "standard"


def _linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    ends: Tensor | None,
    activations: str,
) -> Tensor:
    codes, layout = _with_layout(codes)
    binding = find((x.shape[-1], activations, layout, None), x, codes, scales, bias, ends)
    with capture_permission(False):  # see `gemm_op`
        # Autograd would forbid writing into a result that is a view.
        return binding.run(x, codes, scales, bias, None, ends).detach()


linear_op = torch.library.custom_op("mxfp4_mm::linear", _linear, mutates_args=())


@linear_op.register_fake
def _(x: Tensor, codes: Tensor, scales: Tensor, bias: Any, ends: Any, activations: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], 16 * codes.shape[0] if codes.ndim == 4 else codes.shape[-2]))


def _gradient_of_x(
    gradient: Tensor, codes: Tensor, scales: Tensor, ends: Tensor | None, k: int
) -> Tensor:
    """`gradient @ weight`, with one matrix at a time expanded for the vendor's BLAS."""
    if codes.ndim == 4:
        codes, scales = unshuffle_padded(_with_layout(codes)[0], scales, 16 * len(codes), k)
    check_weight(codes, scales, k)
    stack = () if ends is None else ends.shape
    if codes.shape[:-1] != (*stack, *gradient.shape[-1:]) or (stack and gradient.ndim != 2):
        raise InputError(f"gradient: {list(gradient.shape)} does not fit {list(codes.shape)}")
    # fp16 cannot hold every weight, and many CPUs are slow in bf16.
    is_narrow = gradient.dtype is torch.bfloat16 and gradient.is_cuda
    dtype = gradient.dtype if is_narrow or gradient.dtype is torch.float64 else torch.float32

    def times(rows: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        with torch.autocast(rows.device.type, enabled=False):
            return (rows.to(dtype) @ dequantize(codes, scales, dtype)[:, :k]).to(gradient.dtype)

    if ends is None:
        return times(gradient, codes, scales)
    result, start = gradient.new_zeros((len(gradient), k)), 0
    for group, end in enumerate(ends.tolist()):
        if end > start:
            result[start:end], start = times(gradient[start:end], codes[group], scales[group]), end
    return result


# An operator, so that the compiler does not trace the decoding.
_backward_op = torch.library.custom_op("mxfp4_mm::linear_backward", _gradient_of_x, mutates_args=())


@_backward_op.register_fake
def _(gradient: Tensor, codes: Tensor, scales: Tensor, ends: Any, k: int) -> Tensor:
    return gradient.new_empty((*gradient.shape[:-1], k))


def _keep_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, codes, scales, bias, ends, _ = inputs
    ctx.k, ctx.bias_dtype = x.shape[-1], None if bias is None else bias.dtype
    ctx.save_for_backward(codes, scales, ends)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The rounding of x counts as the identity. The weight gets no gradient."""
    codes, scales, ends = ctx.saved_tensors
    times = _backward_op if is_observed(gradient, codes, scales, ends) else _gradient_of_x
    of_x = times(gradient, codes, scales, ends, ctx.k) if ctx.needs_input_grad[0] else None
    of_bias = None
    if ctx.bias_dtype is not None and ctx.needs_input_grad[3]:
        rows = gradient.reshape(-1, gradient.shape[-1]).to(ctx.bias_dtype)
        if ends is None:
            of_bias = rows.sum(0)
        else:
            experts = torch.arange(len(ends), device=ends.device)[:, None]
            of_bias = (group_of_rows(ends, len(rows)) == experts).to(rows.dtype) @ rows
    return of_x, None, None, of_bias, None, None


def _keep_for_second_order(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])


def _second_order(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    codes, scales, ends = ctx.saved_tensors
    return linear_op(gradient, codes, scales, None, ends, "bf16"), None, None, None, None


linear_op.register_autograd(_backward, setup_context=_keep_weight)
linear_op.register_vmap(batching_rule(linear_op, lambda *operands: operands[4] is None))
_backward_op.register_autograd(_second_order, setup_context=_keep_for_second_order)
_backward_op.register_vmap(batching_rule(_backward_op, lambda *operands: operands[3] is None))


class _Eager(torch.autograd.Function):
    """`linear_op` without torch's dispatcher, which takes longer than a small step's kernels."""

    @staticmethod
    def forward(ctx: Any, *operands: Any) -> Tensor:  # type: ignore[override]
        _keep_weight(ctx, operands, result := _linear(*operands))
        return result

    backward = staticmethod(_backward)  # type: ignore[assignment]


class _Transformable(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*operands: Any) -> Tensor:  # type: ignore[override]
        return linear_op(*operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _keep_weight(ctx, inputs, output)
        ctx.save_for_forward(inputs[1], inputs[2], inputs[4])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return _backward(ctx, gradient)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:  # type: ignore[override]
        codes, scales, ends = ctx.saved_tensors
        return _Transformable.apply(tangents[0], codes, scales, tangents[3], ends, "bf16")


def apply_linear(
    x: Any, codes: Any, scales: Any, bias: Any, ends: Any, k: int, activations: str, n: Any = None
) -> Tensor:
    """`n` is the true N of a weight that is shuffled."""
    layout = "standard" if n is None else "shuffled"
    if n is not None and n % 16:
        padded = _padded_bias(bias, n)
        y = apply_linear(x, codes, scales, padded, ends, k, activations, codes.shape[0])
        return y[..., :n].contiguous()
    result = run_directly((k, activations, layout, None), x, codes, scales, bias, ends)
    if result is not None:
        return result
    check_linear(x, codes, scales, bias, ends, k, layout)
    codes = codes if n is None else codes.reshape(n // 16, -1, 16, 16)
    call = linear_op if is_traced(x, codes, scales, bias, ends) else _Eager.apply
    call = _Transformable.apply if is_transformed() else call
    return call(x, codes, scales, bias, ends, require_activations(activations))


def _padded_bias(bias: Tensor | None, n: int | None) -> Tensor | None:
    """The shuffled layout has rows of zeros up to a multiple of 16."""
    if bias is None or n is None:
        return bias
    if require_tensor("bias", bias, FLOAT_DTYPES).shape != (n,):
        raise InputError(f"bias: expected shape {[n]}, got {list(bias.shape)}")
    return pad(bias, (0, -n % 16))


def _require_types(weight: object, bias: object, activations: object) -> None:
    if not isinstance(weight, MXFP4Weight):
        raise InputError(f"weight: expected an MXFP4Weight, got {type(weight).__name__}")
    if not (bias is None or isinstance(bias, Tensor)):
        raise InputError(f"bias: expected a torch.Tensor or None, got {type(bias).__name__}")
    require_activations(activations)


def linear(
    x: Tensor,
    weight: MXFP4Weight,
    bias: Tensor | None = None,
    *,
    activations: str = "bf16",
    out: Tensor | None = None,
) -> Tensor:
    """`x @ weight.T + bias`, as `torch.nn.functional.linear`, with sums in float32.

    Args:
        x: `[..., K]` of any float type, with any strides. The result has its dtype.
        weight: `[N, K]`.
        bias: `[N]`, or None.
        activations: what x is rounded to first: "bf16", "fp16", "fp8" or "mxfp4".
        out: `[..., N]` of x's dtype, to write the result into.
    """
    _require_types(weight, bias, activations)
    codes, scales, k, rows = weight.codes, weight.scales, weight.in_features, weight.shuffled_rows
    if out is None:
        return apply_linear(x, codes, scales, bias, None, k, activations, rows)
    check_linear(x, codes, scales, _padded_bias(bias, rows), None, k, weight.layout)
    check_out(out, x, weight.shape[0])
    inputs, result = [each for each in (x, codes, scales, bias) if each is not None], None
    is_direct = rows is None and not is_observed(*inputs, out) and not out.is_neg()
    is_direct = is_direct and out.is_contiguous() and out.data_ptr() % 16 == 0
    if is_direct and not any(overlaps(out, each) for each in inputs):
        result = run_directly((k, activations, "standard", None), x, codes, scales, bias, out=out)
    if result is None:
        result = apply_linear(x, codes, scales, bias, None, k, activations, rows)
    if result is not out:
        return out.copy_(result)
    torch.autograd.graph.increment_version(out)  # as any write in place does
    return out


def grouped_linear(
    x: Tensor,
    weight: MXFP4Weight,
    ends: Tensor,
    bias: Tensor | None = None,
    *,
    activations: str = "bf16",
) -> Tensor:
    """`linear` with each expert's own weight and bias on its own rows.

    Args:
        x: `[M, K]`, with its rows sorted by expert.
        weight: `[E, N, K]`.
        ends: int32 `[E]` on x's device, where each expert's rows end. An end counts as no less
            than those before it and no more than M. Rows past the last end give zeros.
        bias: `[E, N]`, or None.
        activations: what x is rounded to first: "bf16", "fp16", "fp8" or "mxfp4".
    """
    _require_types(weight, bias, activations)
    require_tensor("ends", ends, (torch.int32,))
    rest = weight.in_features, activations, weight.shuffled_rows
    return apply_linear(x, weight.codes, weight.scales, bias, ends, *rest)


def plan(
    x: Tensor,
    weight: MXFP4Weight,
    bias: Tensor | None = None,
    *,
    activations: str = "bf16",
    ends: Tensor | None = None,
) -> Plan:
    """The plan that `linear` would take, or `grouped_linear` if `ends` is given.

    For `gemm`, give a shuffled weight and "mxfp4" activations. It may compile the kernel.
    """
    _require_types(weight, bias, activations)
    bias = _padded_bias(bias, weight.shuffled_rows)
    call = weight.in_features, activations, weight.layout, None
    binding = Binding(call, x, weight.codes, weight.scales, bias, ends)
    with torch.cuda.device_of(x):
        return binding.plan(max(x.numel() // weight.in_features, 1))
