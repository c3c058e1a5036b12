"""What test_sanitizer.py runs under compute-sanitizer: every variant of the mode that is named.

Operands are made on the CPU, so that the only kernels are ours.
"""

import os
import sys

import torch

from mxfp4_mm import gemm
from mxfp4_mm.backends.hopper.builds import builds_of
from mxfp4_mm.backends.hopper.config import TiledConfig
from mxfp4_mm.backends.hopper.driver import load_kernels
from mxfp4_mm.backends.hopper.selection import variants_of
from tests.backends.hopper.cases import product_of, random_case


def run_variants(mode: str) -> None:
    for size in ((3, 32, False), (69, 2912, True), (132, 4096, False)):
        product = product_of(mode, *size)
        configs = variants_of(product)
        load_kernels((b for config in configs for b in builds_of(config, product)), 0, None)
        whole = random_case(product, 259, device="cpu")
        wide = whole._replace(scales=whole.scales.clone())
        wide.scales[0, 0] = 255
        for config in configs:
            has_fallback = isinstance(config, TiledConfig) and config.bits == 8
            for case in (whole, wide) if has_fallback else (whole,):
                case._replace(x=case.x[: config.tile_m - 3]).run(config)


def run_others() -> None:
    """Long K, more tiles than SMs, and the Triton kernels."""

    def run_gemm(m: int, n: int, k: int, strategy: str) -> None:
        case = random_case(product_of("task", n, k), m, device="cpu")
        gemm(*(each.cuda() for each in (case.x, *case.weight())), strategy=strategy)

    run_gemm(64, 192, 32768, "fused")
    for mode, bits in (("bf16", 16), ("fp8", 8)):
        case = random_case(product_of(mode, 8600, 640), 20, device="cpu")
        case.run(TiledConfig(32, 64, bits, multicast=2))
    os.environ["MXFP4_BACKEND"] = "triton"
    for strategy in ("default", "fused"):
        run_gemm(5, 48, 128, strategy)
        run_gemm(33, 80, 1664, strategy)


if __name__ == "__main__":
    if sys.argv[1] == "others":
        run_others()
    else:
        run_variants(sys.argv[1])
    torch.cuda.synchronize()
