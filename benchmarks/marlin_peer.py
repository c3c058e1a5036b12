"""Marlin's MXFP4 GEMM and experts with bf16 activations, through vLLM 0.33's own functions."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.functional import pad
from vllm._custom_ops import moe_sum
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4
from vllm.scalar_type import scalar_types

from benchmarks.mixtures import Call, Routed, Stack, Weights
from mxfp4_mm.layouts import ceil_div


def _locks(device: torch.device) -> torch.Tensor:
    """An engine keeps these. Without them, every call would launch a kernel to zero new ones."""
    return marlin_utils.marlin_make_workspace_new(device, marlin_utils.MARLIN_MAX_BLOCKS_PER_SM)


def marlin_layer(codes: torch.Tensor, scales: torch.Tensor) -> Callable[..., torch.Tensor]:
    n, k = len(codes), 2 * codes.shape[1]
    layer: Any = torch.nn.Module()
    layer.output_size_per_partition, layer.input_size_per_partition = n, k
    layer.params_dtype = torch.bfloat16
    layer.weight, layer.weight_scale = (torch.nn.Parameter(t, False) for t in (codes, scales))
    marlin_utils_fp4.prepare_fp4_layer_for_marlin(layer)
    return partial(
        marlin_utils_fp4.apply_fp4_marlin_linear,
        weight=layer.weight,
        weight_scale=layer.weight_scale,
        weight_global_scale=None,
        workspace=_locks(codes.device),
        size_n=n,
        size_k=k,
    )


def _padded(stack: Stack, parts: int, n: int, k: int) -> Stack:
    """Zeros after each of `parts` runs of rows, and after the columns, to make `[E, n, k]`."""

    def grown(tensor: torch.Tensor, columns: int, value: int = 0) -> torch.Tensor:
        runs = tensor.unflatten(1, (parts, -1))
        extra = 0, columns - runs.shape[3], 0, n // parts - runs.shape[2]
        return pad(runs, extra, value=value).flatten(1, 2)

    bias = None if stack.bias is None else grown(stack.bias[..., None], 1)[..., 0]
    return Stack(grown(stack.codes, k // 2), grown(stack.scales, k // 32, 127), bias)


class MarlinExperts:
    """It pads the sizes as vLLM does. Padding x and cutting the result are not timed."""

    def __init__(self, weights: Weights) -> None:
        self._mixture = mixture = weights.mixture
        self._hidden = hidden = ceil_div(mixture.hidden, 256) * 256
        intermediate = ceil_div(mixture.intermediate, 128) * 128
        up = _padded(weights.up, 1 if mixture.gate.interleaved else 2, 2 * intermediate, hidden)
        down = _padded(weights.down, 1, hidden, intermediate)
        layer = SimpleNamespace(params_dtype=torch.bfloat16)
        repacked = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(
            layer, up.codes, down.codes, up.scales, down.scales, up.bias, down.bias
        )
        names = "w1", "w2", "w1_scale", "w2_scale", "bias1", "bias2"
        self._operands = dict(zip(names, repacked, strict=True), workspace=_locks(up.codes.device))

    def __call__(self, routed: Routed) -> Call:
        x = pad(routed.x, (0, self._hidden - self._mixture.hidden))
        return partial(self._run, routed._replace(x=x))

    def _run(self, routed: Routed) -> torch.Tensor:
        y = torch.empty_like(routed.x)
        fused_marlin_moe(
            routed.x,
            topk_weights=routed.shares,
            topk_ids=routed.chosen,
            quant_type_id=scalar_types.float4_e2m1f.id,
            activation=MoEActivation(self._mixture.activation),
            moe_sum=lambda rows, out, *_: moe_sum(rows, out),
            output=y,
            **self._operands,
        )
        return y[:, : self._mixture.hidden]
