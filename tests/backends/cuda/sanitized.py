"""What test_sanitizer.py runs under compute-sanitizer: every variant of the mode that is named.

Operands are made on the CPU, so that the only kernels are ours.
"""

import os
import sys

import torch

from mxfp4_mm import MXFP4Experts, MXFP4Weight, Swiglu, gemm, grouped_linear
from mxfp4_mm.backends.cuda.driver import load_kernels
from mxfp4_mm.backends.cuda.tiled import TiledConfig
from tests.backends.cuda.cases import GROUPED_MODES, product_of, random_case, variants_of


def run_variants(mode: str) -> None:
    for size in ((3, 32, False), (69, 2912, True), (132, 4096, False)):
        product = product_of(mode, *size)
        configs = variants_of(product)
        load_kernels((b for config in configs for b in config.builds(product.problem())), 0, None)
        whole = random_case(product, 259, device="cpu")
        wide = whole._replace(scales=whole.scales.clone())
        wide.scales[0, 0] = 255
        for config in configs:
            has_fallback = isinstance(config, TiledConfig) and config.bits == 8
            for case in (whole, wide) if has_fallback else (whole,):
                case._replace(x=case.x[: config.tile_m - 3]).run(config)


def run_stacks(mode: str) -> None:
    """The last two weights have no rows, and no memory either, so a read of them would show."""
    for size in ((3, 32, False), (69, 2912, True), (132, 1024, False)):
        product = product_of(mode, *size)
        configs = variants_of(product)
        load_kernels((b for config in configs for b in config.builds(product.problem())), 0, None)
        whole = random_case(product._replace(groups=3), 300, device="cpu")._replace(product=product)
        wide = whole._replace(scales=whole.scales.clone())
        wide.scales[2, 0, 0] = 255
        for config in configs:
            m, has_fallback = config.tile_m + 9, getattr(config, "bits", 16) == 8
            for case, ends in (
                (whole, [3, -7, m - 2, 0, 5]),
                (wide, [1, 2, 2**31 - 1, -(2**31), m]),
            ):
                if case is whole or has_fallback or size[0] == 3:
                    case._replace(x=case.x[:m], ends=torch.tensor(ends).int()).run(config)


def run_others() -> None:
    """Long K, more tiles than SMs, and the Triton kernels."""

    def run_gemm(m: int, n: int, k: int, strategy: str) -> None:
        case = random_case(product_of("task", n, k), m, device="cpu")
        gemm(*(each.cuda() for each in (case.x, *case.weight())), strategy=strategy)

    run_gemm(64, 192, 32768, "fused")
    for mode, bits in (("bf16", 16), ("fp8", 8)):
        case = random_case(product_of(mode, 8600, 640), 20, device="cpu")
        case.run(TiledConfig(32, 64, bits, multicast=2))
    # Two blocks of a cluster, and then several tiles for each block, leave the 8-bit path together.
    for mode in ("fp8", "grouped fp8"):
        case = random_case(product_of(mode, 2100, 160), 200, device="cpu")
        case.scales[..., 0, 0] = 255
        case.run(TiledConfig(32, 64, 8, multicast=2))
    os.environ["MXFP4_BACKEND"] = "triton"
    for strategy in ("default", "fused"):
        run_gemm(5, 48, 128, strategy)
        run_gemm(33, 80, 1664, strategy)
    case = random_case(product_of("grouped fp8", 69, 160), 70, device="cpu")
    stack, ends = MXFP4Weight(case.codes, case.scales, 160), torch.tensor([9, -4, 2**31 - 1, 3, 50])
    grouped_linear(case.x.cuda(), stack.to("cuda"), ends.int().cuda(), activations="fp8")


def run_experts() -> None:
    """The kernels around a mixture's products, with few choices and many, some of no expert."""
    up, down = (MXFP4Weight.from_float(torch.randn(size)) for size in ((5, 64, 96), (5, 96, 32)))
    for interleaved, tokens in ((False, 3), (True, 131)):
        layer = MXFP4Experts(up, down, act_fn=Swiglu(interleaved=interleaved)).cuda()
        inputs = torch.randn(tokens, 96), torch.randint(-2, 8, (tokens, 3)), torch.rand(tokens, 3)
        layer(inputs[0].bfloat16().cuda(), inputs[1].cuda(), inputs[2].cuda())


if __name__ == "__main__":
    if sys.argv[1] == "others":
        run_experts()
        run_others()
    elif sys.argv[1] in GROUPED_MODES:
        run_stacks(sys.argv[1])
    else:
        run_variants(sys.argv[1])
    torch.cuda.synchronize()
