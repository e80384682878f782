"""Multi-scale deformable attention.

Shapes: value (N, pixels, heads, C), locations (N, Q, heads, levels, points, 2), weights (N, Q,
heads, levels, points) and output (N, Q, heads, C).
"""

import itertools
from functools import lru_cache, partial

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays, Differentiable
from mlx_modops._core.limits import CACHE_SIZE
from mlx_modops._core.plans import Executor, plan_zeros
from mlx_modops._core.window import Shape
from mlx_modops._gpu.self_test import (
    SelfTest,
    compare_with_reference,
    create_test_values,
    is_kernel_usable,
)
from mlx_modops._ops._shared.sampler import compute_linear_taps, gather_weighted_sum
from mlx_modops._ops.sampling import grid_coordinates
from mlx_modops._ops.sampling.chunks import ChunkedSampler
from mlx_modops._ops.sampling.kernels import SamplerLaunches, plan_sampler_launches
from mlx_modops._ops.sampling.op import create_sampler_op

# Each level's height and width.
type Levels = tuple[Shape, ...]
type Dtypes = tuple[mx.Dtype, ...]


def plan_deformable_attention(
    levels: Levels, value: mx.array, locations: mx.array, weights: mx.array
) -> Executor:
    if locations.size == 0:
        return plan_zeros((*locations.shape[:3], value.shape[-1]), value.dtype)
    layer_sizes = (*locations.shape[2:5], value.shape[-1])
    dtypes = (value.dtype, locations.dtype, weights.dtype)
    uses_kernels = is_kernel_usable(
        "multi_scale_deformable_attention", _create_self_test, dtypes, *layer_sizes
    )
    op = _create_kernel_op(levels) if uses_kernels else _create_reference_op(levels)
    return op.plan(value, locations, weights)


def _compute_level_offsets(levels: Levels) -> list[int]:
    return [0, *itertools.accumulate(height * width for height, width in levels)]


@lru_cache(CACHE_SIZE)
def _create_reference_op(levels: Levels) -> Differentiable:
    return ChunkedSampler(partial(_compute_attention, levels), 4).create_op(2)


def _compute_attention(
    levels: Levels, value: mx.array, locations: mx.array, weights: mx.array
) -> mx.array:
    level_outputs, offsets = [], _compute_level_offsets(levels)
    for level, (shape, start) in enumerate(zip(levels, offsets, strict=False)):
        images = mx.unflatten(value[:, start : start + shape[0] * shape[1]], 1, shape)
        # Transposed to (N, Q, points, heads).
        grid, level_weights = (
            array[:, :, :, level].swapaxes(2, 3) for array in (2 * locations - 1, weights)
        )
        taps = [
            compute_linear_taps(
                grid_coordinates.unnormalize_coordinate(grid[..., 1 - i], length, False, True)
            )
            for i, length in enumerate(shape)
        ]
        level_outputs.append(
            (gather_weighted_sum(images, taps) * level_weights[..., None]).sum(axis=2)
        )
    return sum(level_outputs[1:], level_outputs[0])


@lru_cache(CACHE_SIZE)
def _create_kernel_op(levels: Levels) -> Differentiable:
    offsets = _compute_level_offsets(levels)
    rows = [[*shape, start, 0] for shape, start in zip(levels, offsets, strict=False)]
    table = mx.array([*rows, [0] * 4], mx.int32)

    def prepare_launch(
        value: mx.array, locations: mx.array, weights: mx.array
    ) -> tuple[SamplerLaunches, Arrays]:
        dtypes = (value.dtype, locations.dtype, weights.dtype)
        return _plan_launches(value.shape, locations.shape, dtypes), (locations, weights, table)

    return create_sampler_op(_create_reference_op(levels).reference, prepare_launch, 2)


@lru_cache(CACHE_SIZE)
def _plan_launches(value_shape: Shape, location_shape: Shape, dtypes: Dtypes) -> SamplerLaunches:
    batch, query_count, head_count, level_count, point_count, _ = location_shape
    channels = value_shape[-1]
    return plan_sampler_launches(
        "deformable_attention_sample_taps",
        image_shape=value_shape,
        output_shape=(batch, query_count, head_count, channels),
        channels=channels,
        dtype=dtypes[0],
        coordinates=(location_shape, dtypes[1]),
        weights=(location_shape[:-1], dtypes[2]),
        constants={
            "PITCH": head_count * channels,
            "HEADS": head_count,
            "LEVELS": level_count,
            "POINTS": point_count,
            "RANK": 2,
            "PADDING": grid_coordinates.PADDING_MODES.index("zeros"),
            "ALIGNS_CORNERS": False,
        },
        sizes={"query_count": query_count, "pixel_count": value_shape[1]},
    )


def _create_self_test(
    dtypes: Dtypes, head_count: int, level_count: int, point_count: int, channels: int
) -> SelfTest:
    levels = tuple((2 + level % 2, 4 - level % 3) for level in range(level_count))
    shape = (2, 3, head_count, level_count, point_count)
    inputs = [
        create_test_values(
            (2, _compute_level_offsets(levels)[-1], head_count, channels), dtypes[0]
        ),
        create_test_values((*shape, 2), dtypes[1]) * 0.375 + 0.5,
        create_test_values(shape, dtypes[2]),
    ]
    return compare_with_reference(_create_kernel_op(levels), inputs)
