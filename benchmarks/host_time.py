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

Call = Callable[[torch.Tensor], object]


def host_times(calls: Sequence[Call], inputs: Sequence[torch.Tensor]) -> list[float]:
    """Median microseconds of each call, on the second pass over `inputs`. The calls take turns."""
    for _ in range(2):
        times: list[list[float]] = [[] for _ in calls]
        for first in range(0, len(inputs), _BATCH):
            batch = inputs[first : first + _BATCH]
            for call, own in zip(calls, times, strict=True):
                torch.cuda.synchronize()
                start = time.perf_counter()
                for x in batch:
                    call(x)
                own.append((time.perf_counter() - start) / len(batch))
    return [statistics.median(own) * 1e6 for own in times]


@torch.no_grad()
def main() -> None:
    rows = random_rows(2048, K)
    dense = torch.nn.Linear(K, N, bias=False, device=rows.device, dtype=rows.dtype)
    calls: dict[str, Call] = {"`nn.Linear`": dense}
    for mode in MODES:
        layer = MXFP4Linear.from_linear(dense, activations=mode)
        precompile(layer)
        calls[f'`MXFP4Linear`, `"{mode}"`'] = layer
    weight = pack_weight(dense.weight)
    calls["`gemm`"] = lambda x: gemm(x, *weight)
    columns = {f"M = {m}": [rows[:m]] * 1024 for m in (1, 64, 1024)}
    columns |= {f"1 x {m}": [rows[None, :m]] * 1024 for m in (1, 64, 1024)}  # as a model's are
    columns["M from 1 to 2048"] = [rows[:m] for m in range(1, 2049)]
    print("| Call |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 1) + "|")
    times = [host_times([*calls.values()], inputs) for inputs in columns.values()]
    for name, *own in zip(calls, *times, strict=True):
        print(f"| {name} |", " | ".join(f"{each:.1f}" for each in own), "|")


if __name__ == "__main__":
    main()
