"""Reference implementation of max pooling: the maximum and the argmax of each window."""

import math
from collections.abc import Sequence
from functools import reduce

import mlx.core as mx
import numpy as np

from mlx_modops._core.autodiff import Arrays
from mlx_modops._core.resampling.matrix import ResamplingMatrix, RowRanges
from mlx_modops._core.sliding_windows import reduce_windows, slice_axis
from mlx_modops._core.window import Shape, WindowAxis

# A longer window is searched in blocks of this many taps.
_BLOCK_SIZE = 32
# With more overlapping windows than this, the argmax is computed by recursive doubling.
_MAX_DIRECT_OVERLAP = 4

type PoolAxes = Sequence[WindowAxis | ResamplingMatrix]
# Maxima and their indices.
type Argmax = tuple[mx.array, mx.array]


def create_empty_results(input: mx.array, spatial: Shape) -> Arrays:
    """Maxima and indices for an empty input or output."""
    shape = (input.shape[0], *spatial, input.shape[-1])
    return input.reshape(-1)[:0].reshape(shape), mx.zeros(shape, mx.int32)


def gather_maxima(axes: PoolAxes, input: mx.array) -> Arrays:
    """Differentiable `find_maxima`. It gathers in float32, so the gradient accumulates in it."""
    indices = mx.stop_gradient(find_maxima(axes, True, mx.stop_gradient(input))[1])
    pixels = input.astype(mx.float32).flatten(1, -2)
    maxima = mx.take_along_axis(pixels, indices.flatten(1, -2), axis=1)
    return [maxima.reshape(indices.shape).astype(input.dtype), indices]


def find_maxima(axes: PoolAxes, return_indices: bool, input: mx.array) -> Arrays:
    """The maxima and, with `return_indices`, their flat spatial indices."""
    if not return_indices:
        for axis, pool_axis in enumerate(axes, start=1):
            input = _reduce_axis_max(pool_axis, input, axis)
        return [input]
    # Reducing the last axis first preserves PyTorch's row-major tie-breaking.
    maxima, indices = input, mx.array(0)
    for axis, pool_axis in reversed([*enumerate(axes, start=1)]):
        if isinstance(pool_axis, WindowAxis):
            maxima, positions = _argmax_sliding_windows(pool_axis, maxima, axis)
        else:
            maxima, positions = _argmax_row_ranges(pool_axis.build_row_ranges(), maxima, axis)
        if axis == len(axes):
            indices = positions
        else:
            index_stride = math.prod(input.shape[axis + 1 : -1])
            indices = positions * index_stride + mx.take_along_axis(indices, positions, axis=axis)
    return [maxima, indices]


def _reduce_axis_max(
    pool_axis: WindowAxis | ResamplingMatrix, input: mx.array, axis: int
) -> mx.array:
    if isinstance(pool_axis, WindowAxis):
        return reduce_windows(input, axis, pool_axis, mx.maximum, mx.max)
    ranges = pool_axis.build_row_ranges()
    if ranges.output_size < ranges.max_length:
        maxima = [
            values.max(axis, keepdims=True) for values in _slice_row_ranges(ranges, input, axis)
        ]
        return mx.concatenate(maxima, axis)
    return reduce(mx.maximum, _gather_taps(ranges, input, axis))


