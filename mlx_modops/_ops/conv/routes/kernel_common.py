"""Launch parameters and the split-K reduction common to all convolution kernels."""

import math
from dataclasses import dataclass

import mlx.core as mx

from mlx_modops._core.window import Shape, WindowAxis
from mlx_modops._gpu.column_reductions import sum_columns
from mlx_modops._gpu.launcher import Constants, Launch, get_window_constants, label_axes
from mlx_modops._ops.conv.geometry import Convolution, Filter, Role


@dataclass(frozen=True)
class WeightGradientPass:
    """A split-K wgrad launch that writes `split_count` float32 partial sums, and their reduction.

    Each partial sum has `shape`, in which `out_axis` is the output channel axis.
    """

    launch: Launch
    split_count: int
    shape: Shape
    out_axis: int

    def __call__(self, input: mx.array, cotangent: mx.array) -> mx.array:
        total = sum_columns(self.launch(input, cotangent)[0], input.dtype).reshape(self.shape)
        return mx.moveaxis(total, self.out_axis, 0)


def get_gather_roles(role: Role) -> tuple[Role, Role]:
    """The source and the target of the pass's gather, as defined in conv_gather.h."""
    return (Role.OUTPUT, Role.INPUT) if role == Role.INPUT else (Role.INPUT, Role.OUTPUT)


def get_tap_period(axis: WindowAxis, role: Role) -> int:
    """The interval between taps that contribute to one target position."""
    return axis.stride // math.gcd(axis.stride, axis.dilation) if role == Role.INPUT else 1


def get_gather_constants(filter: Filter, role: Role) -> Constants:
    """The compile-time constants of conv_gather.h."""
    return {
        **get_window_constants(filter.window),
        **label_axes(
            "PERIOD_Z PERIOD_Y PERIOD_X",
            [get_tap_period(axis, role) for axis in filter.window.axes],
        ),
        "T": filter.dtype,
        "GROUPS": filter.groups,
        "GROUP_IN": filter.group_in,
        "GROUP_OUT": filter.group_out,
        "TRANSPOSED": role == Role.INPUT,
    }


def get_gather_sizes(conv: Convolution, role: Role) -> dict[str, int]:
    source, target = (conv.get_shape(operand)[1:-1] for operand in get_gather_roles(role))
    return {
        **label_axes("source_depth source_height source_width", source),
        **label_axes("depth height width", target),
    }
