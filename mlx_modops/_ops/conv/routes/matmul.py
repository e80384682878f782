"""Explicit im2col and a single GEMM per pass, for convolutions whose im2col matrix is small."""

import mlx.core as mx

from mlx_modops._core.window import UNIT_AXIS
from mlx_modops._ops._shared.im2col.op import Fold, Unfold
from mlx_modops._ops.conv.geometry import Convolution, Filter, Pass, Role


def is_pointwise(filter: Filter) -> bool:
    """Whether the filter is 1x1, so that the input already is the im2col matrix."""
    return filter.groups == 1 and set(filter.window.axes) == {UNIT_AXIS}


def is_stem(filter: Filter) -> bool:
    """Whether the filter expands one input channel, or up to 4 in non-overlapping windows."""
    window, groups, group_in, group_out, _ = filter
    has_overlap = any(axis.extent > axis.stride for axis in window.axes)
    has_few_channels = group_in <= (1 if has_overlap else 4)
    # The last condition keeps the im2col matrix no larger than the output.
    return groups == 1 and has_few_channels and window.tap_count * group_in <= group_out


def plan_pass(conv: Convolution, role: Role, has_bias: bool) -> Pass:
    window, _, group_in, group_out, _ = conv.filter
    pixel_shape, pointwise = conv.get_shape(Role.OUTPUT)[:-1], is_pointwise(conv.filter)
    unfold, fold = Unfold(window, conv.spatial), Fold(window, conv.spatial)

    def apply_im2col(input: mx.array) -> mx.array:
        return (input if pointwise else unfold.plan_computation(input)(input)).flatten(0, -2)

    def flatten_weight(weight: mx.array) -> mx.array:
        return mx.moveaxis(weight, -1, 1).reshape(group_out, -1)

    def compute_output(input: mx.array, weight: mx.array, *bias: mx.array) -> mx.array:
        left, right = apply_im2col(input), flatten_weight(weight).T
        return (mx.addmm(bias[0], left, right) if bias else left @ right).reshape(*pixel_shape, -1)

    def compute_input_gradient(output: mx.array, weight: mx.array, *bias: mx.array) -> mx.array:
        columns = (output.flatten(0, -2) @ flatten_weight(weight)).reshape(*pixel_shape, -1)
        return sum(bias, columns if pointwise else fold.plan_computation(columns)(columns))

    def compute_weight_gradient(input: mx.array, output: mx.array) -> mx.array:
        gradient = output.flatten(0, -2).T @ apply_im2col(input)
        return mx.moveaxis(gradient.reshape(group_out, group_in, *window.shape), 1, -1)

    passes: tuple[Pass, ...] = (compute_input_gradient, compute_output, compute_weight_gradient)
    return passes[role]
