"""The experts with weights that are not quantized, for `benchmarks.experts`."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.mixtures import Call, Routed, Stack, Weights
from mxfp4_mm.format import dequantize
from mxfp4_mm.ops.moe import sort_rows, sum_rows


def _values(stack: Stack) -> torch.Tensor:
    pairs = zip(stack.codes, stack.scales, strict=True)
    return torch.stack([dequantize(*pair, torch.bfloat16) for pair in pairs])


def in_torch(weights: Weights) -> Callable[[Routed], Call]:
    """torch's grouped matmul between our kernels. It takes no bias, so it adds none."""
    from torch.nn.functional import grouped_mm  # which came with torch 2.10

    mixture, up, down = weights.mixture, _values(weights.up), _values(weights.down)

    def layer(routed: Routed) -> torch.Tensor:
        rows, ends, places = sort_rows(routed.x, routed.chosen, mixture.experts)
        rows = mixture.gate(grouped_mm(rows, up.mT, offs=ends))
        return sum_rows(grouped_mm(rows, down.mT, offs=ends), places, routed.shares, ends)

    return lambda routed: partial(layer, routed)


def in_transformers(weights: Weights) -> Callable[[Routed], Call]:
    """transformers' own layer of gpt-oss, on that matmul."""
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssConfig, GptOssExperts

    experts, _, hidden, intermediate, *_ = weights.mixture
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate}
    config = GptOssConfig(num_local_experts=experts, **sizes)
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        layer = GptOssExperts(config)
    state: dict[str, torch.Tensor | None] = {}
    for name, stack in (("gate_up_proj", weights.up), ("down_proj", weights.down)):
        state |= {name: _values(stack).mT.contiguous(), f"{name}_bias": stack.bias}
    layer.load_state_dict(state, assign=True)
    return lambda routed: partial(layer, routed.x, routed.chosen.long(), routed.shares.bfloat16())
