"""Every variant of the CUDA kernels on an H100, against float64."""

import pytest
import torch

from mxfp4_mm import gemm, pack_weight, quantize
from mxfp4_mm.backends.cuda.direct import DirectConfig
from mxfp4_mm.backends.cuda.pipelined import PipelinedConfig
from mxfp4_mm.backends.cuda.stream_k import StreamKConfig
from mxfp4_mm.backends.cuda.tiled import TiledConfig
from mxfp4_mm.shapes import TASK_SHAPES, Shape
from tests.backends.cuda.cases import (
    ARCHS,
    MODES,
    Case,
    Product,
    bind_multiply,
    product_of,
    random_case,
    variants_of,
)
from tests.helpers import assert_right, operands

pytestmark = pytest.mark.hopper

# The first fills no tile and no step. The second has aligned rows of scales, and the third has not.
# Both of those go round most rings.
SIZES = ((3, 32, False), (532, 4096, False), (277, 2912, True))
EIGHT_BITS = TiledConfig(256, 128, 8, multicast=2)
REORDERED = TiledConfig(48, 128, split=3, step=256, reorders=True)


def variants(sizes, modes=MODES, archs=ARCHS[:2]):
    products = [
        product_of(mode, *size, arch=arch) for arch in archs for mode in modes for size in sizes
    ]
    return [
        pytest.param(
            product,
            config,
            id=f"{product.arch}-{product.activations}-{product.mode}-{product.k}-{config}",
        )
        for product in products
        for config in variants_of(product)
    ]


@pytest.mark.parametrize(
    ("product", "config"), variants(SIZES) + variants(SIZES[2:], ["bf16"], ["sm_86"])
)
def test_ragged_shapes_are_right_and_repeat(product, config):
    case = random_case(product, 2 * config.tile_m + 3)
    case.codes[1, :16], case.scales[1, 0], case.x[2] = 0, 0, 0
    result = case.run(config)
    case.assert_right(result)
    assert all(torch.equal(case.run(config), result) for _ in range(3))


@pytest.mark.parametrize(
    ("mode", "config"),
    [
        ("bf16", TiledConfig(48, 128)),
        ("fp16", TiledConfig(80, 128, multicast=2)),
        ("fp16", REORDERED),
        ("fp8", TiledConfig(64, 192, 8)),
        ("fp8", TiledConfig(16, 128)),
        ("bf16", StreamKConfig(48, 128)),
        ("grouped fp8", TiledConfig(48, 128, 8, step=256)),
    ],
    ids=str,
)
@pytest.mark.parametrize("k", [128, 384, 1152])
def test_rows_of_scales_that_are_aligned_only_to_words(mode, config, k):
    case = random_case(product_of(mode, 404, k, sms=2), 2 * config.tile_m + 3)
    case.assert_right(case.run(config))


