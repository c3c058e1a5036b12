"""Operands of any size, made of a trained model's activations and weights.

`python -m benchmarks.trained FILE` saves them, for a machine that cannot download the model.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import torch

from mxfp4_mm.format import quantize
from mxfp4_mm.layouts import ceil_div

_LAYERS = [f"{block}.mlp.{name}_proj" for block in (3, 11, 19, 27) for name in ("gate", "down")]


def _repeated(matrix: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    counts = ceil_div(rows, len(matrix)), ceil_div(columns, matrix.shape[1])
    return matrix.repeat(counts)[:rows, :columns].contiguous()


class Trained(NamedTuple):
    """Eight layers of SmolLM2-135M side by side along K, each weight beneath its own input."""

    x: torch.Tensor  # for 1,024 tokens of English
    codes: torch.Tensor
    scales: torch.Tensor

    def rows(self, m: int, k: int) -> torch.Tensor:
        return _repeated(self.x.cuda(), m, k)

    def weight(self, n: int, k: int) -> tuple[torch.Tensor, torch.Tensor]:
        return _repeated(self.codes.cuda(), n, k // 2), _repeated(self.scales.cuda(), n, k // 32)


@torch.no_grad()
def _record() -> Trained:
    from transformers import AutoModelForCausalLM

    from examples.swap_linear_layers import MODEL, sample_tokens

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    layers, inputs = [model.get_submodule(f"model.layers.{name}") for name in _LAYERS], []
    for layer in layers:
        layer.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0]))
    model(sample_tokens())
    n = max(layer.out_features for layer in layers)
    weights = [_repeated(layer.weight, n, layer.in_features) for layer in layers]
    return Trained(torch.cat(inputs, 1).bfloat16(), *quantize(torch.cat(weights, 1).bfloat16()))


def trained_operands(saved: Path | None) -> Trained:
    return Trained(*torch.load(saved)) if saved else _record()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    torch.save(tuple(_record()), parser.parse_args().file)
