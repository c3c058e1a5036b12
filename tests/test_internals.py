"""The package works on when torch or Python renames a private name."""

import os
import runpy
import subprocess
import sys

import pytest
import torch

from mxfp4_mm.support import internals

WITHOUT_THEM = """
import pkgutil, torch
real = pkgutil.resolve_name
pkgutil.resolve_name = lambda name: real(name + "_renamed")
import os, mxfp4_mm
from tests.helpers import assert_right, operands
inputs = operands(4, 32, 256)
assert_right(mxfp4_mm.gemm(*inputs), *inputs)
weight = mxfp4_mm.MXFP4Weight.from_float(torch.eye(256))
assert all(torch.equal(mxfp4_mm.linear(inputs[0], weight), inputs[0]) for _ in range(2))
os.environ["MXFP4_STRATEGY"] = "read again"
mxfp4_mm.gemm(*inputs)
"""


def test_a_call_needs_none_of_them(request):
    command = [sys.executable, "-c", WITHOUT_THEM]
    done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert "InputError: MXFP4_STRATEGY" in done.stderr, done.stderr


@pytest.fixture(params=["private", "public"])
def names(request, monkeypatch):
    if request.param == "public":
        monkeypatch.setattr("pkgutil.resolve_name", lambda name: os.renamed)
    return runpy.run_path(internals.__file__)


def test_a_changed_variable_is_seen(names, monkeypatch):
    read = names["variables_reader"](["MXFP4_STRATEGY"])
    before = read()
    assert read() == before
    monkeypatch.setenv("MXFP4_STRATEGY", "asm")
    assert read() != before


def test_a_dispatch_mode_is_never_missed(names):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False):
        assert names["in_mode"]()


@pytest.mark.hopper
def test_streams_and_new_tensors(names):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert names["current_stream_handle"](stream.device.index) == stream.cuda_stream
    before = torch.cuda.memory_allocated()
    address = names["borrow_on_gpu"](4096, stream.cuda_stream)
    assert torch.cuda.memory_allocated() == before + 4096
    names["give_back_on_gpu"](address)
    assert torch.cuda.memory_allocated() == before
    new = names["allocate_on_gpu"]((2, 3), (3, 1), torch.bfloat16)
    assert (new.shape, new.dtype, new.is_cuda, new.is_contiguous()) == (
        (2, 3),
        torch.bfloat16,
        1,
        1,
    )
