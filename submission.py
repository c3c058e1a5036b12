"""The task's entry point, for a checkout. To upload, run `mxfp4-mm bundle -o FILE`."""

import os
import sys
from importlib.util import find_spec

if find_spec("mxfp4_mm") is None:
    raise ImportError(
        "This submission.py needs the mxfp4_mm package beside it, and the server takes one file. "
        "Run `mxfp4-mm bundle -o FILE` and upload FILE instead."
    )
if "torch" not in sys.modules:  # HIP reads this when it starts, which it cannot have done yet
    os.environ.setdefault("HIP_FORCE_DEV_KERNARG", "1")

from mxfp4_mm import gemm
from mxfp4_mm.runtime.operands import task_operands
from task import input_t, output_t


def custom_kernel(data: input_t) -> output_t:
    """Run the strategy that MXFP4_STRATEGY names, or `auto`."""
    return gemm(*task_operands(data))
