"""The Hopper side of `linear` on an H100, with the kernels that the selection picks."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mxfp4_mm import MXFP4Weight, linear, precompile
from mxfp4_mm.backends.cuda.heuristic import ranked_configs
from tests.backends.cuda.cases import product_of, random_case

pytestmark = pytest.mark.hopper

ACTIVATIONS = ("bf16", "fp8", "mxfp4", "fp16")


def run(case, out=None):
    weight = MXFP4Weight(case.codes, case.scales, case.product.k)
    return linear(case.x, weight, case.bias, activations=case.product.activations, out=out)


@pytest.mark.parametrize("activations", ACTIVATIONS)
@settings(max_examples=25)
@given(
    m=st.integers(1, 40) | st.integers(1, 1500),
    n=st.sampled_from([3, 277, 2881]),
    weight_span=st.integers(0, 20),
    x_span=st.integers(0, 20),
    seed=st.integers(0, 99),
)
def test_any_codes_and_spans_of_scales(activations, m, n, weight_span, x_span, seed):
    case = random_case(product_of(activations, n, 2912, half=True), m, seed)
    torch.manual_seed(seed)
    case.codes.random_(256)
    case.scales.random_(127 - weight_span, 128)
    case.x.mul_(
        torch.exp2(-torch.randint(x_span + 1, (m, 91), device="cuda")).repeat_interleave(32, 1)
    )
    case.assert_right(run(case))


@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_precompiling_leaves_nothing_to_compile(activations, monkeypatch):
    whole = random_case(product_of(activations, 4096, 4096), 2100)
    weight = MXFP4Weight.from_packed(whole.codes, whole.scales)
    precompile(weight, dtype=whole.x.dtype, activations=activations)
    monkeypatch.delattr("mxfp4_mm.backends.cuda.nvrtc.compile_cubin")
    monkeypatch.setattr(
        "mxfp4_mm.backends.cuda.driver.cached_cubin", lambda *_, **__: pytest.fail("compiled")
    )
    for m in (1, 5, 9, 17, 33, 50, 65, 100, 129, 200, 257, 400, 700, 1025, 2100):
        case = whole._replace(x=whole.x[:m])
        case.assert_right(run(case))


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("m", [3, 70, 1100])
def test_out_is_filled_and_nothing_beside_it(activations, m):
    case = random_case(product_of(activations, 2881, 2912, half=True), m)
    storage = case.x.new_full((m * 2881 + 4096,), 7)
    out = storage[2048:-2048].view(m, 2881)
    assert run(case, out) is out
    case.assert_right(out)
    assert (storage[:2048] == 7).all() and (storage[-2048:] == 7).all()


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("m", [3, 1100])
def test_a_graph_follows_its_inputs_to_outliers_and_back(activations, m):
    case = random_case(product_of(activations, 4096, 4096), m)
    run(case)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = run(case)
    for scale in (100, 126):
        case.scales[:, :64] = scale
        case.x.normal_()[:, 2048:] = 0
        graph.replay()
        case.assert_right(result)


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("m", [3, 64, 300])
def test_overlapping_calls_that_reuse_a_temporary(activations, m):
    """Each call finds the temporary of the one before it, which may still be running."""
    whole = random_case(product_of(activations, 4096, 4096), 24 * m)
    cases = [whole._replace(x=x) for x in whole.x.split(m)]
    expected = [run(case).cpu() for case in cases]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [run(case) for case in cases]
    for _ in range(5):
        graph.replay()
        assert all(map(torch.equal, (result.cpu() for result in results), expected))


def test_threads_on_their_own_streams_share_one_binding():
    whole = random_case(product_of("fp8", 4096, 4096), 600)
    cases = [whole._replace(x=whole.x[:m]) for m in (2, 60, 130, 131, 599, 600)]
    expected = [run(case) for case in cases]
    torch.cuda.synchronize()

    def repeats(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [run(cases[index]) for _ in range(40)]
            return all(torch.equal(result, expected[index]) for result in results)

    with ThreadPoolExecutor(len(cases)) as pool:
        assert all(pool.map(repeats, range(len(cases))))


@pytest.mark.parametrize(("activations", "m"), [("bf16", 1), ("bf16", 64), ("fp8", 128)])
def test_a_weight_of_more_than_4_gib(activations, m):
    tail = random_case(product_of(activations, 256, 8192), m)._replace(bias=None)
    n = 2**20 + 256
    codes, scales = tail.codes.new_zeros(n, 4096), tail.scales.new_zeros(n, 256)
    codes[-256:], scales[-256:] = tail.codes, tail.scales
    large = tail._replace(product=tail.product._replace(n=n), codes=codes, scales=scales)
    result = large.run(ranked_configs(large.product.problem(m))[0])
    tail.assert_right(result[:, -256:])
    assert not result[:, :-256].any()
