"""Blocked im2col and GEMM, with a bounded block of the im2col matrix in memory at a time.

The reference implementation, in float32 MLX ops, for any geometry and backend. dgrad is a GEMM
followed by col2im, so no zeros are inserted. Groups are the batch axis of a batched GEMM, except in
depthwise convolution, which uses elementwise products.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import mlx.core as mx

from mlx_modops._core.layout import make_row_major
from mlx_modops._core.sliding_windows import (
    Region,
    crop_padding,
    overlap_add,
    overlap_add_chunks,
    pad_input,
    view_windows,
)
from mlx_modops._core.window import Shape
from mlx_modops._gpu import dialects
from mlx_modops._ops._shared.bias import add_bias
from mlx_modops._ops.conv.geometry import Convolution, Pass, Role

# Elements per im2col block: sized to fit a CPU cache, and to amortize GPU launch overhead.
BLOCK_SIZES = {"cpu": 2**19, "gpu": 2**23}
# With fewer channels, an elementwise product does not fill a SIMD vector.
_MIN_ELEMENTWISE_CHANNELS = 8


class _Block(NamedTuple):
    """Consecutive windows: their im2col rows, and their shape and region in the output grid."""

    rows: slice
    grid: Shape
    region: Region


def plan_pass(conv: Convolution, role: Role, has_bias: bool) -> Pass:
    compute = (_compute_input_gradient, _compute_output, _compute_weight_gradient)[role]

    def execute(first: mx.array, second: mx.array, bias: mx.array | None = None) -> mx.array:
        result = compute(conv, first.astype(mx.float32), second.astype(mx.float32))
        return add_bias(result, bias, conv.filter.dtype)

    return execute


def _compute_output(conv: Convolution, input: mx.array, weight: mx.array) -> mx.array:
    windows, weights = _view_grouped_windows(conv, input), _reshape_weight(conv, weight)
    results: list[mx.array] = []
    for block in _iterate_blocks(conv):
        patches = _add_dependency(results[-1:], windows)[(slice(None), *block.region)]
        if _is_elementwise(conv):
            result = (patches * weights).sum(_get_tap_axes(conv)).reshape(1, -1, conv.filter.groups)
        else:
            result = _reshape_to_matrices(conv, patches) @ weights.swapaxes(1, 2)
        results.append(result)
    return mx.concatenate(results, axis=1).swapaxes(0, 1).reshape(conv.get_shape(Role.OUTPUT))


def _compute_weight_gradient(conv: Convolution, input: mx.array, output: mx.array) -> mx.array:
    windows = _view_grouped_windows(conv, input)
    output = _split_groups(conv, output).flatten(1, -2)
    total: list[mx.array] = []
    for block in _iterate_blocks(conv):
        patches = _add_dependency(total, windows)[(slice(None), *block.region)]
        rows = output[:, block.rows]
        if _is_elementwise(conv):
            products = patches * _expand_tap_axes(conv, rows, block)
            result = mx.moveaxis(products.sum(tuple(range(1 + len(block.grid)))), -1, 0)
        else:
            result = rows.swapaxes(1, 2) @ _reshape_to_matrices(conv, patches)
        total = [sum(total, result)]
    return total[0].reshape(conv.get_shape(Role.WEIGHT))


def _compute_input_gradient(conv: Convolution, output: mx.array, weight: mx.array) -> mx.array:
    window = conv.filter.window
    if not window.is_strided and math.prod(conv.spatial) <= 2 * math.prod(conv.out_spatial):
        # im2col of the cotangent is cheaper than col2im.
        return _compute_output(conv.flip(), output, conv.filter.flip_weight(weight))
    output, weights = _split_groups(conv, output).flatten(1, -2), _reshape_weight(conv, weight)
    grid, block_shape = (conv.batch, *conv.out_spatial), _get_block_shape(conv)
    blocks = _iterate_blocks(conv)
    strides = (1, *(axis.stride for axis in window.axes))
    last_result: list[mx.array] = []

    def compute_block(block: _Block) -> mx.array:
        rows = _add_dependency(last_result, output)[:, block.rows]
        if _is_elementwise(conv):
            patches = _expand_tap_axes(conv, rows, block) * weights
        else:
            patches = (rows @ weights).reshape(
                -1, *block.grid[1:], *window.shape, conv.filter.group_in
            )
        return mx.unflatten(overlap_add(patches, window), 0, (-1, block.grid[0]))

    def join_blocks(axis: int) -> mx.array:
        """Compute the next blocks that span `axis` and all later axes, and overlap-add them."""
        if axis == len(grid):
            last_result[:] = [compute_block(next(blocks))]
        else:
            slices = [join_blocks(axis + 1) for _ in range(0, grid[axis], block_shape[axis])]
            last_result[:] = [
                overlap_add_chunks(slices, 1 + axis, block_shape[axis] * strides[axis])
            ]
        return last_result[0]

    return crop_padding(mx.moveaxis(join_blocks(0), 0, -2).flatten(-2), window, conv.spatial)


def _get_block_shape(conv: Convolution) -> list[int]:
    """A block's window count along the batch and each spatial axis. Inner axes fill first."""
    window, groups, group_in, group_out, _ = conv.filter
    block_size = BLOCK_SIZES["gpu" if dialects.has_gpu() else "cpu"]
    # Every block reads the whole weight, so a block is at least as large as the weight.
    max_windows = max(group_out, block_size // (window.tap_count * groups * group_in))
    return [
        max(1, max_windows // math.prod(conv.out_spatial[axis:]))
        for axis in range(len(window.axes) + 1)
    ]


def _iterate_blocks(conv: Convolution) -> Iterator[_Block]:
    """Yield the blocks in row-major order."""
    grid, block_shape = (conv.batch, *conv.out_spatial), _get_block_shape(conv)
    first_row = 0
    for starts in itertools.product(*map(range, [0] * len(grid), grid, block_shape)):
        axes = zip(starts, block_shape, grid, strict=True)
        counts = tuple(min(step, length - start) for start, step, length in axes)
        region = tuple(slice(i, i + count) for i, count in zip(starts, counts, strict=True))
        yield _Block(slice(first_row, first_row + math.prod(counts)), counts, region)
        first_row += math.prod(counts)


def _is_elementwise(conv: Convolution) -> bool:
    _, groups, group_in, group_out, _ = conv.filter
    return group_in == group_out == 1 and groups >= _MIN_ELEMENTWISE_CHANNELS


def _split_groups(conv: Convolution, array: mx.array) -> mx.array:
    """Reshape (..., C) to (groups, ..., C / groups). Elementwise products use one group."""
    groups = 1 if _is_elementwise(conv) else conv.filter.groups
    return make_row_major(mx.moveaxis(mx.unflatten(array, -1, (groups, -1)), -2, 0))


def _reshape_weight(conv: Convolution, weight: mx.array) -> mx.array:
    """(groups, group_out, taps * group_in), or for elementwise products (*window, C)."""
    if _is_elementwise(conv):
        return make_row_major(mx.moveaxis(weight.squeeze(-1), 0, -1))
    return weight.reshape(conv.filter.groups, conv.filter.group_out, -1)


def _view_grouped_windows(conv: Convolution, input: mx.array) -> mx.array:
    """A strided view of shape (groups, N, *grid, *window, channels)."""
    window = conv.filter.window
    windows = view_windows(_split_groups(conv, pad_input(input, window)).flatten(0, 1), window)
    return mx.unflatten(windows, 0, (-1, conv.batch))


def _reshape_to_matrices(conv: Convolution, patches: mx.array) -> mx.array:
    window, groups, group_in, *_ = conv.filter
    return patches.reshape(groups, -1, window.tap_count * group_in)


def _get_tap_axes(conv: Convolution) -> tuple[int, ...]:
    return tuple(range(-1 - len(conv.spatial), -1))


def _expand_tap_axes(conv: Convolution, rows: mx.array, block: _Block) -> mx.array:
    """Reshape a block's cotangent rows to broadcast against its im2col patches."""
    return mx.expand_dims(rows.reshape(*block.grid, -1), _get_tap_axes(conv))


def _add_dependency(dependencies: list[mx.array], array: mx.array) -> mx.array:
    """Serialize the blocks. MLX would otherwise hold all of them in memory at once."""
    return mx.depends([array], dependencies)[0] if dependencies else array
