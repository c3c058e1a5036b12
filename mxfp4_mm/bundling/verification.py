"""Trying a bundle before it is written: it must be right here, and compile for an MI355X."""

import contextlib
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mxfp4_mm.backends.base import is_installed
from mxfp4_mm.bundling.bundle import SUPPLIED_MODULES, Bundle
from mxfp4_mm.bundling.flatten import PACKAGE
from mxfp4_mm.bundling.server_rules import broken_rules
from mxfp4_mm.errors import InputError, describe_error
from mxfp4_mm.harness.jobs import judge, load_submission
from mxfp4_mm.harness.without_gpu import call_on_zeros, on_absent_gpu
from mxfp4_mm.harness.worker import JobError, Pool
from mxfp4_mm.problem import Problem, Settings
from mxfp4_mm.shapes import TASK_SHAPES, Shape
from mxfp4_mm.target import MI355X, Target

_ON_THE_SERVER = {"torch", "triton", "aiter", "numpy", *SUPPLIED_MODULES, *sys.stdlib_module_names}


class Verdict(NamedTuple):
    faults: list[str]
    ran: list[Shape]  # right on this machine
    not_run: str | None  # why the other shapes were not run
    compiled: Sequence[Shape] = ()  # whose every Triton kernel compiled for an MI355X
    not_compiled: str | None = None  # why the other shapes were not compiled


@contextlib.contextmanager
def _changed(mapping: dict[str, Any], changes: dict[str, Any]) -> Iterator[None]:
    before = {key: mapping[key] for key in changes if key in mapping}
    mapping.update(changes)
    try:
        yield
    finally:
        for key in changes:
            del mapping[key]
        mapping.update(before)


def _without(*packages: str) -> contextlib.AbstractContextManager[None]:
    """Make importing these fail, as it would where they are not installed."""
    loaded = [name for name in sys.modules if name.split(".")[0] in packages]
    return _changed(sys.modules, dict.fromkeys([*packages, *loaded]))


def _load(path: str) -> dict[str, Any]:
    with _without(PACKAGE):
        return vars(load_submission(path))


def _import_job(path: str) -> None:
    _load(path)


def _problem(bundle: dict[str, Any], names: dict[str, str], shape: Shape, target: Target) -> Any:
    problem, own_shape, own_target = (bundle[names[n]] for n in ("Problem", "Shape", "Target"))
    return problem(own_shape(*shape), own_target(**vars(target)), bundle["SETTINGS"])


@contextlib.contextmanager
def _as_on_the_server(bundle: dict[str, Any], names: dict[str, str]) -> Iterator[None]:
    """The server has every library, and aiter's table leaves room for a row at each task shape."""
    answers = {"is_installed": lambda *package: True, "aiter_own_row": lambda shape: None}
    pretended = {names[name]: answer for name, answer in answers.items() if name in names}
    with _changed(bundle, pretended), _without(PACKAGE, "aiter"):
        yield


def _plan_job(path: str, names: dict[str, str], shape: Shape) -> str | None:
    """Why `shape` has no plan on an MI355X. It plans as far as this machine's libraries allow."""
    bundle, is_real = _load(path), torch.cuda.is_available() and bool(torch.version.hip)
    with _as_on_the_server(bundle, names):
        problem = _problem(bundle, names, shape, MI355X)
        try:
            bundle[names["plan_strategy"]](problem.settings.strategy, problem)
        except bundle[names["Mxfp4Error"]] as error:
            return str(error)
        except ModuleNotFoundError as error:
            if (error.name or "").split(".")[0] not in ("aiter", "triton"):
                raise
        except NameError:
            if is_installed("triton"):  # without it, the file does not define its kernels
                raise
        except (RuntimeError, AssertionError) as error:
            if is_real or not re.search("CUDA|NVIDIA|HIP|driver", str(error)):  # there is no GPU
                raise
            message = f"cannot confirm a plan for an MI355X here: {describe_error(error)}"
            warnings.warn(message, stacklevel=1)
    return None


