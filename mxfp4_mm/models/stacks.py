"""Recognising stacked experts, as transformers' `use_experts_implementation` describes them.

A class is trusted only after its own forward has been tried, on small weights, against the formula
that `MXFP4Experts` computes.
"""

import copy
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from mxfp4_mm.experts import MXFP4Experts, projection_names
from mxfp4_mm.format import BLOCK
from mxfp4_mm.layer import has_hooks
from mxfp4_mm.models.readers import weight_reader
from mxfp4_mm.routing import Swiglu
from mxfp4_mm.weight import FLOAT_DTYPES, MXFP4Weight

Tensor = torch.Tensor
# What a forward raises if it takes other arguments or other shapes.
_MISFITS = AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError


def has_stacked_experts(name: str, module: nn.Module) -> bool:
    """Whether it holds experts as stacks of floats, in any layout."""
    is_named = "expert" in f"{name} {type(module).__name__}".lower()
    stacks = (each.ndim == 3 for each in module.parameters(recurse=False))
    return is_named and not isinstance(module, MXFP4Experts) and any(stacks)


def stack_names(module: nn.Module) -> tuple[str, str]:
    return projection_names(hasattr(module, "gate_up_proj"))


def float_stacks(module: nn.Module) -> list[Tensor]:
    """The two stacks, as views `[E, N, K]`."""
    stacks = [getattr(module, name) for name in stack_names(module)]
    return [stack.mT if getattr(module, "is_transposed", False) else stack for stack in stacks]


def _biases(module: nn.Module) -> list[Any]:
    return [getattr(module, f"{name}_bias", None) for name in stack_names(module)]


def _with_parameters(module: nn.Module, parameters: dict[str, Any]) -> Any:
    """A shallow copy that has these parameters alone, and none of accelerate's hooks."""
    shell = copy.copy(module)
    shell._parameters = parameters
    for name in ("forward", "_old_forward", "_hf_hook"):
        vars(shell).pop(name, None)
    return shell


class OwnGate:
    """A gate that no `Swiglu` matches, which the experts' own class goes on computing."""

    def __init__(self, module: nn.Module) -> None:
        self.experts = _with_parameters(module, {})

    def __call__(self, rows: Tensor) -> Tensor:
        return self.experts._apply_gate(rows)

    def __repr__(self) -> str:
        return f"{type(self.experts).__name__}._apply_gate"


def _agree(result: Any, expected: Tensor) -> bool:
    if not isinstance(result, Tensor) or result.shape != expected.shape:
        return False
    return bool(((result - expected).norm(dim=1) <= 1e-4 * expected.norm(dim=1)).all())


