"""Tiny models as we save them, and their reference: transformers with the oracle's rounding."""

import copy
import re

import torch
from torch import nn

import mxfp4_mm
from mxfp4_mm.harness.oracle import exact_activations, exact_fp8
from tests.models.tiny import round_in_place, tiny

ROUNDINGS = {"bf16": lambda x: x, "fp8": exact_fp8, "mxfp4": exact_activations}
# The engine keeps 16 bits between layers, and the reference 32. A last bit can tip a coarser
# rounding of the activations, so those are held to a mean, and bf16 to its worst token too.
MEAN_ERRORS, WORST_BF16_ERROR = {"bf16": 0.015, "fp8": 0.04, "mxfp4": 0.12}, 0.06
SIZES = {"initializer_range": 0.1, "head_dim": 32, "intermediate_size": 128}
# Experts are three blocks wide, which two ranks cannot share equally. Each token takes all of them,
# since a sum in another order can tip a router that has to choose.
FOUR = SIZES | {"moe_intermediate_size": 96, "num_experts": 4, "num_experts_per_tok": 4}
MODELS = {
    "llama": SIZES,
    "qwen3_moe": FOUR,
    "qwen2_moe": FOUR | {"shared_expert_intermediate_size": 64},
    "gpt_oss": SIZES | {"intermediate_size": 96, "swiglu_limit": 7.0, "sliding_window": 16},
}


def rounded(x, activations):
    return ROUNDINGS[activations](x.bfloat16().flatten(0, -2)).view(x.shape).float()


def as_vllm_names(name):
    name = re.sub(r"\b[qkv]_proj", "qkv_proj", re.sub(r"\b(gate|up)_proj", "gate_up_proj", name))
    name = name.replace("experts._shared_experts._layer.shared_experts", "shared_expert")
    return name.removesuffix(".routed_experts").replace(".attn.", ".self_attn.")


class Saved:
    """A tiny model in a folder. `modes` maps parts of layers' names to their activations."""

    def __init__(self, folder, kind, format, modes, **changes):
        self.folder, self.modes = folder / "model", {}
        self.reference = tiny(kind, torch.bfloat16, **MODELS[kind] | changes)
        model = copy.deepcopy(self.reference)
        for part, activations in modes.items():
            done = mxfp4_mm.convert(
                model, activations=activations, format=format, skip=lambda n, _, p=part: p not in n
            )
            self.modes |= dict.fromkeys(done.converted, activations)
        model.save_pretrained(self.folder)
        round_in_place(self.reference.float(), self.modes)

    @torch.no_grad()
    def logprobs(self, tokens):
        model, tokens = copy.deepcopy(self.reference), torch.tensor(tokens)
        for name, mode in self.modes.items():
            layer = model.get_submodule(name)
            layer.register_forward_pre_hook(lambda _, x, m=mode: (rounded(x[0], m), *x[1:]))
            if not isinstance(layer, nn.Linear):
                model.set_experts_implementation("batched_mm")  # which calls the gate by this name
                layer._apply_gate = lambda x, gate=layer._apply_gate, m=mode: rounded(gate(x), m)
        logits = model(tokens[:, :-1]).logits
        return logits.log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]

    def assert_gives(self, tokens, logprobs):
        errors = (torch.tensor(logprobs) - self.logprobs(tokens)).abs()
        print(f"errors: mean {errors.mean():.4f}, worst {errors.max():.4f}")
        assert errors.mean() < max(map(MEAN_ERRORS.get, self.modes.values()))
        assert errors.max() < WORST_BF16_ERROR or {*self.modes.values()} != {"bf16"}

    def assert_served(self, served, ranks=1, left=()):
        """On each rank, the layers that we converted ran as ours, and with their activations."""
        expected = {
            as_vllm_names(name): [
                f"MXFP4{'Experts' if 'experts' in name else 'Linear'}Method",
                mode,
            ]
            for name, mode in self.modes.items()
            if not any(part in name for part in left)
        }
        assert len(served.ranks) == ranks
        for rank in served.ranks:
            assert {as_vllm_names(name): m for name, m in rank["methods"].items()} == expected
            assert rank["late"] == []
        logged = re.findall(
            r"(\S+), the first of its kind, runs on mxfp4-mm with (\w+)", served.log
        )
        first = {(name, mode) for name, (_, mode) in expected.items() if ".0." in name}
        assert {(as_vllm_names(name), mode) for name, mode in logged} == first
        self.assert_gives(served.tokens, served.logprobs)
