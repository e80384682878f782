"""Reference implementation of one resampling matrix, on arrays of (outer, sources, inner).

The caller applies the divisors and scales of a box filter.
"""

from functools import partial, reduce

import mlx.core as mx
import numpy as np

from mlx_modops._core.layout import make_row_major
from mlx_modops._core.plans import Executor
from mlx_modops._core.resampling.matrix import ResamplingMatrix, RowRanges, TransposedMatrix
from mlx_modops._core.resampling.pooling import WindowMean
from mlx_modops._core.sliding_windows import reduce_windows
from mlx_modops._core.window import WindowAxis

# MLX's CPU gather copies shorter rows element by element, which is several times slower.
_MIN_GATHER_ROW_LENGTH = 16


def plan_axis_sums(matrix: ResamplingMatrix, ranges: RowRanges) -> Executor:
    """Plan the row sums. Sliding windows add slices, which allocate nothing at any overlap."""
    window_mean = matrix.original if isinstance(matrix, TransposedMatrix) else matrix
    if isinstance(window_mean, WindowMean) and window_mean.window.size <= 2 * matrix.output_size:
        if window_mean is matrix:
            return lambda rows: reduce_windows(rows, 1, window_mean.window, mx.add, mx.sum)
        return partial(_sum_windows_adjoint, window_mean.window, matrix.output_size)
    return plan_range_sums(ranges)


def _sum_windows_adjoint(window: WindowAxis, length: int, rows: mx.array) -> mx.array:
    """The adjoint of sliding-window sums.

    The first `window.size % stride` positions of each stride are covered by one extra window.
    """
    outer, window_count, inner = rows.shape
    stride = min(window.stride, window.low + length)
    min_overlap, remainder = divmod(window.size, stride)
    stride_count = max(window_count, -(-(window.low + length) // stride))
    left_padding = min_overlap - (remainder == 0)
    if left_padding or stride_count > window_count:
        rows = mx.pad(rows, [(0, 0), (left_padding, stride_count - window_count), (0, 0)])
    shifted = [rows[:, start : start + stride_count, None] for start in range(left_padding + 1)]
    partial_sum = reduce(mx.add, shifted[-min_overlap:]) if min_overlap else mx.zeros(())
    segments = [mx.broadcast_to(partial_sum, (outer, stride_count, stride - remainder, inner))]
    if remainder:
        segments.insert(
            0, mx.broadcast_to(partial_sum + shifted[0], (outer, stride_count, remainder, inner))
        )
    return mx.concatenate(segments, 2).flatten(1, 2)[:, window.low : window.low + length]


def plan_range_sums(ranges: RowRanges) -> Executor:
    """Plan a loop over taps or over outputs, whichever has fewer iterations."""
    weights = None if ranges.is_unweighted else ranges.weights
    if ranges.output_size < ranges.max_length:
        bounds = list(zip(ranges.starts.tolist(), ranges.stops.tolist(), strict=True))
        return partial(
            _sum_by_output, bounds, None if weights is None else mx.array(weights[..., None])
        )
    taps = np.arange(ranges.max_length)[:, None]
    # A tap past its row range reads an appended zero row: a zero weight would turn inf into NaN.
    indices = np.where(taps < ranges.lengths, ranges.starts + taps, ranges.input_size).astype(
        np.uint32
    )
    tap_weights = None if weights is None else mx.array(np.ascontiguousarray(weights.T)[..., None])
    is_ragged = bool(ranges.lengths.min() < ranges.max_length)
    return partial(_sum_by_tap, mx.array(indices), tap_weights, is_ragged)


def _sum_by_output(
    bounds: list[tuple[int, int]], weights: mx.array | None, rows: mx.array
) -> mx.array:
    sums = []
    for output, (first, end) in enumerate(bounds):
        values = rows[:, first:end]
        sums.append((values if weights is None else values * weights[output, : end - first]).sum(1))
    return mx.stack(sums, 1)


def _sum_by_tap(
    source_indices: mx.array, weights: mx.array | None, is_ragged: bool, rows: mx.array
) -> mx.array:
    outer, length, inner = rows.shape
    if outer > 1 and inner < _MIN_GATHER_ROW_LENGTH:
        sums = _sum_by_tap(
            source_indices, weights, is_ragged, rows.swapaxes(0, 1).reshape(1, length, -1)
        )
        return make_row_major(sums.reshape(-1, outer, inner).swapaxes(0, 1))
    if is_ragged:
        rows = mx.concatenate([rows, mx.zeros((outer, 1, inner), rows.dtype)], 1)
    starts = mx.arange(0, outer * rows.shape[1], rows.shape[1], dtype=mx.uint32)[:, None]
    flat_rows, products = rows.reshape(-1, inner), []
    for tap in range(len(source_indices)):
        values = flat_rows[starts + source_indices[tap]]
        products.append(values if weights is None else values * weights[tap])
    return reduce(mx.add, products)
