"""Flattening, in the public layout."""

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays, Differentiable
from mlx_modops._core.layout import (
    guess_channels_last,
    make_row_major,
    move_channels_first,
    move_channels_last,
)


def flatten(input: mx.array, start: int, end: int) -> mx.array:
    """Flatten axes `start` to `end`. An input in channels-last memory gets its gradient there."""
    return (_CHANNELS_LAST_IDENTITY(input)[0] if guess_channels_last(input) else input).flatten(
        start, end
    )


def _apply_identity(input: mx.array) -> Arrays:
    return [input]


def _compute_gradient(cotangent: mx.array, saved: Arrays, input: mx.array) -> Arrays:
    return [move_channels_first(make_row_major(move_channels_last(cotangent)))]


_CHANNELS_LAST_IDENTITY = Differentiable(
    _apply_identity, _apply_identity, {(0,): _compute_gradient}
)
