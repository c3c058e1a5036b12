"""Helpers under the names that the task's eval.py and reference.py import."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from mxfp4_mm.harness.compare import compare
from mxfp4_mm.harness.timing import evict_caches


def set_seed(seed: int = 42) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)  # every GPU too


def verbose_allclose(
    received: torch.Tensor,
    expected: torch.Tensor,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    max_print: int = 5,
) -> tuple[bool, list[str]]:
    """Whether every element is within the tolerance, and lines that say what is not."""
    result = compare(received, expected, rtol, atol, max_print)
    return result.passed, result.details


def make_match_reference(
    reference: Callable[[Any], torch.Tensor], rtol: float = 1e-5, atol: float = 1e-8
) -> Callable[[Any, torch.Tensor], tuple[bool, str]]:
    """A `check_implementation(data, output)` that compares with `reference(data)`."""

    def check(data: Any, output: torch.Tensor) -> tuple[bool, str]:
        passed, details = verbose_allclose(output, reference(data), rtol, atol)
        return passed, "; ".join(details)  # eval.py logs one line for each value

    return check


def clear_l2_cache_large() -> None:
    """Evict the GPU's caches, if there is a GPU."""
    if torch.cuda.is_available():
        evict_caches()
