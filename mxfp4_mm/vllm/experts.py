"""vLLM's routed experts. It routes, slices and sums over the ranks, and we run one rank's share."""

from typing import Any

import torch
from torch.nn.functional import pad
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.utils import set_weight_attrs

from mxfp4_mm import MXFP4Experts, MXFP4Weight, Swiglu, UnsupportedError, precompile
from mxfp4_mm.format import BLOCK
from mxfp4_mm.vllm.versions import explaining_moved_names

Tensor = torch.Tensor
_STACKS = {"w13": "gate_up_proj", "w2": "down_proj"}  # vLLM's names, and ours


def _gate_of(moe: Any) -> Swiglu:
    name, limit = moe.activation.value, moe.swiglu_limit
    if name == "silu":
        return Swiglu(limit=limit)
    if name == "swigluoai":
        return Swiglu(1.702, 7.0, 1.0, interleaved=True)
    if name == "swigluoai_uninterleave":
        return Swiglu(moe.swiglu_alpha or 1.0, limit, moe.swiglu_beta or 0.0)
    raise UnsupportedError(f"its activation function is {name}")


class MXFP4ExpertsMethod(FusedMoEMethodBase):
    weight_dtype = "mxfp4"  # which tells gpt-oss's loader that the weights are packed
    topk_indices_dtype = torch.int32

    def __init__(self, layer: Any, codes_name: str, activations: str) -> None:
        """Raises an `UnsupportedError` for experts that need more than `MXFP4Experts` does."""
        super().__init__(moe := layer.moe_config)
        self.codes_name, self.activations, self.gate = codes_name, activations, _gate_of(moe)
        ranks, splits_blocks = moe.moe_parallel_config, moe.intermediate_size_per_partition % BLOCK
        for is_so, reason in (
            (layer.apply_router_weight_on_input, "its router weighs the experts' inputs"),
            (layer.expert_map_manager.num_fused_shared_experts, "shared experts are fused into it"),
            (moe.is_lora_enabled, "LoRA is enabled"),
            (ranks.enable_eplb, "its experts move between ranks"),
            (
                ranks.use_all2all_kernels and not ranks.use_ag_rs_all2all_kernels,
                f"its tokens travel by {ranks.all2all_backend}",
            ),
            (
                splits_blocks and moe.has_bias and not self.gate.interleaved,
                "only gpt-oss's loader splits a bias in whole blocks",
            ),
        ):
            if is_so:
                raise UnsupportedError(reason)

    def maybe_roundup_sizes(self, hidden_size: int, width: int, *others: Any) -> tuple[int, int]:
        """Ranks get whole blocks, and the last of them get zeros for those that they lack."""
        self.moe.tp_shard_with_padding = width % BLOCK != 0
        return hidden_size, width + -width % BLOCK

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        weight_loader: Any,
        **others: Any,
    ) -> None:
        def add(name: str, *size: int, dtype: torch.dtype = torch.uint8, **attributes: Any) -> None:
            zeros = torch.nn.Parameter(torch.zeros((num_experts, *size), dtype=dtype), False)
            set_weight_attrs(zeros, {"weight_loader": weight_loader} | attributes)
            layer.register_parameter(name, zeros)

        width = intermediate_size_per_partition
        for stack, n, k in (("w13", 2 * width, hidden_size), ("w2", hidden_size, width)):
            add(f"{stack}_{self.codes_name}", n, k // 2)
            add(f"{stack}_weight_scale", n, k // BLOCK, quant_method="block")
            if self.moe.has_bias:
                add(f"{stack}_bias", n, dtype=params_dtype)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels read one."""

    @explaining_moved_names()
    def process_weights_after_loading(self, layer: Any) -> None:
        suffixes = {self.codes_name: "", "weight_scale": "_scales", "bias": "_bias"}
        own: dict[str, Any] = {
            ours + suffix: getattr(layer, f"{stack}_{name}", None)
            for stack, ours in _STACKS.items()
            for name, suffix in suffixes.items()
        }
        up, down = (MXFP4Weight.from_packed(own[n], own[f"{n}_scales"]) for n in _STACKS.values())
        self.experts = MXFP4Experts(up, down, act_fn=self.gate, activations=self.activations)
        for name, parameter in own.items():  # vLLM's very own, since it may move or refill them
            self.experts.register_parameter(name, parameter)
        # Another rank's expert becomes -1, and so does the -1 that marks a token of padding.
        ids = layer.expert_map
        self.local_ids = None if ids is None else pad(ids, (0, 1), value=-1)
        precompile(self.experts, dtype=layer.params_dtype)
        self._warm_up(layer.params_dtype, up.device)

    def _warm_up(self, dtype: torch.dtype, device: torch.device) -> None:
        """`precompile` cannot know how many experts a token takes, so bind the steps for that."""
        for tokens in (1, self.moe.max_num_tokens):  # few and many are sorted by other kernels
            x = torch.zeros((tokens, self.experts.hidden_size), dtype=dtype, device=device)
            index = x.new_full((tokens, self.moe.experts_per_token), -1, dtype=torch.int32)
            self.experts(x, index, index.float())

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Tensor:
        """vLLM runs any shared experts itself."""
        index = topk_ids if self.local_ids is None else self.local_ids[topk_ids]
        return self.experts(x, index, topk_weights)
