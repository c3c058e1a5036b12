"""The CUDA C++ kernels as a family. Importing this needs no CUDA."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from mxfp4_mm.backends.base import Family, is_installed
from mxfp4_mm.backends.checks import Binary, multiplies_rightly, require_right
from mxfp4_mm.backends.cuda.config import CudaConfig
from mxfp4_mm.backends.cuda.driver import launcher, load_kernels, use_context
from mxfp4_mm.backends.cuda.heuristic import CONFIGS, ranked_configs
from mxfp4_mm.backends.cuda.nvrtc import cache_path, compiler_name
from mxfp4_mm.backends.cuda.tiled import MOST_GATHERED_N
from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.problem import Problem, Run, Settings
from mxfp4_mm.shapes import Shape
from mxfp4_mm.support.internals import allocate_on_gpu, current_stream_handle
from mxfp4_mm.target import Target

Tensor = torch.Tensor


def _serves(target: Target) -> bool:
    return target.capabilities.vendor == "nvidia"


@functools.lru_cache(maxsize=8)
def _has_bindings(settings: Settings) -> bool:
    """Every new M asks, and the search outlasts a call, so it is made once for each `settings`."""
    return is_installed("cuda", "bindings")


def _suits(problem: Problem) -> bool:
    """Beyond Hopper, Triton keeps the task's layout and what scaled tensor cores can multiply."""
    gpu, operation = problem.target.capabilities, problem.operation
    is_ours = operation.layout == "standard" and not gpu.scales(operation.activations)
    return gpu.warpgroup_matrix or (is_ours and _has_bindings(problem.settings))


def _refusal(problem: Problem) -> str | None:
    target = problem.target
    if problem.operation.layout == "shuffled" and not target.capabilities.warpgroup_matrix:
        return f"the hopper backend needs an sm_90 GPU for a shuffled weight, got {target.arch}"
    if not _serves(target):
        return f"the hopper backend needs an NVIDIA GPU from sm_80 on, got {target.arch}"
    if not _has_bindings(problem.settings):
        # torch brings it from 2.10 on. It must match torch's CUDA, whose NVRTC it then uses.
        major = (torch.version.cuda or "13").split(".")[0]
        return f"cuda-bindings is not installed; run `pip install 'cuda-bindings=={major}.*'`"
    return None


def bind_unchecked(problem: Problem, config: CudaConfig) -> Run:
    """Compile and load what `config` needs. The call takes any M."""
    if reason := config.refusal(problem):
        raise UnsupportedError(f"{config!r} cannot run: {reason}")
    (_, n, k), target, builds = problem.shape, problem.target, config.builds(problem)
    n //= 2 if problem.operation.epilogue else 1  # the columns of the result
    device, dtype, strides = target.device.index, getattr(torch, problem.operation.dtype), (n, 1)
    load_kernels(builds, device, problem.settings.cache_dir)
    multiply = config.bind(problem, [launcher(build, target) for build in builds])

    def run(
        x: Any, codes: Any, scales: Any, bias: Any = None, out: Any = None, ends: Any = None
    ) -> Tensor:
        m, rank = x.numel() // k, x.ndim
        if out is None and rank == 2:
            out = allocate_on_gpu((m, n), strides, dtype)
        elif out is None and rank == 3:
            length = x.shape[1]
            out = allocate_on_gpu((m // length, length, n), (length * n, n, 1), dtype)
        elif out is None:
            out = x.new_empty((*x.shape[:-1], n))
        use_context(device)
        weight = codes.data_ptr(), scales.data_ptr(), 0 if bias is None else bias.data_ptr()
        at_ends = 0 if ends is None else ends.data_ptr()
        multiply(current_stream_handle(device), m, x.data_ptr(), *weight, out.data_ptr(), at_ends)
        return out

    def run_gathering(x: Any, codes: Any, scales: Any, bias: Any, out: None, ends: Any) -> Tensor:
        m = len(ends) - problem.operation.groups
        y = allocate_on_gpu((m, n), strides, dtype)
        use_context(device)
        weight = codes.data_ptr(), scales.data_ptr(), 0 if bias is None else bias.data_ptr()
        stream = current_stream_handle(device)
        multiply(stream, m, x.data_ptr(), *weight, y.data_ptr(), ends.data_ptr(), x.numel() // k)
        return y

    run.takes_any_rank = True  # type: ignore[attr-defined]
    return run_gathering if problem.operation.gathers else run


@functools.lru_cache(maxsize=4096)
def _bind(problem: Problem, config: CudaConfig) -> tuple[str, Run]:
    (_, n, k), operation, run = problem.shape, problem.operation, bind_unchecked(problem, config)
    # M, a bias and the size of a stack are not compiled in. Nor is N, but for its remainder by 4
    # and for the way in which x is gathered.
    most_n = (MOST_GATHERED_N if operation.gathers else 256) + 16 + n % 4
    own = operation._replace(groups=min(operation.groups, 2), bias=operation.layout == "standard")
    small = problem._replace(shape=Shape(config.tile_m + 3, min(n, most_n), k), operation=own)
    paths = [cache_path(build, problem.settings.cache_dir) for build in config.builds(problem)]

    def is_right(sms: int) -> bool:
        trial = small._replace(target=replace(problem.target, compute_units=sms))
        return multiplies_rightly(trial, bind_unchecked(trial, config))

    require_right(
        [Binary(f"the kernel {config} at K = {k}", compiler_name(), path) for path in paths],
        problem.target,
        lambda: all(map(is_right, config.trial_sms(problem.target.compute_units))),
    )
    return str(config), run


def _precompile(jobs: Sequence[tuple[Problem, CudaConfig]]) -> None:
    _, target, settings = jobs[0][0]
    builds = [build for problem, config in jobs for build in config.builds(problem)]
    load_kernels(builds, target.device.index, settings.cache_dir)
    for problem, config in jobs:
        _bind(problem.at(1), config)


CUDA = Family(
    "hopper",
    CONFIGS,
    _serves,
    _refusal,
    default=lambda problem: ranked_configs(problem)[0],
    build=lambda problem, config: _bind(problem.at(1), config),  # one call serves every M
    candidates=ranked_configs,
    precompile=_precompile,
    suits=_suits,
    fuses=True,
)
