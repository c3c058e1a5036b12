"""Running a plan on the task's inputs and checking what comes back."""

import os

import torch

from mxfp4_mm.backends.graphs import GRAPHS, capture_graphs
from mxfp4_mm.errors import InputError
from mxfp4_mm.harness.compare import Comparison, compare
from mxfp4_mm.harness.inputs import make_inputs
from mxfp4_mm.harness.oracle import exact_gemm
from mxfp4_mm.problem import Gemm
from mxfp4_mm.shapes import TASK_SEEDS, Shape


def require_memory(shape: Shape, device: torch.device) -> None:
    """Refuse a shape whose trial cannot fit, before anything is allocated."""
    m, n, k = shape
    needed = 24 * m * k + 8 * n * k + 32 * m * n  # the float64 reference takes most of it
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    elif hasattr(os, "sysconf"):
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    else:
        return
    if needed > total:
        raise InputError(
            f"shape {shape}: checking it takes about {needed / 2**30:.0f} GiB, "
            f"and {device} has {total / 2**30:.0f} GiB"
        )


class Trial:
    """Two sets of inputs for one shape, with their reference results."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        GRAPHS.clear()  # those of the shape before
        seed = TASK_SEEDS.get(shape, 0)
        self.operands = []
        for a, _, _, *weight in (make_inputs(*shape, seed + step, device) for step in (0, 13)):
            self.operands.append((a, *(tensor.view(torch.uint8) for tensor in weight)))
        self.expected = [exact_gemm(*operands) for operands in self.operands]

    def check(self, run: Gemm) -> Comparison:
        """Both calls come before either comparison, so stale and overwritten results fail."""
        with capture_graphs():
            outputs = [run(*operands) for operands in self.operands]
        results = map(compare, outputs, self.expected)
        return max(results, key=lambda result: (not result.passed, result.largest_error or 0))
