"""Formats results as Markdown, and generates the tables and chart of docs/performance.md."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from bench.results import FORWARD, KEY_COLUMNS, Metrics, Result, get_result_path, read_results

# The devices that the page describes.
GPU, CPU = "NVIDIA H100 80GB HBM3", "AMD EPYC"
BASELINES = {"pytorch": "PyTorch", "stock": "stock MLX"}

# For each row label, the ratios of a provider's metric to a baseline's, by baseline and metric.
type Ratios = dict[str, dict[tuple[str, str], list[float]]]


def format_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *rows))


def format_results(results: Sequence[Result]) -> str:
    names = dict.fromkeys(name for each in results for name in each.metrics)
    rows = [
        [*each[:5], *(f"{each.metrics[n]:.6g}" if n in each.metrics else "" for n in names)]
        for each in results
    ]
    return format_table([*KEY_COLUMNS, *names], rows)


def compute_ratios(results: Sequence[Result], provider: str) -> Ratios:
    """By family and settings, for the pass that includes gradients."""
    workloads: dict[tuple[str, ...], dict[str, Metrics]] = defaultdict(dict)
    for each in results:
        if each.pass_name != FORWARD:
            label = ", ".join(filter(None, [each.family, each.environment.settings]))
            workloads[label, each.workload, each.dtype][each.provider] = each.metrics
    ratios: Ratios = defaultdict(lambda: defaultdict(list))
    for (label, *_), measured in workloads.items():
        for baseline in BASELINES:
            for metric, value in measured.get(baseline, {}).items():
                if value:
                    ratios[label][baseline, metric].append(measured[provider][metric] / value)
    return ratios


def _compute_speedup(time_ratios: list[float]) -> float:
    return 1 / statistics.geometric_mean(time_ratios) if time_ratios else math.nan


def _format_speedup(speedup: float) -> str:
    return "" if math.isnan(speedup) else f"{speedup:.{int(speedup < 10)}f}x"


def format_summary(results: Sequence[Result], provider: str) -> str:
    rows = []
    for label, ratios in compute_ratios(results, provider).items():
        speedups = [_format_speedup(_compute_speedup(ratios[b, "time_ms"])) for b in BASELINES]
        peaks = [sorted(ratios[baseline, "memory_mb"]) for baseline in BASELINES]
        ranges = [dict.fromkeys(f"{peak:.0%}" for peak in each[:1] + each[-1:]) for each in peaks]
        rows.append([label, *speedups, *map(" to ".join, ranges)])
    columns = [
        f"{title} {b}" for title in ("Speedup over", "Memory vs.") for b in BASELINES.values()
    ]
    return format_table(["", *columns], rows)


def _format_slow_cases(results: Sequence[Result]) -> str:
    """A device's rows come from the last settings in its file."""
    rows = {}
    for each in results:
        if (each.family, each.provider, each.pass_name) == ("all ops", "all", "all"):
            count = "{slow_cases:.0f} of {cases:.0f}".format_map(each.metrics)
            excess = each.metrics.get("median_excess_ms")
            median = "" if excess is None else f"{excess:.2f} ms"
            rows[each.environment.device, each.workload] = count, median
    columns = "Device", "Cases", "Under 0.9x of stock MLX", "Median excess time"
    return format_table(columns, (key + cells for key, cells in rows.items()))


def plot_speedups(ratios: Ratios) -> Figure:
    figure = Figure(figsize=(9, 1.2 + 0.42 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for baseline, color, offset in (("pytorch", "#d9622b", -0.19), ("stock", "#2f6fb3", 0.19)):
        speedups = [_compute_speedup(each[baseline, "time_ms"]) for each in ratios.values()]
        positions, widths = [i + offset for i in range(len(ratios))], [x - 1 for x in speedups]
        label = f"over {BASELINES[baseline]}"
        bars = axes.barh(positions, widths, 0.36, 1, color=color, label=label)
        axes.bar_label(bars, [*map(_format_speedup, speedups)], padding=3, fontsize=9)
    axes.set(xscale="log", xlim=(0.45, 1.6 * axes.dataLim.xmax), ylim=(len(ratios) - 0.5, -0.5))
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50, 100], [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(ratios)), [*ratios])
    axes.tick_params(left=False)
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["left", "top", "right"]].set_visible(False)
    axes.set_title(f"Speedup, forward and backward, on an {GPU}", loc="left")
    axes.legend(frameon=False, loc="lower right")
    return figure


def write_report(results_directory: Path, docs_directory: Path) -> None:
    """Replaces each table between its comments in performance.md, and writes speed.png."""

    def read_benchmark(name: str, device: str = GPU) -> list[Result]:
        return read_results(get_result_path(results_directory, device, name))

    ops = read_benchmark("ops")
    sweep = read_benchmark("sweep_summary") + read_benchmark("sweep_summary", CPU)
    tables = {
        "ops": format_summary(ops, "function"),
        "networks": format_summary(read_benchmark("networks"), "accelerate"),
        "sweep": _format_slow_cases(sweep),
    }
    page = (path := docs_directory / "performance.md").read_text()
    for name, table in tables.items():
        start, end = f"<!-- {name} -->", f"<!-- end of {name} -->"
        page = f"{page[: page.index(start)]}{start}\n{table}\n{page[page.index(end) :]}"
    path.write_text(page)
    plot_speedups(compute_ratios(ops, "function")).savefig(docs_directory / "speed.png", dpi=110)
