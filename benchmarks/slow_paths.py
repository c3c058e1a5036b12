"""What outliers and fp16 cost, in a graph, beside the same call on normal bf16 data."""

from functools import partial

import torch

from benchmarks.operands import random_rows, random_weight
from benchmarks.timing import time_in_graph
from mxfp4_mm import MXFP4Weight, linear

N = K = 4096
MS = (1, 64, 256, 1024, 4096)


def _with_outliers(x: torch.Tensor) -> torch.Tensor:
    x[:, ::512] *= 30
    return x


def main() -> None:
    torch.cuda.set_stream(torch.cuda.Stream())
    weights = [MXFP4Weight.from_packed(*each) for each in random_weight(N, K).standard]
    inputs = {"normal": torch.clone, "outliers": _with_outliers, "fp16": torch.Tensor.half}
    rows = [("bf16", "normal"), ("bf16", "fp16"), ("mxfp4", "normal"), ("mxfp4", "outliers")]
    print("| Activations | x |", " | ".join(f"M = {m}" for m in MS), "|")
    print("|---" * (len(MS) + 2) + "|")
    for mode, name in rows:
        times = []
        for m in MS:
            x = inputs[name](random_rows(m, K))  # type: ignore[operator]
            calls = [partial(linear, x, weight, activations=mode) for weight in weights]
            calls[0]()
            times.append(f"{time_in_graph(calls, replays=3):.1f}")
        print(f'| `"{mode}"` | {name} |', " | ".join(times), "|")


if __name__ == "__main__":
    main()
