"""compute-sanitizer over every Hopper variant and the Triton kernels, on ragged shapes."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.backends.cuda.cases import GROUPED_MODES, MODES
from tests.conftest import ROOT


@pytest.mark.hopper
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("part", [*MODES, *GROUPED_MODES, "sm_80", "others"])
def test_clean(tool, part):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", "--print-limit", "6"]
    # cuda-bindings probes for driver calls that may not exist. Each of our own calls is checked.
    command += ["--report-api-errors", "no"]
    command += [
        "--show-backtrace",
        "no",
        sys.executable,
        "-m",
        "tests.backends.cuda.sanitized",
        part,
    ]
    # Without torch's pool, each tensor ends where its allocation does.
    env = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert ("0 errors" if tool == "memcheck" else "(0 errors, 0 warnings)") in done.stdout
