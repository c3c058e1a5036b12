"""The kernel behind `dequantize`, against the values that the format's table gives."""

import pytest
import torch

pytest.importorskip("triton")

from mxfp4_mm import MXFP4Weight, dequantize, linear
from mxfp4_mm.backends.triton import expand
from tests.backends.triton import test_emulated_code as emulated
from tests.backends.triton.test_kernels import interpreter, run  # noqa: F401

DTYPES = (torch.bfloat16, torch.float32)
VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def blocks(count):
    codes = torch.randint(256, (count, 16), generator=torch.Generator().manual_seed(0))
    scales = torch.arange(count)[:, None] % 256
    nibbles = torch.stack((codes % 16, codes // 16), 2).flatten(1)
    powers = (2.0 ** (scales.double() - 127)).masked_fill(scales == 255, torch.nan)
    return codes.byte(), scales.byte(), torch.cat((VALUES, -VALUES))[nibbles] * powers


def assert_same(result, exact, dtype):
    torch.testing.assert_close(result.cpu(), exact.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("count", [1, 777])
def test_it_is_exact_at_every_scale_byte(run, dtype, count):  # noqa: F811
    codes, scales, exact = blocks(count)
    assert_same(run(expand.expand, codes, scales, dtype), exact, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_its_trial_fails_a_kernel_that_flushes_the_smallest_values(dtype):
    def flushing(*operands):
        return dequantize(*operands).where(operands[1] > 0, 0)

    assert expand.expands_rightly("cpu", dtype, dequantize)
    assert not expand.expands_rightly("cpu", dtype, flushing)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dequantize_takes_it_for_any_view(monkeypatch, dtype):
    monkeypatch.setattr("mxfp4_mm.ops.expand.expand_blocks", None)
    codes, scales, exact = (each.view(6, 50, -1).cuda() for each in blocks(900))
    for view in (lambda it: it, lambda it: it[1:, 3], lambda it: it.transpose(0, 1)):
        assert_same(dequantize(view(codes), view(scales), dtype), view(exact).cpu(), dtype)


@pytest.mark.hopper
def test_it_reaches_past_2_to_the_31_values():
    codes, scales, exact = blocks(777)
    result = dequantize(*(t.cuda().repeat(90000, 1) for t in (codes, scales)), torch.bfloat16)
    assert_same(result[-777:], exact, torch.bfloat16)


@pytest.mark.hopper
def test_the_backward_pass_takes_it(monkeypatch):
    weight = MXFP4Weight.from_float(torch.randn(40, 70))
    expected = weight.dequantize().sum(0).expand(3, -1)
    monkeypatch.setattr("mxfp4_mm.ops.expand.expand_blocks", None)
    x = torch.ones(3, 70, device="cuda", requires_grad=True)
    linear(x, weight.to("cuda")).sum().backward()
    torch.testing.assert_close(x.grad.cpu(), expected)


@emulated.pytestmark
@pytest.mark.parametrize("arch", ["gfx950", "gfx942"])
def test_the_code_is_what_was_emulated(arch):
    codes, scales, _ = (each.to("meta") for each in blocks(5))
    digest = emulated.digest_of_launches(
        arch, lambda: [expand.expand(codes, scales, dtype) for dtype in DTYPES]
    )
    emulated.assert_emulated(f"{arch} expand", digest)
