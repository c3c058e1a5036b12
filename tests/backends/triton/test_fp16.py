"""`activations="fp16"`: the scales that fp16 holds, the others, and what the difference costs."""

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from mxfp4_mm.backends.triton.config import FusedConfig
from mxfp4_mm.backends.triton.family import TRITON
from mxfp4_mm.backends.triton.fp16 import tl_exceeds_fp16, tl_note_scales
from mxfp4_mm.backends.triton.inspection import inspect_problem, summarize
from mxfp4_mm.target import MI355X
from tests.backends.triton.test_defaults import MI300X
from tests.backends.triton.test_kernels import interpreter, run  # noqa: F401
from tests.backends.triton.test_linear import exact_product, layer, product

EDGES = [0, 47, 48, 90, 103, 104, 140, 141, 254, 255]


@pytest.mark.parametrize(
    "scale_bytes", [EDGES, pytest.param(range(256), marks=pytest.mark.slow)], ids=["edges", "all"]
)
def test_one_product_is_exact_at_any_scale(run, scale_bytes):  # noqa: F811
    """Each tile of 32 columns has one scale byte, in one block, and each column has one code."""
    random, n, k = torch.Generator().manual_seed(0), 32 * len(scale_bytes), 352
    sizes = 2 ** torch.linspace(-24, 15, 16).round()[:, None]
    x = ((1 + torch.rand(16, k, generator=random) * 0.99) * sizes).half()
    column = torch.arange(n)
    block, byte = column // 32 % (k // 32), torch.randint(16, (n,), generator=random)
    codes = torch.zeros(1, n, k // 2, dtype=torch.uint8)
    codes[0, column, block * 16 + byte] = (column % 16 << column // 16 % 2 * 4).byte()
    scales = torch.full((1, n, k // 32), 127, dtype=torch.uint8)
    scales[0, column, block] = torch.tensor(scale_bytes).byte().repeat_interleave(32)
    operands = x, codes, scales, torch.zeros(1, n).half()
    result = run(product, FusedConfig(16, 32, 128, 2, split_k=2), "fp16", None, *operands)
    expected = exact_product("fp16", None, *operands).half()
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@triton.jit
def exceeds_kernel(out_ptr):
    scales = tl.full((1,), tl.program_id(0), tl.uint8)
    notes = tl_note_scales(tl.zeros_like(scales), scales)
    tl.store(out_ptr + tl.program_id(0), tl_exceeds_fp16(notes))


def scales_that_exceed():
    exceeds_kernel[(256,)](out := torch.empty(256, dtype=torch.int32))
    return out.nonzero().flatten().tolist()


def test_ordinary_scales_and_blocks_of_zeros_stay_on_the_fast_loop(interpreter):  # noqa: F811
    assert interpreter(scales_that_exceed) == [*range(48, 104), *range(141, 256)]


@pytest.mark.slow
@pytest.mark.parametrize("m", [1, 4096])
@pytest.mark.parametrize("target", [MI355X, MI300X], ids=lambda target: target.arch)
def test_the_loop_issues_about_what_that_of_bf16_does(target, m):
    problems = [layer(target, activations, m, 4096, 14336) for activations in ("bf16", "fp16")]
    bf16, fp16 = (summarize(inspect_problem(each, TRITON.default(each))) for each in problems)
    assert fp16["issue_floor_us"] <= 1.15 * bf16["issue_floor_us"]
