"""Multi-scale deformable attention."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlx_modops._core.arguments import (
    check_addressable,
    check_array,
    check_shape,
    parse_int,
    promote_dtypes,
)
from mlx_modops._core.plans import Executor, run_cached_plan
from mlx_modops._ops.sampling.deformable_attention.op import Levels, plan_deformable_attention

SpatialShapes = Sequence[Sequence[int]] | np.ndarray


def multi_scale_deformable_attention(
    value: mx.array,
    value_spatial_shapes: SpatialShapes,
    sampling_locations: mx.array,
    attention_weights: mx.array,
) -> mx.array:
    """For each query and head, a weighted sum of bilinear samples from several feature maps.

    This is the core of Deformable DETR's attention. Samples outside a map are zero, and one at a
    NaN location is NaN.

    Args:
        value: `(N, pixels, heads, C)`: the concatenated levels, each in row-major order.
        value_spatial_shapes: Each level's height and width, as ints.
        sampling_locations: `(N, queries, heads, levels, points, 2)`: x and y, where a level spans 0
            to 1. It may be float32 with half-precision values.
        attention_weights: `(N, queries, heads, levels, points)`. It may be float32 too.

    Returns:
        `(N, queries, heads * C)`.
    """
    arrays = value, sampling_locations, attention_weights
    return run_cached_plan(
        _plan_attention_call, "multi_scale_deformable_attention", arrays, value_spatial_shapes
    )


def _plan_attention_call(
    op: str,
    value: mx.array,
    sampling_locations: mx.array,
    attention_weights: mx.array,
    value_spatial_shapes: SpatialShapes,
) -> Executor:
    coordinates = {"sampling_locations": sampling_locations, "attention_weights": attention_weights}
    for name, array in {"value": value, **coordinates}.items():
        check_array(op, name, array)
    dtype = promote_dtypes(op, tuple(coordinates), value=value, **coordinates)
    levels = parse_levels(op, "value_spatial_shapes", value_spatial_shapes)
    pixel_count = sum(height * width for height, width in levels)
    if value.ndim != 4 or value.shape[1] != pixel_count or 0 in value.shape[1:]:
        raise ValueError(
            f"{op}: value must have shape (N, {pixel_count}, heads, C) for levels {levels}, got "
            f"{value.shape}"
        )
    (batch, _, heads, channels), shape = value.shape, sampling_locations.shape
    if len(shape) != 6 or (shape[0], *shape[2:4], shape[5]) != (batch, heads, len(levels), 2):
        raise ValueError(
            f"{op}: sampling_locations must have shape ({batch}, queries, {heads}, {len(levels)}, "
            f"points, 2), got {shape}"
        )
    check_shape(op, "attention_weights", attention_weights, shape[:-1], "one for each location")
    check_addressable(
        op, value=value.shape, sampling_locations=shape, output=(*shape[:3], channels)
    )
    attend = plan_deformable_attention(
        levels, value.astype(dtype), sampling_locations, attention_weights
    )
    return lambda value, *coordinates: attend(value.astype(dtype), *coordinates).flatten(2)


def parse_levels(op: str, name: str, shapes: SpatialShapes) -> Levels:
    rows = shapes.tolist() if isinstance(shapes, np.ndarray) else shapes
    if not isinstance(rows, (tuple, list)):
        raise TypeError(
            f"{op}: {name} must be a list of (height, width), got {type(shapes).__name__}; a lazy "
            "op cannot read an array, so pass its tolist()"
        )
    if not rows or not all(isinstance(row, (tuple, list)) and len(row) == 2 for row in rows):
        raise ValueError(f"{op}: {name} must hold (height, width) for each level, got {shapes!r}")
    return tuple([tuple([parse_int(op, name, n, minimum=1) for n in row]) for row in rows])
