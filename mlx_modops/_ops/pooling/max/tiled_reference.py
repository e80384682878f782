"""Reference implementation of max pooling with non-overlapping windows. It needs no scatter."""

import math
import operator

import mlx.core as mx
import numpy as np

from mlx_modops._core.autodiff import Arrays
from mlx_modops._core.bits import apply_bit_mask
from mlx_modops._core.sliding_windows import get_tile_axes, view_tiles
from mlx_modops._core.window import Shape

# Up to this tap count, a loop is faster than a reduction, whose rows may be short.
MAX_LOOPED_TAPS = 8


def compute_tile_maxima(tile_shape: Shape, input: mx.array) -> mx.array:
    tile_counts = tuple(map(operator.floordiv, input.shape[1:-1], tile_shape))
    return view_tiles(input, tile_shape, tile_counts).max(get_tile_axes(tile_shape))


def compute_tile_gradient(
    tile_shape: Shape, cotangent: mx.array, saved: Arrays, input: mx.array
) -> Arrays:
    """The input gradient, with the argmax recomputed from the saved maxima."""
    tile_counts = cotangent.shape[1:-1]
    tap_count = math.prod(tile_shape)
    tap_axes = get_tile_axes(tile_shape)
    tiles = view_tiles(input, tile_shape, tile_counts)
    maxima, cotangent = (mx.expand_dims(array, tap_axes) for array in (saved[-1], cotangent))
    dtype = mx.uint8 if tap_count <= 128 else mx.uint16 if tap_count <= 2**15 else mx.uint32
    tap_indices = mx.arange(tap_count, dtype=dtype).reshape(
        *(n for size in tile_shape for n in (1, size)), 1
    )

    def compute_scores(values: mx.array, tap_index: mx.array | int) -> mx.array:
        """Encode the argmax as a score: 0 is the last tap, then earlier maxima, then later NaNs."""
        maximum_score = (values == maxima).view(mx.uint8) * (tap_count - 1 - tap_index)
        return mx.maximum(maximum_score, mx.isnan(values).view(mx.uint8) * (tap_count + tap_index))

    if tap_count > MAX_LOOPED_TAPS:
        max_score = compute_scores(tiles, tap_indices).max(tap_axes, keepdims=True)
    else:
        max_score = mx.zeros((), dtype)
        for tap_index, tap in enumerate(np.ndindex(*tile_shape)):
            slices = (entry for i in tap for entry in (slice(None), slice(i, i + 1)))
            scores = compute_scores(tiles[(slice(None), *slices)], tap_index)
            max_score = mx.maximum(max_score, scores)
    # One operand wraps around, as the dtype is unsigned.
    argmax = mx.minimum(max_score - tap_count, tap_count - 1 - max_score)

    covered_size = [*map(operator.mul, tile_counts, tile_shape)]
    gradient = apply_bit_mask(cotangent, (argmax == tap_indices).view(mx.uint8))
    gradient = gradient.reshape(len(input), *covered_size, input.shape[-1])
    padding = [(0, n - length) for n, length in zip(input.shape[1:-1], covered_size, strict=True)]
    return [
        gradient if gradient.shape == input.shape else mx.pad(gradient, [(0, 0), *padding, (0, 0)])
    ]
