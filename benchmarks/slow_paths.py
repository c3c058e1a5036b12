"""What fp16 costs, in a graph, beside the same call in bf16."""

from functools import partial

import torch

from benchmarks.operands import random_rows, random_weight
from benchmarks.timing import time_in_graph
from mxfp4_mm import MXFP4Weight, linear

N = K = 4096
MS = (64, 256, 1024, 4096)
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def main() -> None:
    torch.cuda.set_stream(torch.cuda.Stream())
    weights = [MXFP4Weight.from_packed(*each) for each in random_weight(N, K).standard]
    print(
        "| x | activations |",
        " | ".join(f"M = {m}" for m in MS),
        "|\n" + "|---" * (len(MS) + 2) + "|",
    )
    for name, activations in (("bf16", "bf16"), ("fp16", "bf16"), ("fp16", "fp16")):
        times = []
        for m in MS:
            x = random_rows(m, K).to(_DTYPES[name])
            calls = [partial(linear, x, each, activations=activations) for each in weights]
            calls[0]()
            times.append(f"{time_in_graph(calls, replays=3):.1f}")
        print(f'| {name} | `"{activations}"` |', " | ".join(times), "|")


if __name__ == "__main__":
    main()
