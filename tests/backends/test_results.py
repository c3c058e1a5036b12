"""Every implementation of ours gives the task's result, at the edges too."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mxfp4_mm import dequantize, gemm, pack_weight
from mxfp4_mm.harness.compare import compare
from tests.helpers import OWN_PATHS, assert_right, operands

pytestmark = pytest.mark.parametrize(("device", "strategy", "backend"), OWN_PATHS)


@pytest.fixture(autouse=True)
def choose(clean_environment, monkeypatch, device, strategy, backend):
    monkeypatch.setenv("MXFP4_STRATEGY", strategy)
    monkeypatch.setenv("MXFP4_BACKEND", backend)


def seeded_shapes(count):
    pick = random.Random(4)
    sizes = (1, 2, 7, 9, 17, 31, 33, 65, 130, 300)
    return [
        (m, 16 * pick.randint(1, 40), 64 * pick.randint(1, 30)) for m in pick.sample(sizes, count)
    ]


# Shapes on which other MXFP4 GEMMs have failed: padding read at K = 128 and 1664, and split K.
KNOWN = [(5, 48, 128), (33, 80, 1664), (1, 7168, 768), (32, 8192, 8192), (1, 16, 64)]


@pytest.mark.parametrize("shape", KNOWN + seeded_shapes(6), ids=str)
def test_shape(device, shape):
    inputs = operands(*shape, device=device)
    result = gemm(*inputs)
    assert_right(result, *inputs)
    assert device == "cpu" or torch.equal(gemm(*inputs), result)


def test_golden_products(device, golden):
    for name, case in golden("gemm").items():
        result = gemm(*(case[field].to(device) for field in ("A", "B_shuffle", "B_scale_sh")))
        assert compare(result.cpu(), case["C"]).passed, name


def rounded(a):
    """A as the GEMM sees it, read back through an identity matrix."""
    return gemm(a, *pack_weight(torch.eye(64, dtype=torch.bfloat16, device=a.device)))


def test_literal_roundings(device):
    a = torch.zeros(2, 64, dtype=torch.bfloat16, device=device)
    a[:, :4] = torch.tensor([[4, 1.25, 0.25, 2.5], [2, -0.625, 0, 0]])
    assert rounded(a)[:, :4].tolist() == [[4, 1, 0, 2], [2, -0.5, 0, 0]]  # -1 at scale byte 126


def test_a_is_rounded_as_aiter_rounds_it(device, golden):
    cases = [case for name, case in golden("quant").items() if not name.startswith("nonfinite")]
    x = torch.cat([case["x"].reshape(-1, 32) for case in cases]).repeat(1, 2)
    expected = [dequantize(c["q"], c["scale"], torch.bfloat16).reshape(-1, 32) for c in cases]
    assert torch.equal(rounded(x.to(device)).cpu(), torch.cat(expected).repeat(1, 2))


@pytest.mark.parametrize("exponent", [-128, -120, -3, 2, 60, 120])
def test_tiny_times_huge(device, exponent):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(rows, 128, generator=generator) for rows in (5, 48))
    a, b = (a * 2.0**exponent).bfloat16(), (b * 2.0 ** min(-exponent, 124)).bfloat16()
    inputs = a.to(device), *pack_weight(b.to(device))
    result = gemm(*inputs)
    assert_right(result, *inputs)
    assert result.abs().max() > 0.5


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf, 1.75 * 2.0**127])
def test_a_nonfinite_value_makes_its_row_nan_and_no_other(device, bad):
    a, *weight = operands(33, 80, 1664, device=device)
    clean = gemm(a, *weight)
    a[3, 1000] = a[32, 0] = bad
    clean[3] = clean[32] = torch.nan
    torch.testing.assert_close(gemm(a, *weight), clean, rtol=0, atol=0, equal_nan=True)


def test_inputs_changed_in_place_are_seen_and_old_results_survive(device):
    inputs = operands(5, 48, 128, device=device)
    before = [tensor.clone() for tensor in inputs]
    first = gemm(*inputs)
    for tensor, new in zip(inputs, operands(5, 48, 128, seed=1, device=device), strict=True):
        tensor.copy_(new)
        assert_right(gemm(*inputs), *inputs)
    assert_right(first, *before)


def test_two_threads_on_their_own_streams(device):
    sets = [operands(33, 80, 1664, seed, device) for seed in (1, 2)]
    expected = [gemm(*inputs) for inputs in sets]
    if device == "cuda":
        torch.cuda.synchronize()

    def work(inputs):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            results = torch.stack([gemm(*inputs) for _ in range(100 if device == "cuda" else 5)])
            return results.cpu()

    with ThreadPoolExecutor(2) as pool:
        for results, wanted in zip(pool.map(work, sets), expected, strict=True):
            assert (results == wanted.cpu()).all()
