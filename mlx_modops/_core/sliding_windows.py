"""Sliding-window views, window reductions and overlap-add, in plain MLX ops.

MLX cannot transform these, so they run only inside ops that have custom rules.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import reduce

import mlx.core as mx

from mlx_modops._core.window import Shape, Window, WindowAxis

type Region = tuple[slice, ...]
type BinaryOp = Callable[[mx.array, mx.array], mx.array]
type Reduction = Callable[..., mx.array]

# On the CPU, a reduction over rows of fewer elements is several times slower than adding slices.
MIN_REDUCED_ROW_LENGTH = 8
_LONG_ROW = 1024


def is_sparse(window: Window, spatial: Shape) -> bool:
    """Whether the padded input would be mostly zeros that few windows read."""
    if not any(axis.dilation > 1 or axis.stride > axis.size for axis in window.axes):
        return False
    return math.prod(window.get_span(window.get_output_shape(spatial))) > 4 * math.prod(spatial)


def iterate_tap_regions(window: Window, spatial: Shape) -> Iterator[tuple[Shape, Region, Region]]:
    """Each tap that is ever in bounds, with the input region it reads and its output region."""
    by_axis = []
    for axis, length in zip(window.axes, spatial, strict=True):
        regions = []
        for tap in range(axis.size):
            origin = tap * axis.dilation - axis.low
            first = max(0, -(origin // axis.stride))
            end = min(axis.count_windows(length), (length - 1 - origin) // axis.stride + 1)
            if first < end:
                start, last = (origin + i * axis.stride for i in (first, end - 1))
                regions.append(
                    (tap, slice(start, last + 1, min(axis.stride, length)), slice(first, end))
                )
        by_axis.append(regions)
    for axes in itertools.product(*by_axis):
        tap_index, inputs, windows = zip(*axes, strict=True)
        yield tap_index, inputs, windows


def pad_input(input: mx.array, window: Window) -> mx.array:
    """`input`, zero-padded or cropped to exactly the positions that the windows span."""
    span = window.get_span(window.get_output_shape(input.shape[1:-1]))
    return _shift_array(input, [axis.low for axis in window.axes], span)


def crop_padding(array: mx.array, window: Window, spatial: Shape) -> mx.array:
    """The adjoint of `pad_input`."""
    return _shift_array(array, [-axis.low for axis in window.axes], spatial)


def _shift_array(array: mx.array, shifts: list[int], spatial: Shape) -> mx.array:
    """`array` translated by `shifts`, then zero-padded or cropped to the shape `spatial`."""
    slices, widths = [], []
    for shift, old_length, new_length in zip(shifts, array.shape[1:-1], spatial, strict=True):
        start, stop = max(0, -shift), min(old_length, new_length - shift)
        if stop <= start:
            return mx.zeros((array.shape[0], *spatial, array.shape[-1]), array.dtype)
        slices.append(slice(start, stop))
        widths.append((start + shift, new_length - stop - shift))
    return _pad_axes(array[(slice(None), *slices)], 1, *widths)


def view_windows(array: mx.array, window: Window) -> mx.array:
    """A padded (N, *spatial, C) as (N, *grid, *window, C)."""
    batch, *spatial, channels = array.shape
    strides = [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
    axes = list(zip(window.axes, spatial, strides[1:-1], strict=True))
    grid = [(length - axis.extent) // axis.stride + 1 for axis, length, _ in axes]
    window_strides = [stride * axis.stride for axis, _, stride in axes]
    tap_strides = [stride * axis.dilation for axis, _, stride in axes]
    return mx.as_strided(
        array,
        (batch, *grid, *window.shape, channels),
        (strides[0], *window_strides, *tap_strides, 1),
    )


def view_tiles(array: mx.array, sizes: Shape, counts: Shape) -> mx.array:
    """The first tiles of (N, *spatial, C), as (N, count, size, count, size, ..., C)."""
    pairs = [*zip(counts, sizes, strict=True)]
    covered = array[(slice(None), *[slice(count * size) for count, size in pairs])]
    return covered.reshape(len(array), *itertools.chain(*pairs), array.shape[-1])


def get_tile_axes(sizes: Shape) -> Shape:
    """The axes of the result of `view_tiles` that index within a tile."""
    return tuple(range(2, 2 * len(sizes) + 1, 2))


def reduce_windows(
    array: mx.array, axis: int, window: WindowAxis, binary_op: BinaryOp, reduction: Reduction
) -> mx.array:
    """Reduce each window along `axis` over its in-bounds taps, as padding would cost a copy.

    `binary_op` and `reduction` are one operation, such as `mx.add` and `mx.sum`.
    """
    length, outputs = array.shape[axis], window.count_windows(array.shape[axis])
    first = min(outputs, -(-window.low // window.stride))
    end = max(first, min(outputs, (length + window.low - window.extent) // window.stride + 1))

    def reduce_window(index: int) -> mx.array:
        start = index * window.stride - window.low
        taps = slice(max(start, start % window.dilation), start + window.extent, window.dilation)
        return reduction(slice_axis(array, axis, taps), axis, keepdims=True)

    if end - first < window.size:
        return mx.concatenate([*map(reduce_window, range(outputs))], axis)
    row = math.prod(array.shape[axis + 1 :])
    prefers_reduction = window.size > (2 if row >= MIN_REDUCED_ROW_LENGTH else 16)
    if window.stride > 1 and row < _LONG_ROW and prefers_reduction:
        # Strided slices with short rows would each read every cache line.
        strides = [math.prod(array.shape[i + 1 :]) for i in range(array.ndim)]
        shape = (*array.shape[:axis], end - first, window.size, row)
        strides[axis:] = row * window.stride, row * window.dilation, 1
        view = mx.as_strided(array, shape, strides, row * (first * window.stride - window.low))
        interior = reduction(view, axis + 1).reshape(*shape[: axis + 1], *array.shape[axis + 1 :])
    else:
        inside = slice_axis(array, axis, slice(first * window.stride - window.low, None))
        slices = (window.get_tap_slice(tap, end - first) for tap in range(window.size))
        interior = reduce(binary_op, (slice_axis(inside, axis, each) for each in slices))
    parts = [*map(reduce_window, range(first)), interior, *map(reduce_window, range(end, outputs))]
    return mx.concatenate(parts, axis)


def slice_axis(array: mx.array, axis: int, part: slice) -> mx.array:
    return array[(*[slice(None)] * axis, part)]


def overlap_add(windows: mx.array, window: Window) -> mx.array:
    """The adjoint of `view_windows`, one axis at a time."""
    for axis, window_axis in reversed(list(enumerate(window.axes, start=1))):
        # The taps of this axis are the last ones left, just before the channels.
        paired = mx.moveaxis(windows, -2, axis + 1)
        windows = _overlap_add_axis(paired, axis, window_axis.stride, window_axis.dilation)
    return windows


def overlap_add_chunks(chunks: list[mx.array], axis: int, stride: int) -> mx.array:
    """Overlap-add of `chunks` that start `stride` apart along `axis`. The last may be shorter."""
    if len(chunks) == 1:
        return chunks[0]
    missing = chunks[0].shape[axis] - chunks[-1].shape[axis]
    last = _pad_axes(chunks[-1], axis, (0, missing))
    total = _overlap_add_axis(mx.stack([*chunks[:-1], last], axis), axis, stride, 1)
    return slice_axis(total, axis, slice(total.shape[axis] - missing))


def _overlap_add_axis(array: mx.array, axis: int, stride: int, dilation: int) -> mx.array:
    """Overlap-add that merges the window axis `axis` with the tap axis `axis + 1`."""
    before, (windows, taps), after = (
        array.shape[:axis],
        array.shape[axis : axis + 2],
        array.shape[axis + 2 :],
    )
    length = (windows - 1) * stride + (taps - 1) * dilation + 1
    if windows == 1 and dilation == 1:
        stride = taps
    stride = min(stride, length)
    if dilation == 1 and taps == stride:
        return array.reshape(*before, length, *after)
    # Runs of `stride` consecutive taps do not overlap across windows, so each run is one term.
    run, swapped_run = (stride if dilation == 1 else 1), (dilation if stride == 1 else 1)
    if windows / swapped_run < taps / run:
        # Windows and taps are interchangeable here, and the loop below runs over taps.
        return _overlap_add_axis(array.swapaxes(axis, axis + 1), axis, dilation, stride)

    # Adding padded terms is several times faster than updating slices.
    leading, rows, terms = [slice(None)] * axis, -(-length // stride), []
    for tap in range(0, taps, run):
        term = array[(*leading, slice(None), slice(tap, tap + run))]
        row, column = divmod(tap * dilation, stride)
        high_padding = stride - column - term.shape[axis + 1]
        terms.append(_pad_axes(term, axis, (row, rows - row - windows), (column, high_padding)))
    total = sum(terms[1:], terms[0])
    return total.reshape(*before, rows * stride, *after)[(*leading, slice(length))]


def _pad_axes(array: mx.array, axis: int, *widths: tuple[int, int]) -> mx.array:
    """Zero-pad consecutive axes, starting at `axis`."""
    if not any(map(any, widths)):
        return array
    return mx.pad(array, [*[(0, 0)] * axis, *widths, *[(0, 0)] * (array.ndim - axis - len(widths))])
