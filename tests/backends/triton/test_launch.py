"""Compiling in threads, and for an older GPU than the real one."""

import ast
import subprocess
import time
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

import triton

from mxfp4_mm.backends.triton.config import FusedConfig
from mxfp4_mm.backends.triton.expand import checked_expand
from mxfp4_mm.backends.triton.experts import TritonSteps
from mxfp4_mm.backends.triton.family import TRITON, meta_operands
from mxfp4_mm.backends.triton.inspection import compile_for, driver_of
from mxfp4_mm.backends.triton.launch import checked, compile_all
from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.problem import Problem, Settings
from mxfp4_mm.shapes import Shape
from mxfp4_mm.target import Target
from tests.backends.triton.test_linear import layer

H100 = Target(torch.device("meta"), "", "sm_90", 132)


class Garbage:
    """When it is collected in the middle of a parse, it lets another thread run."""

    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(0.001)


def test_jobs_may_parse_source_as_triton_does():
    trees = []

    def parse(depth):
        if depth:
            return parse(depth - 1)
        Garbage()
        trees.append(len(ast.parse("y = f(x + 1)\n" * 200).body))

    compile_all(parse, [(job % 7,) for job in range(50)])
    assert trees == [200] * 50


def test_a_failed_job_raises():
    with pytest.raises(ZeroDivisionError):
        compile_all(divmod, [(1, 1), (1, 0), (1, 1)])


def test_meta_tensors_launch_nothing_even_after_a_real_call(monkeypatch):
    """Their addresses are null, and a second binding of one kernel passes them again."""
    monkeypatch.setattr("mxfp4_mm.backends.triton.launch.launches_of", lambda *_: [])
    launched = []
    run = checked(launched.append, H100, lambda _: True)
    for device in ("meta", "cpu", "meta", "cpu"):
        run(torch.empty(1, device=device))
    assert [each.device.type for each in launched] == ["cpu", "cpu"]


def multiply(problem, config=None):
    TRITON.build(problem, config or TRITON.default(problem))[1](*meta_operands(problem))


def meta(*size, dtype=torch.uint8):
    return torch.empty(size, dtype=dtype, device="meta")


def gate(target):
    TritonSteps(target).run("swiglu", [meta(1, 64, dtype=torch.bfloat16)], [1.0, None, 0.0, False])


def expand(target):
    checked_expand(target, torch.bfloat16)(meta(4, 16), meta(4, 1), torch.bfloat16)


def linear(target):
    multiply(layer(target, "fp8", 64, 128, 2048))


def task(target):
    multiply(Problem(Shape(128, 64, 512), target, Settings()))


@pytest.mark.parametrize(
    "call", [gate, *(pytest.param(each, marks=pytest.mark.slow) for each in (expand, linear, task))]
)
def test_a_stand_in_runs_the_older_gpus_ptx_in_a_binary_of_its_own(call, tmp_path):
    a100 = replace(H100, arch="sm_80")
    theirs = compile_for(a100, call, a100)
    ours = compile_for(H100, call, replace(a100, is_stand_in=True))
    for (own, *_), (their, *_) in zip(ours, theirs, strict=True):
        assert own.asm["ptx"] == their.asm["ptx"] and ".target sm_80\n" in own.asm["ptx"]
        assert own.metadata.shared == their.metadata.shared and not own.metadata.launch_pdl
        (binary := tmp_path / "kernel.cubin").write_bytes(own.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", binary]
        assert "code for sm_90" in subprocess.check_output(command, text=True)
    assert ".target sm_90a" in compile_for(H100, call, H100)[-1].compiled.asm["ptx"]


@pytest.mark.slow
def test_a_stand_in_refuses_tiles_that_only_the_real_gpu_has_room_for(monkeypatch):
    monkeypatch.setattr(triton.runtime.driver, "_active", driver_of(H100))
    monkeypatch.setattr("mxfp4_mm.backends.triton.launch.require_right", lambda *_: None)
    a100, a10 = (replace(H100, arch=arch, is_stand_in=True) for arch in ("sm_80", "sm_86"))
    config = FusedConfig(64, 64, 256, 4, 4)
    multiply(layer(a100, "bf16", 64, 64, 2048), config)
    with pytest.raises(UnsupportedError, match=r"too large for sm_86: .* it has 101376"):
        multiply(layer(a10, "bf16", 64, 64, 2048), config)
