"""The passes of a convolution on `mx.conv_general`."""

from functools import lru_cache

import mlx.core as mx

from mlx_modops._core.limits import CACHE_SIZE
from mlx_modops._core.window import UNIT_AXIS, Window
from mlx_modops._ops.conv.geometry import Convolution, Pass, Role


def supports_pass(conv: Convolution, role: Role) -> bool:
    """Whether MLX's result is correct on every backend."""
    window, groups, *_ = conv.filter
    if role == Role.OUTPUT or uses_flipped_convolution(conv, role):
        return groups == 1 or len(window.axes) < 3
    # Grouped gradients are slow on every backend, and some are wrong on CUDA, where MLX also passes
    # only symmetric padding to cuDNN.
    return groups == 1 and all(0 <= axis.low == axis.high < axis.extent for axis in window.axes)


def uses_flipped_convolution(conv: Convolution, role: Role) -> bool:
    """Whether dgrad is computed as the fprop of `conv.flip()`."""
    window, groups, *_ = conv.filter
    is_asymmetric = any(axis.low != axis.high for axis in window.axes)
    return role == Role.INPUT and not window.is_strided and (groups > 1 or is_asymmetric)


@lru_cache(CACHE_SIZE)
def plan_pass(conv: Convolution, role: Role, has_bias: bool) -> Pass:
    window = conv.filter.window
    if len(window.axes) == 1:
        # Run as 2D: in 1D, MLX uses neither cuDNN's wgrad nor the Metal kernel that skips zeros.
        filter = conv.filter._replace(window=Window((UNIT_AXIS, *window.axes)))
        pass_2d = plan_pass(Convolution(filter, conv.batch, (1, *conv.spatial)), role, has_bias)
        return lambda first, second, *bias: pass_2d(
            mx.expand_dims(first, 1), mx.expand_dims(second, 1), *bias
        ).squeeze(1)
    unbiased = (_plan_input_gradient, _plan_output, _plan_weight_gradient)[role](conv)
    return (lambda first, second, bias: unbiased(first, second) + bias) if has_bias else unbiased


def _plan_output(conv: Convolution) -> Pass:
    _, stride, dilation, low, high, _ = zip(*conv.filter.window.axes, strict=True)
    options = (stride, (low, high), dilation, 1, conv.filter.groups)
    return lambda input, weight: mx.conv_general(input, weight, *options)


def _plan_input_gradient(conv: Convolution) -> Pass:
    if uses_flipped_convolution(conv, Role.INPUT):
        convolve = _plan_output(conv.flip())
        return lambda output, weight: convolve(output, conv.filter.flip_weight(weight))
    axes = conv.filter.window.axes
    _, stride, dilation, *_ = zip(*axes, strict=True)
    low = [axis.extent - 1 - axis.low for axis in axes]
    high = [
        length + axis.low - 1 - (out_length - 1) * axis.stride
        for axis, length, out_length in zip(axes, conv.spatial, conv.out_spatial, strict=True)
    ]
    return lambda output, weight: mx.conv_general(
        output, weight.swapaxes(0, -1), 1, (low, high), dilation, stride, flip=True
    )


def _plan_weight_gradient(conv: Convolution) -> Pass:
    """wgrad as a convolution with batch and channels swapped, and the cotangent as its kernel."""
    window = conv.filter.window
    _, stride, _, low, *_ = zip(*window.axes, strict=True)
    # For kernel size 1 any dilation is equivalent. Using the stride skips unread trailing inputs.
    strides = [axis.dilation if axis.size > 1 else axis.stride for axis in window.axes]
    axes = zip(window.get_span(conv.out_spatial), low, conv.spatial, strict=True)
    widths = [extent - low_width - length for extent, low_width, length in axes]
    high = [0 if -step < width < 0 else width for step, width in zip(strides, widths, strict=True)]
    return lambda input, output: mx.conv_general(
        input.swapaxes(0, -1), output.swapaxes(0, -1), strides, (low, high), stride
    ).swapaxes(0, -1)
