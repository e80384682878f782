"""The table of checks: golden cases, and kernel samples against the reference implementation."""

from collections.abc import Sequence
from functools import partial

import mlx.core as mx
import numpy as np

from mlx_modops._cli.calls import RESULT, Call, bind_call, draw_kernel_calls
from mlx_modops._cli.comparison import (
    TOLERANCES,
    MismatchError,
    check_error,
    get_tolerance,
    to_numpy,
)
from mlx_modops._cli.discovery import FAMILIES
from mlx_modops._cli.report import Failure, Report, get_dtype_name
from mlx_modops._core.kernel_mode import use_kernels
from mlx_modops._gpu import dialects
from mlx_modops._ops._shared.records import GoldenCase, OpRecord

_COLUMNS = {"Family": 22, "Known values": 12} | {get_dtype_name(d): 9 for d in TOLERANCES}


def check_families(report: Report) -> None:
    report.begin_table(
        "Checks",
        "Figures are the largest error of a result or gradient, over that array's largest value, "
        "against the composed path on the CPU in float32.",
        _COLUMNS,
    )
    for family in report.track_progress([*FAMILIES]):
        report.write_measured_row([family], partial(_check_family, report, FAMILIES[family]))


def _check_family(report: Report, records: list[OpRecord]) -> list[str]:
    outcomes = []
    for record in records:
        for case in record.golden_cases:
            call = bind_call(record, case.arguments, case.dtype)
            check = partial(_check_golden_case, call, case)
            outcomes.append(report.run_check(f"{call.label}, known values", check))
    cells = [_check_dtype(report, records, dtype) for dtype in TOLERANCES]
    return [_get_first_verdict(outcomes) or f"{len(outcomes)} ok", *cells]


def _check_dtype(report: Report, records: list[OpRecord], dtype: mx.Dtype) -> str:
    name = get_dtype_name(dtype)
    outcomes = [
        report.run_check(f"{call.label}, {name}", partial(_check_sample, call, dtype))
        for call in draw_kernel_calls(records, dtype)
    ]
    if not outcomes:
        return ""
    is_reference = dtype == mx.float32 and not dialects.has_gpu()
    return _get_first_verdict(outcomes) or ("reference" if is_reference else f"{max(outcomes):.1e}")


def _get_first_verdict(outcomes: Sequence[float | Failure]) -> str | None:
    return next((each.verdict for each in outcomes if isinstance(each, Failure)), None)


def _check_golden_case(call: Call, case: GoldenCase) -> float:
    outputs = call.forward()  # outside `vjp`, as in inference
    shape = outputs[RESULT].shape
    cotangent = mx.array([*case.cotangent]).reshape(shape) if case.cotangent else mx.ones(shape)
    actual = call.run_vjp(cotangent.astype(case.dtype)) | outputs
    flat = {name: array.flatten() for name, array in actual.items()}
    expected = {name: np.array(values, np.float32) for name, values in case.expected.items()}
    return check_error(call, flat, expected, get_tolerance(call, case.dtype))


def _check_sample(call: Call, dtype: mx.Dtype) -> float:
    with mx.stream(mx.cpu), use_kernels("off"):
        cotangent = mx.random.normal(call.infer_shape(), key=mx.random.key(2)).astype(dtype)
        widened = call._replace(inputs={k: v.astype(mx.float32) for k, v in call.inputs.items()})
        expected = to_numpy(widened.run_vjp(cotangent.astype(mx.float32), seed=1))
    if not all(np.isfinite(array).all() for array in expected.values()):
        raise MismatchError("the composed path gave values that are not finite")
    actual = call.run_vjp(cotangent, seed=1)
    if actual[RESULT].dtype != dtype:
        raise MismatchError(f"the result is {get_dtype_name(actual[RESULT].dtype)}")
    return check_error(call, actual, expected, get_tolerance(call, dtype))
