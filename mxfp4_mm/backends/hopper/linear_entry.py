"""`linear` on Hopper as an entry of the package's list. Importing this needs no CUDA."""

from collections.abc import Sequence

from mxfp4_mm.backends.base import LinearKernel, is_installed
from mxfp4_mm.problem import Linear, LinearProblem


def _serves(problem: LinearProblem) -> bool:
    return problem.target.capabilities.warpgroup_matrix and not problem.is_stack


def _refusal(problem: LinearProblem) -> str | None:
    if not _serves(problem):
        return f"the hopper backend needs an sm_90 GPU and one weight, got {problem.target.arch}"
    if not is_installed("cuda", "bindings"):
        return "cuda-bindings is not installed; install it, or set MXFP4_BACKEND=triton"
    return None


def _request(problem: LinearProblem) -> tuple:
    operation = problem.operation
    return problem.n, problem.k, operation.activations, problem.dtype, operation.bias


def _bind(problem: LinearProblem) -> Linear:
    from mxfp4_mm.backends.hopper.linear import bind_linear

    return bind_linear(*(*_request(problem), problem.target.device, problem.settings.cache_dir))


def _precompile(problems: Sequence[LinearProblem]) -> None:
    from mxfp4_mm.backends.hopper.linear import precompile_linear

    precompile_linear(map(_request, problems), problems[0].settings.cache_dir)


HOPPER_LINEAR = LinearKernel("hopper", _serves, _refusal, _bind, _precompile)
