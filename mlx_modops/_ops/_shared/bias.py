"""Bias addition along the last axis, and its gradient."""

import math

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays
from mlx_modops._ops._shared.row_sums import SumRows


def add_bias(accumulator: mx.array, bias: mx.array | None, dtype: mx.Dtype) -> mx.array:
    """Add `bias` to a float32 accumulator, and round once to `dtype`."""
    return (accumulator if bias is None else accumulator + bias).astype(dtype)


def sum_per_channel(array: mx.array) -> mx.array:
    """Sum over every axis but the last, accumulating in float32."""
    row_count = math.prod(array.shape[:-1])
    return SumRows((row_count,))(array.reshape(1, row_count, array.shape[-1])).flatten()


def compute_bias_gradient(cotangent: mx.array, saved: Arrays, *inputs: mx.array | None) -> Arrays:
    """`sum_per_channel` with the signature of a backward rule."""
    return [sum_per_channel(cotangent)]
