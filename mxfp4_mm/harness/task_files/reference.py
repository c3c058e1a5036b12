"""The task's inputs and its check, under the names that its eval.py imports."""

from mxfp4_mm.harness.compare import ATOL, RTOL
from mxfp4_mm.harness.inputs import make_inputs
from mxfp4_mm.harness.task_files.task import input_t, output_t
from mxfp4_mm.harness.task_files.utils import make_match_reference
from mxfp4_mm.harness.task_reference import reference_gemm


def generate_input(m: int, n: int, k: int, seed: int) -> input_t:
    """Seeded inputs on the GPU, or on the CPU if there is none."""
    return make_inputs(m, n, k, seed)


def ref_kernel(data: input_t) -> output_t:
    """aiter's GEMM where it can run, and a float64 product elsewhere."""
    a, _, _, b_shuffle, b_scale_sh = data
    return reference_gemm(a, b_shuffle, b_scale_sh)


check_implementation = make_match_reference(ref_kernel, rtol=RTOL, atol=ATOL)
