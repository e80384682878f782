"""Reference implementation of separable resampling. MLX never transforms this code.

The CPU is memory-bound, so uniform repeats and non-overlapping windows take one pass for all axes.
Other matrices take one pass per axis.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce

import mlx.core as mx
import numpy as np

from mlx_modops._core.layout import make_row_major
from mlx_modops._core.plans import Executor
from mlx_modops._core.resampling.matrix import ResamplingMatrices, RowRanges, cache_tables
from mlx_modops._core.sliding_windows import MIN_REDUCED_ROW_LENGTH, get_tile_axes, view_tiles
from mlx_modops._core.window import Shape
from mlx_modops._gpu import dialects
from mlx_modops._ops._shared.resample.axis_sums import plan_axis_sums, plan_range_sums


def resample(matrices: ResamplingMatrices, input: mx.array) -> mx.array:
    channels = min(input.shape[-1], MIN_REDUCED_ROW_LENGTH)
    return _plan_resample(matrices, channels, dialects.has_gpu())(input)


def apply_row_ranges(axes: Sequence[RowRanges], input: mx.array) -> mx.array:
    compute_sums = _plan_separable_passes(axes, list(map(plan_range_sums, axes)))
    return _wrap_with_scaling(axes, compute_sums, False)(input)


@cache_tables
def _plan_resample(matrices: ResamplingMatrices, channels: int, has_gpu: bool) -> Executor:
    axes = [matrix.build_row_ranges() for matrix in matrices]
    output_size = tuple(matrix.output_size for matrix in matrices)
    is_copy = all(ranges.max_length == 1 and ranges.is_unweighted for ranges in axes)
    if is_copy and all(map(_is_uniform_repeat, axes)):
        return _wrap_with_scaling(axes, partial(_repeat_pixels, output_size), True)
    if channels >= MIN_REDUCED_ROW_LENGTH and all(map(_is_tiling, axes)):
        compute_sums = partial(_sum_tiles, tuple(ranges.max_length for ranges in axes), output_size)
        # A single CPU reduction already accumulates in float32.
        return _wrap_with_scaling(axes, compute_sums, not has_gpu)
    compute_axis_sums = _plan_separable_passes(axes, list(map(plan_axis_sums, matrices, axes)))
    return _wrap_with_scaling(axes, compute_axis_sums, is_copy)


def _wrap_with_scaling(
    axes: Sequence[RowRanges], compute_sums: Executor, rounds_once: bool
) -> Executor:
    """Scale, sum and divide in float32, unless `compute_sums` is equally exact in any dtype."""
    scales = _build_broadcast_factors([ranges.scales for ranges in axes])
    divisors = _build_broadcast_factors([ranges.divisors for ranges in axes])
    is_copy = all(ranges.max_length == 1 for ranges in axes)
    keeps_dtype = rounds_once and not divisors and (is_copy or not scales)
    # bfloat16 has float32's exponents, so dividing by a power of two is exact, barring underflow.
    divides_exactly = all(
        ranges.divisors is None or _is_power_of_two(ranges.divisors) for ranges in axes
    )
    keeps_bfloat16 = rounds_once and divides_exactly and not scales

    def execute(input: mx.array) -> mx.array:
        if keeps_bfloat16 and input.dtype == mx.bfloat16:
            total = compute_sums(input)
            return total / reduce(mx.multiply, divisors).astype(total.dtype) if divisors else total
        scaled = input * reduce(mx.multiply, scales) if scales else input
        total = compute_sums(scaled.astype(input.dtype if keeps_dtype else mx.float32))
        return (total / reduce(mx.multiply, divisors) if divisors else total).astype(input.dtype)

    return execute


def _is_power_of_two(divisors: np.ndarray) -> bool:
    return bool((np.frexp(divisors)[0] == 0.5).all())


def _build_broadcast_factors(factors_by_axis: Sequence[np.ndarray | None]) -> list[mx.array]:
    """Each axis's factors, shaped to broadcast along it. Uniform factors become one element."""
    factors = []
    for axis, axis_factors in enumerate(factors_by_axis):
        if axis_factors is not None:
            compact = axis_factors[:1] if (axis_factors == axis_factors[0]).all() else axis_factors
            factors.append(
                mx.array(compact.astype("f4").reshape(-1, *[1] * (len(factors_by_axis) - axis)))
            )
    return factors


def _plan_separable_passes(axes: Sequence[RowRanges], executors: Sequence[Executor]) -> Executor:
    # The largest array is processed along the outermost axis, whose contiguous rows are longest.
    upsampled = [
        axis for axis, ranges in enumerate(axes, 1) if ranges.output_size > ranges.input_size
    ]
    order = [axis for axis in range(1, len(axes) + 1) if axis not in upsampled] + upsampled[::-1]

    def execute(total: mx.array) -> mx.array:
        total = make_row_major(total)
        for axis in order:
            outer_shape, inner_shape = total.shape[:axis], total.shape[axis + 1 :]
            rows = total.reshape(math.prod(outer_shape), -1, math.prod(inner_shape))
            total = executors[axis - 1](rows).reshape(*outer_shape, -1, *inner_shape)
        return total

    return execute


def _is_tiling(ranges: RowRanges) -> bool:
    size = ranges.max_length
    is_regular = (ranges.lengths == size) & (ranges.starts == size * np.arange(ranges.output_size))
    return bool(is_regular.all()) and ranges.is_unweighted


def _sum_tiles(sizes: Shape, output_size: Shape, array: mx.array) -> mx.array:
    return view_tiles(make_row_major(array), sizes, output_size).sum(get_tile_axes(sizes))


def _is_uniform_repeat(ranges: RowRanges) -> bool:
    repeat_count, remainder = divmod(ranges.output_size, ranges.input_size)
    sources = np.repeat(np.arange(ranges.input_size), repeat_count)
    return not remainder and bool(ranges.lengths.all() and (ranges.starts == sources).all())


def _repeat_pixels(output_size: Shape, array: mx.array) -> mx.array:
    batch, *spatial, channels = array.shape
    pixels = array.reshape(batch, *(m for n in spatial for m in (n, 1)), channels)
    repeats = (m for n, total in zip(spatial, output_size, strict=True) for m in (n, total // n))
    repeated = mx.broadcast_to(pixels, (batch, *repeats, channels))
    return repeated.reshape(batch, *output_size, channels)
