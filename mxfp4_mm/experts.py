"""The experts of a mixture, as one layer with stacks of MXFP4 weights."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from mxfp4_mm.errors import InputError
from mxfp4_mm.format import require_tensor
from mxfp4_mm.layer import autocast_input
from mxfp4_mm.ops.linear import apply_linear
from mxfp4_mm.ops.moe import gated_rows, precompile_routing, sort_rows, sum_rows, takes_kernels
from mxfp4_mm.problem import Problem, require_activations
from mxfp4_mm.routing import Swiglu
from mxfp4_mm.runtime.dispatch import precompile_problems
from mxfp4_mm.runtime.operands import problem_of
from mxfp4_mm.shapes import MAX_ELEMENTS
from mxfp4_mm.support.internals import any_autocast
from mxfp4_mm.weight import FLOAT_DTYPES, MXFP4Weight

Tensor = torch.Tensor
_SILU = Swiglu()


def projection_names(has_gate: bool) -> tuple[str, str]:
    """What transformers calls the two stacks."""
    return "gate_up_proj" if has_gate else "up_proj", "down_proj"


class MXFP4Experts(nn.Module):
    """Each token's weighted sum of `down(act(up(x)))` over the experts that were chosen for it.

    Its frozen parameters are what the kernels read and what its state_dict holds. `gate_up_proj`
    (`up_proj` if there is no gate) and `down_proj` are the codes of an `MXFP4Weight`, and each has
    its `_scales` and its `_bias`. The input and the routing weights get their gradients.
    """

    def __init__(
        self,
        up: MXFP4Weight,
        down: MXFP4Weight,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        *,
        act_fn: Callable[[Tensor], Tensor] = _SILU,
        activations: str = "bf16",
    ) -> None:
        """A layer that shares the memory of the weights, and has copies of the biases.

        Args:
            up: `[E, 2 I, H]` with the gate's rows in it, or `[E, I, H]` if there is no gate.
            down: `[E, H, I]`.
            act_fn: from the first product to `[M, I]`. A `Swiglu` is one kernel on a GPU.
            activations: what each product's input is rounded to: "bf16", "fp16", "fp8" or "mxfp4".
        """
        super().__init__()
        for name, weight in (("up", up), ("down", down)):
            if not isinstance(weight, MXFP4Weight) or len(weight.shape) != 3:
                raise InputError(f"{name}: expected a stack in an MXFP4Weight, got {weight!r:.80}")
        if not callable(act_fn):
            raise InputError(f"act_fn: expected a Swiglu or a function, got {act_fn!r:.80}")
        self.num_experts, self.hidden_size, self.intermediate_size = down.shape
        self.has_gate = isinstance(act_fn, Swiglu) or up.shape[1] != self.intermediate_size
        shape = [self.num_experts, self.intermediate_size * (1 + self.has_gate), self.hidden_size]
        if list(up.shape) != shape or up.device != down.device:
            raise InputError(f"up: expected shape {shape} on {down.device}, like down, got {up}")
        self.act_fn, self.activations = act_fn, require_activations(activations)
        names = projection_names(self.has_gate)
        for name, weight, bias in zip(names, (up, down), (up_bias, down_bias), strict=True):
            if bias is not None:
                if require_tensor(f"{name}_bias", bias, FLOAT_DTYPES).shape != weight.shape[:2]:
                    raise InputError(
                        f"{name}_bias: expected shape {[*weight.shape[:2]]}, got {[*bias.shape]}"
                    )
                bias = bias.detach().to(weight.device, copy=True)
            for suffix, tensor in (("", weight.codes), ("_scales", weight.scales), ("_bias", bias)):
                frozen = None if tensor is None else nn.Parameter(tensor, requires_grad=False)
                self.register_parameter(name + suffix, frozen)

    def _operands(self, which: int) -> tuple[Tensor, Tensor, Tensor | None]:
        name = projection_names(self.has_gate)[which]
        return getattr(self, name), getattr(self, name + "_scales"), getattr(self, name + "_bias")

    @property
    def mxfp4_weights(self) -> tuple[MXFP4Weight, MXFP4Weight]:
        """The layer's own two stacks, as `grouped_linear` takes them."""
        up = MXFP4Weight(*self._operands(0)[:2], self.hidden_size)
        return up, MXFP4Weight(*self._operands(1)[:2], self.intermediate_size)

    def _check(self, x: Tensor, index: Tensor, weights: Tensor) -> None:
        require_tensor("hidden_states", x, FLOAT_DTYPES)
        require_tensor("top_k_index", index, (torch.int64, torch.int32))
        require_tensor("top_k_weights", weights, FLOAT_DTYPES)
        if x.ndim != 2 or x.shape[1] != self.hidden_size:
            raise InputError(
                f"hidden_states: expected shape [tokens, {self.hidden_size}], got {list(x.shape)}"
            )
        shape = index.shape
        if len(shape) != 2 or shape[0] != x.shape[0] or not shape[1] or weights.shape != shape:
            raise InputError(
                f"top_k_index and top_k_weights: expected one shape [{x.shape[0]}, choices], "
                f"got {list(shape)} and {list(weights.shape)}"
            )
        if not x.device == index.device == weights.device:
            raise InputError(
                f"top_k_index and top_k_weights: expected device {x.device}, like hidden_states, "
                f"got {index.device} and {weights.device}"
            )

    def _first_half(self, x: Tensor, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The rows for the second product, their ends, and each choice's row."""
        up = self._operands(0)
        if type(self.act_fn) is Swiglu and takes_kernels(x, up[2]):
            return gated_rows(x, index, *up, self.activations, *self.act_fn.epilogue)
        rows, ends, places = sort_rows(x, index, self.num_experts)
        rows = apply_linear(rows, *up, ends, self.hidden_size, self.activations)
        gated, shape = self.act_fn(rows), (rows.shape[0], self.intermediate_size)
        if require_tensor("act_fn's result", gated, FLOAT_DTYPES).shape != shape:
            raise InputError(f"act_fn: expected a result {list(shape)}, got {list(gated.shape)}")
        return gated.to(x.dtype), ends, places

    def _mix(self, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        rows, ends, places = self._first_half(x, index)
        k = self.intermediate_size
        rows = apply_linear(rows, *self._operands(1), ends, k, self.activations)
        return sum_rows(rows, places, weights, ends)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`[T, H]` to `[T, H]`, given each token's experts and their weights as `[T, choices]`.

        An index that names no expert adds nothing, whatever its weight. The result has the
        input's dtype, even under autocast, as transformers' experts do.
        """
        self._check(hidden_states, top_k_index, top_k_weights)
        x = autocast_input(hidden_states) if any_autocast() else hidden_states
        widest = max(self.hidden_size, 2 * self.intermediate_size) + 32
        most = MAX_ELEMENTS // (widest * top_k_index.shape[1])  # which bounds the temporaries
        if x.shape[0] <= most:
            return self._mix(x, top_k_index, top_k_weights).to(hidden_states.dtype)
        pieces = zip(*(t.split(most) for t in (x, top_k_index, top_k_weights)), strict=True)
        return torch.cat([self._mix(*piece) for piece in pieces]).to(hidden_states.dtype)

    def problems(self, dtype: torch.dtype) -> Iterator[Problem]:
        for codes, _, bias in map(self._operands, (0, 1)):
            yield problem_of(codes, "standard", self.activations, dtype, bias is not None)

    def precompile_others(self, dtype: torch.dtype) -> None:
        """The first of those products with its gate, and the small kernels around them."""
        sizes = self.num_experts, self.hidden_size, self.intermediate_size
        gate = self.act_fn.epilogue if isinstance(self.act_fn, Swiglu) else None
        if gate:
            precompile_problems([next(self.problems(dtype)).with_epilogue(gate)])
        precompile_routing(self._operands(0)[0].device, dtype, sizes, gate or ())

    def extra_repr(self) -> str:
        names = "num_experts", "hidden_size", "intermediate_size", "activations", "act_fn"
        return ", ".join(f"{name}={vars(self)[name]}" for name in names if name in vars(self))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *more: Any) -> None:
        """torch would cast floats to bytes without a word."""
        for name, own in self.named_parameters(prefix.rstrip("."), recurse=False):
            dtype = getattr(state_dict.get(name), "dtype", own.dtype)
            if own.dtype is torch.uint8 and dtype is not torch.uint8:
                more[-1].append(f"{name}: expected torch.uint8, got {dtype}")
                state_dict[name] = own
        super()._load_from_state_dict(state_dict, prefix, *more)
