"""Draw speed against M from the file that `benchmarks.peers` saved. This needs no GPU."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.tables import METHODS, best_times, grouped_by_m, mean_time

_BASE = "cuBLAS bf16"
# Each line's name in the file, its label, its colour and its style.
_LINES = (
    ("bf16", 'Ours, "bf16"', "tab:blue", "o-"),
    ("fp8", 'Ours, "fp8"', "tab:orange", "o-"),
    ("gemm", "Ours, gemm (MXFP4)", "tab:green", "o-"),
    ("Humming bf16", "Humming, bf16", "tab:blue", "s:"),
    ("Humming FP8", "Humming, FP8", "tab:orange", "s:"),
    ("Marlin", "Marlin, bf16", "tab:blue", "^--"),
)
_TITLES = {"cold": "One call, cold caches", "graph": "Calls in a CUDA graph"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()

    saved = json.loads(options.times.read_text())
    records = saved["times"]
    names = {each["name"] for each in records}
    figure = Figure(figsize=(10, 4), layout="constrained")
    methods = [method for method in METHODS if any(method in each for each in records)]
    panels = figure.subplots(1, len(methods), sharey=True, squeeze=False)[0]
    for axes, method in zip(panels, methods, strict=True):
        times = best_times(records, method)
        groups = grouped_by_m(times)
        for name, label, colour, style in (line for line in _LINES if line[0] in names):
            base, own = (
                [mean_time(times, each, cells) for cells in groups.values()]
                for each in (_BASE, name)
            )
            speeds = [first / second for first, second in zip(base, own, strict=True)]
            axes.plot([*groups], speeds, style, color=colour, label=label, markersize=4)
        axes.axhline(1, color="gray", linewidth=1, label=_BASE)
        axes.set(title=_TITLES[method], xlabel="M")
        axes.grid(alpha=0.3)
    figure.axes[0].set(ylabel=f"Speed over {_BASE}", ylim=(0, None))
    figure.axes[0].legend(loc="upper right", ncols=2, fontsize="small")
    layers = len({(each["n"], each["k"]) for each in records})
    figure.suptitle(
        f"Geometric mean of {layers} layers on a trained model's data, "
        f"measured on an {saved['run']['gpu']}"
    )
    figure.savefig(options.picture, dpi=110)


if __name__ == "__main__":
    main()
