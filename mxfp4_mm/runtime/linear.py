"""From the operands of `linear` or `grouped_linear` to a kernel, and the call.

A kernel is bound once for each kind of operands, and serves every M. So the checks run once too,
and a call costs the same however many values of M came before it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.functional import pad

from mxfp4_mm.backends.kernels import fused_backend, kernels_for, linear_kernel_for
from mxfp4_mm.errors import InputError, UnsupportedError
from mxfp4_mm.format import require_tensor
from mxfp4_mm.internals import current_gpu
from mxfp4_mm.layouts import K_MULTIPLE, N_MULTIPLE, round_up, shuffle_padded
from mxfp4_mm.problem import ACTIVATIONS, Linear, LinearProblem, Operation, Problem, Settings
from mxfp4_mm.runtime.dispatch import run_gemm
from mxfp4_mm.runtime.operands import kernel_ready
from mxfp4_mm.runtime.repeats import remember_linear
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.shapes import MAX_ELEMENTS, Shape
from mxfp4_mm.strategies.auto import auto_choice
from mxfp4_mm.strategies.registry import routes_named
from mxfp4_mm.strategies.routes import route_for
from mxfp4_mm.target import target_of
from mxfp4_mm.weight import FLOAT_DTYPES, check_weight

Tensor = torch.Tensor
MAX_GROUPS = 4096  # Every block of a kernel may read all of their ends.
_MOST_BOUND = 4096
_BOUND: dict[tuple[Any, ...], Callable[..., Tensor]] = {}


def require_activations(activations: object) -> str:
    if activations not in ACTIVATIONS:
        raise InputError(
            f"activations: expected one of {', '.join(ACTIVATIONS)}, got {activations!r}"
        )
    return str(activations)


def check_linear(
    x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, ends: Tensor | None, k: int
) -> None:
    """Raise unless these fit together. `ends` is given exactly when the weight is a stack."""
    require_tensor("x", x, FLOAT_DTYPES)
    check_weight(codes, scales, k)
    if (codes.ndim == 3) != (ends is not None):
        expected = (
            "one matrix; grouped_linear takes a stack" if ends is None else "a stack [E, N, K]"
        )
        raise InputError(f"weight: expected {expected}, got shape {[*codes.shape[:-1], k]}")
    if x.ndim == 0 or x.shape[-1] != k or (ends is not None and x.ndim != 2):
        rows = "..." if ends is None else "M"
        raise InputError(f"x: expected shape [{rows}, {k}], got {list(x.shape)}")
    for name, tensor, dtypes, shape in (
        ("weight", codes, (torch.uint8,), codes.shape),
        ("bias", bias, FLOAT_DTYPES, codes.shape[:-1]),
        ("ends", ends, (torch.int32,), codes.shape[:1]),
    ):
        if tensor is not None and require_tensor(name, tensor, dtypes).shape != shape:
            raise InputError(f"{name}: expected shape {list(shape)}, got {list(tensor.shape)}")
        if tensor is not None and tensor.device != x.device:
            raise InputError(f"{name}: expected device {x.device}, like x, got {tensor.device}")


def linear_problem(
    codes: Tensor, activations: str, dtype: torch.dtype, has_bias: bool, settings: Settings
) -> LinearProblem:
    """Kernels take 16-bit floats, so wider ones count as bf16."""
    *stack, n, half = codes.shape
    if 2 * n * half > MAX_ELEMENTS:
        raise InputError(
            f"weight: expected fewer than 2^31 elements a matrix, got {2 * n * half:,}"
        )
    if stack and stack[0] > MAX_GROUPS:
        raise InputError(f"weight: expected at most {MAX_GROUPS:,} experts, got {stack[0]:,}")
    has_bias = has_bias and dtype.itemsize == 2  # a wide one is added after, in its own precision
    operation = Operation(require_activations(activations), has_bias, max([1, *stack]), "standard")
    dtype = dtype if dtype is torch.float16 else torch.bfloat16
    target = target_of(codes.device)
    return LinearProblem(n, 2 * half, dtype, bool(stack), target, settings, operation)


def _bind_kernel(problem: LinearProblem) -> Linear:
    kernel = linear_kernel_for(problem)
    if kernel is None:
        backend = problem.settings.backend
        raise UnsupportedError(
            f"the {backend} backend has only the task's call; unset MXFP4_BACKEND"
        )
    if reason := kernel.refusal(problem):
        raise UnsupportedError(f"cannot multiply on {problem.target.device}: {reason}")
    return kernel.bind(problem)


def _by_strategy(problem: LinearProblem) -> Linear:
    """MXFP4 activations go where MXFP4_STRATEGY says. Only `fused` reads the standard layout."""
    target, settings = problem.target, problem.settings
    n, k = round_up(problem.n, N_MULTIPLE), round_up(problem.k, K_MULTIPLE)
    routes, first = routes_named(settings.strategy), Problem(Shape(1, n, k), target, settings)
    has_fused = target.capabilities.vendor and kernels_for(first) and fused_backend(first)
    direct = _bind_kernel(problem) if has_fused else None
    names = {route.strategy for route in routes}
    is_steady = not (target.capabilities.scaled_matrix or settings.winners)
    if direct and (names == {"fused"} or (names <= {"fused", "auto"} and is_steady)):
        return direct

    def run(x: Tensor, codes: Tensor, scales: Tensor, bias: Any, out: Any, ends: None) -> Tensor:
        shape = Shape(x.numel() // problem.k, n, k)
        name = route_for(routes, shape).strategy
        if name == "auto":
            name = auto_choice(Problem(shape, target, settings)).name
        if direct and name == "fused":
            return direct(x, codes, scales, bias, out, ends)
        a, weight = pad(x.bfloat16(), (0, k - problem.k)), shuffle_padded(codes, scales)
        y = run_gemm(a, *weight, settings.strategy, settings)[..., : problem.n].to(x.dtype)
        y = y.contiguous() if bias is None else y + bias
        return y if out is None else out.copy_(y)

    return run


def _bind(x: Tensor, codes: Tensor, bias: Tensor | None, k: int, activations: str) -> Any:
    """The call for operands like these, with whatever conversions they need around the kernel."""
    dtype, is_wide = x.dtype, x.dtype.itemsize > 2
    problem = linear_problem(codes, activations, dtype, bias is not None, current_settings())
    by_strategy = activations == "mxfp4" and not problem.is_stack
    run = _by_strategy(problem) if by_strategy else _bind_kernel(problem)
    if not is_wide and k == problem.k and (bias is None or bias.dtype == dtype):
        return run

    def converting(x: Tensor, codes: Tensor, scales: Tensor, bias: Any, out: Any, ends: Any) -> Any:
        x = x.to(problem.dtype)
        x = pad(x, (0, problem.k - k)) if k < problem.k else x
        if not is_wide:
            return run(x, codes, scales, None if bias is None else bias.to(dtype), out, ends)
        y = run(x, codes, scales, None, None, ends).to(dtype)
        if bias is not None and ends is not None:
            bias = pad(bias, (0, 0, 0, 1))[group_of_rows(ends, len(x))]
        y = y if bias is None else y.add_(bias)
        return y if out is None else out.copy_(y)

    return converting


def group_of_rows(ends: Tensor, rows: int) -> Tensor:
    """Each row's expert, or E for the rows past the last end."""
    places = torch.arange(rows, dtype=ends.dtype, device=ends.device)
    return torch.searchsorted(ends.cummax(0).values, places, right=True)


