"""Keeping aiter on one GPU where it cannot serve two.

Until April 2026, aiter loaded each kernel on the first GPU that asked for it. A call on another
GPU then ended the process with exit status 0 (ROCm/aiter#2401).
"""

import sys

import torch

from mxfp4_mm.errors import UnsupportedError

_AITER_HOME: dict[str, torch.device] = {}


def _aiter_serves_several_gpus() -> bool:
    """Its table lookup got this attribute two days after the fix. It is set by the first lookup."""
    module = sys.modules.get("aiter.ops.gemm_op_a4w4")
    return module is not None and hasattr(module.get_GEMM_config, "has_gfx")


def second_gpu_fault(device: torch.device) -> str | None:
    """Why aiter must not be called on `device`, if it must not."""
    if _aiter_serves_several_gpus():
        return None
    if "device" in _AITER_HOME:
        others = [str(home) for home in _AITER_HOME.values() if home != device]
    elif any(name.endswith("module_gemm_a4w4_asm") for name in list(sys.modules)):
        # Other code has called aiter, which it can have done on any GPU that holds tensors.
        gpus = set(range(torch.cuda.device_count())) - {device.index}
        others = [f"cuda:{index}" for index in sorted(gpus) if torch.cuda.memory_reserved(index)]
    else:
        others = []
    if not others:
        return None
    return (
        f"this version of aiter serves one GPU in a process, and may be bound to {others[0]}, "
        f"not {device}; use one process for each GPU, or MXFP4_BACKEND=triton"
    )


def bind_aiter_to(device: torch.device) -> None:
    """Record the GPU that aiter is about to run on. Of two threads that race, one is refused."""
    _AITER_HOME.setdefault("device", device)
    if fault := second_gpu_fault(device):
        raise UnsupportedError(fault)
