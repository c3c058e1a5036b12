"""One launch in Triton's interpreter, mended so that it computes what a GPU would, or refuses.

As it comes, the interpreter does arithmetic on the bits of bf16, truncates where a GPU rounds,
follows any pointer, and has neither `dot_scaled` nor inline assembly. It runs the programs in turn,
so it cannot show a race between them.
"""

import functools
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter as theirs
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, ScanOps, TensorHandle

from mxfp4_mm.errors import InputError, UnsupportedError, describe_error

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_E2M1 = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_CONVERSION = re.compile(
    r"v_cvt_scalef32_pk_fp4_(bf16|f32)((?:[\s,]+\$\d+)+)(?:\s+op_sel:\[0,0,([01]),([01])\])?"
)


class NotInterpretedError(UnsupportedError):
    """The interpreter cannot run a kernel, which says nothing against that kernel."""


def _is_bf16(x: Any) -> bool:
    return x.dtype.scalar == tl.bfloat16 and x.data.dtype == np.uint16


def _widen(x: Any) -> Any:
    if not _is_bf16(x):
        return x
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _to_bf16(values: np.ndarray) -> Any:
    rounded = torch.from_numpy(np.array(values, dtype=np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _in_float32(method: Callable[..., Any]) -> Callable[..., Any]:
    """The method, with bf16 operands widened, and then its result rounded."""

    def mended(self: Any, *given: Any) -> Any:
        wide = [_widen(x) if isinstance(x, TensorHandle) else x for x in given]
        result = method(self, *wide)
        was_bf16 = any(x is not y for x, y in zip(given, wide, strict=True))
        return _to_bf16(result.data) if was_bf16 and result.data.dtype == np.float32 else result

    return mended


def _powers(exponents: np.ndarray) -> np.ndarray:
    return np.where(exponents == 255, np.nan, np.exp2(exponents.astype(np.float64) - 127))


def _scaled(x: Any, scales: Any, kind: Any, is_left: bool) -> np.ndarray:
    """An operand of `dot_scaled` in float64, with K last."""
    values = _widen(x).data if is_left else _widen(x).data.swapaxes(-1, -2)
    if kind.name == "E2M1":
        values = _E2M1[np.stack([values & 15, values >> 4], -1)].reshape(*values.shape[:-1], -1)
    elif kind.name == "E4M3":
        values = torch.from_numpy(values.copy()).view(torch.float8_e4m3fn).double().numpy()
    elif kind.name not in ("BF16", "FP16"):
        raise NotImplementedError(f"it has no dot_scaled for {kind.name}")
    if scales is None:
        return values.astype(np.float64)
    if scales.dtype.scalar != tl.uint8 or scales.data.shape[-1] * 32 != values.shape[-1]:
        raise NotImplementedError("its dot_scaled takes one E8M0 scale for 32 values")
    return values * _powers(scales.data).repeat(32, -1)


def _dot_scaled(self: Any, a: Any, a_scales: Any, a_kind: Any, *more: Any) -> Any:
    b, b_scales, b_kind, _, a_packs_k, b_packs_k, total = more
    if not (a_packs_k and b_packs_k):
        raise NotImplementedError("its dot_scaled takes operands that are packed along K")
    left, right = _scaled(a, a_scales, a_kind, True), _scaled(b, b_scales, b_kind, False)
    return TensorHandle((left @ right.swapaxes(-1, -2) + total.data).astype(np.float32), tl.float32)


def _to_fp4(bits: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    """gfx950's conversion: it divides by a power of two, rounds ties to even, and saturates."""
    size = np.abs(bits.view(np.float32)) / _powers(divisor >> 23 & 255)
    middles = (_MAGNITUDES[1:] + _MAGNITUDES[:-1]) / 2
    down, up = (np.searchsorted(middles, size, side) for side in ("left", "right"))  # type: ignore[call-overload]
    return np.where(down % 2, up, down).astype(np.uint32) | bits >> 28 & 8


def _inline_asm(self: Any, text: str, constraints: str, operands: Any, *more: Any) -> Any:
    """Assembly that only converts to FP4, on operands of 32 bits."""
    types, _, pack = more
    lines = [line.strip() for line in re.split("[\n;]", text) if line.strip()]
    steps = [(line, _CONVERSION.fullmatch(line)) for line in lines if not line.startswith("s_nop")]
    if unknown := [line for line, match in steps if not match]:
        raise NotImplementedError(f"it cannot run the assembly `{unknown[0]}`")
    if {each.scalar.primitive_bitwidth for each in (*types, *(x.dtype for x in operands))} != {32}:
        raise NotImplementedError("it runs assembly only on operands of 32 bits")
    shape, outputs = operands[0].data.shape, len(types) * pack
    inputs = [np.array(x.data).view(np.uint32).reshape(-1, pack).T for x in operands]
    registers = [np.full_like(inputs[0][0], 0xA5A5A5A5) for _ in range(outputs)]  # not zero
    registers += [register for each in inputs for register in each]
    for number, constraint in enumerate(constraints.replace(" ", "").split(",")):
        if constraint.isdigit():  # the input shares its register with that output
            registers[int(constraint)] = registers[number]
    for _, match in steps:
        assert match
        out, *given, divisor = (registers[int(n)] for n in re.findall(r"\d+", match[2]))
        low, high = given if match[1] == "f32" else (given[0] << 16, given[0] >> 16 << 16)
        shift = 8 * (int(match[3] or 0) + 2 * int(match[4] or 0))
        byte = _to_fp4(low, divisor) | _to_fp4(high, divisor) << 4
        out[:] = out & ~np.uint32(255 << shift) | byte << shift

    def result(index: int) -> Any:
        bits = np.stack(registers[index * pack : (index + 1) * pack], -1).reshape(shape)
        return self.create_bitcast(TensorHandle(bits, tl.uint32), types[index])

    return SimpleNamespace(get_result=result)


def _arithmetic() -> dict[str, Callable[..., Any]]:
    """What replaces the builder's methods."""
    old = SimpleNamespace(**vars(InterpreterBuilder))

    def cast(self: Any, x: Any, to: Any, rounding: Any = None) -> Any:
        if x.dtype.scalar.is_fp8() or to.scalar.is_fp8():
            raise NotImplementedError("it does not round FP8 as a GPU does")
        if rounding is not None and rounding.name != "RTNE":
            raise NotImplementedError("it rounds only to the nearest")
        x = _widen(x)
        return _to_bf16(x.data) if to.scalar == tl.bfloat16 else old.cast_impl(self, x, to)

    def atomic(self: Any, operation: Any, pointers: Any, value: Any, *more: Any) -> Any:
        if _is_bf16(value):
            raise NotImplementedError("it has no atomics on bf16")
        return old.create_atomic_rmw(self, operation, pointers, value, *more)

    elementwise = ("binary_op", "unary_op", "create_fma", "create_clampf")
    return {name: _in_float32(getattr(old, name)) for name in elementwise} | {
        "cast_impl": cast,
        "create_fp_to_fp": cast,
        "get_bf16": lambda self, value: _to_bf16(np.array([value])),
        "create_dot": lambda self, a, b, *more: old.create_dot(self, _widen(a), _widen(b), *more),
        "create_dot_scaled": _dot_scaled,
        "create_inline_asm": _inline_asm,
        "create_atomic_rmw": atomic,
    }


def _within(arguments: Sequence[Any], name: str) -> dict[str, Callable[..., Any]]:
    """Loads and stores that keep to the arguments' memory.

    A GPU often survives a load from beyond it, so that gives NaN, which shows only if it is used.
    """
    old = SimpleNamespace(**vars(InterpreterBuilder))
    leaves = [x for each in arguments for x in (each if isinstance(each, tuple) else [each])]
    tensors = (x if torch.is_tensor(x) else getattr(x, "base", None) for x in leaves)
    storages = [each.untyped_storage() for each in tensors if each is not None]
    spans = [(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages]

    def strays(pointers: Any, mask: Any) -> np.ndarray:
        at = pointers.data
        return mask.data.astype(bool) & ~np.any([(at >= a) & (at < b) for a, b in spans], axis=0)

    def load(self: Any, pointers: Any, mask: Any, *more: Any) -> Any:
        lost = strays(pointers, mask)
        loaded = old.create_masked_load(
            self, pointers, TensorHandle(mask.data & ~lost, tl.int1), *more
        )
        loaded.data[lost] = np.full(8, 255, np.uint8).view(loaded.data.dtype)[0]
        return loaded

    def store(self: Any, pointers: Any, value: Any, mask: Any, *more: Any) -> Any:
        if strays(pointers, mask).any():
            raise InputError(f"{name} stores outside the tensors that it is given")
        return old.create_masked_store(self, pointers, value, mask, *more)

    return {"create_masked_load": load, "create_masked_store": store}


def _reduce_slices(self: Any, inputs: Any, one_by_one: Any = ReduceOps.generic_reduce) -> Any:
    """The same steps on whole slices. Triton's take minutes, one element at a time."""
    if self.axis is None or self.keep_dims or len(inputs) > 1 or len(inputs[0].shape) < 2:
        return one_by_one(self, inputs)
    slices = np.moveaxis(inputs[0].handle.data, self.axis, 0)
    parts = (self.to_tensor(part.copy(), inputs[0].dtype) for part in slices)
    return functools.reduce(self.combine_fn, parts)


def _no_bf16(method: Callable[..., Any]) -> Callable[..., Any]:
    def checked(self: Any, inputs: Any) -> Any:
        if any(_is_bf16(each.handle) for each in inputs):
            raise NotImplementedError("it cannot reduce or scan bf16")
        return method(self, inputs)

    return checked


class _Format(str):
    """Triton 3.6 takes the formats of `dot_scaled` for constexprs, and the interpreter has none."""

    value = property(str.__str__)


def _with_formats(self: Any, *given: Any, method: Any = TritonSemantic.dot_scaled) -> Any:
    return method(self, *(_Format(x) if isinstance(x, str) else x for x in given))


@functools.cache
def _as_python(function: Callable[..., Any]) -> Callable[..., Any]:
    return theirs.InterpretedFunction(function).rewrite()


def interpret(kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
    """Run a kernel that has compiled, on tensors on the CPU. `arguments` has its constants too."""
    methods: dict[str, Any] = _arithmetic() | _within([*arguments.values()], kernel.__name__)
    constants = {each.name for each in kernel.params if each.is_constexpr}
    with ExitStack() as stack:
        for change in (
            patch.multiple(InterpreterBuilder, create=True, **methods),
            patch.object(TritonSemantic, "dot_scaled", _with_formats),
            patch.object(ReduceOps, "generic_reduce", _reduce_slices),
            *(patch.object(x, "apply_impl", _no_bf16(x.apply_impl)) for x in (ReduceOps, ScanOps)),
            patch.object(
                triton.JITFunction, "__call__", lambda f, *a, **k: _as_python(f.fn)(*a, **k)
            ),
            np.errstate(all="ignore"),
        ):
            stack.enter_context(change)
        try:
            # Triton patches the modules of its language that a function's globals name.
            scope = theirs._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
            stack.callback(scope.restore)
            # Its own calls `int` on an array of one element, which numpy 2.4 refuses.
            scope.set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())
            given = {n: x if n in constants else _as_operand(x) for n, x in arguments.items()}
            theirs.interpreter_builder.set_grid_dim(*grid)
            for place in np.ndindex(grid):
                theirs.interpreter_builder.set_grid_idx(*place)
                _as_python(kernel.fn)(**given)
        except InputError:
            raise
        except Exception as error:  # the kernel has compiled, so the fault is the interpreter's
            cause = error if isinstance(error, NotImplementedError) else describe_error(error)
            message = f"Triton's interpreter cannot run {kernel.__name__}: {cause}"
            raise NotInterpretedError(message) from error


def _as_operand(value: Any) -> Any:
    """The interpreter would leave a float as Python's, with its 64 bits."""
    if isinstance(value, float):
        return tl.tensor(TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    if isinstance(value, bool):
        return tl.tensor(TensorHandle(np.array([value]), tl.int1), tl.int1)
    return theirs._implicit_cvt(value)
