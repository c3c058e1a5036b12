"""Operands, and a check that what is timed computes the product."""

from typing import NamedTuple

import torch

from benchmarks.timing import copies_needed
from mxfp4_mm.format import dequantize, quantize
from mxfp4_mm.harness.oracle import exact_activations
from mxfp4_mm.layouts import shuffle_scales, shuffle_weight

Packed = tuple[torch.Tensor, torch.Tensor]

# The error allowed, as a share of the result's norm. FP8 is judged against x as it was, because
# libraries round it in different ways.
_ERRORS = {"bf16": 0.01, "fp16": 0.004, "mxfp4": 0.005, "fp8": 0.04}


class WrongResult(SystemExit):
    """It ends a script that does not record it."""


class Weight(NamedTuple):
    """Values in MXFP4, with enough copies of each layout for a graph."""

    values: torch.Tensor  # bf16
    standard: list[Packed]
    shuffled: list[Packed]


def random_rows(rows: int, k: int) -> torch.Tensor:
    return torch.randn(rows, k, dtype=torch.bfloat16, device="cuda")


def random_weight(n: int, k: int, most_copies: int = 256) -> Weight:
    return weight_copies(*quantize(random_rows(n, k)), most_copies)


def weight_copies(codes: torch.Tensor, scales: torch.Tensor, most_copies: int = 256) -> Weight:
    count = min(copies_needed(codes.numel() + scales.numel()), most_copies)

    def copies(first: torch.Tensor, second: torch.Tensor) -> list[Packed]:
        return [(first.clone(), second.clone()) for _ in range(count)]

    shuffled = copies(shuffle_weight(codes), shuffle_scales(scales))
    return Weight(dequantize(codes, scales, torch.bfloat16), copies(codes, scales), shuffled)


def require_close(result: torch.Tensor, expected: torch.Tensor, most: float, name: str) -> None:
    error = ((result - expected).norm() / expected.norm()).item()
    if not error < most:
        raise WrongResult(f"{name} is wrong, by {error:.3g} of its norm")


class Expected:
    """Some rows of the product in float32, or of `silu(gate) * up` of its halves if `gated`."""

    def __init__(
        self, x: torch.Tensor, weight: Weight, activations: str, gated: bool = False
    ) -> None:
        self._rows, self._error = slice(None, None, len(x) // 61 + 1), _ERRORS[activations]
        rows = exact_activations(x[self._rows]) if activations == "mxfp4" else x[self._rows]
        self._product = rows.float() @ weight.values.float().T
        if gated:  # which has the errors of both
            gate, up = self._product.chunk(2, 1)
            self._product, self._error = gate * gate.sigmoid() * up, 2 * self._error

    def require(self, result: torch.Tensor, name: str) -> None:
        require_close(result[self._rows], self._product, self._error, name)
