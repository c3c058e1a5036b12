"""The task's shuffled layouts of weights and scales, and their inverses."""

import torch

from mxfp4_mm.errors import InputError
from mxfp4_mm.format import BLOCK, FP4_DTYPES, SCALE_DTYPES, as_bytes, quantize, require_tensor

N_MULTIPLE = 16
K_MULTIPLE = 64


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def shuffled_scale_shape(rows: int, k: int) -> tuple[int, int]:
    """The padded shape of the shuffled scales of a `[rows, k]` matrix."""
    return round_up(rows, 256), round_up(k // BLOCK, 8)


def require_weight_shape(name: str, weight: torch.Tensor, per_element: int) -> tuple[int, int]:
    """Return N and K of a weight matrix that holds `per_element` values in each element."""
    if weight.ndim != 2:
        raise InputError(f"{name}: expected 2 dimensions, got shape {list(weight.shape)}")
    n, k = weight.shape[0], weight.shape[1] * per_element
    if n == 0 or n % N_MULTIPLE:
        raise InputError(f"{name}: expected N to be a positive multiple of 16, got N = {n}")
    if k == 0 or k % K_MULTIPLE:
        raise InputError(f"{name}: expected K to be a positive multiple of 64, got K = {k}")
    return n, k


def shuffle_weight(packed: torch.Tensor) -> torch.Tensor:
    """Reorder `[N, K/2]` so that one block of 16 consecutive rows is 256 contiguous bytes."""
    packed = as_bytes("packed", packed, FP4_DTYPES)
    n, k = require_weight_shape("packed", packed, 2)
    return packed.reshape(n // 16, 16, k // BLOCK, 16).transpose(1, 2).reshape(n, k // 2)


def unshuffle_weight(b_shuffle: torch.Tensor) -> torch.Tensor:
    """Undo `shuffle_weight`."""
    b_shuffle = as_bytes("b_shuffle", b_shuffle, FP4_DTYPES)
    n, k = require_weight_shape("b_shuffle", b_shuffle, 2)
    return b_shuffle.reshape(n // 16, k // BLOCK, 16, 16).transpose(1, 2).reshape(n, k // 2)


def shuffle_scales(scales: torch.Tensor, fill: int = 0) -> torch.Tensor:
    """Pad `[rows, K/32]` with `fill` and reorder each 32 x 8 tile into 256 contiguous bytes."""
    scales = as_bytes("scales", scales, SCALE_DTYPES)
    if scales.ndim != 2:
        raise InputError(f"scales: expected 2 dimensions, got shape {list(scales.shape)}")
    rows, cols = shuffled_scale_shape(scales.shape[0], scales.shape[1] * BLOCK)
    padded = scales.new_full((rows, cols), fill)
    padded[: scales.shape[0], : scales.shape[1]] = scales
    tiles = padded.view(rows // 32, 2, 16, cols // 8, 2, 4)
    return tiles.permute(0, 3, 5, 2, 4, 1).reshape(rows, cols)


def unshuffle_scales(shuffled: torch.Tensor, rows: int, cols: int) -> torch.Tensor:
    """Undo `shuffle_scales`, leaving `[rows, cols]` without the padding."""
    shuffled = as_bytes("shuffled", shuffled, SCALE_DTYPES)
    padded = shuffled_scale_shape(rows, cols * BLOCK)
    if shuffled.shape != padded:
        raise InputError(f"shuffled: expected shape {list(padded)}, got {list(shuffled.shape)}")
    tiles = shuffled.reshape(padded[0] // 32, padded[1] // 8, 4, 16, 2, 2)
    return tiles.permute(0, 5, 3, 1, 4, 2).reshape(padded)[:rows, :cols].contiguous()


def pack_weight(w: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize bf16 `[N, K]` and shuffle it: the `(b_shuffle, b_scale_sh)` that `gemm` takes."""
    require_weight_shape("w", require_tensor("w", w, (torch.bfloat16,)), 1)
    packed, scales = quantize(w)
    return shuffle_weight(packed), shuffle_scales(scales)


def unpack_weight(
    b_shuffle: torch.Tensor, b_scale_sh: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The unshuffled `(packed, scales)` of a packed weight."""
    packed = unshuffle_weight(b_shuffle)
    return packed, unshuffle_scales(b_scale_sh, len(packed), packed.shape[1] * 2 // BLOCK)


def shuffle_padded(packed: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The `(b_shuffle, b_scale_sh)` of any weight, with zeros up to `gemm`'s multiples."""
    padding = 0, -packed.shape[1] % (K_MULTIPLE // 2), 0, -len(packed) % N_MULTIPLE
    # The scales' own padding covers the added rows and columns, with a harmless byte of 0.
    padded = torch.nn.functional.pad(packed, padding) if any(padding) else packed
    return shuffle_weight(padded), shuffle_scales(scales)


def unshuffle_padded(
    b_shuffle: torch.Tensor, b_scale_sh: torch.Tensor, n: int, k: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Undo `shuffle_padded`, for a weight `[n, k]`."""
    (packed, scales), blocks = unpack_weight(b_shuffle, b_scale_sh), ceil_div(k, BLOCK)
    return packed[:n, : blocks * BLOCK // 2].contiguous(), scales[:n, :blocks].contiguous()
