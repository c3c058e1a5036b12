"""gpt-oss-20b's shape with random weights, in bf16 and then with its experts in MXFP4.

As in the published model, attention and the output layer stay in bf16.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GptOssConfig

import mxfp4_mm
from benchmarks.models import MODES, median_seconds
from benchmarks.timing import time_in_graph

SIZES = {"num_hidden_layers": 24, "num_local_experts": 32}  # the defaults are gpt-oss-120b's
BATCHES, CONTEXT, NEW_TOKENS, PREFILL_TOKENS = (1, 32), 64, 16, 2048


def decoding_in_a_graph(model: Any, prompts: torch.Tensor) -> float:
    """Tokens a second for one step after the prompts. Each replay takes the last one's tokens."""
    cache = model(prompts, logits_to_keep=1).past_key_values
    tokens, positions = prompts[:, :1].clone(), torch.full_like(prompts[:, :1], CONTEXT)
    unmasked = dict.fromkeys(model.config.layer_types)  # the context fits in the sliding window
    read: list[Any] = []

    def step() -> None:
        read.extend((layer.keys, layer.values) for layer in cache.layers)  # which must outlive it
        options = {"attention_mask": unmasked, "position_ids": positions, "past_key_values": cache}
        tokens.copy_(model(tokens, **options).logits.argmax(-1))

    step()
    return 1e6 * len(prompts) / time_in_graph([step], 20)


def measure(model: Any, tokens: torch.Tensor) -> dict[str, float]:
    figures = {"weights, GiB": sum(tensor.nbytes for tensor in model.parameters()) / 2**30}
    for batch in BATCHES:
        prompts = tokens[0, : batch * CONTEXT].view(batch, CONTEXT)
        figures[f"tokens/s in a graph at batch {batch}"] = decoding_in_a_graph(model, prompts)
    counts = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "pad_token_id": 0}
    calls: dict[str, Any] = {
        "generate": functools.partial(model.generate, tokens[:, :16], **counts),
        "prefill": functools.partial(model, tokens, logits_to_keep=1),
    }
    torch.cuda.reset_peak_memory_stats()
    seconds = median_seconds(calls, 3)
    return figures | {
        "tokens/s in eager generate": NEW_TOKENS / seconds["generate"],
        f"tokens/s in a prefill of {PREFILL_TOKENS}": PREFILL_TOKENS / seconds["prefill"],
        "peak, GiB": torch.cuda.max_memory_allocated() / 2**30,
    }


def show_model(entrants: Sequence[str], device: str) -> dict[str, Any]:
    options = {"dtype": torch.bfloat16, "experts_implementation": "grouped_mm"}
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(GptOssConfig(**SIZES), **options).eval()
    tokens = torch.randint(model.config.vocab_size, (1, PREFILL_TOKENS), device=device)
    figures = {}

    def show(name: str) -> None:
        figures[name] = measure(model, tokens)
        cells = (f"{value:,.1f} {title}" for title, value in figures[name].items())
        print(f"{name}: {'; '.join(cells)}", flush=True)

    if "transformers" in entrants:
        show("transformers")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    print(mxfp4_mm.convert(model, skip="self_attn", progress=False))
    print(f"That took {(torch.cuda.max_memory_allocated() - before) / 2**30:.2f} GiB more at most.")
    for mode in (mode for mode in MODES if mode in entrants):
        for layer in model.model.layers:
            layer.mlp.experts.activations = mode
        mxfp4_mm.precompile(model)
        show(mode)
    return {"model": figures}
