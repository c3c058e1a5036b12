"""The task's inputs and its check, under the names that its eval.py imports."""

from mxfp4_mm.harness.task_files.reference import check_implementation, generate_input, ref_kernel

__all__ = ["check_implementation", "generate_input", "ref_kernel"]
