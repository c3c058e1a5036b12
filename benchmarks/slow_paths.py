"""What outliers and fp16 cost, in a graph, beside the same call on normal bf16 data."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.operands import random_rows, random_weight
from benchmarks.timing import Call, time_in_graph
from mxfp4_mm import MXFP4Weight, gemm, linear

N = K = 4096
MS = (64, 256, 1024, 4096)


def _with_outliers(x: torch.Tensor) -> torch.Tensor:
    x[:, ::512] *= 30
    return x


def main() -> None:
    torch.cuda.set_stream(torch.cuda.Stream())
    weight = random_weight(N, K)
    weights = [MXFP4Weight.from_packed(*each) for each in weight.standard]

    def linear_calls(x: torch.Tensor) -> list[Call]:
        return [partial(linear, x, each) for each in weights]

    def gemm_calls(x: torch.Tensor) -> list[Call]:
        return [partial(gemm, x, *each) for each in weight.shuffled]

    rows: dict[str, Callable[[torch.Tensor], list[Call]]] = {
        "`linear`": linear_calls,
        "`linear`, fp16": lambda x: linear_calls(x.half()),
        "`gemm`": gemm_calls,
        "`gemm`, outliers": lambda x: gemm_calls(_with_outliers(x)),
    }
    print("| Call |", " | ".join(f"M = {m}" for m in MS), "|\n" + "|---" * (len(MS) + 1) + "|")
    for name, calls_of in rows.items():
        times = []
        for m in MS:
            calls = calls_of(random_rows(m, K))
            calls[0]()
            times.append(f"{time_in_graph(calls, replays=3):.1f}")
        print(f"| {name} |", " | ".join(times), "|")


if __name__ == "__main__":
    main()
