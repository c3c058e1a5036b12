"""The kernels around the experts' products, and their twins, against plain Python and float64."""

import itertools
import math

import pytest
import torch

pytest.importorskip("triton")

from mxfp4_mm.backends.torch import experts as torch_experts
from mxfp4_mm.backends.triton.experts import TritonSteps
from mxfp4_mm.backends.triton.inspection import compile_for
from mxfp4_mm.target import Target, target_of
from tests.backends.triton.test_kernels import interpreter, on_gpu  # noqa: F401

WIDTH = 2200  # more than one piece of a row, and no whole number of them


def in_triton(step, first, *more):
    return getattr(TritonSteps(target_of(first.device)), step)(first, *more)


@pytest.fixture(params=["twin", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def step(request):
    if request.param == "twin":
        return lambda name, *arguments: getattr(torch_experts, name)(*arguments)
    run = on_gpu if request.param == "gpu" else request.getfixturevalue("interpreter")
    return lambda *arguments: run(in_triton, *arguments)


def assert_rounded_once(result, exact, slack):
    """`slack` is float32's error, and the rest is half a step of the result's type."""
    allowed = torch.finfo(result.dtype).eps / 2 * exact.abs() + slack
    assert torch.equal(result.isnan(), exact.isnan())
    assert not ((result.double() - exact).abs() > allowed).any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "choices", "experts", "width", "dtype"),
    [
        (1, 4, 32, WIDTH, torch.int64),
        (7, 6, 5, WIDTH, torch.int32),
        (32, 8, 1, 32, torch.int64),  # the most pairs that one launch sorts
        (43, 6, 33, WIDTH, torch.int64),
        (70, 61, 3, 32, torch.int32),  # more pairs than the counting sort takes at a time
    ],
)
def test_the_sort_is_stable_and_puts_strays_last(step, tokens, choices, experts, width, dtype):
    torch.manual_seed(tokens)
    x = torch.randn(tokens, width).bfloat16()
    index = torch.randint(-1, experts + 1, (tokens, choices), dtype=dtype)
    index[0, 1] = 2**32 if dtype is torch.int64 else -(2**31)  # whose low bits name expert 0
    bins = [each if 0 <= each < experts else experts for each in index.flatten().tolist()]
    order = sorted(range(len(bins)), key=bins.__getitem__)

    rows, ends, places = step("sort_rows", x, index, experts)
    assert ends.dtype is places.dtype is torch.int32 and places.shape == index.shape
    assert ends.tolist() == [*itertools.accumulate(map(bins.count, range(experts)))]
    assert places.flatten()[order].tolist() == [*range(len(bins))]
    assert torch.equal(rows, x[[pair // choices for pair in order]])

    routing, own_places = step("route", index, experts)
    order = own_places.flatten().argsort().tolist()  # which need not be stable
    assert own_places.flatten()[order].tolist() == [*range(len(bins))]
    assert [bins[pair] for pair in order] == sorted(bins)
    assert routing.tolist() == ends.tolist() + [pair // choices for pair in order]


@pytest.mark.parametrize(
    ("gate", "dtype"),
    [
        ((1.0, None, 0.0, False), torch.bfloat16),
        ((1.702, 7.0, 1.0, True), torch.bfloat16),
        ((1.0, 3.0, 0.0, False), torch.float32),
    ],
)
def test_swiglu(step, gate, dtype):
    torch.manual_seed(0)
    rows = (torch.randn(3, 2 * WIDTH) * torch.tensor([[1], [6], [200]])).to(dtype)
    rows[0, 2], rows[0, -1] = math.nan, math.nan
    alpha, limit, shift, interleaved = gate
    pairs = rows.double().view(3, -1, 2).mT if interleaved else rows.double().view(3, 2, -1)
    most = torch.tensor(limit or math.inf)
    g, up = pairs[:, 0].minimum(most), pairs[:, 1].minimum(most).maximum(-most)
    exact = g / (1 + (-alpha * g).exp()) * (up + shift)
    assert_rounded_once(step("swiglu", rows, *gate), exact, 1e-5 * exact.abs() + 1e-30)


@pytest.mark.parametrize(("choices", "dtype"), [(4, torch.bfloat16), (9, torch.float32)])
def test_the_weighted_sum_is_in_float32(step, choices, dtype):
    torch.manual_seed(0)
    rows, weights = torch.randn(3 * choices, WIDTH).bfloat16(), torch.rand(3, choices).to(dtype)
    rows[0] = math.nan  # which must reach one token alone
    places = torch.randperm(3 * choices).int().view(3, -1)
    ends = torch.tensor([1, len(rows) - 2], dtype=torch.int32)
    exact = torch.einsum("tcw,tc->tw", rows.double()[places], weights.double() * (places < ends[1]))
    rows[-1], weights[places >= ends[1]] = math.inf, math.nan  # these have no expert
    assert_rounded_once(step("sum_rows", rows, places, weights, ends), exact, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_90", "gfx950"])
def test_five_kernels_serve_every_size_and_compile_with_no_gpu(arch):
    steps = TritonSteps(target := Target(torch.device("meta"), "", arch, 100))

    def launch_each():
        for tokens, choices in itertools.product((1, 16, 33, 4096), (1, 4, 16)):
            x = torch.empty(tokens, 2880, dtype=torch.bfloat16, device="meta")
            rows, ends, places = steps.sort_rows(x, x.new_empty((tokens, choices)).long(), 32)
            steps.swiglu(x.new_empty((len(rows), 5760)), 1.702, 7.0, 1.0, True)
            steps.sum_rows(rows, places, x.new_empty(places.shape), ends)

    kernels = {launch.compiled for launch in compile_for(target, launch_each)}
    assert len(kernels) == 5
    for kernel in kernels:
        code = kernel.asm["ptx" if arch == "sm_90" else "amdgcn"]
        assert "atom" not in code.partition(".debug_")[0].replace("atomic_optimizer", "")
        if arch == "sm_90":  # a load before the wait could see what is yet to be written
            assert code.index("griddepcontrol.wait") < code.index("ld.global")
