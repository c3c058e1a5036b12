"""Jobs that compile or interpret a file or a strategy for a GPU that is not here.

They patch torch and Triton, and leave the entrant believing in that GPU, so they are for a worker
that hides the real GPUs and runs no other kind of job.
"""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from mxfp4_mm.backends.aiter.backend import aiter_is_installed
from mxfp4_mm.backends.base import is_installed
from mxfp4_mm.backends.triton import inspection
from mxfp4_mm.backends.triton.family import meta_operands
from mxfp4_mm.errors import UnsupportedError, describe_error
from mxfp4_mm.harness.jobs import Build, Row, file_kernel, judge
from mxfp4_mm.harness.missing_aiter import importable_aiter
from mxfp4_mm.harness.trials import CustomKernel, Data
from mxfp4_mm.harness.worker import JobError, Runner
from mxfp4_mm.problem import TASK_OPERATION, Problem
from mxfp4_mm.target import MI355X, Target

INTERPRETER = "interpreter"  # the device of a row that it checked
# An error from these comes from lacking the GPU or its tools.
_NEEDS_A_GPU = {
    "/aiter/": "a call into aiter",
    "/torch/utils/cpp_extension": "a C++ extension",
    "/torch/cuda/": "this use of torch.cuda",
    "/torch/_inductor/": "torch.compile",
    "/mxfp4_mm/backends/cuda/": "our CUDA kernels",
}
_OF_THE_RUNTIME = r"(?i)amdhip|hiprtc|libcuda|/opt/rocm|hipcc|with CUDA|'CUDA' backend|ATen_cuda"


def _unfollowed(error: Exception) -> str | None:
    """The cause of an error that comes from lacking the GPU or aiter, and not from the code."""
    if used := re.search(r"MissingAiter(?:\((.*?)\))?", f"{error} {error.__cause__}"):
        return f"it uses {used[1] or 'aiter'}, and AMD's aiter is not installed"
    files = [Path(each.filename).as_posix() for each in traceback.extract_tb(error.__traceback__)]
    met = [what for part, what in _NEEDS_A_GPU.items() if any(part in file for file in files)]
    met += ["a call to the GPU's runtime"] * bool(re.search(_OF_THE_RUNTIME, str(error)))
    return f"{met[0]} cannot be followed without the GPU ({describe_error(error)})" if met else None


def _compile_fault(error: Any) -> str:
    """Triton reports an error in a function that a kernel calls as the cause of one at the call."""
    while isinstance(error.__cause__, type(error)):
        error = error.__cause__
    number, lines = getattr(error.node, "lineno", 0), (error.src or "").splitlines()
    place = f", at `{lines[number - 1].strip()}`" if 0 < number <= len(lines) else ""
    return " ".join(str(error.error_message or error.__cause__).split())[:400] + place


@contextmanager
def on_absent_gpu(target: Target, interprets: bool = False) -> Iterator[list[Any]]:
    """Yield the list of launches. What cannot be followed is a failure of the kind "absent"."""
    if not is_installed("triton"):
        raise JobError("compiling it needs Triton, on Linux: pip install triton", "absent")
    import triton

    from mxfp4_mm.backends.triton.absent import AbsentGpu
    from mxfp4_mm.backends.triton.interpreter import NotInterpretedError

    gpu = AbsentGpu(target, interprets)
    try:
        with gpu.claimed(), nullcontext() if aiter_is_installed() else importable_aiter():
            yield gpu.launches
    except NotInterpretedError as error:
        raise JobError(f"it compiles for {target.arch}, but {error}", "absent") from error
    except triton.OutOfResources as error:
        needs = f"a kernel needs {error.required:,} bytes of LDS"
        raise UnsupportedError(f"{needs}, and a {target.arch} has {error.limit:,}") from error
    except Exception as error:  # any that is not named here goes on as it is
        if reason := _unfollowed(error):
            raise JobError(reason, "absent") from error
        if isinstance(error, triton.CompilationError):
            reason = f"it does not compile for {target.arch}: {_compile_fault(error)}"
            raise JobError(reason, "error") from error
        raise


def call_on_zeros(kernel: CustomKernel, problem: Problem) -> tuple[dict[str, Any], Any]:
    """The inputs by name, and the result."""
    operands = [
        x if x is None else torch.zeros_like(x, device="cpu") for x in meta_operands(problem)
    ]
    inputs = inspection.named_inputs(problem, operands)
    if problem.operation != TASK_OPERATION:
        return inputs, kernel(operands)
    a, codes, scales = inputs.values()
    others = {"b": a.new_zeros(problem.shape[1:]), "b_q": torch.zeros_like(codes)}
    packed = (each.view(torch.float4_e2m1fn_x2) for each in (others["b_q"], codes))
    return inputs | others, kernel((a, others["b"], *packed, scales.view(torch.float8_e8m0fnu)))


