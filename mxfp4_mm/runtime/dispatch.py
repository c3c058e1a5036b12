"""From tensors to a plan, and the call."""

import functools
from collections.abc import Sequence

import torch

from mxfp4_mm.errors import InputError
from mxfp4_mm.problem import Plan, Problem, Settings
from mxfp4_mm.runtime.operands import check_operands, kernel_ready
from mxfp4_mm.shapes import Shape, require_shape
from mxfp4_mm.strategies.registry import plan_strategy, strategy_named
from mxfp4_mm.target import target_of


# A server changes M on every call, and planning takes three times as long as a call.
@functools.lru_cache(maxsize=1 << 16)
def plan_for(
    strategy: str, sizes: tuple[int, int, int], device: torch.device, settings: Settings
) -> Plan:
    return plan_strategy(
        strategy, Problem(require_shape(Shape(*sizes)), target_of(device), settings)
    )


def run_gemm(
    a: torch.Tensor,
    b_shuffle: torch.Tensor,
    b_scale_sh: torch.Tensor,
    strategy: str,
    settings: Settings,
) -> torch.Tensor:
    """Multiply operands that have passed `check_operands`."""
    if a.ndim != 2:
        rows = run_gemm(a.reshape(-1, a.shape[-1]), b_shuffle, b_scale_sh, strategy, settings)
        return rows.view(*a.shape[:-1], b_shuffle.shape[0])
    (m, k), n, device = a.shape, b_shuffle.shape[0], a.device
    if m == 0:
        strategy_named(strategy)  # a wrong name is an error all the same
        return a.new_empty((0, n))
    if a.is_cuda and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return run_gemm(a, b_shuffle, b_scale_sh, strategy, settings)
    plan = plan_for(strategy, (m, n, k), device, settings)
    return plan.run(kernel_ready(a), kernel_ready(b_shuffle), kernel_ready(b_scale_sh))


def task_operands(data: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """What `custom_kernel` reads of the task's input, which is neither B nor B_q."""
    if not isinstance(data, tuple | list) or len(data) != 5:
        got = f"{len(data)} items" if isinstance(data, tuple | list) else type(data).__name__
        raise InputError(f"data: expected (A, B, B_q, B_shuffle, B_scale_sh), got {got}")
    a, _, _, b_shuffle, b_scale_sh = data
    check_operands(a, b_shuffle, b_scale_sh)
    if a.ndim != 2:
        raise InputError(f"a: expected 2 dimensions, got shape {list(a.shape)}")
    return a, b_shuffle, b_scale_sh
