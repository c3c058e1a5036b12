"""Mixtures of experts with random weights, tokens routed to them, and the check of a result."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.functional import linear

from benchmarks.operands import random_rows, require_close
from mxfp4_mm import Swiglu
from mxfp4_mm.format import dequantize, quantize
from mxfp4_mm.harness.oracle import exact_activations

Tensor = torch.Tensor
Call = Callable[[], Tensor]

_GATES = {"silu": Swiglu(), "swigluoai": Swiglu(1.702, 7.0, 1.0, interleaved=True)}
# An expert's popularity falls as this power of its rank.
ROUTINGS = {"even": 0, "skewed": 1}
# The error allowed, as a share of the result's norm. FP8 is judged against inputs that are not
# rounded, because libraries round them in different ways.
_ERRORS = {"bf16": 0.01, "fp8": 0.08, "mxfp4": 0.04}
_HUMMING_ERROR = 0.015  # since it adds partial sums in bf16


class Mixture(NamedTuple):
    experts: int
    choices: int
    hidden: int
    intermediate: int
    activation: str = "silu"  # as vLLM names it
    has_bias: bool = False

    @property
    def gate(self) -> Swiglu:
        return _GATES[self.activation]


MIXTURES = {
    "gpt-oss-20b": Mixture(32, 4, 2880, 2880, "swigluoai", has_bias=True),
    "Qwen3-30B-A3B": Mixture(128, 8, 2048, 768),
    "Mixtral-8x7B": Mixture(8, 2, 4096, 14336),
    # No rate is fitted to the rest. DeepSeek's is one of eight ranks' slice.
    "GLM-4.5-Air": Mixture(128, 8, 4096, 1408),
    "DeepSeek-V3/8": Mixture(256, 8, 7168, 256),
    "OLMoE-1B-7B": Mixture(64, 8, 2048, 1024),
    "Phi-3.5-MoE": Mixture(16, 2, 4096, 6400),
}


class Stack(NamedTuple):
    codes: Tensor
    scales: Tensor
    bias: Tensor | None


class Weights(NamedTuple):
    mixture: Mixture
    up: Stack
    down: Stack


class Routed(NamedTuple):
    x: Tensor
    chosen: Tensor  # int32, as vLLM's routers give it
    shares: Tensor  # float32
    scores: Tensor  # bf16, whose softmax the shares are


def random_weights(mixture: Mixture) -> Weights:
    """The same values in new memory each time. Experts draw their rows from one normal matrix."""
    torch.manual_seed(0)

    def stack(n: int, k: int) -> Stack:
        codes, scales = quantize(random_rows(4096, k) / k**0.5)
        rows = torch.randint(len(codes), (mixture.experts, n), device=codes.device)
        bias = random_rows(mixture.experts, n) / 4 if mixture.has_bias else None
        return Stack(codes[rows], scales[rows], bias)

    hidden, intermediate = mixture.hidden, mixture.intermediate
    return Weights(mixture, stack(2 * intermediate, hidden), stack(hidden, intermediate))


def random_tokens(mixture: Mixture, tokens: int, routing: str, seed: int) -> Routed:
    """Each seed ranks the experts anew, as each layer of a model does."""
    torch.manual_seed(seed)
    x = random_rows(tokens, mixture.hidden)
    ranks = torch.randperm(mixture.experts, device=x.device) + 1.0
    index = torch.multinomial((ranks ** -ROUTINGS[routing]).repeat(tokens, 1), mixture.choices)
    scores = random_rows(tokens, mixture.choices) / 2
    return Routed(x, index.int(), scores.float().softmax(1), scores)


class Expected:
    """Some tokens' results, by a loop in float32."""

    def __init__(self, weights: Weights, routed: Routed, activations: str, adds_bias: bool) -> None:
        self._some, self._error = slice(None, None, len(routed.x) // 13 + 1), _ERRORS[activations]
        x, index, shares, _ = (each[self._some] for each in routed)
        own = weights.mixture.gate

        def product(rows: Tensor, stack: Stack, expert: int) -> Tensor:
            if activations == "mxfp4":
                rows = exact_activations(rows.bfloat16()).to(x.device)
            values = dequantize(stack.codes[expert], stack.scales[expert], torch.float32)
            bias = stack.bias[expert].float() if adds_bias and stack.bias is not None else None
            return linear(rows.float(), values, bias).bfloat16().float()

        self._y = torch.zeros_like(x, dtype=torch.float32)
        for expert in index.unique().tolist():
            both = product(x, weights.up, expert)
            gate, up = (both[:, ::2], both[:, 1::2]) if own.interleaved else both.chunk(2, 1)
            if own.limit:
                gate, up = gate.clamp(max=own.limit), up.clamp(-own.limit, own.limit)
            gated = gate * (own.alpha * gate).sigmoid() * (up + own.shift)
            share = (shares * (index == expert)).sum(1, keepdim=True)
            self._y += share * product(gated, weights.down, expert)

    def require(self, result: Tensor, name: str) -> None:
        error = max(self._error, _HUMMING_ERROR * name.startswith("Humming"))
        require_close(result[self._some], self._y, error, "the result")
