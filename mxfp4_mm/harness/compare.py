"""The task's test of a result: every element within a tolerance."""

from typing import NamedTuple

import torch

RTOL = ATOL = 0.01


class Comparison(NamedTuple):
    passed: bool
    largest_error: float | None  # None where there is no such number
    details: list[str]


@torch.no_grad()
def compare(
    received: object,
    expected: torch.Tensor,
    rtol: float = RTOL,
    atol: float = ATOL,
    max_print: int = 5,
) -> Comparison:
    """NaN and infinity pass only where the same is expected."""
    if not isinstance(received, torch.Tensor):
        return Comparison(False, None, [f"expected a tensor, got {type(received).__name__}"])
    for name in ("shape", "dtype", "device"):
        wanted, got = getattr(expected, name), getattr(received, name)
        if got != wanted:
            return Comparison(False, None, [f"expected {name} {wanted}, got {got}"])
    got, wanted = received.float(), expected.float()
    wrong = ~torch.isclose(got, wanted, rtol=rtol, atol=atol, equal_nan=True)
    errors = (got - wanted).abs_().masked_fill_(~wrong & ~wanted.isfinite(), 0)
    largest = errors.max() if errors.numel() else errors.sum()
    error = largest.item() if largest.isfinite() else None
    if not wrong.any():
        return Comparison(True, error, [f"largest error: {error}"])
    places = wrong.nonzero()
    details = [f"{len(places)} of {wrong.numel()} elements are wrong"]
    for place in map(tuple, places[:max_print].tolist()):
        details.append(f"at {place}: got {got[place].item()}, expected {wanted[place].item()}")
    return Comparison(False, error, details)
