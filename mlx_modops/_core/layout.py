"""Conversion between the two public layouts and the channels-last layout of the ops.

Both directions return views, so a chain of ops copies nothing.
"""

import re
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakValueDictionary

import mlx.core as mx

from mlx_modops._core.export import is_exporting
from mlx_modops._core.plans import Executor

SPATIAL_AXES = {1: "L", 2: "H, W", 3: "D, H, W"}

# MLX does not expose strides, so elementwise ops infer the memory format: channels-last from this
# rank up, and row-major below it, where (N, L, C) tokens are as likely as (N, C, L) signals.
IMAGE_RANK = 4
# Results of this library's ops that have the other memory format, by `id`.
_FORMAT_OVERRIDES: WeakValueDictionary[int, mx.array] = WeakValueDictionary()


class Layout(NamedTuple):
    """The position of the channel axis in a user's arrays: after or before the spatial axes."""

    is_channels_last: bool

    @property
    def opposite(self) -> "Layout":
        return Layout(not self.is_channels_last)

    def to_channels_last(self, array: mx.array, batched: bool = True) -> mx.array:
        """The array as (N, ..., C)."""
        if self.is_channels_last:
            return array if batched else array[None]
        return move_channels_last(array, batched)

    def from_channels_last(self, array: mx.array, batched: bool = True) -> mx.array:
        """The inverse of `to_channels_last`."""
        if self.is_channels_last:
            return array if batched else array.squeeze(0)
        return move_channels_first(array, batched)

    def wrap_executor(self, executor: Executor, batched: bool = True) -> Executor:
        """`executor`, with its first input and its result in this layout."""
        if self.is_channels_last and batched:
            return executor
        to_last, from_last = self.to_channels_last, self.from_channels_last
        return lambda input, *others: from_last(executor(to_last(input, batched), *others), batched)

    def split_shape(
        self, shape: tuple[int, ...], rank: int
    ) -> tuple[tuple[int, ...], int, tuple[int, ...]]:
        """The lengths of any leading axes, of the channels, and of `rank` spatial axes."""
        start = len(shape) - rank - 1
        if self.is_channels_last:
            return shape[:start], shape[-1], shape[start:-1]
        return shape[:start], shape[start], shape[start + 1 :]

    def join_shape(
        self, leading: tuple[int, ...], channels: int, spatial: tuple[int, ...]
    ) -> tuple[int, ...]:
        """The inverse of `split_shape`."""
        return (
            (*leading, *spatial, channels)
            if self.is_channels_last
            else (*leading, channels, *spatial)
        )

    def format_shapes(self, text: str) -> str:
        """The text, with each `(N | C | H, W)` in it as this layout's shape. `N` may be blank."""

        def format_match(match: re.Match[str]) -> str:
            parts = match.group(1, 3, 2) if self.is_channels_last else match.groups()
            return f"({', '.join(filter(None, map(str.strip, parts)))})"

        return re.sub(r"\(([^()|]*)\|([^()|]*)\|([^()|]*)\)", format_match, text)

    def format_hint(self, name: str, fits_opposite: bool) -> str:
        """The suffix of an error message, if argument `name` is valid in the opposite layout."""
        if not fits_opposite:
            return ""
        if self.is_channels_last:
            return f"; {name} looks channels-first, so move its channels after its spatial axes"
        return f"; {name} looks channels-last, so move its last axis before its spatial axes"

    def apply_elementwise(
        self, function: Callable[[mx.array], mx.array], input: mx.array
    ) -> mx.array:
        return function(input) if self.is_channels_last else apply_elementwise(function, input)


CHANNELS_FIRST, CHANNELS_LAST = Layout(is_channels_last=False), Layout(is_channels_last=True)


def move_channels_last(array: mx.array, batched: bool = True) -> mx.array:
    """(N, C, ...) or (C, ...) as (N, ..., C)."""
    return mx.moveaxis(array if batched else array[None], 1, -1)


def move_channels_first(array: mx.array, batched: bool = True) -> mx.array:
    """The inverse of `move_channels_last`."""
    array = mx.moveaxis(array, -1, 1)
    return record_memory_order(array, True) if batched else array.squeeze(0)


def make_row_major(array: mx.array) -> mx.array:
    """`mx.contiguous`: at most one copy, where each of several consumers would make its own."""
    # `mx.export_function` cannot serialize `mx.contiguous`.
    return array.flatten().reshape(array.shape) if is_exporting() else mx.contiguous(array)


def record_memory_order(array: mx.array, is_channels_last: bool) -> mx.array:
    """Record the memory format of `array` for `guess_channels_last`, and return `array`."""
    if array.ndim > 2 and is_channels_last != (array.ndim >= IMAGE_RANK):
        _FORMAT_OVERRIDES[id(array)] = array
    return array


def guess_channels_last(array: mx.array) -> bool:
    return (array.ndim >= IMAGE_RANK) != (id(array) in _FORMAT_OVERRIDES)


def apply_elementwise(
    function: Callable[..., mx.array], *arrays: mx.array, is_channels_last: bool | None = None
) -> mx.array:
    """Apply `function` to arrays of one shape, keeping the memory format of the first one.

    MLX's binary ops write row-major results and gradients, so the channel axis is moved last.
    """
    if guess_channels_last(arrays[0]) if is_channels_last is None else is_channels_last:
        return move_channels_first(function(*map(move_channels_last, arrays)))
    return record_memory_order(function(*arrays), False)