def _argmax_sliding_windows(window: WindowAxis, input: mx.array, axis: int) -> Argmax:
    output_length = window.count_windows(input.shape[axis])
    if window.dilation == 1:
        # Drop the taps that are padding in every window.
        low = min(window.low, (output_length - 1) * window.stride)
        size = min(window.size - window.low, input.shape[axis]) + low
        window = window._replace(size=size, low=low)
    end = (output_length - 1) * window.stride + window.extent - window.low
    padding = window.low, max(0, end - input.shape[axis])
    if any(padding):
        widths = [padding if i == axis else (0, 0) for i in range(input.ndim)]
        input = mx.pad(input, widths, constant_values=-math.inf)
    if min(output_length, window.size // window.stride) > _MAX_DIRECT_OVERLAP:
        maxima, taps = _argmax_by_doubling(window, output_length, input, axis)
    elif window.stride == window.extent == window.size > _BLOCK_SIZE:
        tiles = mx.unflatten(
            slice_axis(input, axis, slice(output_length * window.size)), axis, (output_length, -1)
        )
        maxima, taps = (result.squeeze(axis + 1) for result in _argmax_window(axis + 1, tiles))
    elif output_length < window.size:
        windows = [
            slice_axis(input, axis, window.get_window_slice(i)) for i in range(output_length)
        ]
        maxima, taps = _argmax_by_window(windows, axis)
    else:
        slices = [window.get_tap_slice(i, output_length) for i in range(window.size)]
        maxima, taps = _argmax_by_tap([slice_axis(input, axis, tap_slice) for tap_slice in slices])
    starts = _reshape_to_axis(
        mx.arange(output_length) * window.stride - window.low, axis, input.ndim
    )
    positions = starts + (taps.astype(mx.int32) * window.dilation if window.dilation > 1 else taps)
    # Padding is the argmax only if all values are -inf. PyTorch returns the first valid index.
    return maxima, mx.maximum(positions, starts % window.dilation) if window.low else positions


def _argmax_row_ranges(ranges: RowRanges, input: mx.array, axis: int) -> Argmax:
    if ranges.output_size < ranges.max_length:
        maxima, taps = _argmax_by_window(_slice_row_ranges(ranges, input, axis), axis)
    else:
        maxima, taps = _argmax_by_tap(_gather_taps(ranges, input, axis))
    first, last = (
        _reshape_to_axis(mx.array(bound, mx.int32), axis, input.ndim)
        for bound in (ranges.starts, ranges.stops - 1)
    )
    return maxima, mx.minimum(first + taps, last)


def _slice_row_ranges(ranges: RowRanges, input: mx.array, axis: int) -> list[mx.array]:
    return [
        slice_axis(input, axis, row_slice)
        for row_slice in map(slice, ranges.starts.tolist(), ranges.stops.tolist())
    ]


def _gather_taps(ranges: RowRanges, input: mx.array, axis: int) -> list[mx.array]:
    """A row range that is shorter than the longest repeats its last index."""
    source_indices = (
        np.minimum(ranges.starts + tap, ranges.stops - 1) for tap in range(ranges.max_length)
    )
    return [mx.take(input, mx.array(indices, mx.int32), axis) for indices in source_indices]


def _merge_argmax(earlier: Argmax, later: Argmax) -> Argmax:
    """Merge two running argmaxes. Ties select the first maximum, or the last NaN.

    Indices use uint8 arithmetic: on the CPU, `where`, `argmax` and bool ops are much slower.
    """
    is_later_selected = (later[0] > earlier[0]).view(mx.uint8) | mx.isnan(later[0]).view(mx.uint8)
    return mx.maximum(earlier[0], later[0]), mx.maximum(earlier[1], is_later_selected * later[1])


def _select_tap_dtype(tap_count: int) -> mx.Dtype:
    return mx.uint8 if tap_count <= 256 else mx.int32


def _argmax_by_tap(values: list[mx.array]) -> Argmax:
    dtype = _select_tap_dtype(len(values))
    first, *candidates = values
    indexed_candidates = (
        (candidate, mx.array(tap, dtype)) for tap, candidate in enumerate(candidates, start=1)
    )
    return reduce(_merge_argmax, indexed_candidates, (first, mx.zeros(first.shape, dtype)))


def _argmax_by_doubling(
    window: WindowAxis, output_length: int, input: mx.array, axis: int
) -> Argmax:
    """Recursive doubling: each step merges the argmaxes of two windows of about half the size."""
    maxima, taps, size = input, mx.zeros(input.shape, _select_tap_dtype(window.size)), 1
    while size < window.size:
        step = min(size, window.size - size)
        earlier, later = slice(-step * window.dilation), slice(step * window.dilation, None)
        if size + step == window.size:
            earlier = window.get_tap_slice(0, output_length)
            later = window.get_tap_slice(step, output_length)
        maxima, taps = _merge_argmax(
            (slice_axis(maxima, axis, earlier), slice_axis(taps, axis, earlier)),
            (slice_axis(maxima, axis, later), slice_axis(taps, axis, later) + step),
        )
        size += step
    return maxima, taps


def _argmax_by_window(windows: list[mx.array], axis: int) -> Argmax:
    maxima, taps = zip(*(_argmax_window(axis, values) for values in windows), strict=True)
    return mx.concatenate([*maxima], axis), mx.concatenate([*taps], axis)


def _argmax_window(axis: int, values: mx.array) -> Argmax:
    """The argmax of one window. A long window is reduced by blocks, then within the best block."""
    last_tap = values.shape[axis] - 1
    if last_tap >= 4 * _BLOCK_SIZE:
        length = last_tap // _BLOCK_SIZE * _BLOCK_SIZE
        blocks = mx.unflatten(slice_axis(values, axis, slice(length)), axis, (-1, _BLOCK_SIZE))
        remainder = slice_axis(values, axis, slice(length, None))
        block_maxima = [blocks.max(axis + 1), remainder.max(axis, keepdims=True)]
        start = _BLOCK_SIZE * _argmax_window(axis, mx.concatenate(block_maxima, axis))[1]
        block_taps = _reshape_to_axis(mx.arange(_BLOCK_SIZE), axis, values.ndim)
        taps = mx.minimum(start + block_taps, last_tap)
        maximum, tap = _argmax_window(axis, mx.take_along_axis(values, taps, axis))
        return maximum, mx.minimum(start + tap, last_tap)
    maximum = values.max(axis, keepdims=True)
    taps = _reshape_to_axis(mx.arange(last_tap + 1, dtype=mx.uint8), axis, values.ndim)
    first_equal = last_tap - ((values == maximum) * (last_tap - taps)).max(axis, keepdims=True)
    last_nan = (mx.isnan(values) * taps).max(axis, keepdims=True)
    return maximum, mx.where(mx.isnan(maximum), last_nan, first_equal).astype(mx.int32)


def _reshape_to_axis(vector: mx.array, axis: int, ndim: int) -> mx.array:
    """Reshape `vector` to broadcast along `axis` of an array of `ndim` dimensions."""
    return vector.reshape(-1, *(1,) * (ndim - axis - 1))
