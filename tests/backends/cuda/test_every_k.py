"""Every kernel that has K compiled in, at many values of K. Each is a binary of its own.

ptxas has miscompiled one of them at two values alone, so run this whenever a kernel changes.
"""

import pytest
import torch

from mxfp4_mm.backends.cuda.tiled import TiledConfig
from tests.backends.cuda.cases import GROUPED_MODES, MODES, product_of, random_case, variants_of

pytestmark = [pytest.mark.hopper, pytest.mark.slow]

# The code follows the number of steps and what is left of the last, until its loops stay rolled.
MODELS = (4864, 5120, 7168, 8192, 8960, 11008, 14336, 18944, 28672)
TASK_KS = (*range(64, 4097, 64), *MODELS)
STANDARD_KS = (*range(32, 257, 32), *range(288, 4608, 160), *range(512, 4097, 512), 2880, *MODELS)


def with_k_compiled_in(product):
    """`tiled.cu` has not, but the kernel that rounds x to FP8 for it has, once for each width."""
    configs = variants_of(product)
    tiles = {config.bits: config for config in configs if isinstance(config, TiledConfig)}
    others = [config for config in configs if not isinstance(config, TiledConfig)]
    return others + [*tiles.values()] * (product.activations == "fp8")


def variants():
    """An A100 differs from the H100 in few instructions here, so one mode of each rounding does."""
    for arch, modes in (("sm_90", (*MODES, *GROUPED_MODES)), ("sm_80", ("bf16", "mxfp4"))):
        for mode in modes:
            for config in with_k_compiled_in(product_of(mode, 16, 64, arch=arch)):
                name = f"{arch}-{mode}-{config}".replace(" ", "-")
                yield pytest.param(arch, mode, config, id=name)


@pytest.mark.parametrize(("arch", "mode", "config"), [*variants()])
def test_it_is_right_at_every_k(arch, mode, config):
    from mxfp4_mm.backends.cuda.driver import load_kernels

    products = [
        product_of(mode, 272, k, arch=arch) for k in (TASK_KS if mode == "task" else STANDARD_KS)
    ]
    builds = [b for each in products for b in config.for_k(each.k).builds(each.problem())]
    load_kernels(builds, torch.cuda.current_device(), None)
    wrong = []
    for product in products:
        case = random_case(product, config.tile_m + 3)
        case.scales[..., -1, product.k // 64] += 4  # which takes the other decoding
        try:
            case.assert_right(case.run(config.for_k(product.k)))
        except AssertionError:
            wrong.append(product.k)
    assert not wrong
