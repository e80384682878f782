"""Reduction over the rows or pixels of each sample, for bias gradients and global pooling."""

import math
from dataclasses import dataclass
from functools import partial

import mlx.core as mx

from mlx_modops._core.autodiff import LinearMap
from mlx_modops._core.limits import INDEX_LIMIT
from mlx_modops._core.plans import Executor
from mlx_modops._core.window import Shape
from mlx_modops._gpu import column_reductions, dialects
from mlx_modops._gpu.launcher import get_vector_width
from mlx_modops._gpu.self_test import SelfTest, create_test_values, is_kernel_usable

# Rows per block of the reference sum. Two-level summation limits the rounding error.
_BLOCK_ROWS = 1024


@dataclass(frozen=True)
class SumRows(LinearMap):
    """Reduce (N, *rows, C) to (N, 1, ..., C): the float32 sum, divided by `divisor`."""

    rows: Shape
    divisor: int = 1

    def plan_computation(self, input: mx.array) -> Executor:
        if dialects.has_gpu() and 0 < input.size <= INDEX_LIMIT:
            width = get_vector_width(input.dtype, input.shape[-1])
            if is_kernel_usable("row sum", create_sum_self_test, input.dtype, input.dtype, width):
                return column_reductions.plan_column_sums(input, input.dtype, self.divisor)
        return partial(_sum_rows, divisor=self.divisor)

    def get_adjoint(self) -> LinearMap:
        return _BroadcastRows(self.rows, self.divisor)


@dataclass(frozen=True)
class _BroadcastRows(LinearMap):
    rows: Shape
    divisor: int

    def plan_computation(self, input: mx.array) -> Executor:
        shape = (input.shape[0], *self.rows, input.shape[-1])
        return lambda row: mx.broadcast_to(_divide_and_cast(row, self.divisor, row.dtype), shape)

    def get_adjoint(self) -> LinearMap:
        return SumRows(self.rows, self.divisor)


def broadcast_rows(row: mx.array, shape: Shape) -> mx.array:
    """Broadcast (C,) or (N, 1, C) to (N, *rows, C), with `SumRows` as its accurate gradient."""
    rows = shape[1:-1]
    return _BroadcastRows(rows, 1)(mx.broadcast_to(row, (shape[0], *[1] * len(rows), shape[-1])))


def _divide_and_cast(array: mx.array, divisor: int, dtype: mx.Dtype) -> mx.array:
    if divisor == 1:
        return array.astype(dtype)
    # A divisor that is exact in float16 and bfloat16 needs no casts, which cost a launch each.
    is_exact = abs(divisor) < 2**15 and abs(divisor) < 256 * (divisor & -divisor)
    return ((array if is_exact else array.astype(mx.float32)) / divisor).astype(dtype)


def _sum_rows(input: mx.array, divisor: int) -> mx.array:
    batch, row_count, channels = input.shape[0], math.prod(input.shape[1:-1]), input.shape[-1]
    values = input.astype(mx.float32).reshape(batch, row_count, channels)
    block_count = row_count // _BLOCK_ROWS
    tail_start = block_count * _BLOCK_ROWS
    total = values[:, tail_start:].sum(axis=1)
    if block_count:
        blocks = values[:, :tail_start].reshape(batch, block_count, _BLOCK_ROWS, channels)
        total = blocks.sum(axis=2).sum(axis=1) + total
    shape = (batch, *[1] * (input.ndim - 2), channels)
    return _divide_and_cast(total, divisor, input.dtype).reshape(shape)


def create_sum_self_test(dtype: mx.Dtype, out_dtype: mx.Dtype, width: int) -> SelfTest:
    """Covers the one-launch and the two-launch reduction, and a column-major input."""
    inputs = [create_test_values((2, row_count, 3 * width), dtype) for row_count in (5, 9000)]
    inputs.append(create_test_values((2, 3 * width, 70), dtype).swapaxes(1, 2))
    return (
        lambda: [column_reductions.sum_columns(input, out_dtype, 2) for input in inputs],
        lambda: [_sum_rows(input, 2) for input in inputs],
    )
