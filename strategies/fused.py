"""Our own kernels, which quantize A inside the GEMM: Triton, or CUDA C++ on Hopper."""

from importlib.util import find_spec
from typing import Any

from mxfp4_mm.backends.choice import BACKENDS
from mxfp4_mm.backends.triton.config import default_fused_config
from mxfp4_mm.problem import Plan, Problem
from mxfp4_mm.strategies.base import Strategy


def fused_backend(problem: Problem) -> str:
    on_hopper = problem.target.kind == "hopper" and not problem.settings.bundled
    return problem.settings.backend or ("hopper" if on_hopper else "triton")


def fused_refusal(problem: Problem) -> str | None:
    backend = fused_backend(problem)
    if problem.target.kind == "cpu":
        return "the fused kernels need a GPU, got cpu"
    if backend == "triton":
        return BACKENDS["triton"].refusal(problem)
    if backend != "hopper":
        return f"the {backend} backend has no fused kernel; unset MXFP4_BACKEND"
    if problem.target.kind != "hopper":
        return f"the hopper backend needs an sm_90 GPU, got {problem.target.arch}"
    if not (find_spec("cuda") and find_spec("cuda.bindings")):
        return "cuda-bindings is not installed; install it, or set MXFP4_BACKEND=triton"
    return None


def plan_fused(problem: Problem, config: Any = None) -> Plan:
    """Plan with `config`, or else the tuned settings for the shape, or else the built-in ones."""
    shape, target, settings = problem
    backend = fused_backend(problem)
    config = config or settings.tuned.get(problem.tuning_key(backend))
    if backend == "hopper":
        from mxfp4_mm.backends.hopper.launch import plan_hopper
        from mxfp4_mm.backends.hopper.selection import default_hopper_config

        config = config or default_hopper_config(shape, target.compute_units)
        run = plan_hopper(shape, config, target.device)
        return Plan("fused", backend, str(config), run, reads_addresses=True)

    from mxfp4_mm.backends.triton.launch import plan_triton_fused

    native = target.kind == "gfx950"
    config = config or default_fused_config(shape, native)
    kernel = f"{config.block_m}x{config.block_n}x{config.block_k}"
    return Plan("fused", backend, kernel, plan_triton_fused(shape, config, native))


FUSED = Strategy("fused", "our kernels, which quantize inside the GEMM", fused_refusal, plan_fused)
