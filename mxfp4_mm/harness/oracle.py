"""The float64 result that `check`, `tune` and the tests judge by.

It is written from docs/format.md and imports nothing from the package, so a fault in the rounding,
the decoding or the layouts cannot appear on both sides of a comparison.
"""

from typing import Any

import torch

_VALUES_PER_CHUNK = 1 << 22
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_CODES = (*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES))
_PAIRS = [(_CODES[byte % 16], _CODES[byte // 16]) for byte in range(256)]
_POWERS = [2.0 ** (byte - 127) for byte in range(255)] + [float("nan")]


def _look_up(table: list, index: torch.Tensor) -> torch.Tensor:
    return torch.tensor(table, dtype=torch.float64, device=index.device)[index.long()]


def exact_activations(a: torch.Tensor, ties_away: bool = False) -> torch.Tensor:
    """bf16 `[..., K]` rounded to MXFP4 values, in float64. The task sends ties to even."""
    blocks = a.detach().double().unflatten(-1, (-1, 32))
    peak = blocks.abs().amax(dim=-1, keepdim=True)
    mantissa, exponent = torch.frexp(peak)  # the mantissa lies in [0.5, 1)
    byte = (exponent + 124 + (mantissa >= 0.875).int()).clamp(min=0)
    scale = _look_up(_POWERS, torch.where(peak < 1.75 * 2.0**127, byte, 255))
    values = blocks / scale
    size = values.abs()
    step = 0.5 + 0.5 * (size >= 2).double() + (size >= 4).double()
    steps = (size / step + 0.5).floor().copysign(values) if ties_away else (values / step).round()
    return (steps * step * scale).flatten(-2)


def exact_weights(b_shuffle: torch.Tensor, b_scale_sh: torch.Tensor, rows: range) -> torch.Tensor:
    """Some rows of a shuffled weight, in float64."""
    blocks = b_shuffle.shape[1] // 16
    r = torch.arange(rows.start, rows.stop, device=b_shuffle.device)[:, None]
    c = torch.arange(blocks, device=b_shuffle.device)
    codes = b_shuffle.view(torch.uint8).reshape(-1, 16)[(r // 16 * blocks + c) * 16 + r % 16]
    tile = r // 32 * 32 * b_scale_sh.shape[1] + c // 8 * 256
    offsets = tile + c % 4 * 64 + r % 16 * 4 + c // 4 % 2 * 2 + r // 16 % 2
    scales = _look_up(_POWERS, b_scale_sh.view(torch.uint8).flatten()[offsets])
    return (_look_up(_PAIRS, codes).flatten(-2) * scales[..., None]).flatten(-2)


def exact_product(
    values: torch.Tensor, b_shuffle: torch.Tensor, b_scale_sh: torch.Tensor
) -> torch.Tensor:
    """float64 `values [..., K]` times the weight's transpose, rounded to bf16 at the end."""
    rows, step = range(len(b_shuffle)), max(1, _VALUES_PER_CHUNK // values.shape[-1])
    columns = [
        (values @ exact_weights(b_shuffle, b_scale_sh, rows[start : start + step]).T).bfloat16()
        for start in rows[::step]
    ]
    return torch.cat(columns, dim=-1)


def exact_gemm(a: torch.Tensor, b_shuffle: torch.Tensor, b_scale_sh: torch.Tensor) -> torch.Tensor:
    """The task's result, `dequant(quant(a)) @ dequant(b).T`."""
    return exact_product(exact_activations(a), b_shuffle, b_scale_sh)


def exact_fp8(x: torch.Tensor) -> torch.Tensor:
    """Rows rounded to e4m3 under a power of two, in float64 and by arithmetic alone."""
    peak = x.double().abs().amax(dim=1, keepdim=True)
    mantissa, exponent = torch.frexp(peak)  # 448 is 0.875 * 2^9
    factor = torch.exp2((exponent - 9 + (mantissa > 0.875).int()).clamp(min=-126).double())
    values = x.double() / factor
    step = torch.exp2((torch.frexp(values).exponent - 4).clamp(min=-9).double())
    return torch.where(peak.isfinite(), torch.round(values / step) * step * factor, torch.nan)


def exact_linear(activations: str, x: torch.Tensor, *operands: Any) -> torch.Tensor:
    """The result for a standard weight, rounded at the end. `operands` are those of a `Run`."""
    codes, scales, bias, _, ends = operands
    if ends is not None:
        out, start = x.new_zeros((len(x), codes.shape[1])), 0
        for e, end in enumerate(ends.tolist()):
            if end > start:
                own = codes[e], scales[e], None if bias is None else bias[e], None, None
                out[start:end], start = exact_linear(activations, x[start:end], *own), end
        return out
    values = x.bfloat16() if activations in ("bf16", "mxfp4") else x
    values = exact_fp8(values) if activations == "fp8" else values.double()
    values = exact_activations(values) if activations == "mxfp4" else values
    step, columns = max(1, _VALUES_PER_CHUNK // x.shape[1]), []
    for pairs, powers in zip(codes.split(step), scales.split(step), strict=True):
        blocks = _look_up(_PAIRS, pairs).view(len(pairs), -1, 32)
        columns.append(values @ (blocks * _look_up(_POWERS, powers)[..., None]).flatten(1).T)
    return (torch.cat(columns, dim=1) + (0 if bias is None else bias)).to(x.dtype)
