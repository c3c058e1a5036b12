"""Running a kernel on seeded inputs, checking what comes back, and saying why it is wrong."""

import functools
import itertools
import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mxfp4_mm.backends.graphs import GRAPHS, capture_graphs
from mxfp4_mm.errors import InputError
from mxfp4_mm.format import byte_view
from mxfp4_mm.harness.compare import ATOL, RTOL, Comparison, compare
from mxfp4_mm.harness.inputs import make_inputs, make_operands, with_new_signs
from mxfp4_mm.harness.oracle import exact_activations, exact_gemm, exact_linear, exact_product
from mxfp4_mm.harness.timing import times_of
from mxfp4_mm.problem import TASK_OPERATION, Problem, Run, Settings
from mxfp4_mm.shapes import TASK_SEEDS

Data = Sequence[Any]  # the task's input, or the operands of a Run
CustomKernel = Callable[[Data], torch.Tensor]
_TASK_INPUTS = ("A", "B", "B_q", "B_shuffle", "B_scale_sh")
_OPERANDS = ("x", "codes", "scales", "bias", "out", "ends")
_SEED_STEP = 13  # as on the leaderboard
_MOST_HELD, _HELD_BYTES = 10, 1 << 29
REUSES_OUTPUT = "its result was overwritten by the next call"


class WrongResultError(Exception):
    """A result that was wrong while it was being timed."""


def require_memory(problem: Problem) -> None:
    """Refuse a problem whose trial cannot fit, before anything is allocated."""
    (m, n, k), shape, device = problem.shape, problem.shape, problem.target.device
    # The float64 reference takes most of it.
    needed = 24 * m * k + (10 + 2 * problem.operation.groups) * n * k + 32 * m * n
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    elif hasattr(os, "sysconf"):
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    else:
        return
    if needed > total:
        raise InputError(
            f"shape {shape}: checking it takes about {needed / 2**30:.0f} GiB, "
            f"and {device} has {total / 2**30:.0f} GiB"
        )


def as_custom_kernel(run: Run, problem: Problem) -> CustomKernel:
    if problem.operation != TASK_OPERATION:
        return lambda data: run(*data)
    return lambda data: run(data[0], byte_view(data[3]), byte_view(data[4]))


def _refill(data: Data, source: Data) -> Data:
    """New tensors at the addresses of `data`, as an allocator that reuses memory gives them."""
    for old, new in zip(data, source, strict=True):
        if old is not None:
            byte_view(old.data).copy_(byte_view(new))
    return tuple(None if tensor is None else tensor.data for tensor in data)


def _likely_cause(output: object, data: Data, earlier: torch.Tensor | None) -> str | None:
    """Name a common mistake whose result `output` is."""
    a, b, _, *weight = data
    mistakes: dict[str, Callable[[], torch.Tensor | None]] = {
        "the result is stale: it belongs to an earlier call's inputs": lambda: earlier,
        "ties are rounded away from zero, as get_triton_quant does at the task's commit of aiter, "
        "and not to even": lambda: exact_product(exact_activations(a, ties_away=True), *weight),
        "A is not quantized to MXFP4": lambda: exact_product(a.double(), *weight),
        "neither A nor B is quantized to MXFP4": lambda: a.float() @ b.float().T,
    }
    if not isinstance(output, torch.Tensor) or output.shape != (len(a), len(b)):
        return None
    for cause, compute in mistakes.items():
        if (result := compute()) is not None:
            close = torch.isclose(output.float().to(a.device), result.float(), RTOL, ATOL)
            if close.float().mean() > 0.99:
                return cause
    return None


class Trial:
    """Two sets of inputs for one problem, with their float64 results."""

    def __init__(self, problem: Problem) -> None:
        GRAPHS.clear()  # those of the problem before
        self.problem, self.device = problem, problem.target.device
        self.is_task = problem.operation == TASK_OPERATION
        self.sets = [self._new_set(step) for step in (0, 1)]
        self.kernels: dict[object, CustomKernel] = {}  # those that are being timed on it
        self._signs, self._calls = torch.Generator(self.device).manual_seed(0), itertools.count()
        # Where operands lie in a GPU's memory changes a short kernel's time. Holding on to the last
        # few makes each timing take new addresses, so that no process keeps a lucky set.
        size = sum(each.nbytes for each in self.sets[0][0] if each is not None)
        held = min(_HELD_BYTES // size, _MOST_HELD) if self.device.type == "cuda" else 0
        self._held: deque[object] = deque(maxlen=held)

    def _copy(self) -> Data:
        # torch 2.9 cannot copy FP4 tensors.
        return tuple(
            part if part is None else byte_view(part).clone().view(part.dtype)
            for part in self.sets[0][0]
        )

    def _new_set(self, step: int) -> tuple[Data, torch.Tensor]:
        seed = TASK_SEEDS.get(self.problem.shape, 0) + _SEED_STEP * step
        if not self.is_task:
            operands = make_operands(self.problem, seed)
            return operands, exact_linear(self.problem.operation.activations, *operands)
        data = make_inputs(*self.problem.shape, seed, self.device)
        return data, exact_gemm(data[0], data[3], data[4])

    def _judge(self, output: object, given: Data, index: int) -> Comparison:
        (data, expected), names = self.sets[index], _TASK_INPUTS if self.is_task else _OPERANDS
        for name, now, before in zip(names, given, data, strict=True):
            if now is not None and not torch.equal(byte_view(now), byte_view(before)):
                return Comparison(False, None, [f"it modified its input {name}"])
        result = compare(output, expected)
        if result.passed or result.details[0].startswith("expected"):
            return result
        earlier = self.sets[0][1] if index else None
        cause = _likely_cause(output, data, earlier) if self.is_task else None
        if cause is None and index:
            cause = "only the first call was right, so it may keep something stale from its inputs"
        return result._replace(details=[cause, result.details[0]]) if cause else result

    def check(self, kernel: CustomKernel) -> Comparison:
        """Call it on both sets, at the same addresses, so that anything kept between them shows."""
        data = self._copy()
        with capture_graphs():
            first = kernel(data)
            if not (result := self._judge(first, data, 0)).passed:
                return result
            data = _refill(data, self.sets[1][0])
            if not (second := self._judge(kernel(data), data, 1)).passed:
                return second
        if not compare(first, self.sets[0][1]).passed:
            return second._replace(passed=False, details=[REUSES_OUTPUT])
        return max(result, second, key=lambda result: result.largest_error or 0)

    def time(
        self, kernel: CustomKernel, runs: int, seconds: float, is_checked: bool = True
    ) -> list[float]:
        """As on the leaderboard, each call gets other inputs, and each result is checked."""
        outputs: list[torch.Tensor] = []
        data, expected = self._copy(), self.sets[0][1]

        def renew() -> None:
            nonlocal data, expected
            if outputs and is_checked and not (result := compare(outputs[-1], expected)).passed:
                raise WrongResultError(f"on later inputs, {result.details[0]}")
            del outputs[:-1]
            new, expected = self.sets[next(self._calls) % 2]
            if self.is_task:
                new, expected = with_new_signs(new, expected, self._signs)
            data = _refill(data, new)

        renew()
        times = times_of(lambda: outputs.append(kernel(data)), self.device, runs, seconds, renew)
        self._held.append((data, outputs))
        return times


last_trial = functools.lru_cache(maxsize=1)(Trial)
_ANY_SETTINGS = Settings()


def trial_for(problem: Problem) -> Trial:
    return last_trial(problem._replace(settings=_ANY_SETTINGS))
