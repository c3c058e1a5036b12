"""Helpers under the names that the task's eval.py and reference.py import."""

from mxfp4_mm.harness.task_files.utils import (
    clear_l2_cache_large,
    make_match_reference,
    set_seed,
    verbose_allclose,
)

__all__ = ["clear_l2_cache_large", "make_match_reference", "set_seed", "verbose_allclose"]
