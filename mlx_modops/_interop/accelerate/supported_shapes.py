"""Finds the shapes on which this library's ops and MLX's layers disagree about what is valid.

A shape that both refuse counts as supported where our op's error is the more specific.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import mlx.core as mx
import numpy as np

from mlx_modops._core.arguments import PerAxis, parse_per_axis
from mlx_modops._core.limits import AXIS_LIMIT, CACHE_SIZE, INDEX_LIMIT
from mlx_modops._core.window import Shape, Window, WindowAxis

# For each axis, the padding at its low end and at its high end.
type PoolPadding = Sequence[tuple[int, int]]


@lru_cache(CACHE_SIZE)
def is_conv_supported(
    op: str,
    input_shape: Shape,
    weight_shape: Shape,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    output_padding: PerAxis | None,
) -> bool:
    """`output_padding` is None unless the convolution is transposed."""
    if len(input_shape) != len(weight_shape) or 0 in weight_shape + input_shape[1:]:
        return False
    spatial = input_shape[1:-1]
    window = Window.parse(op, len(spatial), weight_shape[1:-1], stride, padding, dilation)
    if output_padding is None:
        output_spatial = window.get_output_shape(spatial)
    elif has_excess_output_padding(output_padding, stride, dilation):
        return False
    else:
        extra = parse_per_axis(op, "output_padding", output_padding, len(spatial), minimum=0)
        _, output_spatial = window.transpose(op, spatial, extra)
    output_shape = input_shape[0], *output_spatial, weight_shape[0]
    return max(math.prod(output_shape), math.prod(weight_shape)) <= INDEX_LIMIT


def has_excess_output_padding(output_padding: PerAxis, stride: PerAxis, dilation: PerAxis) -> bool:
    return bool(np.any(np.greater_equal(output_padding, np.maximum(stride, dilation))))


@lru_cache(CACHE_SIZE)
def is_pool_supported(
    input_shape: Shape, kernel_size: Shape, stride: Shape, padding: PoolPadding
) -> bool:
    if len(input_shape) != len(kernel_size) + 2 or has_excess_pool_padding(kernel_size, padding):
        return False
    axes = zip(kernel_size, stride, padding, strict=True)
    window = Window(tuple(WindowAxis(size, step, 1, *ends) for size, step, ends in axes))
    return is_resizable(input_shape, window.get_output_shape(input_shape[1:-1]))


def has_excess_pool_padding(kernel_size: Sequence[int], padding: PoolPadding) -> bool:
    axes = zip(kernel_size, padding, strict=True)
    return any(low != high or low > size // 2 for size, (low, high) in axes)


def is_resizable(input_shape: Shape, output_spatial: Sequence[int]) -> bool:
    """Whether the input and the output are nonempty and within the limits of resampling."""
    output_size = input_shape[0] * math.prod(output_spatial) * input_shape[-1]
    lengths = *input_shape[1:-1], *output_spatial
    return min(lengths) > 0 and max(lengths) <= AXIS_LIMIT and 0 < output_size <= INDEX_LIMIT


def needs_broadcast(parameter: mx.array | None, channel_count: int) -> bool:
    """Whether the parameter fits the channels only by MLX's broadcasting."""
    if parameter is None or parameter.shape == (channel_count,):
        return False
    return channel_count == 1 or parameter.shape[-1:] in ((), (1,), (channel_count,))
