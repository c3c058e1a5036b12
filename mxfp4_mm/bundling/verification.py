"""Trying a bundle before it is written: it must import, plan for an MI355X, and be right here."""

import contextlib
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mxfp4_mm.backends.base import is_installed
from mxfp4_mm.backends.triton.inspection import inspect_problem
from mxfp4_mm.bundling.bundle import SUPPLIED_MODULES, Bundle
from mxfp4_mm.bundling.flatten import PACKAGE
from mxfp4_mm.bundling.server_rules import broken_rules
from mxfp4_mm.errors import InputError, describe_error
from mxfp4_mm.harness.jobs import judge, load_submission
from mxfp4_mm.harness.worker import JobError, Worker
from mxfp4_mm.problem import Problem, Settings
from mxfp4_mm.shapes import TASK_SHAPES, Shape
from mxfp4_mm.target import MI355X, Target

_ON_THE_SERVER = {"torch", "triton", "aiter", "numpy", *SUPPLIED_MODULES, *sys.stdlib_module_names}


class Verdict(NamedTuple):
    faults: list[str]
    ran: list[Shape]  # right on this machine
    not_run: str | None  # why the other shapes were not run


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


def _plan_job(path: str, names: dict[str, str], shape: Shape) -> str | None:
    """Why `shape` has no plan on an MI355X. It plans as far as this machine's libraries allow."""
    bundle, is_real = _load(path), torch.cuda.is_available() and bool(torch.version.hip)
    # The server has every library, and aiter's table leaves room for a row at each task shape.
    answers = {"is_installed": lambda *package: True, "aiter_own_row": lambda shape: None}
    pretended = {names[name]: answer for name, answer in answers.items() if name in names}
    with _changed(bundle, pretended), _without(PACKAGE, "aiter"):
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


def _fit_job(shape: Shape, config: Any) -> str | None:
    launches = inspect_problem(Problem(shape, MI355X, Settings()), config).launches
    needed = max(launch.compiled.metadata.shared for launch in launches)
    fits = needed <= MI355X.capabilities.shared_bytes
    return None if fits else f"its tuned configuration needs {needed:,} bytes of LDS"


def _run_job(path: str, names: dict[str, str], problem: Problem) -> dict[str, Any]:
    bundle = _load(path)

    def kernel(data: Sequence[torch.Tensor]) -> torch.Tensor:
        with _without(PACKAGE):
            return bundle["custom_kernel"](data)

    own = _problem(bundle, names, problem.shape, problem.target)
    if reason := bundle[names["strategy_named"]](own.settings.strategy).refusal(own):
        return {"verdict": "skipped", "reason": str(reason)}
    return judge(kernel, problem, runs=0)


def _require_plans(worker: Worker, path: str, bundle: Bundle) -> None:
    for shape in TASK_SHAPES:
        key = Problem(shape, MI355X, bundle.settings).tuning_key("triton")
        try:
            reason = worker.run(_plan_job, path, bundle.names, shape)
            if not reason and key in bundle.settings.tuned and is_installed("triton"):
                reason = worker.run(_fit_job, shape, bundle.settings.tuned[key])
        except JobError as failure:
            reason = failure.reason
        if reason:
            raise InputError(f"not written, as it has no plan for {shape} on an MI355X: {reason}")


def verify(bundle: Bundle, problems: Sequence[Problem], timeout: float) -> Verdict:
    """Settings that cannot serve the task raise. It runs on `problems`, where this machine can."""
    if faults := broken_rules(bundle.text):
        return Verdict([f"the server would refuse it: {fault}" for fault in faults], [], None)
    if others := sorted(bundle.libraries - _ON_THE_SERVER):
        warnings.warn(f"it imports {', '.join(others)}, which the server may lack", stacklevel=1)
    ran, not_run = [], None
    with tempfile.TemporaryDirectory() as folder, Worker(timeout) as worker:
        Path(path := os.path.join(folder, "submission.py")).write_bytes(bundle.text.encode())
        step = "it cannot be imported"
        try:
            worker.run(_import_job, path)
            _require_plans(worker, path, bundle)
            for problem in problems:
                step = f"it fails on {problem.shape} here"
                row = worker.run(_run_job, path, bundle.names, problem)
                if row["verdict"] == "fail":
                    raise JobError(row["reason"], "error")
                ran += [problem.shape] * (row["verdict"] == "pass")
                not_run = not_run or row["reason"]
        except JobError as failure:
            return Verdict([f"{step}: {failure.reason}"], ran, not_run)
    return Verdict([], ran, not_run)
