"""The experts of OpenAI's triton_kernels, from the copy in vLLM 0.33, as it runs gpt-oss.

vLLM has only a slower pipeline with the gate apart for other mixtures. Here they get the fused one.
"""

import math
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import torch
from vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe import (
    triton_kernel_fused_experts,
)
from vllm.model_executor.layers.quantization.utils.mxfp4_utils import _swizzle_mxfp4

from benchmarks.mixtures import Call, Routed, Stack, Weights

# These names exist once vLLM has been imported.
_matmul, _routing = (import_module(f"triton_kernels.{name}") for name in ("matmul_ogs", "routing"))


def _for_fused_gate(weights: Weights) -> Stack:
    """Its gate takes alternate columns and adds 1 to `up`, which a float32 bias can take back."""
    (codes, scales, bias), gate = weights.up, weights.mixture.gate
    bias = codes.new_zeros(codes.shape[:2], dtype=torch.float32) if bias is None else bias.float()
    if not gate.interleaved:
        order = torch.arange(codes.shape[1], device=codes.device).view(2, -1).T.flatten()
        codes, scales, bias = codes[:, order], scales[:, order], bias[:, order]
    bias[:, 1::2] += gate.shift - 1
    return Stack(codes, scales, bias)


class TritonKernelsExperts:
    def __init__(self, weights: Weights) -> None:
        self._mixture, self._stacks, operands = weights.mixture, [], {}
        for name, stack in (("w1", _for_fused_gate(weights)), ("w2", weights.down)):
            codes, flex, scales = _swizzle_mxfp4(stack.codes, stack.scales)
            self._stacks.append(codes)
            operands[f"{name}_bias"] = None if stack.bias is None else stack.bias.float()
            operands[f"{name}_precision"] = _matmul.PrecisionConfig(
                weight_scale=scales, flex_ctx=_matmul.FlexCtx(rhs_data=flex)
            )
        self._operands = SimpleNamespace(**operands)

    def __call__(self, routed: Routed) -> Call:
        """Its sort starts from logits. That takes fewer launches than vLLM's way from an index."""
        logits = routed.scores.new_full((len(routed.x), self._mixture.experts), -1e4)
        return partial(self._run, routed.x, logits.scatter(1, routed.chosen.long(), routed.scores))

    def _run(self, x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        choices, gate = self._mixture.choices, self._mixture.gate
        return triton_kernel_fused_experts(
            torch.empty_like(x),
            x,
            *self._stacks,
            *_routing.routing(logits, choices),
            topk=choices,
            quant_config=self._operands,
            swiglu_alpha=gate.alpha,
            swiglu_limit=gate.limit or math.inf,
        )
