"""The table of `--bench`: time and memory beside stock MLX."""

from functools import partial
from typing import NamedTuple

import mlx.core as mx

from mlx_modops._cli.calls import RESULT, Call, bind_call
from mlx_modops._cli.comparison import TOLERANCES, check_error, to_numpy
from mlx_modops._cli.discovery import RECORDS
from mlx_modops._cli.report import Report
from mlx_modops._cli.timing import LOOP_SECONDS, measure_peak_bytes, time_queued_steps
from mlx_modops._core.kernel_mode import use_kernels
from mlx_modops._gpu import dialects
from mlx_modops._gpu.self_test import expects_kernels
from mlx_modops._ops._shared.records import BenchSizes, Workload
from mlx_modops.nhwc import functional

_COLUMNS = {"Layer": 51, "Baseline": 12, "Forward ms": 17, "Speedup": 7}
_COLUMNS |= {"Step ms": 17, "Step speedup": 12, "Peak MB": 13}
# It need only show that both sides compute the same op.
_TOLERANCE = TOLERANCES[mx.bfloat16]
# Several steps are queued at once, and all must fit a Mac with 8 GB.
GPU_SIZES = BenchSizes(batch=32, side=56, sequences=4, length=1024)
CPU_SIZES = BenchSizes(batch=4, side=14, sequences=1, length=128)


class _Measurement(NamedTuple):
    forward_ms: float
    step_ms: float
    peak_mb: float


def time_workloads(report: Report) -> None:
    report.begin_table(
        "Speed and memory",
        "Each pair is ours / the baseline, in float32, channels last, without `mx.compile`. "
        "A step is forward and backward, and the peak is its memory beyond the inputs.",
        _COLUMNS,
    )
    sizes = GPU_SIZES if dialects.has_gpu() else CPU_SIZES
    mx.random.seed(0)
    workloads = {}  # Their arrays are lazy, so they take no memory yet.
    for record in RECORDS.values():
        for workload in record.workloads(sizes) if record.workloads else ():
            call = bind_call(record, workload.arguments, mx.float32, functional)
            workloads[", ".join(filter(None, [call.label, workload.detail]))] = call, workload
    for label in report.track_progress([*workloads]):
        call, workload = workloads.pop(label)
        name, baseline = _select_baseline(call, workload)
        report.write_measured_row([label, name], partial(_measure_row, call, baseline))


def _select_baseline(call: Call, workload: Workload) -> tuple[str, Call | None]:
    """The baseline's name, and the call to run with kernels off."""
    if (stock := workload.stock) is not None:
        return "stock MLX", Call(call.name, lambda **kw: stock(*kw.values()), call.inputs, {})
    return ("our composed", call) if expects_kernels() else ("none", None)


def _measure_row(call: Call, baseline: Call | None) -> list[str]:
    cotangent = mx.random.normal(call.infer_shape())
    mx.eval(call.inputs, call.options, cotangent)
    if baseline is None:
        ours = _measure_call(call, cotangent)
        return [f"{ours.forward_ms:.3f}", "", f"{ours.step_ms:.3f}", "", f"{ours.peak_mb:.1f}"]

    _compare_results(call, baseline, cotangent)
    ours = _measure_call(call, cotangent)
    with use_kernels("off"):
        theirs = _measure_call(baseline, cotangent)
    return [
        *_format_times(ours.forward_ms, theirs.forward_ms),
        *_format_times(ours.step_ms, theirs.step_ms),
        f"{ours.peak_mb:.1f} / {theirs.peak_mb:.1f}",
    ]


def _compare_results(ours: Call, baseline: Call, cotangent: mx.array) -> None:
    """Stock MLX's gradients are not compared: its max pooling splits them among ties."""
    with use_kernels("off"):
        theirs = baseline.run_vjp(cotangent, seed=1)
        expected = to_numpy(theirs if baseline is ours else {RESULT: theirs[RESULT]})
    check_error(ours, ours.run_vjp(cotangent, seed=1), expected, _TOLERANCE)


def _measure_call(call: Call, cotangent: mx.array) -> _Measurement:
    steps = lambda: [*call.forward().values()], lambda: [*call.run_vjp(cotangent).values()]
    forward_ms, step_ms = (1e3 * time_queued_steps(step, LOOP_SECONDS) for step in steps)
    return _Measurement(forward_ms, step_ms, measure_peak_bytes(steps[1]) / 1e6)


def _format_times(ours: float, theirs: float) -> list[str]:
    return [f"{ours:.3f} / {theirs:.3f}", f"{theirs / ours:.1f}x"]
