"""A model of Llama-3-8B's shape with random weights: MXFP4 beside bf16, in one run on one GPU.

Run it as `python benchmarks/models.py`. It needs transformers and about 40 GiB of GPU memory.
"""

import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import mxfp4_mm

MODES = ("bf16", "fp8", "mxfp4")
NEW_TOKENS, PREFILL_TOKENS = 32, 8192


def median_seconds(calls: dict[str, Callable[[], object]], runs: int) -> dict[str, float]:
    """The calls take turns, so that a drift of the clocks falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(runs + 1):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            call()
            torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def linear_layers_in_a_graph(model: Any) -> Callable[[], object]:
    """The 224 linear layers of one decoding step at M = 1, and nothing else."""
    layers = [layer for layer in model.model.layers.modules() if hasattr(layer, "in_features")]
    sizes = {layer.in_features for layer in layers}
    inputs = {k: torch.randn(1, k, dtype=torch.bfloat16, device="cuda") for k in sizes}

    def step() -> None:
        for layer in layers:
            layer(inputs[layer.in_features])

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return lambda inputs=inputs: graph.replay()  # type: ignore[misc]  # the graph reads them


def with_activations(model: Any, activations: str) -> Any:
    """Another model on the same tensors."""
    shared = {id(tensor): tensor for tensor in model.parameters()}
    other = copy.deepcopy(model, shared)
    for layer in other.modules():
        if isinstance(layer, mxfp4_mm.MXFP4Linear):
            layer.activations = activations
    return other


def show(title: str, seconds: dict[str, float], figure: Callable[[float], float]) -> None:
    cells = (
        f"{name} {figure(value):.2f} ({seconds['unquantized'] / value:.2f}x)"
        for name, value in seconds.items()
    )
    print(f"{title}: {', '.join(cells)}", flush=True)


@torch.no_grad()
def main() -> None:
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    config = LlamaConfig(vocab_size=128256, num_attention_heads=32, num_key_value_heads=8, **sizes)
    config.max_position_embeddings = PREFILL_TOKENS
    with torch.device("cuda"):
        dense = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    mxfp4_mm.convert(packed := copy.deepcopy(dense), progress=False)
    models = {"unquantized": dense} | {mode: with_activations(packed, mode) for mode in MODES}
    mxfp4_mm.precompile([models[mode] for mode in MODES])
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for name in ("unquantized", "bf16"):
        print(f"{name}: {sum(p.nbytes for p in models[name].parameters()) / 2**30:.2f} GiB")

    tokens = torch.randint(128256, (1, PREFILL_TOKENS), device="cuda")
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "pad_token_id": 0}

    def each(make: Callable[[Any], Callable[[], object]], runs: int) -> dict[str, float]:
        return median_seconds({name: make(model) for name, model in models.items()}, runs)

    generating = each(lambda model: lambda: model.generate(tokens[:, :16], **options), 3)
    show("Eager generate, tokens/s", generating, lambda seconds: NEW_TOKENS / seconds)
    show("Linear layers of a step, ms", each(linear_layers_in_a_graph, 20), lambda s: s * 1e3)
    prefill = each(lambda model: lambda: model(tokens, logits_to_keep=1), 3)
    show(f"Prefill of {PREFILL_TOKENS} tokens, ms", prefill, lambda seconds: seconds * 1e3)


if __name__ == "__main__":
    main()
