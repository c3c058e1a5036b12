"""Time every candidate configuration on many shapes, for `benchmarks.fit_selection`."""

import argparse
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.candidates import CANDIDATES, SHAPES, product_of
from benchmarks.operands import Expected, random_rows, random_weight
from benchmarks.timing import time_in_graph, time_quickly_cold
from mxfp4_mm.backends.hopper.builds import builds_of
from mxfp4_mm.backends.hopper.config import HopperConfig
from mxfp4_mm.backends.hopper.driver import load_kernels
from mxfp4_mm.backends.hopper.launch import bind_multiply
from mxfp4_mm.backends.hopper.product import Product
from mxfp4_mm.backends.hopper.selection import is_eligible, with_ring


def _eligible(product: Product, m: int) -> list[HopperConfig]:
    return [config for config in CANDIDATES[product.mode] if is_eligible(config, product, m)]


def sweep_layer(n: int, k: int, modes: list[str]) -> Iterator[dict[str, Any]]:
    weight, device = random_weight(n, k, most_copies=24), torch.cuda.current_device()
    scratch, stream = torch.empty(2**26, device="cuda"), torch.cuda.current_stream().cuda_stream
    for m in SHAPES[n, k]:
        x, is_long = random_rows(m, k), m * n * k > 5e10
        out = x.new_empty(m, n)
        for mode in modes:
            product = product_of(mode, n, k)
            expected = Expected(x, weight, product.activations)
            copies = (weight.shuffled if product.shuffled else weight.standard)[
                : 3 if is_long else None
            ]
            addresses = [
                (x.data_ptr(), c.data_ptr(), s.data_ptr(), 0, out.data_ptr()) for c, s in copies
            ]
            for config in _eligible(product, m):
                multiply = bind_multiply(with_ring(config, k), product, device)
                calls = [partial(multiply, stream, m, *each) for each in addresses]
                out.fill_(torch.nan)
                cold = time_quickly_cold(calls[0], scratch, 1 if is_long else 5)
                expected.require(out, f"{config!r} in mode {mode} at {m}x{n}x{k}")
                graph = time_in_graph(calls, 1 if is_long else 3)
                yield {
                    "mode": mode,
                    "config": repr(config),
                    "shape": [m, n, k],
                    "cold": cold,
                    "graph": graph,
                }
            torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a file of JSON lines")
    parser.add_argument("--modes", nargs="+", choices=list(CANDIDATES), default=list(CANDIDATES))
    options = parser.parse_args()

    device = torch.cuda.current_device()
    cells = [
        (product_of(mode, *layer), m)
        for mode in options.modes
        for layer in SHAPES
        for m in SHAPES[layer]
    ]
    builds = (
        build
        for product, m in cells
        for config in _eligible(product, m)
        for build in builds_of(with_ring(config, product.k), product)
    )
    load_kernels(builds, device, None)
    torch.cuda.set_stream(torch.cuda.Stream())
    sms = torch.cuda.get_device_properties(device).multi_processor_count
    with options.output.open("w", buffering=1) as file:
        print(json.dumps({"gpu": torch.cuda.get_device_name(), "sms": sms}), file=file)
        for n, k in SHAPES:
            for record in sweep_layer(n, k, options.modes):
                print(json.dumps(record), file=file)


if __name__ == "__main__":
    main()
