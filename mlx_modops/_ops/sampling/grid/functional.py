"""Sampling at a grid of points, and the grid of an affine map."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlx_modops._core.arguments import (
    check_addressable,
    check_array,
    check_nonempty,
    check_resizable,
    check_shape,
    get_float_dtype,
    parse_choice,
    parse_int,
    parse_optional_flag,
    promote_dtypes,
)
from mlx_modops._core.autodiff import LinearMap
from mlx_modops._core.layout import SPATIAL_AXES
from mlx_modops._core.op_context import OpContext
from mlx_modops._core.plans import Executor, run_cached_plan
from mlx_modops._core.resampling.resizing import LinspaceMatrix
from mlx_modops._core.window import Shape
from mlx_modops._ops._shared.resample.op import create_resample_op
from mlx_modops._ops.sampling.grid.op import TAPS_PER_AXIS, GridSampleOptions, plan_grid_sample
from mlx_modops._ops.sampling.grid_coordinates import PADDING_MODES

_INPUT_SHAPES = "(N | C | H, W) or (N | C | D, H, W)"


def grid_sample(
    context: OpContext,
    /,
    input: mx.array,
    grid: mx.array,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> mx.array:
    """Sample images or volumes at a grid of points. A point with a NaN coordinate gives NaN.

    Args:
        input: `(N | C | H, W)` or `(N | C | D, H, W)`.
        grid: `(N, H_out, W_out, 2)` or `(N, D_out, H_out, W_out, 3)`: x, y and any z, where the
            input spans -1 to 1. It may be float32 with half-precision input.
        mode: `"bilinear"`, `"nearest"` or `"bicubic"`. On volumes the filters span all three axes.
        padding_mode: The value of out-of-bounds samples: `"zeros"`, `"border"` or `"reflection"`.
        align_corners: Whether -1 and 1 are the centers of the corner pixels. By default they are
            their outer edges.

    Returns:
        `(N | C | H_out, W_out)` or `(N | C | D_out, H_out, W_out)`.
    """
    return run_cached_plan(
        _plan_grid_sample_call, context, (input, grid), mode, padding_mode, align_corners
    )


def _plan_grid_sample_call(
    context: OpContext,
    input: mx.array,
    grid: mx.array,
    mode: str,
    padding_mode: str,
    align_corners: bool | None,
) -> Executor:
    op, layout, _ = context
    check_array(op, "input", input)
    dtype = promote_dtypes(op, ("grid",), input=input, grid=check_array(op, "grid", grid))
    options = GridSampleOptions(
        input.ndim - 2,
        parse_choice(op, "mode", mode, TAPS_PER_AXIS),
        parse_choice(op, "padding_mode", padding_mode, PADDING_MODES),
        parse_optional_flag(op, "align_corners", align_corners),
    )
    shape = (*grid.shape[:-1], _validate_shapes(context, input.shape, grid.shape))
    sample = plan_grid_sample(
        layout.to_channels_last(input.astype(dtype)), grid.flatten(1, -2), options
    )
    return layout.wrap_executor(
        lambda images, grid: sample(images.astype(dtype), grid.flatten(1, -2)).reshape(shape)
    )


def _validate_shapes(context: OpContext, input_shape: Shape, grid_shape: Shape) -> int:
    """Check that the shapes are compatible, and return the channel count."""
    (op, layout, *_), rank = context, len(input_shape) - 2
    if rank not in (2, 3):
        raise ValueError(
            f"{op}: input must have shape {layout.format_shapes(_INPUT_SHAPES)}, got {input_shape}"
        )
    check_nonempty(op, input_shape, rank + 1)
    if len(grid_shape) != rank + 2 or (grid_shape[0], grid_shape[-1]) != (input_shape[0], rank):
        hint = "; move its coordinates to the last axis" if grid_shape[1:2] == (rank,) else ""
        raise ValueError(
            f"{op}: for input {input_shape}, grid must have shape ({input_shape[0]}, "
            f"{SPATIAL_AXES[rank]}, {rank}), got {grid_shape}{hint}"
        )
    channels = layout.split_shape(input_shape, rank)[1]
    check_addressable(op, input=input_shape, grid=grid_shape, output=(*grid_shape[:-1], channels))
    return channels


def affine_grid(
    context: OpContext, /, theta: mx.array, size: Sequence[int], align_corners: bool | None = None
) -> mx.array:
    """The grid with which `grid_sample` applies an affine map, in the dtype of `theta`.

    Args:
        theta: `(N, 2, 3)` or `(N, 3, 4)`: from an output's (x, y, any z, 1) to a position.
        size: The output's shape, `(N | C | H, W)` or `(N | C | D, H, W)`.
        align_corners: As in `grid_sample`.

    Returns:
        `(N, H, W, 2)` or `(N, D, H, W, 3)`.
    """
    return run_cached_plan(_plan_affine_grid, context, (theta,), size, align_corners)


def _plan_affine_grid(
    context: OpContext, theta: mx.array, size: Sequence[int], align_corners: bool | None
) -> Executor:
    op, layout, _ = context
    get_float_dtype(op, "theta", theta)
    if not isinstance(size, (tuple, list)):
        raise TypeError(f"{op}: size must be a tuple of ints, got {size!r}")
    if len(size) not in (4, 5):
        raise ValueError(f"{op}: size must be {layout.format_shapes(_INPUT_SHAPES)}, got {size!r}")
    shape = tuple([parse_int(op, "size", n, minimum=1 if i else 0) for i, n in enumerate(size)])
    batch, rank = shape[0], len(shape) - 2
    check_shape(op, "theta", theta, (batch, rank, rank + 1), f"for size {shape}")
    is_aligned = parse_optional_flag(op, "align_corners", align_corners)
    grid_op, column_indices = _build_grid_op(
        op, batch, layout.split_shape(shape, rank)[2], is_aligned
    )

    def gather_coefficients(theta: mx.array) -> mx.array:
        padded = mx.concatenate([theta.swapaxes(1, 2), mx.zeros((batch, 1, rank), theta.dtype)], 1)
        return mx.take_along_axis(padded, column_indices, axis=1).reshape(batch, *[2] * rank, rank)

    evaluate = grid_op.plan(gather_coefficients(theta))
    return lambda theta: evaluate(gather_coefficients(theta))


def _build_grid_op(
    op: str, batch: int, spatial: Shape, is_aligned: bool
) -> tuple[LinearMap, mx.array]:
    """A separable op that evaluates a multilinear polynomial in the coordinates.

    The second result indexes each coefficient's column of theta, or an appended zero column.
    """
    rank = len(spatial)
    check_resizable(op, (batch, rank), (2,) * rank, spatial)
    column_indices = np.full((1, 2**rank, 1), rank + 1, np.int32)
    column_indices[0, [*(2**axis for axis in range(rank)), 0], 0] = range(rank + 1)
    matrices = tuple(LinspaceMatrix(2, n, is_aligned) for n in spatial)
    return create_resample_op(matrices), mx.array(column_indices)