@pytest.mark.parametrize(("product", "config"), variants(SIZES[1:2]))
def test_both_ends_of_the_range(product, config):
    """Half of K, or all of it, moves to the ends of the range, in opposite directions."""
    for start, up in ((2048, 124), (2048, -124), (0, 124), (0, -124), (0, 30), (0, -30)):
        case = random_case(product, config.tile_m + 3)
        case.x[:, start:] *= 2.0**up
        case.scales[:, start // 32 :] = (case.scales[:, start // 32 :].int() - up).clamp(0, 252)
        case.assert_right(case.run(config))


@pytest.mark.parametrize(("product", "config"), variants(SIZES[2:]))
def test_what_is_not_finite_stays_in_its_row_or_column(product, config):
    case = random_case(product, config.tile_m + 3)
    case.x[1, 0], case.x[3, -1], case.scales[2, 0], case.scales[5, -1] = (
        torch.inf,
        torch.nan,
        255,
        255,
    )
    case.assert_right(case.run(config))


def values_under_each_scale():
    """A row for each exponent of a block's peak, with every value of that and five below it."""
    peaks = torch.arange(255)[:, None, None] << 7
    sizes = (peaks + 0x5F - torch.arange(24 * 31).view(24, 31)).clamp(min=0)
    blocks = torch.cat((peaks.expand(-1, 24, 1), sizes), dim=2).short().view(torch.bfloat16)
    return torch.cat((blocks, -blocks.flip(2)), dim=1).flatten(1)


@pytest.mark.parametrize(
    ("mode", "config"),
    [
        ("task", DirectConfig(16, 32, 8)),
        ("task", PipelinedConfig(64, 192, 2, 1, 8, 128, 6)),
        ("task", TiledConfig(256, 128, multicast=2)),
        ("mxfp4", DirectConfig(8, 32, 8)),
        ("mxfp4", TiledConfig(128, 128)),
        ("mxfp4", TiledConfig(16, 192, converters=3, step=256)),
    ],
    ids=str,
)
def test_every_value_is_rounded_to_mxfp4_exactly(mode, config):
    """The weight is a multiple of the identity."""
    for x, power in zip(
        values_under_each_scale().cuda().chunk(5), (40, 20, 0, -20, -40), strict=True
    ):
        weight = quantize(torch.eye(1536, device="cuda").bfloat16() * 2.0**power)
        case = Case(product_of(mode, 1536, 1536), x, *weight, None)
        assert torch.equal(case.run(config).double(), case.exact_operands()[0] * 2.0**power)


@pytest.mark.parametrize("block", [0, 5, 13, 47])
def test_a_large_scale_in_any_step_of_a_ring_that_is_filled_once(block):
    case = random_case(Product(400, 1536), 70)
    case.scales[::7, block] = 140
    case.assert_right(case.run(PipelinedConfig(64, 192, 2, 1, 8, 128, 6)))


@pytest.mark.parametrize(
    ("mode", "config"),
    [("fp8", EIGHT_BITS), ("fp16", TiledConfig(256, 128)), ("fp16", REORDERED)],
    ids=str,
)
@pytest.mark.parametrize("span", [-12, -6, -5, 6, 7, 19, 20, 24, 25, 30])
def test_a_single_block_far_from_its_row_still_counts(mode, config, span):
    """It is all that the result is made of, whether the main loop holds it or it is an outlier."""
    case = random_case(product_of(mode, 276, 4224), 300)._replace(bias=None)
    case.scales[:], case.x[:] = 127, case.x.sign() * 2.0 ** (span // 2)
    case.scales[-1, -1], case.x[:, :-32] = 127 - span, 0
    case.assert_right(case.run(config))


@pytest.mark.parametrize("iterations", [(0,), (33,), (1, 33), (2, 35)], ids=str)
def test_the_direct_kernel_adds_each_step_that_fp16_cannot_hold_once(iterations):
    """Its note has 32 bits, and K takes 36 iterations of 16 blocks."""
    case = random_case(product_of("fp16", 32, 36 * 512), 3)
    for iteration in iterations:
        case.scales[5, 16 * iteration + 6] = 133
    case.assert_right(case.run(DirectConfig(8, 32, 4)))


@pytest.mark.parametrize(
    "config",
    [EIGHT_BITS, TiledConfig(64, 64, 8, teams=2, split=2, step=256), StreamKConfig(64, 128, 8)],
    ids=str,
)
def test_awkward_data_changes_no_bit_of_other_fp8_results(config):
    case = random_case(product_of("fp8", 276, 2048), 300)
    before = case.run(config)
    case.scales[100, 40], case.x[70, 5] = 90, torch.nan
    case.assert_right(after := case.run(config))
    # The largest tile keeps the totals of two weight rows in one word.
    own = slice(100, 102 if config == EIGHT_BITS else 101)
    before[:, own], before[70] = after[:, own], after[70]
    torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("arch", ARCHS[:2])
@pytest.mark.parametrize(
    "config",
    [DirectConfig(16, 32, 8), TiledConfig(128, 128), TiledConfig(64, 128, reorders=True)],
    ids=str,
)
def test_fp16_is_not_rounded_to_bf16_at_any_scale_byte(arch, config):
    """Row s of the weight has scale byte s, and x picks out each of its values."""
    case = random_case(product_of("fp16", 256, 192, arch=arch), 192)._replace(bias=None)
    case.scales[:] = torch.arange(256, device="cuda")[:, None]
    for power in (14, 0, -14):
        case.x.copy_(torch.eye(192) * (1 + 2.0**-10) * 2.0**power)
        x, weights = case.exact_operands()
        exact, result = (x @ weights.T).half(), case.run(config)
        assert torch.equal(result[:, :253], exact[:, :253]) and result[:, 255].isnan().all()


@pytest.mark.parametrize(
    ("mode", "arch", "config"),
    [
        ("bf16", "sm_90", StreamKConfig(96, 192)),
        ("task", "sm_90", StreamKConfig(32, 128, step=256)),
        ("fp8", "sm_90", StreamKConfig(64, 128, 8, multicast=2)),
        ("fp16", "sm_80", StreamKConfig(64, 256, slabs=2)),
    ],
    ids=str,
)
@pytest.mark.parametrize("sms", [1, 4, 7, 10, 132, 1000])
def test_stream_k_is_right_and_repeats_for_any_number_of_sms(mode, arch, config, sms):
    """With 1,000, most blocks start only after others have ended."""
    product = product_of(mode, 277 if sms < 1000 else 4200, 4640, arch=arch, sms=sms)
    case = random_case(product, 2 * config.tile_m + 3)
    case.scales[7, 100] = 99
    case.assert_right(result := case.run(config))
    assert torch.equal(case.run(config), result)


def test_the_tasks_tolerance_holds_where_large_products_cancel():
    """The FP8 tensor cores would lose the small products, so a stored 8-bit tile takes 16 bits."""
    case = random_case(Product(256, 4096), 512)
    case.x[:, 2048:] = -case.x[:, :2048].abs()
    case.x[:, :2048] = case.x[:, :2048].abs()
    case.x.mul_(64)
    case.codes.bitwise_and_(0x77)
    weight = case.weight()
    assert_right(case.run(EIGHT_BITS), case.x, *weight)


@pytest.mark.parametrize("config", [EIGHT_BITS, TiledConfig(128, 128, 8, step=256)], ids=str)
def test_fp8_sums_are_promoted(config):
    """Each product is cut short against the sum so far, which shows most when all are positive."""
    case = random_case(product_of("fp8", 128, 32768), 128)._replace(bias=None)
    case.x.abs_(), case.codes.bitwise_and_(0x77)
    x, weights = case.exact_operands()
    assert (case.run(config) / (x @ weights.T) - 1).abs().max() < 0.01


@pytest.mark.parametrize(
    ("mode", "config"),
    [
        ("bf16", DirectConfig(8, 16, 16)),
        ("bf16", TiledConfig(32, 64, teams=2, split=2, step=256)),
        ("fp8", DirectConfig(8, 16, 16)),
        ("fp8", TiledConfig(64, 64, 8, teams=2, split=2, step=256)),
        ("task", PipelinedConfig(32, 64, 2, 2, 8, 128, 8)),
        ("bf16", StreamKConfig(32, 128)),
    ],
    ids=str,
)
@pytest.mark.parametrize("written", ["x", "codes"])
def test_a_call_waits_for_what_the_one_before_it_writes(mode, config, written):
    """The first call is slow, leaves most SMs idle and lets the second start early."""
    first = random_case(product_of("bf16", 1024, 65536), 32)._replace(bias=None)
    first_config = TiledConfig(32, 128, step=256)
    second = random_case(product_of(mode, 128, 1024), 32)._replace(bias=None)
    addresses = [x, codes, _] = [second.x, *second.weight()]
    target, out = x if written == "x" else codes, second.x.new_empty(32, 128)
    assert target.nbytes == 32 * 1024 * 2
    writer = bind_multiply(first_config, first.product)
    reader = bind_multiply(config, second.product)

    def read(stream):
        reader(stream, 32, *(each.data_ptr() for each in addresses), 0, out.data_ptr(), 0)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        stream = torch.cuda.current_stream().cuda_stream
        target.zero_()
        inputs = (each.data_ptr() for each in (first.x, *first.weight()))
        writer(stream, 32, *inputs, 0, target.data_ptr(), 0)
        read(stream)
    graph.replay()
    overlapped = out.clone()
    torch.cuda.synchronize()
    read(torch.cuda.current_stream().cuda_stream)
    assert overlapped.any() and torch.equal(overlapped, out)


@pytest.mark.parametrize(
    "fields",
    [
        (16, 128, 1, 2, 4, 256, 4),
        (64, 192, 2, 1, 8, 128, 6),
        (128, 64, 2, 2, 0, 128, 4),
        (256, 128, 1, 1, 0, 128, 3),
    ],
    ids=str,
)
def test_configurations_of_released_tuning_tables_run(fields):
    case = random_case(Product(272, 2880), 300)
    case.assert_right(case.run(PipelinedConfig(*fields)))


def test_the_documented_way_to_make_a_tensor_map(monkeypatch):
    monkeypatch.setattr("mxfp4_mm.backends.cuda.driver._address_is_first_word", lambda: False)
    case = random_case(product_of("bf16", 532, 4096), 300)
    case.assert_right(case.run(TiledConfig(128, 128)))


@pytest.mark.parametrize(
    "shape", [(64, 192, 32768), (2, 16 * 70000, 64), (600000, 16, 64), (3000, 4112, 1088)], ids=str
)
def test_long_k_and_large_grids(shape):
    inputs = operands(*shape)
    assert_right(gemm(*inputs), *inputs)


@pytest.mark.parametrize(
    ("config", "m", "k"),
    [
        (EIGHT_BITS, 3000, 2912),
        (TiledConfig(64, 64, 8, teams=2, split=2, step=256), 3000, 2912),
        (StreamKConfig(128, 128, 8), 600, 4096),
    ],
    ids=str,
)
def test_calls_on_two_streams_run_side_by_side(config, m, k):
    """Each has temporaries of its own, and no block waits for one that has no SM yet."""
    case = random_case(product_of("fp8", 4100, k), m)
    case.scales[-1, -1] = 90
    expected = case.run(config)
    case.assert_right(expected)
    torch.cuda.synchronize()
    streams, results = [torch.cuda.Stream() for _ in range(2)], []
    for stream in streams * 10:
        with torch.cuda.stream(stream):
            results.append(case.run(config))
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in results)


def test_outliers_keep_the_tasks_tolerance_at_large_m():
    a, b = operands(1024, 16, 4096)[0], operands(4096, 16, 4096, seed=1)[0]
    a[:, ::512] *= 30
    inputs = a, *pack_weight(b)
    assert_right(gemm(*inputs), *inputs)


@pytest.mark.parametrize(
    "shape", [*TASK_SHAPES, Shape(128, 4096, 4096), Shape(1024, 4096, 4096)], ids=str
)
def test_a_call_keeps_nothing_and_borrows_about_the_size_of_a(shape):
    inputs = operands(*shape)
    before = torch.cuda.memory_allocated()
    gemm(*inputs)  # which may check a new binary, on operands of its own
    torch.cuda.reset_peak_memory_stats()
    for _ in range(50):
        gemm(*inputs)
    assert torch.cuda.memory_allocated() == before
    a_and_c = 2 * shape.m * (shape.k + shape.n)
    assert torch.cuda.max_memory_allocated() - before < a_and_c + 2**21


@pytest.mark.parametrize("mode", ["task", "bf16", "mxfp4"])
def test_the_tiled_kernel_is_exact_at_every_scale_byte(mode):
    """Row s of the weight has scale byte s, and x picks out each of its values, scaled back."""
    case = random_case(product_of(mode, 256, 192), 192)._replace(bias=None)
    case.scales[:] = torch.arange(256, device="cuda")[:, None]
    for power, rows in ((60, slice(0, 128)), (-60, slice(128, 256))):
        case.x.copy_(torch.eye(192) * 2.0**power)
        expected = case.exact_operands()[1].T[:, rows] * 2.0**power
        result = case.run(TiledConfig(128, 128))[:, rows].double()
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