def run_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    ends: Tensor | None,
    k: int,
    activations: str,
    out: Tensor | None = None,
    is_repeatable: bool = False,
) -> Tensor:
    """`out` is contiguous and aligned, and overlaps no input.

    `is_repeatable` lets later calls like this one take the short way of `repeats.py`.
    """
    device, shape, weight_shape = x.device, x.shape, codes.shape
    key = (
        *(current_settings(), activations, k, x.dtype, x.layout, device),
        *(weight_shape, codes.dtype, codes.device, scales.shape, scales.dtype, scales.device),
        None if bias is None else (bias.shape, bias.dtype, bias.device),
        None if ends is None else (ends.shape, ends.dtype, ends.device, len(shape)),
    )
    run = _BOUND.get(key)
    if run is None or not shape or shape[-1] != k:
        check_linear(x, codes, scales, bias, ends, k)
    if (index := device.index) is not None and x.is_cuda and index != current_gpu():
        with torch.cuda.device(device):
            return run_linear(x, codes, scales, bias, ends, k, activations, out)
    if run is None:
        if len(_BOUND) >= _MOST_BOUND:
            _BOUND.clear()
        run = _BOUND[key] = _bind(x, codes, bias, k, activations)

    n, size = weight_shape[-2], x.numel()
    if size == 0:
        return x.new_empty((*shape[:-1], n)) if out is None else out
    # A strategy may pad N and K.
    most_rows = max(MAX_ELEMENTS // max(k + K_MULTIPLE, n + N_MULTIPLE), 1)
    most_elements = most_rows * k
    if size > most_elements:  # the kernels index with 32 bits
        out = x.new_empty((*shape[:-1], n)) if out is None else out
        step = most_rows // 8 * 8 or most_rows  # which keeps each piece of `out` aligned
        pieces = zip(x.reshape(-1, k).split(step), out.view(-1, n).split(step), strict=True)
        for number, (rows, into) in enumerate(pieces):
            own = None if ends is None else (ends.long() - number * step).clamp(min=0).int()
            run_linear(rows, codes, scales, bias, own, k, activations, into)
        return out
    if is_repeatable:
        remember_linear(run, most_elements, x, codes, scales, bias, ends, k, activations)
    x = kernel_ready(x)
    if not (codes.is_contiguous() and scales.is_contiguous()):
        codes, scales = kernel_ready(codes), kernel_ready(scales)
    bias = None if bias is None else kernel_ready(bias)
    return run(x, codes, scales, bias, out, None if ends is None else kernel_ready(ends))


def precompile_problems(problems: Iterable[LinearProblem]) -> None:
    groups: dict[Any, list[LinearProblem]] = {}
    for problem in dict.fromkeys(problems):
        if (kernel := linear_kernel_for(problem)) and kernel.precompile:
            _bind_kernel(problem)  # which says why, if it cannot run
            groups.setdefault((kernel.precompile, problem.target.device), []).append(problem)
    for (precompile, device), group in groups.items():
        with torch.cuda.device(device):
            precompile(group)
