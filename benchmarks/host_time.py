"""Host time of a call, beside nn.Linear's, and with M changing on every call."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from benchmarks.operands import random_rows
from mxfp4_mm import MXFP4Linear, gemm, pack_weight, precompile

N = K = 4096
MODES = ("bf16", "fp8", "mxfp4")
_BATCH = 32  # calls between synchronizations, so that the launch queue never fills


def host_time(call: Callable[[torch.Tensor], object], inputs: Sequence[torch.Tensor]) -> float:
    """Median microseconds for a call, on the second pass over `inputs`."""
    for _ in range(2):
        times = []
        for first in range(0, len(inputs), _BATCH):
            batch = inputs[first : first + _BATCH]
            torch.cuda.synchronize()
            start = time.perf_counter()
            for x in batch:
                call(x)
            times.append((time.perf_counter() - start) / len(batch))
    return statistics.median(times) * 1e6


@torch.no_grad()
def main() -> None:
    rows = random_rows(2048, K)
    dense = torch.nn.Linear(K, N, bias=False, device=rows.device, dtype=rows.dtype)
    calls: dict[str, Callable[[torch.Tensor], object]] = {"`nn.Linear`": dense}
    for mode in MODES:
        layer = MXFP4Linear.from_linear(dense, activations=mode)
        precompile(layer)
        calls[f'`MXFP4Linear`, `"{mode}"`'] = layer
    weight = pack_weight(dense.weight)
    calls["`gemm`"] = lambda x: gemm(x, *weight)
    columns = {f"M = {m}": [rows[:m]] * 1024 for m in (1, 64, 1024)}
    columns["M from 1 to 2048"] = [rows[:m] for m in range(1, 2049)]
    print("| Call |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 1) + "|")
    for name, call in calls.items():
        times = (f"{host_time(call, inputs):.1f}" for inputs in columns.values())
        print(f"| {name} |", " | ".join(times), "|")


if __name__ == "__main__":
    main()
