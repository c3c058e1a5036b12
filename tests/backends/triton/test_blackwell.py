"""The scaled tensor cores of sm_100 and sm_120. Their kernels are compiled and interpreted."""

import re

import pytest
import torch

pytest.importorskip("triton")

from mxfp4_mm.backends.triton.config import FusedConfig
from mxfp4_mm.backends.triton.family import TRITON
from mxfp4_mm.backends.triton.inspection import inspect_problem, summarize
from mxfp4_mm.problem import Problem, Settings
from mxfp4_mm.shapes import TASK_SHAPES, Shape
from mxfp4_mm.strategies.auto import untuned_choice
from mxfp4_mm.target import Target
from tests.backends.triton.test_kernels import interpreter  # noqa: F401
from tests.backends.triton.test_linear import assert_right_on_a_hard_case, default_tiles, layer

B200 = Target(torch.device("meta"), "", "sm_100", 148)
RTX_5090 = Target(torch.device("meta"), "", "sm_120", 170)
on_both = pytest.mark.parametrize("target", [B200, RTX_5090], ids=lambda target: target.arch)


def assert_scaled_and_fits(problem):
    inspection = inspect_problem(problem, TRITON.default(problem))
    ptx = "".join(each.compiled.asm["ptx"] for each in inspection.launches)
    products = re.findall(r"(?:tcgen05\.mma|mma\.sync)\S*", ptx)
    unit = "tcgen05" if problem.target is B200 else "mma.sync"
    kind = "mxf8f6f4" if problem.operation.activations == "fp8" else "mxf4"
    assert products and all(re.match(f"{unit}.*::{kind}.*block_scale", each) for each in products)
    report = summarize(inspection)
    assert report["scaled_mfma"] == report["matrix_instructions"] > 0, problem.label
    assert report["spills"] == 0, problem.label
    assert report["lds_bytes"] <= problem.target.capabilities.shared_bytes, problem.label


def test_one_row_reaches_the_scaled_instruction_that_takes_128():
    assert_scaled_and_fits(layer(B200, "mxfp4", 1, 128, 512))


@pytest.mark.slow
@on_both
@pytest.mark.parametrize("activations", ["mxfp4", "fp8"])
def test_every_default_tile_of_linear_is_scaled(target, activations):
    for problem in default_tiles(target, activations):
        assert_scaled_and_fits(problem)


@pytest.mark.slow
@on_both
def test_the_tasks_call_is_scaled(target):
    for shape in (*TASK_SHAPES, Shape(19, 176, 1856), Shape(4096, 8192, 8192)):
        assert_scaled_and_fits(Problem(shape, target, Settings()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "config"),
    [
        (Problem(Shape(64, 64, 256), B200, Settings()), FusedConfig(64, 64)),
        (layer(B200, "mxfp4", 16, 64, 256), FusedConfig(16, 64, 128, 4, 2, quantize_once=True)),
        (layer(B200, "fp8", 16, 128, 256), FusedConfig(16, 128, 128, 2, 2)),
        (layer(B200, "bf16", 16, 128, 256), FusedConfig(16, 128, 128, 4, 2)),
    ],
    ids=["task", "narrow", "two_warps", "bf16"],
)
def test_other_tiles_never_get_tritons_software_product(problem, config):
    """It reads scale byte 0 as zero."""
    for each in inspect_problem(problem, config).launches:
        assert "dot_scaled" not in each.compiled.asm["ttir"]


@pytest.mark.slow
@on_both
@pytest.mark.parametrize("activations", ["mxfp4", "fp8"])
def test_the_operands_of_the_scaled_product_are_right(interpreter, target, activations):  # noqa: F811
    """sm_100 takes the weight first, and sm_120 takes it as FP8 where x is."""
    config = TRITON.default(layer(target, activations, 16, 41, 288))
    assert_right_on_a_hard_case(
        lambda *given: interpreter(*given, target), config, activations, 19, 41, 288, [4, 4, 16]
    )


@on_both
def test_auto_keeps_large_m_on_our_kernels(target):
    assert untuned_choice(Problem(Shape(4096, 4096, 4096), target, Settings())).name == "fused"
