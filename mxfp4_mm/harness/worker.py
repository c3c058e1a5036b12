"""Running a job so that an error, a crash, an early exit or a hang costs only that job."""

import contextlib
import faulthandler
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any, Literal, Self

import torch

from mxfp4_mm.backends.aiter.backend import aiter_is_installed
from mxfp4_mm.backends.base import is_installed
from mxfp4_mm.errors import Mxfp4Error, describe_error, is_out_of_memory

DEFAULT_TIMEOUT = 180.0
_START_SECONDS = 600.0
_NO_GPU = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}
_READY = b"mxfp4-mm worker\n"
# The pipes move off stdin and stdout before anything is imported that might use those.
_BOOT = """\
import os, sys
requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0), os.dup2(2, 1)
sys.path[:] = sys.argv[1:]
del sys.argv[1:]
from mxfp4_mm.harness.worker import serve
serve(requests, replies)
"""

# "absent" is for a job that needs what this machine lacks, which says nothing against its code.
Kind = Literal["error", "refusal", "memory", "crash", "hang", "absent"]


class JobError(Exception):
    def __init__(self, reason: str, kind: Kind) -> None:
        super().__init__(reason, kind)
        self.reason, self.kind = reason, kind


def _lacked_library(error: BaseException) -> str | None:
    """The library of the server's that `error` comes from lacking."""
    library = (error.name or "").split(".")[0] if isinstance(error, ImportError) else None
    if library == "aiter" and not aiter_is_installed():
        return "AMD's aiter"
    return "Triton" if library == "triton" and not is_installed("triton") else None


def _run_job(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        result = function(*arguments)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # so that a kernel's fault is blamed on its own job
        return result
    except JobError:
        raise
    except (Exception, SystemExit) as error:  # the code on trial may raise anything
        if library := _lacked_library(error):
            raise JobError(f"it needs {library}, which is not installed", "absent") from error
        if is_out_of_memory(error):
            raise JobError(f"too little memory: {describe_error(error)}", "memory") from error
        kind: Kind = "refusal" if isinstance(error, Mxfp4Error) else "error"
        raise JobError(describe_error(error), kind) from error


def _gpu_still_works() -> bool:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    """The worker's loop. Each reply is a result or a failure, with the warnings that it gave."""
    replies.write(b"\n" + _READY)
    replies.flush()
    while requests.peek(1):  # type: ignore[attr-defined]
        function, arguments, seconds = pickle.load(requests)
        faulthandler.dump_traceback_later(seconds + 60, exit=True)  # in case the parent has died
        with warnings.catch_warnings(record=True) as caught:
            try:
                result, failure = _run_job(function, arguments), None
            except JobError as error:
                result, failure = None, error
        is_sound = failure is None or _gpu_still_works()
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.flush()
        pickle.dump((result, failure, is_sound, [str(each.message) for each in caught]), replies)
        replies.flush()
    os._exit(0)  # whatever threads a job has left behind


class Runner:
    """Runs jobs in this process. A job's error comes back as a JobError."""

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return _run_job(function, arguments)

    def close(self) -> None:
        """End whatever runs the jobs."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Worker(Runner):
    """Runs jobs in a process of its own, which is started again after a crash or a hang."""

    def __init__(self, timeout: float = DEFAULT_TIMEOUT, hides_gpus: bool = False) -> None:
        self.timeout, self._variables = timeout, _NO_GPU if hides_gpus else {}
        self._process: subprocess.Popen[bytes] | None = None
        self._output: IO[bytes] | None = None  # what the process has printed in its present job

    def _pass_on_output(self) -> str:
        """Print that here. Return its last error, or else its last line."""
        if not self._output:
            return ""
        self._output.seek(0)
        text = self._output.read().decode(errors="replace")
        self._output.truncate(0)
        sys.stderr.write(text)
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        return ([line for line in lines if "error" in line.lower()] or lines or [""])[-1][:300]

    def kill(self) -> None:
        if (process := self._process) and os.name == "posix":
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it started
        elif process:
            process.kill()

    def close(self) -> None:
        self.kill()
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:
                pass  # which closes the pipes and waits
        if self._output:
            self._pass_on_output()
            self._output.close()
            self._output = None

    @contextlib.contextmanager
    def _watching(self, process: subprocess.Popen[bytes], seconds: float) -> Iterator[None]:
        late = threading.Event()

        def give_up() -> None:
            late.set()
            self.kill()

        timer = threading.Timer(seconds, give_up)
        timer.start()
        try:
            yield
        except (EOFError, BrokenPipeError, pickle.UnpicklingError) as error:
            status, said = process.wait(), self._pass_on_output()
            said = said and f", after it printed: {said}"
            self.close()
            if late.is_set():
                raise JobError(f"it hung: timed out after {seconds:g} seconds", "hang") from error
            if status < 0:
                name = signal.Signals(-status).name if -status in list(signal.Signals) else -status
                raise JobError(f"it crashed with signal {name}{said}", "crash") from error
            raise JobError(f"it exited early, with status {status}{said}", "crash") from error
        finally:
            timer.cancel()
            timer.join()
            self._pass_on_output()

    def _start(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-P", "-c", _BOOT, *map(os.path.abspath, sys.path)]
        self._output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._process = process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env=os.environ | self._variables,
            start_new_session=True,
        )
        with self._watching(process, _START_SECONDS):
            if _READY not in (process.stdout or ()):
                raise EOFError
        return process

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function` stands at the top of one of the package's modules."""
        process = self._process or self._start()
        assert process.stdin and process.stdout
        with self._watching(process, self.timeout):
            pickle.dump((function, arguments, self.timeout), process.stdin)
            process.stdin.flush()
            result, failure, is_sound, messages = pickle.load(process.stdout)
        for message in messages:
            warnings.warn(message, stacklevel=1)
        if not is_sound:
            self.close()
        if failure:
            raise failure
        return result


class Pool(Runner):
    """Workers for jobs that compile. Each starts when it is first needed."""

    def __init__(self, timeout: float, hides_gpus: bool = False, most: int = 8) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._workers = [Worker(timeout, hides_gpus) for _ in range(min(cores or 1, most))]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        worker = self._idle.get()
        try:
            return worker.run(function, *arguments)
        finally:
            self._idle.put(worker)

    @contextlib.contextmanager
    def spread(self, step: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[list[Future]]:
        """Call `step`, which may use `run`, on each item, in as many threads as it has workers."""
        threads = ThreadPoolExecutor(len(self._workers))
        try:
            yield [threads.submit(step, item) for item in items]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()  # a thread that waits for one then closes it
        for _ in self._workers:
            self._idle.get().close()
        for worker in self._workers:
            self._idle.put(worker)
