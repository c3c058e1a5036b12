"""The task's types, under the names that its eval.py and submissions import."""

from mxfp4_mm.harness.task_files.task import TestSpec, input_t, output_t

__all__ = ["TestSpec", "input_t", "output_t"]
