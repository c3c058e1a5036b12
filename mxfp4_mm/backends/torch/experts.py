"""The steps around the experts' two products, in plain torch, on any device and with gradients.

Rows move only by permutations, so neither pass adds floats in an order that could vary.
"""

import torch

Tensor = torch.Tensor


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _sort(index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    bins = torch.where((index < 0) | (index >= experts), experts, index).flatten()
    bins, order = bins.sort(stable=True)
    numbers = torch.arange(experts, dtype=bins.dtype, device=bins.device)
    ends = (bins <= numbers[:, None]).sum(1, dtype=torch.int32)
    return order, ends, order.argsort().int().view(index.shape)


def sort_rows(x: Tensor, index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    order, ends, places = _sort(index, experts)
    rows = x[:, None].expand(-1, index.shape[1], -1).flatten(0, 1).index_select(0, order)
    return rows, ends, places


def route(index: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The ends, followed by the token of each sorted row; and each choice's row."""
    order, ends, places = _sort(index, experts)
    return torch.cat((ends, order.int() // index.shape[1])), places


def swiglu(
    rows: Tensor, alpha: float, limit: float | None, shift: float, interleaved: bool
) -> Tensor:
    wide = _widened(rows)
    gate, up = (wide[..., ::2], wide[..., 1::2]) if interleaved else wide.tensor_split(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (gate * (alpha * gate).sigmoid() * (up + shift)).to(rows.dtype)


def sum_rows(rows: Tensor, places: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    chosen = _widened(rows.index_select(0, places.flatten()).unflatten(0, places.shape))
    is_routed = (places < ends[-1])[..., None]
    products = chosen.where(is_routed, 0) * weights[..., None].where(is_routed, 0)
    return products.sum(1).to(rows.dtype)
