"""Check that the CPU path's time grows in step with N. It exits with 1 if it does not."""

from functools import partial

import torch

from mxfp4_mm import gemm, pack_weight
from mxfp4_mm.harness.timing import time_call

M, N, K = 64, 7168, 2048
GROWTH, LIMIT = 10, 30


def main() -> None:
    a, times = torch.randn(M, K).bfloat16(), []
    for n in (N, GROWTH * N):
        weight = pack_weight(torch.randn(n, K, dtype=torch.bfloat16))
        times.append(time_call(partial(gemm, a, *weight), a.device, runs=3).best)
        print(f"{M}x{n}x{K}: {times[-1] / 1e3:.0f} ms")
    ratio = times[1] / times[0]
    print(f"{GROWTH} times the N takes {ratio:.1f} times as long; the limit is {LIMIT}.")
    raise SystemExit(ratio >= LIMIT)


if __name__ == "__main__":
    main()
