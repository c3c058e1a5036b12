"""The list of our kernels, which `fused`, the tuner, the tuning table and the commands read."""

from typing import Any

from mxfp4_mm.backends.base import Kernel, LinearKernel
from mxfp4_mm.backends.hopper.kernels import HOPPER_KERNELS, HOPPER_LINEAR
from mxfp4_mm.backends.torch_linear import TORCH_LINEAR
from mxfp4_mm.backends.triton.kernels import TRITON_KERNEL, TRITON_LINEAR
from mxfp4_mm.problem import LinearProblem, Problem

# A GPU gets the backend of the first kernel that serves it. The last is the most portable.
KERNELS: tuple[Kernel, ...] = (*HOPPER_KERNELS, TRITON_KERNEL)
LINEAR_KERNELS: tuple[LinearKernel, ...] = (TORCH_LINEAR, HOPPER_LINEAR, TRITON_LINEAR)


def fused_backend(problem: Problem) -> str:
    serving = (k for k in KERNELS if k.serves(problem.target) and problem.operation in k.operations)
    return problem.settings.backend or next(serving, KERNELS[-1]).backend


def kernels_for(problem: Problem) -> list[Kernel]:
    backend = fused_backend(problem)
    return [k for k in KERNELS if k.backend == backend and problem.operation in k.operations]


def kernel_of(config: Any) -> Kernel:
    return next(kernel for kernel in KERNELS if kernel.config_type is type(config))


def default_config(problem: Problem) -> Any:
    """The built-in choice, for a problem that has not been tuned."""
    return next(filter(None, (kernel.default(problem) for kernel in kernels_for(problem))))


def linear_kernel_for(problem: LinearProblem) -> LinearKernel | None:
    """None if the user has named a backend that has none."""
    if named := problem.settings.backend:
        return next((kernel for kernel in LINEAR_KERNELS if kernel.backend == named), None)
    return next((k for k in LINEAR_KERNELS if k.serves(problem)), LINEAR_KERNELS[-1])
