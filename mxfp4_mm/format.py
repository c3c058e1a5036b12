"""MXFP4 in plain torch: E2M1 values in blocks of 32 that share one E8M0 scale.

Every kernel is held to this definition, and to that of FP8 activations here. For finite blocks it
gives the same bytes as aiter's `dynamic_mxfp4_quant`.
"""

from collections.abc import Callable

import torch

from mxfp4_mm.errors import InputError

BLOCK = 32
SCALE_BIAS = 127
NAN_SCALE = 255
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FP4_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)
SCALE_DTYPES = (torch.uint8, torch.float8_e8m0fnu)

# Conversions take this many values at a time, which bounds their temporaries.
_CHUNK_VALUES = {"cpu": 1 << 19}
_GPU_CHUNK_VALUES = 1 << 25
# What takes the place of `expand_blocks` on a type of device. `ops/expand.py` adds a GPU's.
EXPANSIONS: dict[str, Callable[..., torch.Tensor]] = {}


def require_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...]) -> torch.Tensor:
    """Return `value` if it is a dense tensor of one of `dtypes`."""
    if not isinstance(value, torch.Tensor):
        raise InputError(f"{name}: expected a torch.Tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        expected = " or ".join(map(str, dtypes))
        raise InputError(f"{name}: expected dtype {expected}, got {value.dtype}")
    if value.layout is not torch.strided:
        raise InputError(f"{name}: expected a dense tensor, got layout {value.layout}")
    return value


def byte_view(tensor: torch.Tensor) -> torch.Tensor:
    """View FP4 pairs or E8M0 scales as uint8."""
    return tensor if tensor.dtype is torch.uint8 else tensor.view(torch.uint8)


def as_bytes(name: str, value: object, dtypes: tuple[torch.dtype, ...]) -> torch.Tensor:
    return byte_view(require_tensor(name, value, dtypes))


def quantize(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize bf16 `[..., K]` to uint8 `packed [..., K/2]` and `scales [..., K/32]`.

    Even k is the low nibble. A block that holds NaN, infinity or a value that would round to
    2^128 gets scale byte 255 (NaN) and zero codes.
    """
    require_tensor("x", x, (torch.bfloat16,))
    if x.ndim == 0 or x.shape[-1] % BLOCK:
        raise InputError(f"x: expected shape [..., K] with K a multiple of 32, got {list(x.shape)}")
    blocks = x.detach().reshape(-1, BLOCK)
    packed = blocks.new_empty((len(blocks), BLOCK // 2), dtype=torch.uint8)
    scales = blocks.new_empty(len(blocks), dtype=torch.uint8)
    for part in _block_chunks(blocks):
        packed[part], scales[part] = _quantize_blocks(blocks[part])
    *lead, k = x.shape
    return packed.view(*lead, k // 2), scales.view(*lead, k // BLOCK)


def dequantize(
    packed: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """Expand unshuffled `packed [..., K/2]` and `scales [..., K/32]` to `[..., K]`.

    Everything that `quantize` returns is exact in bfloat16, float32 and float64.
    """
    packed = as_bytes("packed", packed, FP4_DTYPES)
    scales = as_bytes("scales", scales, SCALE_DTYPES)
    if dtype not in (torch.bfloat16, torch.float32, torch.float64):
        raise InputError(f"dtype: expected torch.bfloat16, float32 or float64, got {dtype}")
    if packed.ndim == 0 or packed.shape[-1] % (BLOCK // 2):
        raise InputError(
            f"packed: expected shape [..., K/2] with K a multiple of 32, got {list(packed.shape)}"
        )
    *lead, k = *packed.shape[:-1], packed.shape[-1] * 2
    if list(scales.shape) != [*lead, k // BLOCK] or scales.device != packed.device:
        raise InputError(
            f"scales: expected shape {[*lead, k // BLOCK]} on {packed.device}, "
            f"got {list(scales.shape)} on {scales.device}"
        )
    expand = EXPANSIONS.get(packed.device.type, expand_blocks)
    return expand(packed.reshape(-1, BLOCK // 2), scales.reshape(-1, 1), dtype).view(*lead, k)


def expand_blocks(pairs: torch.Tensor, exponents: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """From uint8 `[B, 16]` and `[B, 1]` to `[B, 32]`."""
    out = pairs.new_empty((len(pairs), BLOCK), dtype=dtype)
    # Built on the device, without a host copy, so that this can be captured in a graph.
    byte = torch.arange(256, dtype=torch.int32, device=pairs.device)
    table = _decode_e2m1(torch.stack((byte & 15, byte >> 4), dim=1)).to(dtype)
    for part in _block_chunks(pairs):
        values = table.index_select(0, pairs[part].flatten().int()).view(-1, BLOCK)
        out[part] = values * _decode_e8m0(exponents[part].int()).to(dtype)
    return out


def quantize_fp8(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """bf16 or fp16 `[..., K]` to e4m3 `values [..., K]` and float32 `scales [..., 1]`.

    A row's scale is the smallest power of two, from 2^-126 up, that brings its largest magnitude
    to 448 or less. Values round to nearest, ties to even. A row with NaN or infinity is all NaN.
    """
    require_tensor("x", x, (torch.bfloat16, torch.float16))
    if x.ndim == 0 or x.shape[-1] == 0:
        raise InputError(f"x: expected shape [..., K] with K at least 1, got {list(x.shape)}")
    wide = x.detach().float()
    peak = wide.abs().amax(dim=-1, keepdim=True)
    # 448 is 1.75 * 2^8, so a larger mantissa carries into the exponent.
    exponent = (((peak.view(torch.int32) & 0x7FFFFFFF).clamp(max=0x7F800000) + 0x1FFFFF) >> 23) - 8
    scales = (exponent.clamp(min=1) << 23).view(torch.float32).where(peak.isfinite(), torch.nan)
    return (wide / scales).to(torch.float8_e4m3fn), scales


def _block_chunks(blocks: torch.Tensor) -> list[slice]:
    step = _CHUNK_VALUES.get(blocks.device.type, _GPU_CHUNK_VALUES) // BLOCK
    return [slice(start, start + step) for start in range(0, len(blocks), step)]


def _decode_e8m0(byte: torch.Tensor) -> torch.Tensor:
    """2^(byte - 127) in float32. Byte 0 is a subnormal there, and 255 is NaN."""
    power = (byte << 23).clamp_(min=1 << 22).view(torch.float32)
    return power.masked_fill(byte == NAN_SCALE, torch.nan)


def _decode_e2m1(code: torch.Tensor) -> torch.Tensor:
    magnitude = code & 7
    halves = torch.where(magnitude < 2, magnitude, (2 + (code & 1)) << (magnitude >> 1) >> 1)
    return halves * torch.where(code < 8, 0.5, -0.5).float()


def _quantize_blocks(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    bits = blocks.view(torch.int16)
    # Adding 0x20 steps the exponent up at a mantissa of 1.75, so scaled values stay under 7.
    exponent = ((bits & 0x7FFF).amax(dim=1, keepdim=True).int() + 0x20) >> 7
    finite = exponent < 255
    scale = (exponent - 2).clamp_(min=0)
    scaled = blocks.float().abs_().mul_(_decode_e8m0(2 * SCALE_BIAS - scale))
    codes = (bits < 0).to(torch.uint8) << 3
    for below in range(len(E2M1_VALUES) - 1):
        midpoint = (E2M1_VALUES[below] + E2M1_VALUES[below + 1]) / 2
        codes += scaled >= midpoint if below % 2 else scaled > midpoint  # ties take the even code
    codes *= finite
    packed = codes[:, 0::2] | (codes[:, 1::2] << 4)
    return packed, torch.where(finite, scale, NAN_SCALE).to(torch.uint8).flatten()
