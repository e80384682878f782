"""The geometry of a convolution, and its three passes.

A convolution is bilinear, and each pass computes one of its three arrays from the other two: the
output (fprop) or, with a cotangent substituted for the output, the input gradient (dgrad) or the
weight gradient (wgrad). A transposed convolution is the dgrad pass.
"""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import mlx.core as mx

from mlx_modops._core.layout import make_row_major
from mlx_modops._core.window import Shape, Window

# Arguments: the two operands in `Role` order, then an optional bias.
type Pass = Callable[..., mx.array]


class Role(IntEnum):
    """An array of a convolution, channels last. It also identifies the pass that computes it."""

    INPUT = 0  # (N, *spatial, groups * group_in)
    OUTPUT = 1  # (N, *out_spatial, groups * group_out)
    WEIGHT = 2  # (groups * group_out, *window, group_in)

    @property
    def operand_roles(self) -> tuple["Role", ...]:
        return tuple(role for role in Role if role != self)


class Filter(NamedTuple):
    """The per-layer parameters. Kernels specialize on these, not on batch or spatial size.

    `group_in` and `group_out` are the input and output channel counts per group.
    """

    window: Window
    groups: int
    group_in: int
    group_out: int
    dtype: mx.Dtype

    def get_group_channels(self, role: Role) -> int:
        """The channel count per group of the input or the output."""
        return self.group_in if role == Role.INPUT else self.group_out

    def flip_weight(self, weight: mx.array) -> mx.array:
        """The weight for `Convolution.flip`: taps reversed, input and output channels swapped."""
        grouped = weight.reshape(self.groups, self.group_out, self.window.tap_count, self.group_in)
        flipped = make_row_major(grouped[:, :, ::-1].swapaxes(1, 3))
        return flipped.reshape(self.groups * self.group_in, *self.window.shape, self.group_out)


class Convolution(NamedTuple):
    """A filter applied to inputs of a given batch size and spatial shape."""

    filter: Filter
    batch: int
    spatial: Shape

    @property
    def out_spatial(self) -> Shape:
        return self.filter.window.get_output_shape(self.spatial)

    @property
    def window_count(self) -> int:
        return self.batch * math.prod(self.out_spatial)

    def get_shape(self, role: Role) -> Shape:
        window, groups, group_in, group_out, _ = self.filter
        if role == Role.WEIGHT:
            return (groups * group_out, *window.shape, group_in)
        spatial = self.spatial if role == Role.INPUT else self.out_spatial
        return (self.batch, *spatial, groups * self.filter.get_group_channels(role))

    def flip(self) -> "Convolution":
        """For stride 1: the convolution whose output is this one's input gradient."""
        window, groups, group_in, group_out, dtype = self.filter
        axes = tuple(
            axis._replace(low=axis.extent - 1 - axis.low, high=axis.extent - 1 - axis.high)
            for axis in window.axes
        )
        filter = Filter(Window(axes), groups, group_out, group_in, dtype)
        return Convolution(filter, self.batch, self.out_spatial)
