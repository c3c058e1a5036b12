"""Time every candidate configuration on many shapes, for `benchmarks.fit_selection`."""

import argparse
import json
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.candidates import CANDIDATES, cells_of, is_benchmark
from benchmarks.operands import Expected, random_rows, random_weight
from benchmarks.timing import time_in_graph, time_quickly_cold
from mxfp4_mm.backends.hopper.builds import builds_of
from mxfp4_mm.backends.hopper.config import HopperConfig
from mxfp4_mm.backends.hopper.driver import load_kernels
from mxfp4_mm.backends.hopper.launch import bind_multiply
from mxfp4_mm.backends.hopper.product import Product
from mxfp4_mm.backends.hopper.selection import ROUTING_SPREAD, is_eligible, with_ring
from mxfp4_mm.harness.timing import time_call

# For each call of a graph: the codes, the scales, and the address of a stack's ends or 0.
Inputs = Sequence[tuple[torch.Tensor, torch.Tensor, int]]


def _eligible(product: Product, m: int) -> list[HopperConfig]:
    return [config for config in CANDIDATES[product.mode] if is_eligible(config, product, m)]


def _time_cell(
    product: Product, x: torch.Tensor, inputs: Inputs, require: Callable[[torch.Tensor, str], None]
) -> Iterator[dict[str, Any]]:
    """Every eligible candidate. `require` checks a result for the first of `inputs`."""
    m, (n, k), device = len(x), product[:2], torch.cuda.current_device()
    scratch, stream = torch.empty(2**26, device="cuda"), torch.cuda.current_stream().cuda_stream
    out, is_long = x.new_empty(m, n), m * n * k > 5e10
    addresses = [
        (x.data_ptr(), codes.data_ptr(), scales.data_ptr(), 0, out.data_ptr(), ends)
        for codes, scales, ends in inputs[: 3 if is_long else None]
    ]
    for config in _eligible(product, m):
        multiply = bind_multiply(with_ring(config, k), product, device)
        calls = [partial(multiply, stream, m, *each) for each in addresses]
        out.fill_(torch.nan)
        if is_benchmark(product, m):
            cold = time_call(calls[0], x.device, 60).median
        else:
            cold = time_quickly_cold(calls[0], scratch, 1 if is_long else 5)
        require(out, f"{config!r} on {product} at M = {m}")
        graph = time_in_graph(calls, 1 if is_long else 3)
        yield {"product": product, "m": m, "config": repr(config), "cold": cold, "graph": graph}


def _sweep_matrix(product: Product, ms: Sequence[int]) -> Iterator[dict[str, Any]]:
    weight = random_weight(product.n, product.k, most_copies=24)
    inputs = [(*each, 0) for each in (weight.shuffled if product.shuffled else weight.standard)]
    for m in ms:
        x = random_rows(m, product.k)
        yield from _time_cell(product, x, inputs, Expected(x, weight, product.activations).require)


def _random_counts(m: int, groups: int) -> torch.Tensor:
    """The rows of each group, if tokens pick up to four groups of unequal popularity."""
    picks = math.gcd(m, 4 if groups > 8 else 2)
    popularity = (torch.randn(groups, device="cuda") * ROUTING_SPREAD).exp()
    chosen = torch.multinomial(popularity.expand(m // picks, groups), picks)
    return torch.bincount(chosen.flatten(), minlength=groups)


def _sweep_stack(product: Product, ms: Sequence[int]) -> Iterator[dict[str, Any]]:
    """Weight e is the first with its rows rolled by e. Each call of a graph has its own routing."""
    n, groups = product.n, product.groups
    weight = random_weight(n, product.k, most_copies=1)
    stack = [torch.stack([each.roll(e, 0) for e in range(groups)]) for each in weight.standard[0]]
    for m in ms:
        x, counts = random_rows(m, product.k), [_random_counts(m, groups) for _ in range(8)]
        routings = [each.cumsum(0).int() for each in counts[: 8 if m < groups else 3]]
        expected = Expected(x, weight, product.activations)
        columns = (torch.arange(n, device="cuda") + torch.repeat_interleave(counts[0])[:, None]) % n

        def require(
            out: torch.Tensor, name: str, columns: Any = columns, of: Any = expected
        ) -> None:
            of.require(out.gather(1, columns), name)

        inputs = [(stack[0], stack[1], ends.data_ptr()) for ends in routings]
        yield from _time_cell(product, x, inputs, require)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a file of JSON lines")
    parser.add_argument("--modes", nargs="+", choices=list(CANDIDATES), default=list(CANDIDATES))
    options = parser.parse_args()

    device = torch.cuda.current_device()
    cells = {product: ms for mode in options.modes for product, ms in cells_of(mode).items()}
    builds = (
        build
        for product, ms in cells.items()
        for m in ms
        for config in _eligible(product, m)
        for build in builds_of(with_ring(config, product.k), product)
    )
    load_kernels(builds, device, None)
    torch.cuda.set_stream(torch.cuda.Stream())
    sms = torch.cuda.get_device_properties(device).multi_processor_count
    with options.output.open("w", buffering=1) as file:
        print(json.dumps({"gpu": torch.cuda.get_device_name(), "sms": sms}), file=file)
        for product, ms in cells.items():
            for record in (_sweep_stack if product.groups else _sweep_matrix)(product, ms):
                print(json.dumps(record), file=file)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
