import pytest
import torch

from mxfp4_mm.harness.compare import compare
from mxfp4_mm.harness.inputs import make_inputs
from mxfp4_mm.harness.oracle import exact_gemm
from mxfp4_mm.runtime.machine import default_device
from mxfp4_mm.target import ARCHITECTURES

GPUS = GFX950, _, NVIDIA = [ARCHITECTURES[arch] for arch in ("gfx950", "gfx942", "sm_86")]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CPU_STRATEGIES = ["default", "asm", "csv", "auto"]
GPU_STRATEGIES = ["default", "asm", "csv", "graph", "fused", "auto"]
# (device, strategy, backend) for each of our own implementations.
OWN_PATHS = [
    ("cpu", "default", "torch"),
    pytest.param("cuda", "default", "triton", marks=pytest.mark.gpu),
    pytest.param("cuda", "graph", "triton", marks=pytest.mark.gpu),
    pytest.param("cuda", "fused", "triton", marks=pytest.mark.gpu),
    pytest.param("cuda", "fused", "hopper", marks=pytest.mark.hopper),
]


def operands(m, n, k, seed=0, device=None):
    """(a, b_shuffle, b_scale_sh), with NaN in the scales' padding."""
    a, _, _, b_shuffle, b_scale_sh = make_inputs(m, n, k, seed, device or default_device())
    return a, b_shuffle.view(torch.uint8), b_scale_sh.view(torch.uint8)


def assert_right(result, *inputs):
    comparison = compare(result, exact_gemm(*inputs))
    assert comparison.passed, comparison.details


def plugin_source(name, body="pass"):
    """A strategy that runs the statement `body` in each call, and then gives the right result."""
    return f"""
import os, time, torch
from mxfp4_mm import Plan, Strategy
from mxfp4_mm.backends.torch.backend import torch_gemm

def run(a, b, scales):
    {body}
    return torch_gemm(a, b, scales)

MINE = Strategy("{name}", "", lambda _: None, lambda _: Plan("{name}", "torch", "mine", run))
"""
