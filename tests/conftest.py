import functools
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

ROOT = Path(__file__).parent.parent
GOLDEN = Path(os.environ.get("MXFP4_GOLDEN_DIR", ROOT.parent / "shared" / "golden"))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    has_gpu = torch.cuda.is_available()
    if item.get_closest_marker("gpu") and not has_gpu:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("hopper") and not (
        has_gpu and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)
    ):
        pytest.skip("needs an H100 or H200")


@functools.cache
def load_golden(name):
    cases = {}
    with np.load(GOLDEN / f"{name}.npz") as arrays:
        for key, array in arrays.items():
            case, field = key.split(".")
            if array.dtype == np.uint16:
                tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
            else:
                tensor = torch.from_numpy(array)
            cases.setdefault(case, {})[field] = tensor
    return cases


@pytest.fixture(scope="session")
def golden():
    """`golden("quant" | "layout" | "gemm")` gives {case: {field: tensor}} made by aiter."""
    if not GOLDEN.is_dir():
        pytest.skip("aiter's golden vectors are absent; set MXFP4_GOLDEN_DIR")
    return load_golden
