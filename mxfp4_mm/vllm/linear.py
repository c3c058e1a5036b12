"""vLLM's linear layers. A checkpoint's layout is our own, so nothing is repacked."""

from typing import Any

import torch
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.parameter import ModelWeightParameter

from mxfp4_mm import InputError, MXFP4Weight, precompile
from mxfp4_mm.format import BLOCK
from mxfp4_mm.vllm import fusion
from mxfp4_mm.vllm.versions import explaining_moved_names

Tensor = torch.Tensor


@register_weight_loader_v2_supported_method
class MXFP4LinearMethod(LinearMethodBase):
    def __init__(self, codes_name: str, activations: str) -> None:
        self.codes_name, self.activations = codes_name, activations

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        *sizes: Any,
        weight_loader: Any,
        **others: Any,
    ) -> None:
        n, k = sum(output_partition_sizes), input_size_per_partition
        if k % BLOCK:
            raise InputError(
                f"{layer.prefix}: a rank gets {k} of its inputs, which splits an MXFP4 block of "
                f"{BLOCK}; choose another --tensor-parallel-size"
            )
        self._has_halves = output_partition_sizes == [n // 2] * 2
        for name, per_byte in ((self.codes_name, 2), ("weight_scale", BLOCK)):
            data = torch.empty((n, k // per_byte), dtype=torch.uint8)
            weight = ModelWeightParameter(
                data=data, input_dim=1, output_dim=0, weight_loader=weight_loader
            )
            layer.register_parameter(name, weight)

    @explaining_moved_names()
    def process_weights_after_loading(self, layer: Any) -> None:
        codes, scales = getattr(layer, self.codes_name).data, layer.weight_scale.data
        weight = MXFP4Weight.from_packed(codes, scales)
        dtype, gate = layer.params_dtype, None
        if self._has_halves:  # most likely a gate and its `up`
            gate = fusion.SILU
            fusion.READY.add((tuple(codes.shape), self.activations))
        for bias in {False, layer.has_bias}:  # vLLM may add it later, or on another rank
            precompile(weight, dtype=dtype, activations=self.activations, bias=bias, gate=gate)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        # vLLM traces this once and drops the guards, so the operator alone may look at M.
        codes, scales = getattr(layer, self.codes_name), layer.weight_scale
        return torch.ops.mxfp4_mm.linear(x, codes, scales, bias, None, self.activations)
