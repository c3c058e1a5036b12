"""compute-sanitizer over every Hopper variant and the Triton kernels, on ragged shapes."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT

SCRIPT = """
import os, torch
from mxfp4_mm import gemm
from mxfp4_mm.harness.inputs import make_inputs
from mxfp4_mm.backends.hopper.launch import plan_hopper
from mxfp4_mm.backends.hopper.selection import hopper_variants
from mxfp4_mm.shapes import Shape

def inputs(*shape):
    a, _, _, *weight = make_inputs(*shape, 0, "cpu")
    return a.cuda(), *(tensor.view(torch.uint8).cuda() for tensor in weight)

for k in (64, 2880):
    for config in hopper_variants(k):
        shape = Shape(config.tile_m + 3, config.tile_n + 16, k)
        a, *weight = inputs(*shape)
        plan_hopper(shape, config, a.device)(a, *weight)
os.environ["MXFP4_BACKEND"] = "triton"
for strategy in ("default", "fused"):
    for shape in ((5, 48, 128), (33, 80, 1664)):
        gemm(*inputs(*shape), strategy=strategy)
torch.cuda.synchronize()
"""


@pytest.mark.hopper
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_clean(tool):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", "--print-limit", "6"]
    # cuda-bindings probes for driver calls that may not exist. Each of our own calls is checked.
    command += ["--report-api-errors", "no"]
    command += ["--show-backtrace", "no", sys.executable, "-c", SCRIPT]
    # Without torch's pool, each tensor ends where its allocation does.
    env = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert ("0 errors" if tool == "memcheck" else "(0 errors, 0 warnings)") in done.stdout
