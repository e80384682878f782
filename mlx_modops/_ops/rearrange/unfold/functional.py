"""Unfold (im2col), fold (col2im), and the pixel shuffles, which are their special cases."""

import math

import mlx.core as mx

from mlx_modops._core.arguments import (
    PerAxis,
    check_addressable,
    get_copyable_dtype,
    get_float_dtype,
    parse_int,
    parse_per_axis,
)
from mlx_modops._core.layout import Layout
from mlx_modops._core.op_context import OpContext
from mlx_modops._core.plans import Executor, run_cached_plan
from mlx_modops._core.window import Window
from mlx_modops._ops._shared.im2col.op import Fold, Unfold


def unfold(
    context: OpContext,
    /,
    input: mx.array,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
) -> mx.array:
    """Copy each window of `(N | C | H, W)` or `(| C | H, W)` into a column (im2col).

    The window is as in `conv2d`.

    Returns:
        `(N | C * kH * kW | L)` or `(| C * kH * kW | L)`, for `L` windows in row-major order.
    """
    return run_cached_plan(_plan_unfold, context, (input,), kernel_size, stride, padding, dilation)


def _plan_unfold(
    context: OpContext,
    input: mx.array,
    kernel_size: PerAxis,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
) -> Executor:
    op, layout, _ = context = context._replace(rank=2)
    is_batched = context.is_batched(input)
    window = Window.parse_numeric(op, 2, kernel_size, stride, padding, dilation)
    leading, channels, spatial = context.split_shape(input.shape)
    window.check_fits(op, spatial)
    output_shape = (*leading, channels, window.tap_count, *window.get_output_shape(spatial))
    check_addressable(op, input=input.shape, output=output_shape)
    apply_op = Unfold(window, spatial).plan(layout.to_channels_last(input, is_batched))
    return layout.wrap_executor(lambda images: apply_op(images).flatten(1, 2), is_batched)


def fold(
    context: OpContext,
    /,
    input: mx.array,
    output_size: PerAxis,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
) -> mx.array:
    """Sum the columns into their windows (col2im), which is the adjoint of `unfold`.

    Args:
        input: `(N | C * kH * kW | L)` or `(| C * kH * kW | L)`.

    Returns:
        `(N | C | *output_size)` or `(| C | *output_size)`.
    """
    return run_cached_plan(
        _plan_fold, context, (input,), output_size, kernel_size, stride, padding, dilation
    )


def _plan_fold(
    context: OpContext,
    input: mx.array,
    output_size: PerAxis,
    kernel_size: PerAxis,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
) -> Executor:
    op, layout, _ = context
    get_float_dtype(op, "input", input)
    spatial = parse_per_axis(op, "output_size", output_size, 2, minimum=1)
    window = Window.parse_numeric(op, 2, kernel_size, stride, padding, dilation)
    window.check_fits(op, spatial)
    grid = window.get_output_shape(spatial)

    def matches_layout(layout: Layout) -> bool:
        if input.ndim not in (2, 3):
            return False
        _, rows, (window_count,) = layout.split_shape(input.shape, 1)
        return rows > 0 and rows % window.tap_count == 0 and window_count == math.prod(grid)

    if not matches_layout(layout):
        shape = layout.format_shapes(f"(N | C * {window.tap_count} | {math.prod(grid)})")
        raise ValueError(
            f"{op}: input must have shape {shape} or lack N, for {grid[0]}x{grid[1]} windows of "
            f"{window.shape} on {spatial}, got {input.shape}"
            + layout.format_hint("input", matches_layout(layout.opposite))
        )
    leading, rows, _ = layout.split_shape(input.shape, 1)
    output_shape = (*leading, rows // window.tap_count, *spatial)
    check_addressable(op, input=input.shape, output=output_shape)
    is_batched, grid_shape = input.ndim == 3, (math.prod(leading), *grid, rows)
    columns = layout.to_channels_last(input, is_batched).reshape(grid_shape)
    apply_op = Fold(window, spatial).plan(columns)
    return layout.wrap_executor(lambda columns: apply_op(columns.reshape(grid_shape)), is_batched)


def pixel_shuffle(context: OpContext, /, input: mx.array, upscale_factor: int) -> mx.array:
    """Rearrange `(... | C * r * r | H, W)` as `(... | C | H * r, W * r)`, for a factor `r`."""
    return run_cached_plan(_plan_pixel_shuffle, context, (input,), upscale_factor)


def _plan_pixel_shuffle(context: OpContext, input: mx.array, upscale_factor: int) -> Executor:
    op, layout, _ = context
    window = _parse_shuffle_window(context, input, "upscale_factor", upscale_factor)

    def matches_layout(layout: Layout) -> bool:
        return layout.split_shape(input.shape, 2)[1] % window.tap_count == 0

    if not matches_layout(layout):
        raise ValueError(
            f"{op}: input must have a multiple of {window.tap_count} channels "
            f"(upscale_factor squared), got shape {input.shape}"
            + layout.format_hint("input", matches_layout(layout.opposite))
        )
    spatial = window.get_span(layout.split_shape(input.shape, 2)[2])
    return _plan_with_batch_axes(layout, Fold(window, spatial), input)


def pixel_unshuffle(context: OpContext, /, input: mx.array, downscale_factor: int) -> mx.array:
    """Rearrange `(... | C | H * r, W * r)` as `(... | C * r * r | H, W)`, for a factor `r`."""
    return run_cached_plan(_plan_pixel_unshuffle, context, (input,), downscale_factor)


def _plan_pixel_unshuffle(context: OpContext, input: mx.array, downscale_factor: int) -> Executor:
    op, layout, _ = context
    window = _parse_shuffle_window(context, input, "downscale_factor", downscale_factor)

    def matches_layout(layout: Layout) -> bool:
        return not any(length % window.shape[0] for length in layout.split_shape(input.shape, 2)[2])

    if not matches_layout(layout):
        raise ValueError(
            f"{op}: downscale_factor must divide input's height and width, got {downscale_factor} "
            f"and shape {input.shape}"
            + layout.format_hint("input", matches_layout(layout.opposite))
        )
    return _plan_with_batch_axes(
        layout, Unfold(window, layout.split_shape(input.shape, 2)[2]), input
    )


def _parse_shuffle_window(context: OpContext, input: mx.array, name: str, factor: int) -> Window:
    """Validate a shuffle's arguments; return the `factor` by `factor` window."""
    op = context.op
    get_copyable_dtype(op, "input", input)
    if input.ndim < 3 or 0 in input.shape[-3:]:
        raise ValueError(
            f"{op}: input must have shape {context.format_shapes('(... | C | H, W)')}, "
            f"with none of those three empty, got {input.shape}"
        )
    check_addressable(op, input=input.shape)
    factor = parse_int(op, name, factor, minimum=1)
    return Window.parse(op, 2, factor, factor, 0, 1)


def _plan_with_batch_axes(layout: Layout, op: Fold | Unfold, input: mx.array) -> Executor:
    leading = input.shape[:-3]
    shape = (math.prod(leading), *input.shape[-3:])
    apply_op = layout.wrap_executor(op.plan(layout.to_channels_last(input.reshape(shape))))

    def execute(images: mx.array) -> mx.array:
        result = apply_op(images.reshape(shape))
        return result.reshape(leading + result.shape[1:])

    return execute
