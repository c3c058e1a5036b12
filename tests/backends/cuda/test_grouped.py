"""The CUDA kernels on a stack of weights, on an H100 and against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mxfp4_mm import MXFP4Weight, grouped_linear, precompile
from mxfp4_mm.backends.cuda.direct import DirectConfig
from mxfp4_mm.backends.cuda.tiled import TiledConfig
from tests.backends.cuda.cases import (
    ARCHS,
    GATES,
    GROUPED_MODES,
    bind_multiply,
    product_of,
    random_case,
)
from tests.backends.cuda.test_kernels import SIZES, variants

pytestmark = pytest.mark.hopper

EIGHT_BITS = TiledConfig(160, 128, 8)
# One of each way through the kernels.
KINDS = [
    ("grouped bf16", DirectConfig(8, 32, 8)),
    ("grouped mxfp4", TiledConfig(32, 128, step=256)),
    ("grouped bf16", TiledConfig(32, 64, teams=2, split=2, step=256)),
    ("grouped fp8", EIGHT_BITS),
    ("grouped fp8", TiledConfig(192, 128, 8, multicast=2)),
]


def with_ends(case, ends):
    return case._replace(ends=torch.tensor(ends, dtype=torch.int32, device="cuda"))


def run(case):
    weight = MXFP4Weight.from_packed(case.codes, case.scales)
    return grouped_linear(
        case.x, weight, case.ends, case.bias, activations=case.product.activations
    )


@pytest.mark.parametrize(("product", "config"), variants(SIZES, GROUPED_MODES))
def test_ragged_groups_are_right_and_repeat(product, config):
    rows = config.tile_m
    case = with_ends(
        random_case(product, 4 * rows + 9), [1, 1, 2 * rows + 4, 3 * rows + 4, 3 * rows + 7]
    )
    for scale in (127, 90):  # The second is too far below its row for 8 bits.
        case.scales[3, 2, 0] = scale
        result = case.run(config)
        case.assert_right(result)
        assert torch.equal(case.run(config), result)


@pytest.mark.parametrize(("mode", "config"), KINDS, ids=str)
@settings(max_examples=30)
@given(
    groups=st.sampled_from([1, 31, 32, 33, 130]),
    m=st.integers(1, 2000),
    strays=st.lists(
        st.tuples(st.integers(0, 129), st.integers(-9, 2000) | st.integers(-(2**31), 2**31 - 1)),
        max_size=3,
    ),
)
def test_any_ends(mode, config, groups, m, strays):
    case = random_case(product_of(mode, 277, 160, groups=groups), m, seed=m)
    for place, end in strays:
        case.ends[place % groups] = end
    case.assert_right(case.run(config))


@pytest.mark.parametrize(("mode", "config"), KINDS, ids=str)
@pytest.mark.parametrize("ends", [[0, 0, 0], [0, 5000, 5000], [4999, 4999, 5000]], ids=str)
def test_all_rows_in_one_group_or_in_none(mode, config, ends):
    case = with_ends(random_case(product_of(mode, 1100, 160, groups=3), 5000), ends)
    case.assert_right(case.run(config))


@pytest.mark.parametrize(("mode", "config"), KINDS[1:], ids=str)
def test_a_block_takes_more_tiles_than_its_queue_holds(mode, config):
    case = random_case(product_of(mode, 400, 32, groups=40, sms=2), 120)
    case.assert_right(case.run(config))


def test_what_is_unused_changes_no_result():
    case = with_ends(random_case(product_of("grouped fp8", 256, 2880), 400), [90, 90, 7, 300, 300])
    expected = case.run(EIGHT_BITS)
    case.scales[[1, 2, 4]], case.x[300:] = 255, torch.nan
    assert torch.equal(case.run(EIGHT_BITS), expected)


@pytest.mark.parametrize(
    ("mode", "config"),
    [*KINDS[3:], ("grouped bf16", TiledConfig(96, 128)), ("grouped fp16", TiledConfig(80, 128))],
    ids=str,
)
def test_tiles_on_both_sides_of_each_height(mode, config):
    sizes = range(16, 2 * config.tile_m, 16)
    counts = torch.tensor([size + more for size in sizes for more in (0, 1)])
    case = random_case(product_of(mode, 132, 672, groups=len(counts), sms=2), int(counts.sum()))
    case = with_ends(case, counts.cumsum(0).tolist())
    case.assert_right(case.run(config))


def assert_gathers_and_gates(product, config):
    rows = config.tile_m
    case = random_case(product, rows + 5)
    case = with_ends(case, [1, 1, rows + 4, rows + 4 + rows // 2, 2 * rows + 7])
    case.x.mul_(product.k**-0.5 * 4), case.bias.div_(16)
    case.scales[2, -1, 0], case.scales[3, 1, -1], case.x[3, 0] = 90, 255, torch.nan
    # Outliers that count: beside a huge block that adds nothing, and one too large for fp16.
    case.x[:, 16:32], case.codes[2, 2, :8], case.scales[2, 2, 0] = 0, 0, 150
    case.scales[2, 4, -1] = 133
    sources = torch.arange(2 * rows + 9, device="cuda") * 7 % len(case.x)
    case.assert_right(case.run(config, sources), sources)


@pytest.mark.parametrize(
    ("product", "config"),
    variants([(278, 1120, False)], GROUPED_MODES)
    + variants([(790, 160, False)], GROUPED_MODES, ARCHS[:1]),
)
def test_every_variant_gathers_and_gates(product, config):
    assert_gathers_and_gates(product._replace(gate=GATES[config.tile_m // 16 % 2]), config)


@pytest.mark.parametrize(
    ("mode", "config", "arch"),
    [
        *((*kind, "sm_90") for kind in KINDS),
        ("grouped fp8", DirectConfig(8, 32, 8), "sm_90"),
        ("grouped fp16", TiledConfig(64, 128), "sm_90"),
        ("grouped bf16", TiledConfig(64, 256, slabs=2), "sm_80"),
    ],
    ids=str,
)
@pytest.mark.parametrize("gate", GATES, ids=["interleaved", "halves"])
@pytest.mark.parametrize(
    ("n", "k", "half"), [(6, 32, False), (274, 1120, True), (520, 1024, False), (786, 288, True)]
)
def test_both_kinds_of_gate_at_any_size(mode, config, arch, gate, n, k, half):
    assert_gathers_and_gates(product_of(mode, n, k, half, gate=gate, arch=arch), config)


@pytest.mark.parametrize(("mode", "config"), [*KINDS, ("grouped bf16", "triton")], ids=str)
def test_a_stack_of_more_than_4_gib(mode, config, monkeypatch):
    monkeypatch.setenv("MXFP4_BACKEND", "triton")
    small = with_ends(random_case(product_of(mode, 2880, 2880, groups=2), 300), [130, 300])
    groups = 1100
    codes, scales, bias = (t.new_zeros(groups, *t.shape[1:]) for t in small[2:5])
    for whole, part in zip((codes, scales, bias), small[2:5], strict=True):
        whole[[0, -1]] = part
    case = small._replace(
        product=small.product._replace(groups=groups), codes=codes, scales=scales, bias=bias
    )
    case = with_ends(case, [130] * (groups - 1) + [300])
    small.assert_right(run(case) if config == "triton" else case.run(config))


@pytest.mark.parametrize(("mode", "config"), KINDS, ids=str)
def test_a_call_waits_for_the_ends_that_the_one_before_it_writes(mode, config):
    """The first call is slow and lets the second start early. It turns the ends into zeros."""
    first = random_case(product_of("bf16", 16, 65536), 1)._replace(bias=None)
    second = with_ends(random_case(product_of(mode, 128, 160, groups=8), 40), [40] * 8)
    out = torch.ones_like(second.x[:, :128]).contiguous()
    first.x.zero_(), first.codes.bitwise_and_(0x77)
    writer = bind_multiply(TiledConfig(32, 128, step=256), first.product)
    reader = bind_multiply(config, second.product)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        stream, ends = torch.cuda.current_stream().cuda_stream, second.ends.data_ptr()
        writer(stream, 1, *(each.data_ptr() for each in first[1:4]), 0, ends, 0)
        reader(stream, 40, *(each.data_ptr() for each in (*second[1:5], out)), ends)
    graph.replay()
    assert not out.any()


@pytest.mark.parametrize("mode", GROUPED_MODES)
def test_precompiling_leaves_nothing_to_compile(mode, monkeypatch):
    product = product_of(mode, 2880, 2880, groups=8)
    whole = random_case(product, 20000)
    weight = MXFP4Weight.from_packed(whole.codes, whole.scales)
    precompile(weight, dtype=whole.x.dtype, activations=product.activations)
    monkeypatch.setattr(
        "mxfp4_mm.backends.cuda.driver.cached_cubin", lambda *_, **__: pytest.fail("compiled")
    )
    for m in (1, 9, 50, 129, 257, 700, 1025, 4100, 20000):
        case = whole._replace(x=whole.x[:m], ends=(whole.ends * m) // 20000)
        case.assert_right(run(case))
