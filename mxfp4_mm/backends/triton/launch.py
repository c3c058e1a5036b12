"""Launching our Triton kernels, or only compiling what a call would launch."""

import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import triton

from mxfp4_mm.backends.checks import Binary, require_right
from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.target import Target

# Triton parses each kernel's source. Before 3.11.8, two threads that parse at once can raise a
# SystemError (CPython's issue 106905).
_THREADS = 1 if sys.version_info < (3, 11, 8) else None


class Launch(NamedTuple):
    compiled: Any  # Triton's compiled kernel
    programs: int
    arguments: dict[str, Any]  # by name, without the constants


_RECORDED: ContextVar[list[Launch] | None] = ContextVar("recorded", default=None)
# The older NVIDIA GPU whose code the launches run, if there is one: 80 for sm_80.
_OLDER_ARCH: ContextVar[int | None] = ContextVar("older_arch", default=None)


def require_recent_triton() -> None:
    """Triton 3.5, which torch 2.9 brings, cannot compile the fused kernel."""
    if [int(part) for part in triton.__version__.split(".")[:2]] < [3, 6]:
        raise UnsupportedError(
            f"the kernels need Triton 3.6 or later, got {triton.__version__}; torch 2.10 brings it"
        )


@cache
def _ptx_file(kernel: Any, arch: int, options: tuple[tuple[str, Any], ...]) -> str:
    """Triton's `arch` option alone still lets LLVM choose among the real GPU's instructions."""
    older = triton.compile(kernel.src, replace(kernel.metadata.target, arch=arch), dict(options))
    return older.metadata_group[f"{older.name}.ptx"]


def launch(kernel: Any, programs: int, *arguments: Any, **named: Any) -> None:
    """`named` has further arguments, and options for the compiler."""
    recorded = _RECORDED.get()
    # Fusion changes no result unless a kernel says so, but Triton 3.9 warns unless it is told.
    named.setdefault("enable_fp_fusion", True)
    if arch := _OLDER_ARCH.get():
        named["arch"] = f"sm{arch}"
        own = kernel.run(*arguments, grid=(programs,), warmup=True, **named)
        options = tuple(each for each in named.items() if each[0] not in kernel.arg_names)
        named["ir_override"] = _ptx_file(own, arch, options)
    try:
        compiled = kernel.run(*arguments, grid=(programs,), warmup=recorded is not None, **named)
    except triton.OutOfResources as error:
        raise UnsupportedError(f"these tiles are too large for the GPU: {error}") from error
    if recorded is not None and compiled is not None:  # the interpreter compiles nothing
        given = dict(zip(kernel.arg_names, arguments, strict=False)) | named
        names = [each.name for each in kernel.params if not each.is_constexpr]
        values = {name: given[name] for name in names if given[name] is not None}
        recorded.append(Launch(compiled, programs, values))


def launches_of(run: Callable[..., Any], *operands: Any) -> list[Launch]:
    """Compile what `run` would launch for these operands, which may be on the meta device."""
    recorded: list[Launch] = []
    token = _RECORDED.set(recorded)
    try:
        run(*operands)
    finally:
        _RECORDED.reset(token)
    return recorded


def compile_all(compile_one: Callable[..., object], jobs: Iterable[Sequence[Any]]) -> None:
    """Call `compile_one` with the arguments of each job, in threads, which the compiler allows."""
    with ThreadPoolExecutor(_THREADS) as pool:
        for done in [pool.submit(compile_one, *job) for job in jobs]:
            done.result()


def _as_on(target: Target, run: Callable[..., Any], *operands: Any) -> Any:
    """`run`, with the PTX that `target` would get, assembled for the real GPU."""
    token = _OLDER_ARCH.set(int(target.arch.removeprefix("sm_")))
    try:
        return run(*operands)
    finally:
        _OLDER_ARCH.reset(token)


def _require_room(kernel: Any, target: Target) -> None:
    """Triton knows only the shared memory of the real GPU."""
    needed, most = kernel.metadata.shared, target.capabilities.shared_bytes
    if target.is_stand_in and needed > most:
        raise UnsupportedError(
            f"these tiles are too large for {target.arch}: {kernel.name} needs {needed} bytes of "
            f"shared memory, and it has {most}"
        )


def checked(run: Callable[..., Any], target: Target, trial: Callable[..., bool]) -> Any:
    """`run`, whose first call asks `trial(run)` whether its kernels are right, if they are new.

    Given meta tensors, it does only that. Where the GPU stands in for an older one, this also holds
    the kernels to that one's PTX and shared memory.
    """
    has_passed = False
    if target.is_stand_in:
        run = partial(_as_on, target, run)

    def checked_run(*operands: Any) -> Any:
        nonlocal has_passed
        if (not has_passed or operands[0].is_meta) and _RECORDED.get() is None:

            def run_alike(*others: Any) -> Any:
                # For an AMD GPU, Triton compiles other code where a tensor's memory passes 2 GiB.
                for other, own in zip(others, operands, strict=False):
                    if hasattr(other, "untyped_storage") and own is not None:
                        other.ptr_range = own.untyped_storage().nbytes
                return run(*others)

            compiler, binaries = f"Triton {triton.__version__}", []
            for each, _, _ in launches_of(run, *operands):
                _require_room(each, target)
                binaries += [Binary(each.name, compiler, Path(min(each.metadata_group.values())))]
            require_right(binaries, target, lambda: trial(run_alike))
            if operands[0].is_meta:
                return None
            has_passed = True
        return run(*operands)

    return checked_run
