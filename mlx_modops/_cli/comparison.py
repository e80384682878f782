"""Error tolerances, and the comparison of results with expected values."""

import math
from collections.abc import Mapping

import mlx.core as mx
import numpy as np

from mlx_modops._cli.calls import Call
from mlx_modops._cli.discovery import RECORDS
from mlx_modops._core.kernel_mode import allows_tf32
from mlx_modops._gpu import dialects
from mlx_modops._gpu.self_test import expects_kernels

# Relative to an array's largest magnitude. Half precision sums in float32 and rounds a few times,
# so it gets 4 epsilons. In float32, summation order and a GPU's fast math functions count too.
TOLERANCES = {mx.float32: 2**-13, mx.float16: 4 * 2**-10, mx.bfloat16: 4 * 2**-7}
# TF32 has the mantissa of float16, and may truncate where float16 would round.
_TF32_TOLERANCE = 2 * TOLERANCES[mx.float16]


class MismatchError(Exception):
    """An op returned values other than the expected ones."""


def get_tolerance(call: Call, dtype: mx.Dtype) -> float:
    gemm = RECORDS[call.name].uses_gemm
    uses_gemm = gemm == "always" or (gemm == "reference" and not expects_kernels())
    may_use_tf32 = uses_gemm and dialects.has_gpu() and allows_tf32()
    return _TF32_TOLERANCE if dtype == mx.float32 and may_use_tf32 else TOLERANCES[dtype]


def to_numpy(arrays: Mapping[str, mx.array]) -> dict[str, np.ndarray]:
    """Evaluates the arrays together, as a training step would."""
    widened = {name: array.astype(mx.float32) for name, array in arrays.items()}
    mx.eval(widened)
    return {name: np.array(array) for name, array in widened.items()}


def check_error(
    call: Call, actual: Mapping[str, mx.array], expected: Mapping[str, np.ndarray], limit: float
) -> float:
    """The largest relative error. Raises `MismatchError` if that of any array exceeds `limit`."""
    values = to_numpy({name: actual[name] for name in expected})
    errors = {name: _compute_error(values[name], expected[name]) for name in expected}
    messages = [
        f"{name}{' gradient' * (name in call.inputs)}: error {error:.1e}, over {limit:.1e}, "
        + _describe_worst_element(values[name], expected[name])
        for name, error in errors.items()
        if not error <= limit
    ]
    if messages:
        raise MismatchError("\n".join(messages))
    return max(errors.values())


def _subtract(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Absolute differences. NaN matches NaN, and is infinitely far from any number."""
    differences = np.nan_to_num(np.abs(actual - expected), nan=math.inf, posinf=math.inf)
    result: np.ndarray = np.where(np.isnan(actual) & np.isnan(expected), 0, differences)
    return result


def _compute_error(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape:
        return math.inf
    scale = np.nan_to_num(np.abs(expected)).max() or 1
    return float(_subtract(actual, expected).max() / scale)


def _describe_worst_element(actual: np.ndarray, expected: np.ndarray) -> str:
    if actual.shape != expected.shape:
        return f"as its shape is {actual.shape} for {expected.shape}"
    index = tuple(map(int, np.unravel_index(_subtract(actual, expected).argmax(), actual.shape)))
    return f"with {actual[index]:.6g} for {expected[index]:.6g} at {index} of {actual.shape}"
