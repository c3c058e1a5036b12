"""Swap a language model's linear layers for MXFP4 ones, and see what it costs.

Run it with `pip install ".[example]"`, then `python examples/swap_linear_layers.py [MODEL]`.
"""

import sys
from pydoc_data.topics import topics  # Python's own manual: English that every install has

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from mxfp4_mm import MXFP4Linear

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def swap_linear_layers(model: nn.Module) -> int:
    """Replace all but the output layer, which often shares its weight with the embeddings."""
    found = [
        (name, layer)
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and name != "lm_head"
    ]
    for name, layer in found:
        model.set_submodule(name, MXFP4Linear.from_linear(layer))
    return len(found)


def report(label: str, model: nn.Module, tokens: torch.Tensor) -> None:
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    with torch.no_grad():
        loss = model(tokens, labels=tokens).loss
    print(
        f"{label:>6}: weights {size / 2**20:.1f} MiB, loss {loss:.3f}, perplexity {loss.exp():.1f}"
    )


def main(name: str = MODEL) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: nn.Module = AutoModelForCausalLM.from_pretrained(name).to(device, torch.bfloat16).eval()
    text = " ".join((topics["objects"] + topics["exceptions"]).split())
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :1024]
    print(f"{name} on {device}, over {tokens.numel()} tokens")
    report("bf16", model, tokens.to(device))
    print(f"Swapped {swap_linear_layers(model)} layers.")
    report("MXFP4", model, tokens.to(device))


if __name__ == "__main__":
    main(*sys.argv[1:])
