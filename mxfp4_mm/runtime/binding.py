"""From operands to a plan, and the call. This is the only cache above the families of kernels.

A binding serves one kind of operands at every M. One comparison in torch's C++ finds it, and
stands in for all the checks, which would take as long as the launch. Only kinds of tensor are kept,
never their contents or addresses. Every line of `find` and `Binding.run` costs host time.
"""

from typing import Any

import torch
from torch import is_grad_enabled

from mxfp4_mm.problem import Plan, Run
from mxfp4_mm.runtime import adapters
from mxfp4_mm.runtime.dispatch import gated_run, most_rows, plan_problem, planned_m
from mxfp4_mm.runtime.operands import check_linear, check_operands, kernel_ready, problem_of
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.strategies.registry import routes_named
from mxfp4_mm.support.internals import current_gpu, tensors_matcher

Tensor = torch.Tensor
# What a call says beside its tensors: the true K, the activations, the weight's layout, and a
# strategy in the place of MXFP4_STRATEGY. `gemm` has no K of its own, and gives None.
Call = tuple[int | None, str, str, str | None]
_MOST_KEYS, _MOST_KINDS, _MOST_PLANS = 4096, 8, 1 << 16
_BINDINGS: dict[tuple[Any, ...], tuple["Binding", ...]] = {}


class Binding:
    """The plans for operands like these, with the adapters that they need."""

    def __init__(self, call: Call, x: Any, codes: Any, scales: Any, bias: Any, ends: Any) -> None:
        k, activations, layout, strategy = call
        if k is None:
            check_operands(x, codes, scales)
        else:
            check_linear(x, codes, scales, bias, ends, k, layout)
        self.settings, self.has_grad = current_settings(), is_grad_enabled()
        self.routes = routes_named(self.settings.strategy if strategy is None else strategy)
        self.problem = problem_of(codes, layout, activations, x.dtype, bias is not None)
        self.plans: dict[int, Plan] = {}  # by M
        self._gated: dict[tuple[int, Any], Run | None] = {}  # by M and the epilogue
        self.is_direct = False  # whether torch has been found not to need to see such a call
        self._k, self._splits = x.shape[-1], k is not None
        self._converts = x.itemsize > 2 or (bias is not None and bias.dtype != x.dtype)
        others = [each for each in (codes, scales, bias, ends) if each is not None]
        self.matches = tensors_matcher(x, *others)
        self._is_ready = codes.dtype == scales.dtype == torch.uint8 and not x.is_neg()
        self._is_ready &= all(each.is_contiguous() and not each.is_neg() for each in others)
        self._gpu = x.device.index if x.is_cuda and torch.cuda.device_count() > 1 else None

    def plan(self, m: int) -> Plan:
        """The plan for `m` rows, from 1. The operands' device must be the current one."""
        if plan := self.plans.get(m):
            return plan
        problem, most, k = self.problem.at(m), most_rows(self.problem), self.problem.shape.k
        if self._splits and m > most:
            run = adapters.splitting(lambda rows: self.plan(rows).run, problem.shape.n, most)
            return self.plan(most)._replace(run=run)
        if (planned := planned_m(problem, self.routes)) != m:
            plan = self.plan(planned)
        else:
            plan = plan_problem(problem, self.routes)
            run = plan.run if self._k == k else adapters.padding(plan.run, k)
            plan = plan._replace(run=adapters.converting(run) if self._converts else run)
        if len(self.plans) >= _MOST_PLANS:
            self.plans.clear()
        self.plans[m] = plan
        return plan

    def gated(self, m: int, epilogue: Any) -> Run | None:
        """The plan's kernel with an `Operation.epilogue`, if it has one and needs no adapter."""
        if (m, epilogue) not in self._gated:
            if len(self._gated) >= _MOST_PLANS:
                self._gated.clear()
            problem = self.problem.at(m).with_epilogue(epilogue)
            is_plain = self._k == problem.shape.k and not self._converts
            is_plain &= 0 < m <= most_rows(problem)
            with torch.cuda.device(-1 if self._gpu is None else self._gpu):
                self._gated[m, epilogue] = gated_run(problem, self.routes) if is_plain else None
        return self._gated[m, epilogue]

    def run(
        self, x: Any, codes: Any, scales: Any, bias: Any, out: Any, ends: Any,
        gated: Run | None = None,
    ) -> Tensor:  # fmt: skip
        """The result, which may be in `out`. That is contiguous, aligned, and overlaps no input.

        `gated` runs in the place of the plan.
        """
        if self._gpu is not None and self._gpu != current_gpu():
            with torch.cuda.device(self._gpu):
                return self.run(x, codes, scales, bias, out, ends, gated)
        if not (m := x.numel() // self._k):
            return x.new_empty((*x.shape[:-1], self.problem.shape.n))
        run = gated or (self.plans.get(m) or self.plan(m)).run
        addresses = x.data_ptr() | codes.data_ptr() | scales.data_ptr()
        if bias is not None:
            addresses |= bias.data_ptr()
        if ends is not None:
            addresses |= ends.data_ptr()
        if addresses & 15 or not (self._is_ready and x.is_contiguous()):
            x, codes, scales = map(kernel_ready, (x, codes, scales))
            bias, ends = (each if each is None else kernel_ready(each) for each in (bias, ends))
        return run(x, codes, scales, bias, out, ends)


def find(
    call: Call, x: Any, codes: Any, scales: Any, bias: Any, ends: Any, bind: bool = True
) -> Any:
    """The binding for these operands. One that is new checks them, or is None unless `bind`."""
    tensors: Any = (x, codes, scales) if bias is None else (x, codes, scales, bias)
    if ends is not None:
        tensors += (ends,)
    key, settings = (call, codes.numel(), bias is None, ends is None), current_settings()
    known, has_grad = _BINDINGS.get(key, ()), is_grad_enabled()
    for each in known:
        if each.has_grad is has_grad and each.settings is settings and each.matches(*tensors):
            return each
    if not bind:
        return None
    binding = Binding(call, x, codes, scales, bias, ends)
    if len(_BINDINGS) >= _MOST_KEYS:
        _BINDINGS.clear()
    _BINDINGS[key] = (binding, *known[: _MOST_KINDS - 1])
    return binding
