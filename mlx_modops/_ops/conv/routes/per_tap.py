"""Convolution as a sum of pointwise convolutions, one per tap, over its unpadded region only.

A reference implementation in float32 MLX ops, for windows that lie mostly in the padding.
"""

import mlx.core as mx

from mlx_modops._core.sliding_windows import iterate_tap_regions
from mlx_modops._ops._shared.bias import add_bias
from mlx_modops._ops.conv.geometry import Convolution, Pass, Role


def plan_pass(conv: Convolution, role: Role, has_bias: bool) -> Pass:
    window, groups, group_in, group_out, dtype = conv.filter

    def convolve_pointwise(first: mx.array, second: mx.array) -> mx.array:
        """The pass for one tap, on (pixels, C) arrays and a (C_out, group_in) weight."""
        if group_in == group_out == 1:
            return (first * second).sum(axis=0) if role == Role.WEIGHT else first * second.flatten()
        rows = mx.unflatten(first, 1, (groups, -1)).swapaxes(0, 1)
        if role == Role.WEIGHT:
            return mx.unflatten(second, 1, (groups, -1)).transpose(1, 2, 0) @ rows
        matrices = mx.unflatten(second, 0, (groups, -1))
        return (rows @ (matrices if role == Role.INPUT else matrices.swapaxes(1, 2))).swapaxes(0, 1)

    def execute(first: mx.array, second: mx.array, bias: mx.array | None = None) -> mx.array:
        operands = [first.astype(mx.float32), second.astype(mx.float32)]
        total = mx.zeros(conv.get_shape(role))
        for tap, inputs, outputs in iterate_tap_regions(window, conv.spatial):
            regions = [(slice(None), *region) for region in (inputs, outputs, tap)]
            slices = [
                array[regions[operand]].flatten(0, -2)
                for array, operand in zip(operands, role.operand_roles, strict=True)
            ]
            previous = total[regions[role]]
            total[regions[role]] = previous + convolve_pointwise(*slices).reshape(previous.shape)
        return add_bias(total, bias, dtype)

    return execute
