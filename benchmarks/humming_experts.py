"""Humming's "indexed" experts, with the kernels that vLLM 0.33 launches around them.

vLLM sorts the choices into blocks, and Humming's loader gathers the rows. One kernel applies the
gate and quantizes, and one of vLLM's takes the weighted sum.
"""

import json
from functools import partial
from typing import Any

import torch
from humming.forward import may_process_input
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum
from vllm.model_executor.layers.quantization.utils.humming.activation import get_humming_activation

from benchmarks.humming_peer import humming_choice, humming_layer
from benchmarks.mixtures import Call, Routed, Weights

_COMPUTE = json.dumps({"gemm_type": "indexed"})


class HummingExperts:
    def __init__(self, weights: Weights, activations: str, padding: int) -> None:
        self._experts = weights.mixture.experts
        gate = get_humming_activation(MoEActivation(weights.mixture.activation))
        self._gates: list[dict[str, str]] = [{}, gate]  # what comes before each product
        self._stacks = [
            humming_layer((stack.codes, stack.scales), stack.bias, activations, padding)
            for stack in (weights.up, weights.down)
        ]

    def __call__(self, routed: Routed, overlap: bool) -> Call:
        rows = routed.chosen.numel()
        choices = [humming_choice(stack, rows, overlap, "indexed") for stack in self._stacks]
        return partial(self._run, routed, choices, overlap)

    def _run(self, routed: Routed, choices: list[dict[str, Any]], overlap: bool) -> torch.Tensor:
        (x, index, shares, _), heights = routed, [choice["block_shape"][0] for choice in choices]
        # The products share one sort if their tiles have the same height.
        sorts = {
            height: moe_align_block_size(index, height, self._experts, ignore_invalid_experts=True)
            for height in dict.fromkeys(heights)
        }
        rows = x
        steps = zip(self._stacks, choices, self._gates, (index.shape[1], 1), strict=True)
        for stack, choice, gate, uses_of_a_row in steps:
            rows, _, scales = may_process_input(stack.humming_config, rows, use_pdl=overlap, **gate)
            order, experts, count = sorts[choice["block_shape"][0]]
            rows = stack(
                rows,
                outputs=x.new_empty(index.numel(), stack.shape_n),
                input_scale=scales,
                sorted_ids=order,
                expert_ids=experts,
                num_tokens_padded=count,
                top_k=uses_of_a_row,
                valid_shape_m=index.numel(),
                compute_config=_COMPUTE,
                tuning_config=json.dumps(choice),
            )
        return moe_fused_mul_sum(rows.view(*index.shape, -1), shares, topk_ids=index)
