"""Compile, check and time entrants on cells, for `benchmarks.peers` and `benchmarks.experts`."""

import argparse
import itertools
import multiprocessing
import re
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from datetime import date
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from triton.errors import TritonError

from benchmarks.operands import WrongResult
from benchmarks.tables import Record, is_compared, print_tables, save
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.support.files import require_writable

Calls = Sequence[Callable[[], torch.Tensor]]  # which follow each other in a graph

# How the libraries and their compilers refuse a shape, and how a check refuses a result.
_REFUSALS = (AssertionError, RuntimeError, ValueError, TritonError, WrongResult)
_DISTRIBUTIONS = {"humming": "humming-kernels", "vllm": "vllm", "triton": "triton"}


class Job(NamedTuple):
    """One entrant on one cell. Humming has a job for each of its settings, and the best counts."""

    cell: Any  # a named tuple, whose `m` is the number of rows or tokens
    name: str
    padding: int = 0  # N is padded to a multiple of this
    overlap: bool = False  # programmatic dependent launch


# From a job and whether it will be timed, to its calls. Those to be timed have been checked.
Prepare = Callable[[Job, bool], Calls]


def _spelling(name: str) -> str:
    return re.sub(r"\W+", "-", name.lower())


def add_arguments(parser: argparse.ArgumentParser, names: Sequence[str]) -> None:
    parser.add_argument(
        "--entrants",
        nargs="+",
        choices=[*map(_spelling, names)],
        help="the default is those that are installed",
    )
    parser.add_argument(
        "--ratios-only", action="store_true", help="skip each time that no ratio needs"
    )
    parser.add_argument(
        "--humming-padding",
        nargs="+",
        type=int,
        default=[128, 256],
        help="Humming pads N to a multiple of each, and the best counts; vLLM gives it 256",
    )
    parser.add_argument(
        "--humming-overlap",
        nargs="+",
        choices=["off", "on"],
        default=["off", "on"],
        help="its dependent launch, likewise; vLLM leaves it off",
    )
    parser.add_argument("-o", "--output", type=Path, help="a JSON file, written after every cell")


def chosen_entrants(needs: Mapping[str, Sequence[str]], asked: Sequence[str] | None) -> list[str]:
    """`needs` has the packages of each entrant."""
    names = []
    for name, packages in needs.items():
        if asked and _spelling(name) not in asked:
            continue
        missing = " and ".join(each for each in packages if not find_spec(each))
        if missing and asked:
            raise SystemExit(f"{name} needs {missing}")
        if missing:
            print(f"{name} is left out, because it needs {missing}.")
        else:
            names.append(name)
    return names


def jobs_of(
    cell: Any, widths: Sequence[int], names: Sequence[str], options: argparse.Namespace
) -> Iterator[Job]:
    """`widths` has the N of each of the cell's weights."""
    paddings = {tuple(-n % each for n in widths): each for each in options.humming_padding}
    for name in names:
        if options.ratios_only and not is_compared(name, cell._asdict(), current_settings().arch):
            continue
        if name.startswith("Humming"):
            for padding, overlap in itertools.product(paddings.values(), options.humming_overlap):
                yield Job(cell, name, padding, overlap == "on")
        else:
            yield Job(cell, name)


def require_work(jobs: Sequence[Job], output: Path | None) -> None:
    if output:
        require_writable(output)
    if not jobs:
        raise SystemExit("these options leave nothing to time")
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")


def _attempt(prepare: Prepare, job: Job, is_timed: bool) -> Calls | str:
    """The calls, or why there are none. A fault of the GPU ends the run, since nothing survives."""
    try:
        calls = prepare(job, is_timed)
        for call in calls:  # so that no graph captures what only a first call does
            call()
        return calls
    except _REFUSALS as error:
        return f"{type(error).__name__}: {' '.join(str(error).split()) or _place_of(error)}"[:400]
    finally:
        try:
            torch.cuda.synchronize()
        except RuntimeError as fault:
            raise RuntimeError(f"the GPU faulted in {job}") from fault


def _place_of(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{frame.line} in {Path(frame.filename).name}"


@torch.no_grad()
def _compile(prepare: Prepare, job: Job) -> None:
    """A refusal is reported when the timed run meets it again."""
    _attempt(prepare, job, is_timed=False)
    torch.cuda.empty_cache()


def compile_in_parallel(prepare: Prepare, jobs: Sequence[Job]) -> None:
    """Fill the compilers' caches on disk. The driver builds Marlin's PTX once, for all shapes."""
    start = time.monotonic()
    marlin = [job for job in jobs if job.name == "Marlin"]
    jobs = [*marlin[:1], *(job for job in jobs if job not in marlin)]
    pool = ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"))
    try:
        for done in as_completed([pool.submit(_compile, prepare, job) for job in jobs]):
            done.result()
    finally:
        pool.shutdown(cancel_futures=True)
    print(f"Compiled for {len(jobs)} jobs in {time.monotonic() - start:.0f} s.", flush=True)


def describe_run() -> dict[str, str]:
    run = {"gpu": torch.cuda.get_device_name(), "torch": str(torch.__version__)}
    run |= {name: metadata.version(own) for name, own in _DISTRIBUTIONS.items() if find_spec(name)}
    if arch := current_settings().arch:
        run["arch"] = arch
    return run | {"date": str(date.today())}


@torch.no_grad()
def race(
    prepare: Prepare,
    measure: Callable[[Any, Calls], dict[str, float]],
    jobs: Sequence[Job],
    output: Path | None,
) -> None:
    """Time the jobs and print the tables. The exit status says whether any job has no time."""
    torch.cuda.set_stream(torch.cuda.Stream())
    run = describe_run()
    records: list[Record] = []
    for cell, own in itertools.groupby(jobs, lambda job: job.cell):
        shown = []
        for job in own:
            record = {"name": job.name, **cell._asdict()}
            if job.padding:
                record |= {"padding": job.padding, "overlap": job.overlap}
            if isinstance(calls := _attempt(prepare, job, is_timed=True), str):
                records.append(record | {"failure": calls})
                shown.append(f"{job.name} {calls}")
            else:
                times = {method: round(each, 2) for method, each in measure(cell, calls).items()}
                records.append(record | times)
                shown.append(f"{job.name} {' / '.join(map(str, times.values()))}")
        print(*cell, "|", ", ".join(shown), flush=True)
        if output:
            save(output, run, records)
        torch.cuda.empty_cache()
    print_tables(records, run.get("arch"))
    if failures := sum("failure" in record for record in records):
        raise SystemExit(f"{failures} of {len(records)} jobs have no time")
