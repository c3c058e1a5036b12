"""The chart of `mxfp4-mm bench --plot`."""

import io
from importlib.util import find_spec
from pathlib import Path

from mxfp4_mm.errors import InputError, UnsupportedError
from mxfp4_mm.harness.jobs import Row
from mxfp4_mm.harness.saved_runs import problem_label
from mxfp4_mm.support.files import require_writable, write_atomically


def require_plot(path: Path) -> None:
    """Fail before the benchmark rather than after it."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot: expected a .png, .svg or .pdf file, got {path}")
    if find_spec("matplotlib") is None:
        raise UnsupportedError("--plot needs matplotlib, which is not installed")
    require_writable(path)


def save_plot(path: Path, reports: list[Row]) -> None:
    from matplotlib.figure import Figure

    by_shape = {problem_label(report): report for report in reports}
    series: list[tuple[str, str | None, dict[str, float]]] = [
        (label, colour, {shape: report[key] for shape, report in by_shape.items()})
        for key, label, colour in (
            ("baseline_us", "baseline: quantize + BLAS", "#666666"),
            ("blas_us", "BLAS alone", "#aaaaaa"),
            ("floor_us", "traffic floor", "#dddddd"),
        )
        if key in reports[0]
    ]
    for name in dict.fromkeys(report["requested"] for report in reports):
        times = {problem_label(r): r["mean_us"] for r in reports if r["requested"] == name}
        series.insert(
            len(series) - ("floor_us" in reports[0]),
            (name.replace("$", r"\$").lstrip("_"), None, times),
        )

    width = min(max(6, 0.38 * len(by_shape) * len(series)), 60)
    figure = Figure(figsize=(width, 3.6), layout="constrained")
    axes, bar = figure.subplots(), 0.85 / len(series)
    for i, (label, colour, times) in enumerate(series):
        places = [list(by_shape).index(shape) + (i + 0.5) * bar - 0.425 for shape in times]
        bars = axes.bar(places, list(times.values()), bar, label=label, color=colour)
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.set_xticks(range(len(by_shape)), list(by_shape))
    axes.set(xlabel="M x N x K", ylabel="µs, lower is better")
    axes.set_title(f"Measured on {reports[0]['device']}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower(), dpi=130)
    write_atomically(path, image.getvalue())
