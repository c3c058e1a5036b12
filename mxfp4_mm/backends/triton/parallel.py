"""Run Triton's compiler in threads. It releases the interpreter's lock."""

import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# Triton parses each kernel's source. Before 3.11.8, two threads that parse at once can raise a
# SystemError (CPython's issue 106905).
_THREADS = 1 if sys.version_info < (3, 11, 8) else None


def compile_all(compile_one: Callable[..., object], jobs: Iterable[Sequence[Any]]) -> None:
    """Call `compile_one` with the arguments of each job."""
    with ThreadPoolExecutor(_THREADS) as pool:
        for done in [pool.submit(compile_one, *job) for job in jobs]:
            done.result()
