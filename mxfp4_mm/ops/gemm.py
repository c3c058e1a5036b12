"""`gemm`, and the torch.library operator behind it."""

from typing import Any

import torch

from mxfp4_mm.backends.graphs import capture_permission
from mxfp4_mm.errors import InputError, UnsupportedError
from mxfp4_mm.format import byte_view
from mxfp4_mm.ops.transforms import batching_rule, is_transformed, run_directly
from mxfp4_mm.runtime.binding import find
from mxfp4_mm.runtime.operands import check_operands, check_out

_NO_GRADIENT = "gemm is for inference only and has no gradient; `linear` has one"


@torch.library.custom_op("mxfp4_mm::gemm", mutates_args=())
def gemm_op(
    a: torch.Tensor, b_shuffle: torch.Tensor, b_scale_sh: torch.Tensor, strategy: str | None = None
) -> torch.Tensor:
    binding = find((None, "mxfp4", "shuffled", strategy), a, b_shuffle, b_scale_sh, None, None)
    # torch.compile may be warming up a graph of its own, whose memory pool no buffer may outlive.
    with capture_permission(False):
        return binding.run(a, b_shuffle, b_scale_sh, None, None, None)


@gemm_op.register_fake
def _(
    a: torch.Tensor, b_shuffle: torch.Tensor, b_scale_sh: torch.Tensor, strategy: str | None = None
) -> torch.Tensor:
    return a.new_empty((*a.shape[:-1], b_shuffle.shape[0]))


# An operator, so that it raises when a gradient is computed rather than when one is traced.
@torch.library.custom_op("mxfp4_mm::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: torch.Tensor, k: int) -> torch.Tensor:
    raise UnsupportedError(_NO_GRADIENT)


@_refuse_gradient.register_fake
def _(gradient: torch.Tensor, k: int) -> torch.Tensor:
    return gradient.new_empty((*gradient.shape[:-1], k))


def _remember_k(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.k = inputs[0].shape[-1]


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return _refuse_gradient(gradient, ctx.k), None, None, None


gemm_op.register_autograd(_backward, setup_context=_remember_k)


gemm_op.register_vmap(batching_rule(gemm_op, lambda *operands: True))


class _Transformable(torch.autograd.Function):
    """Without this, forward-mode autograd would take the result for a constant."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*operands: Any) -> torch.Tensor:  # type: ignore[override]
        return gemm_op(*operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise UnsupportedError(_NO_GRADIENT)

    jvp = backward


def gemm(
    a: torch.Tensor,
    b_shuffle: torch.Tensor,
    b_scale_sh: torch.Tensor,
    *,
    strategy: str | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Quantize `a` to MXFP4 and multiply it by the transpose of a packed weight.

    The weight must come from `pack_weight`. The unshuffled tensors of `quantize` or of a checkpoint
    can have the same shapes, and then give noise with no error; `linear` takes those.

    Args:
        a: bf16 `[..., K]`, with any strides.
        b_shuffle: `[N, K/2]` from `pack_weight`, as uint8 or float4_e2m1fn_x2.
        b_scale_sh: `[ceil256(N), ceil8(K/32)]` from `pack_weight`, as uint8 or float8_e8m0fnu.
        strategy: a strategy's name, or routes. None takes MXFP4_STRATEGY, or else `auto`.
        out: bf16 `[..., N]`, with any strides, to copy the result into.

    Returns:
        bf16 `[..., N]`: `out`, or a new contiguous tensor.
    """
    if not (strategy is None or isinstance(strategy, str)):
        raise InputError(f"strategy: expected a name or routes, got {strategy!r}")
    if out is not None:
        check_operands(a, b_shuffle, b_scale_sh)
        check_out(out, a, b_shuffle.shape[0])
    result = run_directly((None, "mxfp4", "shuffled", strategy), a, b_shuffle, b_scale_sh)
    if result is None:
        check_operands(a, b_shuffle, b_scale_sh)
        call = _Transformable.apply if is_transformed() else gemm_op
        result = call(a, byte_view(b_shuffle), byte_view(b_scale_sh), strategy)
    return result if out is None else out.copy_(result)
