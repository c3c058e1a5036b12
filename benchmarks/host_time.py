"""Host time of a call, beside nn.Linear's, and with M changing on every call."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from benchmarks.operands import random_rows, random_weight
from mxfp4_mm import gemm
from mxfp4_mm.backends.hopper.linear import Linear, bind_linear, precompile_linear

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


def _with_weight(run: Linear, *weight: torch.Tensor) -> Callable[[torch.Tensor], object]:
    codes, scales = weight
    return lambda x: run(x, codes, scales, None, None)


@torch.no_grad()
def main() -> None:
    weight, rows = random_weight(N, K, most_copies=1), random_rows(2048, K)
    precompile_linear((N, K, mode, rows.dtype, False) for mode in MODES)
    (codes, scales), shuffled = weight.standard[0], weight.shuffled[0]
    calls: dict[str, Callable[[torch.Tensor], object]] = {
        "`nn.Linear`": torch.nn.Linear(K, N, bias=False, device="cuda", dtype=rows.dtype),
        "`gemm`": lambda x: gemm(x, *shuffled),
    }
    for mode in MODES:
        run = bind_linear(N, K, mode, rows.dtype, False, rows.device)
        calls[f'Launch path, `"{mode}"`'] = _with_weight(run, codes, scales)
    columns = {f"M = {m}": [rows[:m]] * 1024 for m in (1, 64, 1024)}
    columns["M from 1 to 2048"] = [rows[:m] for m in range(1, 2049)]
    print("| Call |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 1) + "|")
    for name, call in calls.items():
        times = (f"{host_time(call, inputs):.1f}" for inputs in columns.values())
        print(f"| {name} |", " | ".join(times), "|")


if __name__ == "__main__":
    main()
