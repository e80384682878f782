"""Reference implementation of point sampling, which corresponds to bilinear.h."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx


class Taps(NamedTuple):
    """Sample taps along one axis. Both arrays have shape (N, ..., G, taps).

    Attributes:
        positions: Integer pixel indices, as floats. An out-of-range or NaN index reads zero.
    """

    positions: mx.array
    weights: mx.array


def compute_linear_taps(coordinate: mx.array) -> Taps:
    """The two linear interpolation taps of `coordinate`: at its floor, and at its floor + 1."""
    floored = mx.floor(mx.stop_gradient(coordinate))
    fraction = coordinate - floored
    return Taps(mx.stack([floored, floored + 1], -1), mx.stack([1 - fraction, fraction], -1))


def gather_weighted_sum(images: mx.array, taps_by_axis: Sequence[Taps]) -> mx.array:
    """Sum, for each point, the pixels of the outer product of `taps_by_axis`, with its weights.

    Args:
        images: (N, *spatial, G, C), float32. Each of the G channel groups has separate points.

    Returns:
        (N, ..., G, C).
    """
    batch, *spatial, group_count, channels = images.shape
    point_shape, volume = taps_by_axis[0].weights.shape[:-1], math.prod(spatial)
    pixel_indices, is_valid, weights = mx.array([0]), mx.array([True]), mx.array([1.0])
    for taps, length in zip(taps_by_axis, spatial, strict=True):
        positions = mx.stop_gradient(taps.positions)
        # NaN fails the comparison, so it is masked like inf and huge values, before the cast.
        is_in_bounds = (positions >= 0) & (positions < length)
        axis_indices = mx.minimum(mx.where(is_in_bounds, positions, 0).astype(mx.int32), length - 1)
        pixel_indices = (pixel_indices[..., None] * length + axis_indices[..., None, :]).flatten(-2)
        # Not `&`, whose vmap is wrong unless both operands are mapped.
        is_valid = mx.logical_and(is_valid[..., None], is_in_bounds[..., None, :]).flatten(-2)
        weights = (weights[..., None] * taps.weights[..., None, :]).flatten(-2)

    # Out-of-range taps read an appended zero pixel: a zero weight would turn inf into NaN.
    padded = mx.pad(images.flatten(1, -3), [(0, 0), (0, 1), (0, 0), (0, 0)])
    row_indices = mx.moveaxis(mx.where(is_valid, pixel_indices, volume), -1, 1).reshape(
        batch, -1, group_count, 1
    )
    values = mx.take_along_axis(padded, row_indices, axis=1).reshape(
        batch, -1, *point_shape[1:], channels
    )
    return (mx.moveaxis(weights, -1, 1)[..., None] * values).sum(axis=1)


def clamp_values(array: mx.array, minimum: float, maximum: float) -> mx.array:
    """Clamp to [minimum, maximum]. NaN propagates, and the gradient at the bounds is zero."""
    return mx.where(array <= minimum, minimum, mx.where(array >= maximum, maximum, array))
