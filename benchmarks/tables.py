"""The tables that `benchmarks.peers` prints."""

import statistics
from collections.abc import Sequence
from typing import Any

METHODS = ("cold", "graph")
# Ours, the peer that it is compared with, and the least M that counts.
RATIOS = (
    ("bf16", "Humming bf16", 1),
    ("fp8", "Humming FP8", 128),
    ("gemm", "quantize + cuBLAS", 1024),
)

Record = dict[str, Any]  # a name, M, N and K, and the microseconds of each method


def mean_time(records: Sequence[Record], name: str, m: int, method: str) -> float:
    """The geometric mean over the layers."""
    own = (record[method] for record in records if (record["name"], record["m"]) == (name, m))
    return statistics.geometric_mean(own)


def print_tables(records: Sequence[Record]) -> None:
    names = list(dict.fromkeys(record["name"] for record in records))
    print("| M |", " | ".join(names), "|\n" + "|---" * (len(names) + 1) + "|")
    for m in sorted({record["m"] for record in records}):
        means = [[mean_time(records, name, m, method) for method in METHODS] for name in names]
        cells = (" / ".join(f"{t:.{int(t < 100)}f}" for t in pair) for pair in means)
        print(f"| {m} |", " | ".join(cells), "|")
    by_cell = {(each["name"], each["m"], each["n"], each["k"]): each for each in records}
    print("\n| Ours | Peer | M from | Method | Geometric mean | Lowest |\n" + "|---" * 6 + "|")
    for ours, peer, least_m in RATIOS:
        shapes = [key[1:] for key in by_cell if key[0] == peer and key[1] >= least_m]
        for method in METHODS if shapes else ():
            ratios = {s: by_cell[peer, *s][method] / by_cell[ours, *s][method] for s in shapes}
            mean, worst = (
                statistics.geometric_mean(ratios.values()),
                min(ratios, key=ratios.__getitem__),
            )
            lowest = f"{ratios[worst]:.2f} at {'x'.join(map(str, worst))}"
            print(f"| {ours} | {peer} | {least_m} | {method} | {mean:.2f} | {lowest} |")