def compile_job(build: Build, name: str, problem: Problem) -> Row:
    """The count of its launches, with a reason if it refuses."""
    with on_absent_gpu(problem.target) as launches:
        about, kernel = build(name, problem)
        if kernel:
            call_on_zeros(kernel, problem)
    return about | {"launches": len(launches)}


def inspect_job(build: Build, name: str, problem: Problem, emit: Path | None) -> Row:
    launches: list[Any] = []
    try:
        with on_absent_gpu(problem.target) as launches:
            about, kernel = build(name, problem)
            if kernel is None:
                return about
            launches.clear()  # those of its import or its plan
            call_on_zeros(kernel, problem)
            trials = [each for each in launches if each.is_trial]
            launches.clear()  # a first call may launch more than those that are timed
            inputs, out = call_on_zeros(kernel, problem)
    except JobError as failure:
        if failure.kind != "absent" or not (some := [x for x in launches if not x.is_trial]):
            raise
        reason = f"its row has only the launches up to where {failure.reason}"
        return inspection.summarize(inspection.Inspection(problem, None, some, {})) | {
            "verdict": "skipped",
            "reason": reason,
        }
    if not launches:
        return about | {"verdict": "skipped", "reason": "it launches no Triton kernel"}
    found = inspection.inspection_of(problem, None, launches, inputs, out)
    if emit:
        inspection.emit(found, emit)
    tried = [inspection.summarize_launch(each, problem) for each in trials]
    return about | inspection.summarize(found) | {"autotuned": tried}


def interpret_job(build: Build, name: str, problem: Problem) -> Row:
    """Check on the CPU what it would compute on an MI355X."""
    with on_absent_gpu(MI355X, interprets=True):
        about, kernel = build(name, problem._replace(target=MI355X))
    if kernel is None:
        return about

    def interpreted(data: Data) -> torch.Tensor:
        with on_absent_gpu(MI355X, interprets=True):
            return kernel(data)

    return about | judge(interpreted, problem, build is file_kernel) | {"device": INTERPRETER}


def _tried_on(
    target: Target, worker: Runner, build: Build, name: str, problem: Problem
) -> tuple[int, JobError | None]:
    """The count of its launches there, or its failure."""
    try:
        row = worker.run(compile_job, build, name, problem._replace(target=target))
    except JobError as failure:
        return 0, failure
    return row["launches"], None


def _lack_of_any_gpu(here: JobError, launches: int, there: JobError | None) -> JobError | None:
    if there and there.kind != "absent":
        return there  # the fault that the lack of a GPU hid, or else the same one
    signs = f"{_OF_THE_RUNTIME}|NVIDIA driver|HIP GPU|active drivers"
    if not there:  # an error that is gone once tensors seem to be on a GPU may be the test of that
        signs += "|cuda|GPU|Assertion"
    reason = f"it needs a GPU, and this machine has none ({here.reason})"
    return JobError(reason, "absent") if launches or re.search(signs, here.reason) else None


def gpu_needed(
    worker: Runner, build: Build, name: str, problem: Problem, here: JobError
) -> JobError | None:
    """What to say in the place of a failure, if that came from this not being an MI355X."""
    target, is_cpu = problem.target, problem.target.kind == "cpu"
    may_be_the_cause = here.kind in ("error", "refusal") or (here.kind == "crash" and not is_cpu)
    if target.arch == MI355X.arch or not may_be_the_cause:
        return None
    launches, there = _tried_on(MI355X, worker, build, name, problem)
    if is_cpu:
        return _lack_of_any_gpu(here, launches, there)
    is_for_amd = bool(there and there.kind == "absent" and re.search("(?i)hip|rocm", here.reason))
    if launches:  # then it is, if it does not compile for this GPU, as AMD's assembly does not
        worker.close()  # the code may have kept what it learned of the GPU
        is_served = target.capabilities.vendor is not None
        own = _tried_on(target, worker, build, name, problem)[1] if is_served else here
        worker.close()
        is_for_amd = own is not None and own.kind != "absent"
    reason = f"it needs an MI355X, and cannot run on this {target.arch}: {here.reason}"
    return JobError(reason, "absent") if is_for_amd else None
