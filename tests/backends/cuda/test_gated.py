"""The CUDA kernels on one matrix with a gate, on an H100 and against float64."""

import pytest
import torch

from mxfp4_mm import MXFP4Weight, Swiglu, precompile
from mxfp4_mm.backends.cuda.direct import DirectConfig
from mxfp4_mm.backends.cuda.stream_k import StreamKConfig
from mxfp4_mm.backends.cuda.tiled import TiledConfig
from tests.backends.cuda.cases import GATES, MODES, product_of, random_case
from tests.backends.cuda.test_kernels import variants

pytestmark = pytest.mark.hopper


def gated_case(product, m):
    case = random_case(product, m)
    case.x.mul_(product.k**-0.5 * 4), case.bias.div_(16)
    # Outliers that count: beside a huge block that adds nothing, and one too large for fp16.
    case.x[:, 16:32], case.codes[2, :8], case.scales[2, 0], case.scales[4, -1] = 0, 0, 150, 133
    return case


@pytest.mark.parametrize(("product", "config"), variants([(534, 2048, False)], MODES[1:]))
def test_every_variant_gates(product, config):
    case = gated_case(product._replace(gate=GATES[1]), config.tile_m + 3)
    case.assert_right(case.run(config))


@pytest.mark.parametrize(
    ("mode", "config", "arch"),
    [
        ("bf16", DirectConfig(8, 32, 8), "sm_90"),
        ("mxfp4", DirectConfig(16, 16, 8), "sm_90"),
        ("bf16", TiledConfig(32, 64, teams=2, split=2, step=256), "sm_90"),
        ("fp16", StreamKConfig(48, 128, reorders=True), "sm_90"),
        ("fp8", StreamKConfig(192, 128, 8, multicast=2), "sm_90"),
        ("bf16", StreamKConfig(64, 256, slabs=2), "sm_80"),
    ],
    ids=str,
)
@pytest.mark.parametrize("gate", GATES, ids=["interleaved", "halves"])
@pytest.mark.parametrize(("n", "k", "half"), [(6, 32, False), (274, 1120, True), (786, 288, True)])
def test_both_kinds_of_gate_at_any_size(mode, config, arch, gate, n, k, half):
    case = gated_case(product_of(mode, n, k, half, gate=gate, arch=arch), 2 * config.tile_m + 3)
    case.assert_right(case.run(config))


@pytest.mark.parametrize("mode", ["bf16", "fp8"])
def test_the_operator_has_nothing_left_to_compile(mode, monkeypatch):
    whole = gated_case(product_of(mode, 5760, 2048, gate=GATES[1]), 5000)
    weight = MXFP4Weight.from_packed(whole.codes, whole.scales)
    precompile(weight, activations=mode, bias=True, gate=Swiglu())
    monkeypatch.setattr(
        "mxfp4_mm.backends.cuda.driver.cached_cubin", lambda *_, **__: pytest.fail("compiled")
    )
    for m in (1, 9, 50, 129, 257, 700, 5000):
        case = whole._replace(x=whole.x[:m])
        case.assert_right(torch.ops.mxfp4_mm.gated_linear(*case[1:5], mode, *GATES[1]))
