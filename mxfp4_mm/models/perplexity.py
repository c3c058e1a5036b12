"""How well a language model predicts a text."""

import math
from typing import Any

import torch

WINDOW = 1024


def windows(tokens: torch.Tensor, config: Any) -> list[torch.Tensor]:
    """`[1, T]` in pieces that the model can take, each with a token to predict."""
    longest = getattr(config.get_text_config(), "max_position_embeddings", None) or WINDOW
    return [piece for piece in tokens.split(min(WINDOW, longest), 1) if piece.numel() > 1]


@torch.no_grad()
def perplexity(model: Any, pieces: Any) -> float:
    """Over every token but the first of each piece."""
    total, count = 0.0, 0
    for piece in pieces:
        logits = model(input_ids=piece.to(model.device), use_cache=False).logits[0, :-1].float()
        targets = piece[0, 1:].to(logits.device)
        total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
        count += len(targets)
    return math.exp(total / count)
