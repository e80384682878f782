"""Times every op through every interface on random shapes, and aggregates the cases."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bench.ops import measure_providers
from bench.providers import Inputs
from bench.results import PASSES, Metrics, Result
from bench.workloads.random_shapes import DTYPES, sample_workload

# The default size of an input at batch 32. On a GPU, that is 32 images of 64 x 64 x 64.
ELEMENT_COUNTS = {"gpu": 2**23, "cpu": 2**17}
LOOP_SECONDS = 0.003
SLOW_SPEEDUP = 0.9
_NAMES = ("function", "layer", "nhwc", "function_contiguous", "stock", "stock_contiguous")
# On a GPU, the forward pass of these is MLX's own op.
_LIBRARY_OPS = (
    *("conv, dense", "conv, pointwise", "conv, transposed", "linear"),
    *("relu", "sigmoid", "tanh", "add", "mul", "cat"),
)


class Case(NamedTuple):
    """The time of one pass, and that of each baseline with the same memory order."""

    pass_name: str
    time_ms: float
    stock_ms: float | None
    pytorch_ms: float | None


def measure_sweep(seed: int, element_count: int, op_name: str) -> Iterator[Result]:
    names = [*_NAMES, *(f"{name}_compiled" for name in _NAMES)]
    for dtype in DTYPES:
        inputs = Inputs(sample_workload(op_name, dtype, seed, element_count))
        for result in measure_providers(inputs, names, LOOP_SECONDS, check_stock=False):
            yield result._replace(family=op_name)


def summarize_sweep(results: Sequence[Result], has_kernels: bool) -> Iterator[Result]:
    """Aggregates the cases by op, by provider, and by stock MLX's time."""
    times = {each[:5]: each.metrics["time_ms"] for each in results}
    groups = defaultdict(list)
    for (op, workload, dtype, provider, pass_name), time_ms in times.items():
        interface, separator, flags = provider.partition("_")
        if interface in ("stock", "pytorch"):
            continue
        names = "stock" + separator + flags, "pytorch" + "_contiguous" * ("contiguous" in flags)
        stock, pytorch = (times.get((op, workload, dtype, name, pass_name)) for name in names)
        keys = [("all ops", "all shapes", each) for each in ("all", provider)]
        keys += [("all ops", f"stock over {t} ms", "all") for t in (0.2, 1) if stock and stock > t]
        if has_kernels and op not in _LIBRARY_OPS:
            keys.append(("ops with kernels", "all shapes", provider))
        for key in (*keys, (op, "all shapes", "all")):
            groups[key].append(Case(pass_name, time_ms, stock, pytorch))
    for (family, workload, provider), cases in groups.items():
        for name in (*PASSES, "all"):
            members = [case for case in cases if case.pass_name == name]
            metrics = _count_slow_cases(cases) if name == "all" else _average_speedups(members)
            if metrics:
                yield Result(family, workload, "all", provider, name, metrics)


def _average_speedups(cases: Sequence[Case]) -> Metrics:
    metrics = {}
    if speedups := [case.stock_ms / case.time_ms for case in cases if case.stock_ms]:
        metrics["speedup_over_stock"] = statistics.geometric_mean(speedups)
        metrics["min_speedup_over_stock"] = min(speedups)
    if speedups := [case.pytorch_ms / case.time_ms for case in cases if case.pytorch_ms]:
        metrics["speedup_over_pytorch"] = statistics.geometric_mean(speedups)
    return metrics


def _count_slow_cases(cases: Sequence[Case]) -> Metrics:
    pairs = [(case.time_ms, case.stock_ms) for case in cases if case.stock_ms]
    excess = [time_ms - stock for time_ms, stock in pairs if stock < SLOW_SPEEDUP * time_ms]
    metrics: Metrics = {"slow_cases": len(excess), "cases": len(pairs)} if pairs else {}
    if excess:
        metrics |= {"max_excess_ms": max(excess), "median_excess_ms": statistics.median(excess)}
    return metrics
