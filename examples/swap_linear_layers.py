"""Convert a language model to MXFP4, and see what each format of activations costs.

Run it with `pip install ".[models]"`, then `python examples/swap_linear_layers.py [MODEL]`.
MODEL may also be a checkpoint that is in MXFP4 already, such as a calibrated one.
"""

import math
import sys
from pydoc_data.topics import topics  # Python's own manual: English that every install has

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from mxfp4_mm import MXFP4Experts, MXFP4Linear, convert, load_pretrained

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def swap_linear_layers(model: nn.Module, activations: str = "mxfp4") -> int:
    return len(convert(model, activations=activations).converted)


def sample_tokens(name: str = MODEL) -> torch.Tensor:
    text = " ".join((topics["objects"] + topics["exceptions"]).split())
    return AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :1024]


@torch.no_grad()
def perplexity(model: nn.Module, tokens: torch.Tensor) -> float:
    tokens = tokens.to(next(model.parameters()).device)
    return model(tokens, labels=tokens).loss.exp().item()


def report(label: str, model: nn.Module, tokens: torch.Tensor) -> None:
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    value = perplexity(model, tokens)
    print(
        f"{label:>28}: weights {size / 2**20:.1f} MiB, loss {math.log(value):.3f}, "
        f"perplexity {value:.1f}"
    )


def main(name: str = MODEL) -> None:
    device, tokens = "cuda" if torch.cuda.is_available() else "cpu", sample_tokens(name)
    print(f"{name} on {device}, over {tokens.numel()} tokens")
    model: nn.Module
    if hasattr(AutoConfig.from_pretrained(name), "quantization_config"):
        model = load_pretrained(name, dtype=torch.bfloat16, device_map=device)
    else:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device).eval()
        report("bf16", model, tokens)
        print(f"Swapped {swap_linear_layers(model)} layers.")
    for activations in ("bf16", "fp8", "mxfp4"):
        for layer in model.modules():
            if isinstance(layer, MXFP4Linear | MXFP4Experts):
                layer.activations = activations
        report(f"MXFP4 with {activations} activations", model, tokens)


if __name__ == "__main__":
    main(*sys.argv[1:])