def _compile_job(path: str, names: dict[str, str], shape: Shape) -> None:
    with on_absent_gpu(MI355X):
        bundle = _load(path)
        try:
            with _as_on_the_server(bundle, names):
                call_on_zeros(bundle["custom_kernel"], Problem(shape, MI355X, Settings()))
        except ImportError as error:
            if (error.name or "").split(".")[0] != "aiter":
                raise
            raise JobError("aiter's kernels are not ours to compile", "absent") from error


def _run_job(path: str, names: dict[str, str], problem: Problem) -> dict[str, Any]:
    bundle = _load(path)

    def kernel(data: Sequence[torch.Tensor]) -> torch.Tensor:
        with _without(PACKAGE):
            return bundle["custom_kernel"](data)

    own = _problem(bundle, names, problem.shape, problem.target)
    if reason := bundle[names["strategy_named"]](own.settings.strategy).refusal(own):
        return {"verdict": "skipped", "reason": str(reason)}
    return judge(kernel, problem)


def _require_plans(worker: Pool, path: str, bundle: Bundle) -> None:
    for shape in TASK_SHAPES:
        try:
            reason = worker.run(_plan_job, path, bundle.names, shape)
        except JobError as failure:
            reason = failure.reason
        if reason:
            raise InputError(f"not written, as it has no plan for {shape} on an MI355X: {reason}")


def _compiled(verdict: Verdict, path: str, names: dict[str, str], timeout: float) -> Verdict:
    """`verdict`, with what came of compiling each of the task's shapes."""
    compiled, not_compiled = [], None
    with (
        Pool(timeout, hides_gpus=True) as pool,
        pool.spread(partial(pool.run, _compile_job, path, names), TASK_SHAPES) as futures,
    ):
        for shape, done in zip(TASK_SHAPES, futures, strict=True):
            try:
                done.result()
                compiled.append(shape)
            except JobError as failure:
                fault = f"it would fail on {shape} on an MI355X: {failure.reason}"
                if failure.kind == "refusal":
                    raise InputError(f"not written, as {fault}") from failure
                if failure.kind != "absent":
                    return verdict._replace(faults=[fault])
                not_compiled = not_compiled or failure.reason
    return verdict._replace(compiled=compiled, not_compiled=not_compiled)


def verify(
    bundle: Bundle, problems: Sequence[Problem], timeout: float, compiles: bool = True
) -> Verdict:
    """Settings that cannot serve the task raise. It runs on `problems`, where this machine can."""
    if faults := broken_rules(bundle.text):
        return Verdict([f"the server would refuse it: {fault}" for fault in faults], [], None)
    if others := sorted(bundle.libraries - _ON_THE_SERVER):
        warnings.warn(f"it imports {', '.join(others)}, which the server may lack", stacklevel=1)
    ran, not_run = [], None
    # On a GPU a run is mostly compiling. On a CPU each would use every core.
    pool = Pool(timeout) if any(p.target.kind != "cpu" for p in problems) else Pool(timeout, most=1)
    with tempfile.TemporaryDirectory() as folder, pool:
        Path(path := os.path.join(folder, "submission.py")).write_bytes(bundle.text.encode())
        step = "it cannot be imported"
        try:
            pool.run(_import_job, path)
            _require_plans(pool, path, bundle)
            with pool.spread(partial(pool.run, _run_job, path, bundle.names), problems) as futures:
                for problem, done in zip(problems, futures, strict=True):
                    step = f"it fails on {problem.shape} here"
                    if (row := done.result())["verdict"] == "fail":
                        raise JobError(row["reason"], "error")
                    ran += [problem.shape] * (row["verdict"] == "pass")
                    not_run = not_run or row["reason"]
        except JobError as failure:
            return Verdict([f"{step}: {failure.reason}"], ran, not_run)
        verdict = Verdict([], ran, not_run)
        if not compiles:
            return verdict._replace(not_compiled="--no-compile was given")
        if not is_installed("triton"):
            return verdict._replace(not_compiled="Triton is not installed")
        return _compiled(verdict, path, bundle.names, timeout)
