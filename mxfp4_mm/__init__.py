"""bf16 x MXFP4 matrix multiplication. Importing this touches no GPU, Triton or aiter."""

from mxfp4_mm.backends.graphs import capture_graphs
from mxfp4_mm.errors import InputError, Mxfp4Error, UnsupportedError
from mxfp4_mm.format import dequantize, quantize
from mxfp4_mm.layer import MXFP4Linear
from mxfp4_mm.layouts import pack_weight
from mxfp4_mm.ops import gemm

__all__ = [
    "InputError",
    "MXFP4Linear",
    "Mxfp4Error",
    "UnsupportedError",
    "capture_graphs",
    "dequantize",
    "gemm",
    "pack_weight",
    "quantize",
]