def _noise(*shape: int) -> Tensor:
    """In eighths, so that the first product is exact in whatever order it is summed."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-16, 17, shape, generator=generator, device="cpu").float() / 8


def _probe(rows: int, columns: int) -> Tensor:
    """Rows of every size, from those that no clamp touches to those that every clamp does."""
    return _noise(rows, columns) * (8 ** (torch.arange(rows, device="cpu")[:, None] % 6)) / 8


def _swiglus(module: nn.Module) -> Iterator[Swiglu]:
    def named(name: str, usual: float | None) -> list[Any]:
        values = (getattr(module, prefix + name, None) for prefix in ("", "swiglu_"))
        return [usual, *(v for v in values if isinstance(v, int | float) and 0 < v < torch.inf)]

    choices = named("alpha", 1.0), named("limit", None), (0.0, 1.0), (False, True)
    return itertools.starmap(Swiglu, itertools.product(*choices))


def act_fn_of(module: Any) -> Callable[[Tensor], Tensor]:
    """What comes between the two products: a `Swiglu` wherever one gives the same values."""
    if not hasattr(module, "gate_up_proj"):
        return module.act_fn
    if not hasattr(module, "_apply_gate"):
        return Swiglu()  # a guess, which the trial of its forward settles
    own = module._apply_gate(_probe(24, 64))
    return next((g for g in _swiglus(module) if _agree(own, g(_probe(24, 64)))), OwnGate(module))


def _acts_plainly(module: nn.Module) -> bool:
    experts, has_gate = len(float_stacks(module)[0]), hasattr(module, "gate_up_proj")
    sizes = [(experts, 8 * (1 + has_gate), 24), (experts, 24, 8)]
    stacks, biases = [_noise(*size) for size in sizes], []
    parameters: dict[str, Any] = {}
    for name, stack, bias in zip(stack_names(module), stacks, _biases(module), strict=True):
        biases.append(_noise(*stack.shape[:2]) * (bias is not None))
        parameters[name] = stack.mT if getattr(module, "is_transposed", False) else stack
        parameters[f"{name}_bias"] = None if bias is None else biases[-1]
    trial = _with_parameters(module, parameters)
    if hasattr(getattr(module, "config", None), "_experts_implementation"):
        trial.config = copy.deepcopy(module.config)
        trial.config._experts_implementation = "eager"
    tokens = max(experts, 12)
    x, weights = _probe(tokens, 24), _noise(tokens, 2)
    index = (torch.arange(tokens)[:, None] + torch.tensor([1, 0])) % experts

    def product(rows: Tensor, which: int) -> Tensor:
        chosen = index.flatten()
        return (stacks[which][chosen] @ rows[..., None])[..., 0] + biases[which][chosen]

    try:
        rows = product(act_fn_of(module)(product(x.repeat_interleave(2, 0), 0)), 1)
        parts = rows.view(tokens, 2, -1) * weights[..., None]
        if not _agree(trial.forward(x.clone(), index.clone(), weights.clone()), parts.sum(1)):
            return False
    except _MISFITS:
        return False
    index[:, 1] = experts  # which must add nothing, if the class takes it at all
    try:
        return _agree(trial.forward(x, index, weights), parts[:, 0])
    except _MISFITS:
        return True


def layout_fault(module: nn.Module) -> str | None:
    """Why its tensors are not the two stacks of floats, and their biases, that we know."""
    names, kind = stack_names(module), type(module).__name__
    tensors = dict(itertools.chain(module.named_parameters(), module.named_buffers()))
    if not {*names} <= tensors.keys() <= {*names, *(f"{name}_bias" for name in names)}:
        return f"{kind} holds other tensors than {' and '.join(names)} with their biases"
    if any(type(t) is not nn.Parameter or t.dtype not in FLOAT_DTYPES for t in tensors.values()):
        return "its weights are quantized already, or are no plain tensors"
    up, down = float_stacks(module)
    if down.ndim != 3 or 0 in down.shape:
        return f"{kind} has stacks of other shapes"
    experts, hidden, intermediate = down.shape
    rows = intermediate * (1 + hasattr(module, "gate_up_proj"))
    pairs = zip(_biases(module), (up, down), strict=True)
    if up.shape != (experts, rows, hidden) or any(
        bias is not None and bias.shape != stack.shape[:2] for bias, stack in pairs
    ):
        return f"{kind} has stacks of other shapes"
    return None


def stack_fault(model: nn.Module, name: str) -> str | None:
    """Why `MXFP4Experts` may not compute what this module does, or could not be saved."""
    module = model.get_submodule(name)
    if fault := layout_fault(module):
        return fault
    if any(size % BLOCK for size in float_stacks(module)[1].shape[1:]):
        return f"its widths are not multiples of {BLOCK}, so no checkpoint format could hold it"
    if has_hooks(module) or ("forward" in vars(module) and not hasattr(module, "_hf_hook")):
        return "it has hooks or a patched forward, which a new layer would lack"
    for attribute in dict(module.named_parameters()):
        if reader := weight_reader(model, name, attribute):
            return f"{reader} reads its {attribute}"
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        takes_three = len(inspect.signature(type(module).forward).parameters) == 4
        if not (takes_three and _acts_plainly(module)):
            return f"the forward of {type(module).__name__} is not a plain mixture of its experts"
    return None


def quantized_experts(module: nn.Module, activations: str) -> MXFP4Experts:
    """The layer for a module that has no `stack_fault`."""
    up, down = map(MXFP4Weight.from_float, float_stacks(module))
    act_fn = act_fn_of(module)
    return MXFP4Experts(up, down, *_biases(module), act_fn=act_fn, activations=activations)
