"""Samples (N, *spatial, C) at a grid of (N, points, rank), giving (N, points, C)."""

import math
from functools import lru_cache, partial
from typing import NamedTuple

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays, Differentiable
from mlx_modops._core.layout import make_row_major
from mlx_modops._core.limits import CACHE_SIZE
from mlx_modops._core.plans import Executor, plan_zeros
from mlx_modops._core.window import Shape
from mlx_modops._gpu.launcher import get_dummy_array, label_axes
from mlx_modops._gpu.self_test import (
    SelfTest,
    compare_with_reference,
    create_test_values,
    is_kernel_usable,
)
from mlx_modops._ops._shared.sampler import Taps, compute_linear_taps, gather_weighted_sum
from mlx_modops._ops.sampling import grid_coordinates
from mlx_modops._ops.sampling.chunks import ChunkedSampler
from mlx_modops._ops.sampling.kernels import SamplerLaunches, plan_sampler_launches
from mlx_modops._ops.sampling.op import create_sampler_op

# Each mode's tap count per axis, in the order of the mode constants in grid_sample_taps.h.
TAPS_PER_AXIS = {"bilinear": 2, "nearest": 1, "bicubic": 4}


class GridSampleOptions(NamedTuple):
    rank: int
    mode: str
    padding_mode: str
    align_corners: bool


def plan_grid_sample(input: mx.array, grid: mx.array, options: GridSampleOptions) -> Executor:
    channels = input.shape[-1]
    if grid.size == 0:
        return plan_zeros((*grid.shape[:-1], channels), input.dtype)
    if not is_kernel_usable(
        "grid_sample", _create_self_test, options, input.dtype, grid.dtype, channels
    ):
        return _create_reference_op(options).plan(input, grid)
    execute = _create_kernel_op(options).plan(input, grid)
    # Several kernels read these. Any copy into channels-last memory is made once, here.
    return lambda input, grid: execute(make_row_major(input), make_row_major(grid))


@lru_cache(CACHE_SIZE)
def _create_reference_op(options: GridSampleOptions) -> Differentiable:
    tap_count = TAPS_PER_AXIS[options.mode] ** options.rank
    return ChunkedSampler(partial(_sample_grid, options), tap_count).create_op(1)


def _sample_grid(options: GridSampleOptions, images: mx.array, grid: mx.array) -> mx.array:
    lengths = images.shape[1:-1]
    taps = [_compute_axis_taps(options, grid[..., -1 - i, None], n) for i, n in enumerate(lengths)]
    return gather_weighted_sum(images[..., None, :], taps).squeeze(2)


def _compute_axis_taps(options: GridSampleOptions, coordinate: mx.array, length: int) -> Taps:
    rank, mode, padding_mode, align_corners = options
    position = grid_coordinates.unnormalize_coordinate(
        coordinate, length, align_corners, rank == 2, padding_mode == "reflection"
    )
    apply_padding = partial(
        grid_coordinates.apply_padding,
        length=length,
        padding_mode=padding_mode,
        align_corners=align_corners,
    )
    if mode == "bilinear":
        return compute_linear_taps(apply_padding(position))
    if mode == "nearest":
        position = apply_padding(position)[..., None]
        return Taps(mx.round(mx.stop_gradient(position)), 1 + 0 * position)  # NaN propagates
    floored = mx.floor(mx.stop_gradient(position))
    fraction = position - floored
    # The cubic convolution kernel of Keys, with a = -0.75.
    inner = [(1.25 * t - 2.25) * t * t + 1 for t in (fraction, 1 - fraction)]
    outer = [-0.75 * t * (t - 1) * (t - 1) for t in (fraction, 1 - fraction)]
    weights = mx.stack([outer[0], *inner, outer[1]], -1)
    return Taps(apply_padding(floored[..., None] + mx.arange(-1, 3)), weights)


@lru_cache(CACHE_SIZE)
def _create_kernel_op(options: GridSampleOptions) -> Differentiable:
    def prepare_launch(input: mx.array, grid: mx.array) -> tuple[SamplerLaunches, Arrays]:
        launches = _plan_launches(options, input.shape, input.dtype, grid.shape, grid.dtype)
        return launches, (grid, get_dummy_array(mx.float32), get_dummy_array(mx.int32))

    return create_sampler_op(_create_reference_op(options).reference, prepare_launch, 1)


@lru_cache(CACHE_SIZE)
def _plan_launches(
    options: GridSampleOptions,
    input_shape: Shape,
    dtype: mx.Dtype,
    grid_shape: Shape,
    grid_dtype: mx.Dtype,
) -> SamplerLaunches:
    return plan_sampler_launches(
        "grid_sample_taps",
        image_shape=input_shape,
        output_shape=(*grid_shape[:-1], input_shape[-1]),
        channels=input_shape[-1],
        dtype=dtype,
        coordinates=(grid_shape, grid_dtype),
        constants={
            "RANK": options.rank,
            "MODE": list(TAPS_PER_AXIS).index(options.mode),
            "PADDING": grid_coordinates.PADDING_MODES.index(options.padding_mode),
            "ALIGNS_CORNERS": options.align_corners,
        },
        sizes={
            **label_axes("depth height width", input_shape[1:-1]),
            "point_count": math.prod(grid_shape[1:-1]),
        },
        is_bilinear=options.mode == "bilinear",
        # The cubic taps of three axes do not fit the 64 registers per thread that 8 groups allow.
        resident_groups=6 if (options.rank, options.mode) == (3, "bicubic") else 8,
    )


def _create_self_test(
    options: GridSampleOptions, dtype: mx.Dtype, grid_dtype: mx.Dtype, channels: int
) -> SelfTest:
    input = create_test_values((2, *(3, 4, 5)[-options.rank :], channels), dtype)
    grid = create_test_values((2, 19, options.rank), grid_dtype) * 0.75
    return compare_with_reference(_create_kernel_op(options), [input, grid])
