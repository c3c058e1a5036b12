"""What test_sanitizer.py runs under compute-sanitizer: every variant of the mode that is named.

Operands are made on the CPU, so that the only kernels are ours.
"""

import os
import sys

import torch

from mxfp4_mm import MXFP4Experts, MXFP4Weight, Swiglu, gemm, grouped_linear
from mxfp4_mm.backends.cuda.direct import DirectConfig
from mxfp4_mm.backends.cuda.driver import load_kernels
from mxfp4_mm.backends.cuda.stream_k import StreamKConfig
from mxfp4_mm.backends.cuda.tiled import TiledConfig
from tests.backends.cuda.cases import GATES, GROUPED_MODES, product_of, random_case, variants_of


def variants_at(mode: str, sizes, **more):
    """Each product with its variants, which are compiled together."""
    for size in sizes:
        product = product_of(mode, *size, **more)
        configs = variants_of(product)
        load_kernels((b for config in configs for b in config.builds(product.problem())), 0, None)
        yield product, configs


def run_variants(mode: str, arch: str = "sm_90") -> None:
    sizes = (3, 32, False), (69, 2912, True), (132, 4096, False)
    for product, configs in variants_at(mode, sizes, arch=arch):
        case = random_case(product, 259, device="cpu")
        case.scales[0, 0], case.scales[-1, -1] = 255, 90  # outliers, where there are any
        for config in configs:
            case._replace(x=case.x[: config.tile_m - 3]).run(config)


def run_gates() -> None:
    for mode, config, arch in (
        ("grouped bf16", DirectConfig(8, 32, 8), "sm_90"),
        ("grouped bf16", TiledConfig(64, 128), "sm_90"),
        ("grouped fp8", TiledConfig(64, 128, 8), "sm_90"),
        ("grouped fp16", TiledConfig(64, 128), "sm_80"),
    ):
        for gate, n, k in zip(GATES * 2, (70, 790, 790, 70), (160, 160, 384, 384), strict=True):
            case = random_case(product_of(mode, n, k, gate=gate, arch=arch), 20, device="cpu")
            case.scales[-1, -1, -1], case.ends[-1] = 90, 77
            case.run(config, torch.arange(80) % 20)
    for config in (DirectConfig(8, 32, 8), TiledConfig(32, 64, teams=2, split=2, step=256)):
        for gate, n in zip(GATES * 2, (6, 6, 134, 134), strict=True):
            random_case(product_of("bf16", n, 544, gate=gate), 20, device="cpu").run(config)


def run_stacks(mode: str) -> None:
    """The last two weights have no rows, and no memory either, so a read of them would show."""
    for product, configs in variants_at(
        mode, ((3, 32, False), (69, 2912, True), (132, 1024, False))
    ):
        whole = random_case(product._replace(groups=3), 300, device="cpu")._replace(product=product)
        wide = whole._replace(scales=whole.scales.clone())
        wide.scales[2, 0, 0] = 255
        for config in configs:
            m = config.tile_m + 9
            has_outliers = getattr(config, "bits", 16) == 8 or mode.endswith("fp16")
            for case, ends in (
                (whole, [3, -7, m - 2, 0, 5]),
                (wide, [1, 2, 2**31 - 1, -(2**31), m]),
            ):
                if case is whole or has_outliers or product.n == 3:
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
    for mode, bits, sms in (("bf16", 16, 132), ("fp8", 8, 4)):
        case = random_case(product_of(mode, 277, 2080, sms=sms), 70, device="cpu")
        case.run(StreamKConfig(32, 128, bits))
    # Outliers, with several tiles for each block.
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
        run_gates()
        run_others()
    elif sys.argv[1] == "sm_80":
        run_variants("bf16", "sm_80")
    elif sys.argv[1] in GROUPED_MODES:
        run_stacks(sys.argv[1])
    else:
        run_variants(sys.argv[1])
    torch.cuda.synchronize()
