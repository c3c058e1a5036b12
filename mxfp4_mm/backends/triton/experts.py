"""The launches around the experts' two products. `backends.torch.experts` has their twins."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from mxfp4_mm.backends.checks import agrees
from mxfp4_mm.backends.torch import experts as twins
from mxfp4_mm.backends.triton.experts_kernels import (
    place_pairs_kernel,
    route_pairs_kernel,
    spread_rows_kernel,
    sum_rows_kernel,
    swiglu_kernel,
)
from mxfp4_mm.backends.triton.launch import checked, compile_all, launch
from mxfp4_mm.layouts import ceil_div
from mxfp4_mm.target import Target

Tensor = torch.Tensor
FEW_PAIRS = 256  # up to here one launch sorts, by comparing each pair with all the others
_PAIRS_AT_A_TIME, _CHOICES_AT_A_TIME = 4096, 4


class TritonSteps:
    """Tensors are contiguous, aligned, not empty and on the current GPU."""

    def __init__(self, target: Target) -> None:
        self._target, self._overlap = target, target.capabilities.dependent_launch
        self._options = {"launch_pdl": True} if self._overlap else {}
        self._columns = 4 * target.capabilities.wave_size * 8  # 16 bytes a thread, in four warps
        self._checked: dict[tuple[Any, ...], Any] = {}

    def _launch(self, kernel: Any, programs: int, *arguments: Any, warps: int = 4) -> None:
        launch(kernel, programs, *arguments, self._overlap, num_warps=warps, **self._options)

    def run(self, step: str, tensors: Sequence[Tensor], values: Sequence[Any]) -> Any:
        """One of the steps below, whose kernels are checked when they are new."""
        is_many = step in ("sort_rows", "route") and tensors[-1].numel() > FEW_PAIRS
        key = step, is_many, tuple((each.dtype, each.shape[-1]) for each in tensors), tuple(values)
        if key not in self._checked:
            trial = functools.partial(_trial, self._target.device, *key)
            self._checked[key] = checked(getattr(self, step), self._target, trial)
        return self._checked[key](*tensors, *values)

    def precompile(
        self, dtype: torch.dtype, experts: int, hidden: int, inner: int, gate: Sequence[Any]
    ) -> None:
        def meta(*size: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.empty(size, dtype=dtype, device="meta")

        def compile_step(*arguments: Any) -> None:
            with torch.cuda.device(self._target.device):
                self.run(*arguments)

        jobs: list[tuple[Any, ...]] = []
        for tokens, kind in itertools.product((1, FEW_PAIRS + 1), (torch.int64, torch.int32)):
            index = meta(tokens, 1, dtype=kind)
            jobs += [("sort_rows", [meta(tokens, hidden), index], [experts])]
            if gate and self._target.capabilities.vendor == "nvidia":  # whose kernels gather
                jobs += [("route", [index], [experts])]
        places, ends = meta(1, 1, dtype=torch.int32), meta(experts, dtype=torch.int32)
        for kind in {dtype, torch.float32}:  # routers give their weights in either
            jobs += [("sum_rows", [meta(1, hidden), places, meta(1, 1, dtype=kind), ends], [])]
        compile_all(compile_step, jobs + [("swiglu", [meta(1, 2 * inner)], gate)] * bool(gate))

    def sort_rows(self, x: Tensor, index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
        (tokens, width), choices = x.shape, index.shape[1]
        pairs, programs = tokens * choices, tokens * ceil_div(width, self._columns)
        rows, ends = x.new_empty((pairs, width)), x.new_empty(experts, dtype=torch.int32)
        places = ends.new_empty((tokens, choices))
        if few := FEW_PAIRS * (pairs <= FEW_PAIRS):
            programs += ceil_div(experts, _CHOICES_AT_A_TIME)
        else:
            operands = index, ends, places, pairs, experts, _PAIRS_AT_A_TIME
            self._launch(place_pairs_kernel, experts + 1, *operands, warps=8)
        self._launch(
            *(spread_rows_kernel, programs, x, index, rows, ends, places, tokens, choices),
            *(experts, width, self._columns, _CHOICES_AT_A_TIME, few),
        )
        return rows, ends, places

    def route(self, index: Tensor, experts: int) -> tuple[Tensor, Tensor]:
        pairs = index.numel()
        routing = index.new_empty(experts + pairs, dtype=torch.int32)
        places = routing.new_empty(index.shape)
        step, warps = (FEW_PAIRS, 2) if pairs <= FEW_PAIRS else (8 * FEW_PAIRS, 16)
        operands = index, routing, places, pairs, index.shape[1], experts, step
        self._launch(route_pairs_kernel, experts + 1, *operands, warps=warps)
        return routing, places

    def swiglu(
        self, rows: Tensor, alpha: float, limit: float | None, shift: float, interleaved: bool
    ) -> Tensor:
        width = rows.shape[-1] // 2
        out = rows.new_empty((*rows.shape[:-1], width))
        programs = out.numel() // width * ceil_div(width, self._columns)
        gate = alpha, limit, shift, interleaved
        self._launch(swiglu_kernel, programs, rows, out, *gate, width, self._columns)
        return out

    def sum_rows(self, rows: Tensor, places: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        (tokens, choices), width = places.shape, rows.shape[1]
        out, programs = rows.new_empty((tokens, width)), tokens * ceil_div(width, self._columns)
        sizes = choices, len(ends), width, self._columns, _CHOICES_AT_A_TIME
        self._launch(sum_rows_kernel, programs, rows, places, weights, ends, out, *sizes)
        return out


def _trial(
    device: torch.device, step: str, is_many: bool, kinds: Any, values: Any, run: Any
) -> bool:
    """`run` against its twin, on tensors of these dtypes and widths."""
    random, sorts = torch.Generator().manual_seed(0), step in ("sort_rows", "route")
    choices = 1 if step == "swiglu" else kinds[step != "route"][1]
    tokens = FEW_PAIRS // choices + 1 if is_many else min(FEW_PAIRS // choices, 5) or 1
    rows = tokens * choices if step == "sum_rows" else tokens
    tensors = [torch.randn(rows, kinds[0][1], generator=random)] * (step != "route")
    if sorts:
        tensors += [torch.randint(-1, values[0], (tokens, choices), generator=random)]
    elif step == "sum_rows":
        tensors += [torch.randperm(rows, generator=random).view(tokens, choices)]
        tensors += [
            torch.rand(tokens, choices, generator=random),
            torch.full([kinds[3][1]], rows - 1),
        ]
    tensors = [each.to(dtype) for each, (dtype, _) in zip(tensors, kinds, strict=True)]
    result = run(*(each.to(device) for each in tensors), *values)
    expected = getattr(twins, step)(*tensors, *values)
    if sorts:
        return all(torch.equal(a.cpu(), b) for a, b in zip(result, expected, strict=True))
    return agrees(result.view(-1), expected.view(-1))
