"""A linear layer with MXFP4 weights."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch
from torch import nn

from mxfp4_mm.errors import InputError
from mxfp4_mm.format import BLOCK, FP4_DTYPES, SCALE_DTYPES, byte_view, require_tensor
from mxfp4_mm.layouts import ceil_div, unshuffle_padded
from mxfp4_mm.ops import gated  # noqa: F401  (whose operator `precompile` serves)
from mxfp4_mm.ops.linear import apply_linear
from mxfp4_mm.problem import Problem, require_activations
from mxfp4_mm.routing import Swiglu
from mxfp4_mm.runtime.dispatch import precompile_problems
from mxfp4_mm.runtime.operands import problem_of
from mxfp4_mm.shapes import MAX_ELEMENTS
from mxfp4_mm.support.internals import any_autocast
from mxfp4_mm.weight import FLOAT_DTYPES, MXFP4Weight


def _frozen(tensor: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def _acts_as_plain(linear: nn.Linear) -> bool:
    """Whether a call gives the plain product, for small inputs and for large ones."""
    waves = torch.arange(6.0 * linear.in_features).sin().view(2, 3, -1)
    x = (waves * torch.tensor([0.01, 1, 300])[:, None]).to(linear.weight)
    try:
        with torch.no_grad():
            y = linear(x)
    except (TypeError, ValueError, RuntimeError):  # it takes other arguments, or other shapes
        return False
    plain = nn.functional.linear(x, linear.weight, linear.bias).detach().float()
    if not isinstance(y, torch.Tensor) or y.shape != plain.shape:
        return False
    return bool(((y - plain).norm(dim=-1) <= 0.02 * plain.norm(dim=-1)).all())


def linear_fault(linear: nn.Module, base: type[nn.Module] = nn.Linear) -> str | None:
    """Why `linear` may not be the plain product with its `weight` that `base` computes."""
    weight = getattr(linear, "weight", None)
    if not isinstance(weight, torch.Tensor) or weight.dtype not in FLOAT_DTYPES:
        got = getattr(weight, "dtype", type(weight).__name__)
        return f"its weight is {got}, so it is quantized already and its scales would be lost"
    if type(weight) not in (nn.Parameter, torch.Tensor) or weight.layout is not torch.strided:
        return f"its weight is a {type(weight).__name__} or is sparse, and may not be what it seems"
    has_own_forward = type(linear).forward is not base.forward
    if has_own_forward and linear.state_dict().keys() - {"weight", "bias"}:
        return (
            f"{type(linear).__name__} has a forward of its own, and more than a weight and a bias"
        )
    is_patched = "forward" in vars(linear) and not hasattr(
        linear, "_hf_hook"
    )  # which only moves data
    if has_own_forward or is_patched or has_hooks(linear):
        can_try = isinstance(linear, nn.Linear) and not weight.is_meta
        if not (can_try and _acts_as_plain(cast(nn.Linear, linear))):
            return f"the forward or the hooks of this {type(linear).__name__} change its result"
    return None


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


class MXFP4Linear(nn.Module):
    """`y = x @ W.T + bias`, with W in MXFP4 and x rounded to the format that `activations` names.

    Its parameters are what the kernels read and what its state_dict holds: uint8 `weight
    [N, 16 B]` and `weight_scale [N, B]`, with B = ceil(K / 32). They are frozen, but the input
    gets its gradient. After `to_layout("shuffled")`, the state_dict holds copies in this layout.
    """

    weight: nn.Parameter
    weight_scale: nn.Parameter
    bias: nn.Parameter | None
    shuffled_rows: int | None = None  # as in an MXFP4Weight
    replaces_conv1d = False  # in which case transformers saves the transpose

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.bfloat16,
        *,
        activations: str = "mxfp4",
    ) -> None:
        """A layer of zeros, to load a state_dict into. `dtype` is the bias's."""
        super().__init__()
        _watch_for_fused_encoders()
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if not isinstance(size, int) or size < 1:
                raise InputError(f"{name}: expected a positive integer, got {size!r}")
        if (size := in_features * out_features) > MAX_ELEMENTS:
            raise InputError(f"expected a weight of fewer than 2^31 elements, got {size:,}")
        self.in_features, self.out_features = in_features, out_features
        self.activations = require_activations(activations)
        blocks = ceil_div(in_features, BLOCK)
        for name, width in (("weight", blocks * BLOCK // 2), ("weight_scale", blocks)):
            zeros = torch.zeros((out_features, width), dtype=torch.uint8, device=device)
            self.register_parameter(name, _frozen(zeros))
        offsets = _frozen(torch.zeros(out_features, dtype=dtype, device=device)) if bias else None
        self.register_parameter("bias", offsets)

    @classmethod
    def from_weight(
        cls, weight: MXFP4Weight, bias: torch.Tensor | None = None, *, activations: str = "mxfp4"
    ) -> "MXFP4Linear":
        """A layer that shares the memory of `weight`, and has a copy of `bias`."""
        if not isinstance(weight, MXFP4Weight) or len(weight.shape) != 2:
            raise InputError(f"blocks: expected one matrix in an MXFP4Weight, got {weight!r:.80}")
        n, k = weight.shape
        if bias is not None and require_tensor("bias", bias, FLOAT_DTYPES).shape != (n,):
            raise InputError(f"bias: expected shape {[n]}, got {list(bias.shape)}")
        layer = cls(k, n, bias=False, device="meta", activations=activations)
        layer._hold(weight)
        layer.bias = None if bias is None else _frozen(bias.detach().to(weight.device, copy=True))
        return layer

    @classmethod
    def from_linear(cls, linear: nn.Linear, *, activations: str = "mxfp4") -> "MXFP4Linear":
        """Quantize a layer's weight, after converting it to bf16."""
        if not isinstance(linear, nn.Linear):
            raise InputError(f"linear: expected a torch.nn.Linear, got {type(linear).__name__}")
        if fault := linear_fault(linear):
            raise InputError(f"linear: expected a plain torch.nn.Linear, but {fault}")
        weight = MXFP4Weight.from_float(linear.weight)
        return cls.from_weight(weight, linear.bias, activations=activations)

    @classmethod
    def from_packed(
        cls,
        blocks: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        in_features: int | None = None,
        activations: str = "mxfp4",
    ) -> "MXFP4Linear":
        """Copy a checkpoint's unshuffled weight as it is. See `MXFP4Weight.from_packed`."""
        given = MXFP4Weight.from_packed(blocks, scales, in_features=in_features)
        weight = MXFP4Weight(given.codes.clone(), given.scales.clone(), given.in_features)
        return cls.from_weight(weight, bias, activations=activations)

    def _hold(self, weight: MXFP4Weight) -> None:
        self.weight, self.weight_scale = _frozen(weight.codes), _frozen(weight.scales)
        self.shuffled_rows = weight.shuffled_rows

    @property
    def mxfp4_weight(self) -> MXFP4Weight:
        """The layer's own tensors, as `linear` takes them."""
        return MXFP4Weight(self.weight, self.weight_scale, self.in_features, self.shuffled_rows)

    def to_layout(self, layout: str) -> "MXFP4Linear":
        """Pack the layer's weight as `MXFP4Weight.to_layout` does, in place."""
        if (weight := self.mxfp4_weight).layout != layout:
            self._hold(weight.to_layout(layout))
        return self

    @property
    def b_shuffle(self) -> torch.Tensor:
        """The codes, padded and shuffled as `gemm` takes them."""
        return self.mxfp4_weight.to_layout("shuffled").codes

    @property
    def b_scale_sh(self) -> torch.Tensor:
        """The same for the scales."""
        return self.mxfp4_weight.to_layout("shuffled").scales

    def forward(self, input: Any = None, *, x: Any = None) -> torch.Tensor:
        """`[..., in_features]` to `[..., out_features]`, in the input's dtype or autocast's."""
        x = input if x is None else x
        if any_autocast():
            x = autocast_input(x)
        try:  # Module.__getattr__ would take a microsecond for these three
            own: Any = self._parameters
            weight, scales, bias = own["weight"], own["weight_scale"], own["bias"]
        except KeyError:  # DataParallel's replicas, for one, hold them elsewhere
            weight, scales, bias = self.weight, self.weight_scale, self.bias
        k, rows = self.in_features, self.shuffled_rows
        return apply_linear(x, weight, scales, bias, None, k, self.activations, rows)

    def problems(self, dtype: torch.dtype) -> Iterator[Problem]:
        layout, has_bias = self.mxfp4_weight.layout, self.bias is not None
        yield problem_of(self.weight, layout, self.activations, dtype, has_bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, activations={self.activations}"

    @contextlib.contextmanager
    def _as_standard(self) -> Iterator[None]:
        """Hold a standard copy of a shuffled weight meanwhile, since that is what is saved."""
        own = self.weight, self.weight_scale, self.shuffled_rows
        if self.shuffled_rows is not None:
            self.to_layout("standard")
        try:
            yield
        finally:
            if own[2] is not None:
                self.weight, self.weight_scale, self.shuffled_rows = own

    def _save_to_state_dict(self, *arguments: Any) -> None:
        with self._as_standard():
            super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *more: Any) -> None:
        """torch would cast a float weight to bytes without a word."""
        with self._as_standard():
            for name, dtypes in (("weight", FP4_DTYPES), ("weight_scale", SCALE_DTYPES)):
                value, own = state_dict.get(prefix + name), getattr(self, name)
                if isinstance(value, torch.Tensor) and value.dtype in dtypes:
                    state_dict[prefix + name] = byte_view(value)
                elif isinstance(value, torch.Tensor):
                    got = f"{value.dtype} {list(value.shape)}"
                    more[-1].append(
                        f"{prefix}{name}: expected torch.uint8 {list(own.shape)}, got {got}"
                    )
                    state_dict[prefix + name] = own
            super()._load_from_state_dict(state_dict, prefix, *more)
            loaded = self.weight, self.weight_scale
        if self.shuffled_rows is not None:
            shuffled = MXFP4Weight(*loaded, self.in_features).to_layout("shuffled")
            if shuffled.device != self.weight.device:  # it was assigned
                return self._hold(shuffled)
            self.weight.copy_(shuffled.codes), self.weight_scale.copy_(shuffled.scales)

    def __getstate__(self) -> dict[str, Any]:
        layout = "standard" if self.shuffled_rows is None else "shuffled"
        with self._as_standard():
            return super().__getstate__() | {"_parameters": {**self._parameters}, "layout": layout}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _watch_for_fused_encoders()
        if "b_shuffle" in self._buffers:  # as 0.1.0 pickled it
            old: Any = self._buffers
            shuffled, bias = (old.pop("b_shuffle"), old.pop("b_scale_sh")), old.pop("bias")
            sizes = self.out_features, self.in_features
            self._hold(MXFP4Weight(*unshuffle_padded(*shuffled, *sizes), self.in_features))
            self.register_parameter("bias", None if bias is None else _frozen(bias))
            self.activations = "mxfp4"
        if vars(self).pop("layout", None) == "shuffled":
            self.to_layout("shuffled")


def autocast_input(x: torch.Tensor) -> torch.Tensor:
    """`x` as `nn.Linear` would take it under autocast, which leaves float64 alone."""
    kind = require_tensor("x", x, FLOAT_DTYPES).device.type
    is_cast = kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype is not torch.float64
    return x.to(torch.get_autocast_dtype(kind)) if is_cast else x


def _with_gate(problem: Problem, gate: Swiglu) -> Problem:
    """It also runs the gate's own kernel, for the sizes at which a product cannot take it in."""
    operation = problem.operation
    if not isinstance(gate, Swiglu):
        raise InputError(f"gate: expected a Swiglu or None, got {gate!r:.80}")
    if operation.grouped or operation.layout != "standard" or problem.shape.n % 2:
        raise InputError("gate: expected a matrix [2 I, K] in the standard layout")
    dtype, device = getattr(torch, operation.dtype), problem.target.device
    gate(torch.zeros(1, problem.shape.n, dtype=dtype, device=device))
    return problem.with_epilogue(gate.epilogue)


def precompile(
    what: nn.Module | MXFP4Weight | Iterable[nn.Module | MXFP4Weight],
    *,
    dtype: torch.dtype = torch.bfloat16,
    activations: str = "bf16",
    bias: bool = False,
    gate: Swiglu | None = None,
) -> None:
    """Compile, in parallel, every kernel that these weights or a model's layers need at any M.

    `dtype` is that of the inputs. A layer knows its own `activations` and `bias`. With a `gate`,
    a matrix is also made ready for the operator `gated_linear`.
    """
    problems: list[Problem] = []
    for each in [what] if isinstance(what, nn.Module | MXFP4Weight) else what:
        if isinstance(each, MXFP4Weight):
            problems += [own := problem_of(each.codes, each.layout, activations, dtype, bias)]
            if gate is not None:
                problems += [_with_gate(own, gate)]
        elif isinstance(each, nn.Module):
            layers: Any = each.modules()
            for layer in layers:
                if isinstance(layer, MXFP4Linear) or hasattr(layer, "precompile_others"):
                    problems += layer.problems(dtype)
                if hasattr(layer, "precompile_others"):
                    layer.precompile_others(dtype)
        else:
            raise InputError(f"expected a model or an MXFP4Weight, got {type(each).__name__}")
    precompile_problems(problems)


def _do_nothing(module: nn.Module, inputs: Any) -> None:
    pass


@functools.cache
def _watch_for_fused_encoders() -> None:
    """torch's encoder layer passes `.weight` to a kernel of its own, unless a child has a hook.

    A hook would slow every call of any other layer, so once there is a layer of ours, this waits
    for one to be put in an encoder.
    """

    def keep_out(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(child, MXFP4Linear) and isinstance(parent, nn.TransformerEncoderLayer):
            child.register_forward_pre_hook(_do_nothing)

    nn.modules.module.register_module_module_registration_hook(keep_out)
