"""Sliding-window geometry: output sizes, "same" padding and ceil mode, for every op."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from mlx_modops._core.arguments import PerAxis, parse_per_axis
from mlx_modops._core.limits import CACHE_SIZE, INDEX_LIMIT

type Shape = tuple[int, ...]


class WindowAxis(NamedTuple):
    """A window along one spatial axis, with `low` padding before it and `high` padding after."""

    size: int
    stride: int
    dilation: int
    low: int
    high: int
    ceil_mode: bool = False

    @property
    def extent(self) -> int:
        """Input positions from the first tap to the last."""
        return self.dilation * (self.size - 1) + 1

    def count_windows(self, length: int) -> int:
        """Number of windows over `length` inputs; under 1 if none fits."""
        slack = length + self.low + self.high - self.extent
        if not self.ceil_mode:
            return slack // self.stride + 1
        # A last, partial window counts only if it starts before the end padding.
        return min(-(-slack // self.stride), (length + self.low - 1) // self.stride) + 1

    def get_test_length(self) -> int:
        """A short input length for self-tests: six windows if the stride is at most 4."""
        overhang = self.low + self.high + (self.stride - 1 if self.ceil_mode else 0)
        return max(1, self.extent - overhang) + 5 * min(self.stride, 4)

    def get_tap_slice(self, tap: int, outputs: int) -> slice:
        """The positions of the padded input that one tap of every window reads."""
        start = tap * self.dilation
        return slice(start, start + (outputs - 1) * self.stride + 1, self.stride)

    def get_window_slice(self, output: int) -> slice:
        """The positions of the padded input that every tap of one window reads."""
        start = output * self.stride
        return slice(start, start + self.extent, self.dilation)

    def misses_input(self, length: int) -> bool:
        """Whether dilation makes some window step over the whole input."""
        if self.dilation <= length:
            return False
        starts = range(-self.low, 0, self.stride)[: self.count_windows(length)]
        return any(start % self.dilation >= length for start in starts)


UNIT_AXIS = WindowAxis(size=1, stride=1, dilation=1, low=0, high=0)


class Window(NamedTuple):
    """A window over any number of spatial axes."""

    axes: tuple[WindowAxis, ...]

    @classmethod
    def parse(
        cls,
        op: str,
        rank: int,
        kernel_size: PerAxis,
        stride: PerAxis,
        padding: PerAxis | str,
        dilation: PerAxis,
        ceil_mode: bool = False,
    ) -> "Window":
        """Validate and normalize PyTorch's window arguments."""
        return _build_window(
            op,
            parse_per_axis(op, "kernel_size", kernel_size, rank, minimum=1),
            parse_per_axis(op, "stride", stride, rank, minimum=1),
            padding
            if isinstance(padding, str)
            else parse_per_axis(op, "padding", padding, rank, minimum=0),
            parse_per_axis(op, "dilation", dilation, rank, minimum=1),
            ceil_mode,
        )

    @classmethod
    def parse_numeric(
        cls,
        op: str,
        rank: int,
        kernel_size: PerAxis,
        stride: PerAxis,
        padding: PerAxis | str,
        dilation: PerAxis,
        ceil_mode: bool = False,
    ) -> "Window":
        """As `parse`, for ops that have no "same" or "valid"."""
        if isinstance(padding, str):
            raise TypeError(f"{op}: padding must be an int or {rank} of them, got {padding!r}")
        return cls.parse(op, rank, kernel_size, stride, padding, dilation, ceil_mode)

    @classmethod
    def from_tile_shape(cls, sizes: Sequence[int]) -> "Window":
        """Non-overlapping windows: the stride equals the size, and there is no padding."""
        return cls(tuple(WindowAxis(size, size, 1, 0, 0) for size in sizes))

    @property
    def shape(self) -> Shape:
        return tuple(axis.size for axis in self.axes)

    @property
    def tap_count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_strided(self) -> bool:
        return any(axis.stride > 1 for axis in self.axes)

    def get_output_shape(self, spatial: Sequence[int]) -> Shape:
        return tuple(axis.count_windows(n) for axis, n in zip(self.axes, spatial, strict=True))

    def get_span(self, grid: Sequence[int]) -> Shape:
        """The spatial shape, padding included, that `grid` windows span."""
        return tuple((n - 1) * a.stride + a.extent for a, n in zip(self.axes, grid, strict=True))

    def transpose(self, op: str, grid: Shape, output_padding: Shape) -> tuple["Window", Shape]:
        """For a transposed convolution of `grid`: the forward window, and the output's shape."""
        axes, spatial = [], []
        for axis, span, extra in zip(self.axes, self.get_span(grid), output_padding, strict=True):
            if extra >= max(axis.stride, axis.dilation):
                raise ValueError(
                    f"{op}: output_padding must be smaller than stride or dilation, got "
                    f"{output_padding}"
                )
            # Output padding of a stride or more would make room for another window.
            axes.append(axis._replace(high=axis.high - extra // axis.stride * axis.stride))
            spatial.append(span - axis.low - axis.high + extra)
        if min(spatial) < 1:
            raise ValueError(
                f"{op}: padding leaves an output of spatial size {tuple(spatial)} from an input of "
                f"{grid}; use less padding"
            )
        return Window(tuple(axes)), tuple(spatial)

    def check_fits(self, op: str, spatial: Shape) -> None:
        """Raise unless there is at least one window, at positions that 32 bits can hold."""
        padded = tuple(n + axis.low + axis.high for axis, n in zip(self.axes, spatial, strict=True))
        extent = tuple(axis.extent for axis in self.axes)
        if min(self.get_output_shape(spatial)) < 1:
            raise ValueError(
                f"{op}: a window spanning {extent} does not fit an input of spatial size "
                f"{spatial}, padded to {padded}; use a smaller kernel or dilation, or more padding"
            )
        if max(padded) + max(extent) > INDEX_LIMIT:
            raise ValueError(
                f"{op}: padded size {padded} plus window span {extent} must be under 2**31"
            )


@lru_cache(CACHE_SIZE)
def _build_window(
    op: str, sizes: Shape, strides: Shape, padding: Shape | str, dilations: Shape, ceil_mode: bool
) -> Window:
    if not isinstance(padding, str):
        low = high = padding
    elif padding == "valid":
        low = high = (0,) * len(sizes)
    elif padding != "same":
        raise ValueError(f"{op}: padding must be ints, 'same' or 'valid', got {padding!r}")
    elif max(strides) > 1:
        raise ValueError(f"{op}: padding='same' needs stride 1, got stride {strides}")
    else:
        totals = [d * (k - 1) for k, d in zip(sizes, dilations, strict=True)]
        low = tuple(total // 2 for total in totals)
        high = tuple(total - total // 2 for total in totals)
    axes = zip(sizes, strides, dilations, low, high, strict=True)
    return Window(tuple(WindowAxis(*values, ceil_mode) for values in axes))
