"""bf16 x MXFP4 matrix multiplication.

Importing this touches no GPU, and imports none of Triton, aiter, transformers and vLLM.
"""

from mxfp4_mm.backends.graphs import capture_graphs
from mxfp4_mm.errors import InputError, Mxfp4Error, UnsupportedError
from mxfp4_mm.experts import MXFP4Experts
from mxfp4_mm.format import dequantize, quantize, quantize_fp8
from mxfp4_mm.layer import MXFP4Linear, precompile
from mxfp4_mm.layouts import pack_weight
from mxfp4_mm.models.conversion import convert
from mxfp4_mm.models.loading import MXFP4Config, load_pretrained, register_quantizer
from mxfp4_mm.models.schemes import checkpoint_activations
from mxfp4_mm.ops.gemm import gemm
from mxfp4_mm.ops.linear import grouped_linear, linear, plan
from mxfp4_mm.problem import Plan, Problem
from mxfp4_mm.routing import Swiglu
from mxfp4_mm.runtime.plugins import register_strategy
from mxfp4_mm.strategies.base import Strategy
from mxfp4_mm.target import target_of
from mxfp4_mm.weight import MXFP4Weight

__version__ = "0.3.0"

__all__ = [
    "InputError",
    "MXFP4Config",
    "MXFP4Experts",
    "MXFP4Linear",
    "MXFP4Weight",
    "Mxfp4Error",
    "Plan",
    "Problem",
    "Strategy",
    "Swiglu",
    "UnsupportedError",
    "capture_graphs",
    "checkpoint_activations",
    "convert",
    "dequantize",
    "gemm",
    "grouped_linear",
    "linear",
    "load_pretrained",
    "pack_weight",
    "plan",
    "precompile",
    "quantize",
    "quantize_fp8",
    "register_quantizer",
    "register_strategy",
    "target_of",
]
