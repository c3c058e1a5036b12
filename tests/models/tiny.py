"""Tiny models of common architectures, with random weights."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import pad

from mxfp4_mm.harness.oracle import exact_activations

transformers = pytest.importorskip("transformers", reason="needs the models extra")

SIZES = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SIZES | {"intermediate_size": 96, "num_key_value_heads": 2, "pad_token_id": 0}
# Each token takes every expert, since rounding could tip a router that has to choose.
MIXTURE = DECODER | {"num_experts_per_tok": 12, "moe_intermediate_size": 32, "head_dim": 32}
UNGATED = MIXTURE | {"n_routed_experts": 12, "use_cache": False}
SEQ2SEQ = {"vocab_size": 128, "d_model": 64, "decoder_start_token_id": 0}
MODELS = {
    "llama": DECODER | {"attention_bias": True},
    "qwen3": DECODER | {"head_dim": 32, "tie_word_embeddings": True},
    "gemma2": DECODER | {"head_dim": 32},
    "phi3": DECODER,
    "gpt_neox": DECODER,
    "gpt2": SIZES,
    "opt": SIZES | {"ffn_dim": 80, "word_embed_proj_dim": 64},
    "bloom": SIZES,
    "falcon": SIZES,
    "mamba": SIZES,
    "mixtral": DECODER | {"num_local_experts": 2},
    "qwen2_moe": MIXTURE | {"num_experts": 12, "shared_expert_intermediate_size": 64},
    "qwen3_moe": MIXTURE | {"num_experts": 12},
    "gpt_oss": MIXTURE | {"num_local_experts": 4, "num_experts_per_tok": 4, "swiglu_limit": 1.5},
    "nemotron_h": UNGATED | {"layers_block_type": ["moe", "attention"]},
    "zamba": DECODER | {"num_hidden_layers": 4, "layers_block_type": ["hybrid", "mamba"] * 2},
    "bert": SIZES | {"intermediate_size": 96},
    "t5": SEQ2SEQ | {"d_kv": 32, "d_ff": 96, "num_layers": 1, "num_heads": 2},
}
LATENT = UNGATED | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "head_dim": 16}
LATENT |= {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
LATENT |= {"v_head_dim": 32, "n_routed_experts": 4, "num_experts_per_tok": 4}
FEW = MIXTURE | {"num_experts_per_tok": 4, "use_cache": False}
TEXT = DECODER | {"head_dim": 32}
VISION = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
QWEN_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": 64}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
V4 = {"n_routed_experts": 4, "q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2, "head_dim": 64}
M3 = {"num_local_experts": 4, "dense_intermediate_size": 96, "shared_intermediate_size": 32}
M3 |= {"rotary_dim": 16, "mlp_layer_types": ["dense", "sparse"]}
# transformers gives the layers of these other names than their files do, or fuses or splits them.
RENAMED = {
    "gemma3": {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4},
    "qwen2_5_vl": {"text_config": TEXT | ROPE, "vision_config": QWEN_VISION},
    "qwen3_vl_moe": {"text_config": FEW | ROPE | {"num_experts": 4}, "vision_config": QWEN_VISION},
    "kimi_k25": {"text_config": LATENT | {"model_type": "deepseek_v3"}, "vision_config": VISION},
    "minimax_m3_vl": {
        "text_config": FEW | M3,
        "vision_config": VISION,
        "projector_hidden_size": 64,
    },
    "deepseek_v4": FEW | V4 | {"index_n_heads": 2, "index_head_dim": 64},
    "deepseek_v3": LATENT,
    "nomic_bert": TEXT,
    "llama4_text": TEXT | {"num_local_experts": 2, "intermediate_size_mlp": 96},
}
HEADS = {"bert": "SequenceClassification", "t5": "Seq2SeqLM", "nomic_bert": "MaskedLM"}
TOKENS = torch.arange(3, 15).view(2, 6)


def tiny(kind, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    sizes = copy.deepcopy((MODELS | RENAMED)[kind]) | changes
    head = HEADS.get(kind, "ImageTextToText" if "vision_config" in sizes else "CausalLM")
    config = transformers.AutoConfig.for_model(kind, **sizes)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config, dtype=dtype)
    for name, tensor in model.named_parameters():
        # Biases would be zeros, and experts too small to show in the logits or to reach a limit.
        if ".experts." in name or (name.endswith(".bias") and "router" not in name):
            tensor.data.normal_(0, 0.1)
    return model.eval()


@torch.no_grad()
def logits(model):
    tokens = TOKENS.to(model.device if model.device.type != "meta" else "cpu")
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model(tokens, **more).logits.float().cpu()


def assert_near(result, expected):
    """The layers round their inputs and results to bf16, and nothing else may differ."""
    assert (result - expected).norm() < 0.02 * expected.norm()


def modes(model):
    return {n: m.activations for n, m in model.named_modules() if hasattr(m, "activations")}


def assert_same(model, other):
    assert type(model) is type(other) and modes(model) == modes(other)
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def round_in_place(model, names):
    for layer in map(model.get_submodule, names):
        is_plain = isinstance(layer, nn.Linear) or not getattr(layer, "is_transposed", True)
        for own, tensor in layer.named_parameters():
            matrices = () if own.endswith("bias") else tensor.data.view(-1, *tensor.shape[-2:])
            for w in (matrix if is_plain else matrix.T for matrix in matrices):
                w[:] = exact_activations(pad(w.bfloat16(), (0, -w.shape[1] % 32)))[:, : w.shape[1]]


def save_tokenizer(folder):
    """Whose words are their own numbers, but for the last."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(n): n for n in range(127)} | {"end": 127}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end")
    tokenizer.save_pretrained(folder)
