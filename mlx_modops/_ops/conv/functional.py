"""Convolution and transposed convolution."""

import math
from functools import partial

import mlx.core as mx

from mlx_modops._core.arguments import (
    PerAxis,
    check_addressable,
    check_array,
    check_shape,
    parse_int,
    parse_per_axis,
    promote_dtypes,
)
from mlx_modops._core.op_context import OpContext
from mlx_modops._core.plans import Executor, run_cached_plan
from mlx_modops._core.window import Shape, Window
from mlx_modops._ops.conv.geometry import Convolution, Filter, Role
from mlx_modops._ops.conv.op import plan_convolution

_TRANSPOSED_WEIGHT_LAYOUTS = (
    "PyTorch's (C_in, C_out / groups, *kernel_size)",
    "MLX's (C_out, *kernel_size, C_in / groups)",
)


def conv(
    context: OpContext,
    /,
    input: mx.array,
    weight: mx.array,
    bias: mx.array | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> mx.array:
    """Convolve `(N | C_in | {spatial})` or `(| C_in | {spatial})`, giving `C_out` channels.

    Args:
        input: The input array.
        weight: `(C_out | C_in / groups | *kernel_size)`.
        bias: `(C_out,)`.
        stride: The window stride. This, `padding` and `dilation` take one int, or one per axis.
        padding: Zero padding on both sides; `"valid"` for none, or `"same"` to preserve the size.
        dilation: The spacing between kernel elements.
        groups: The number of channel groups. `groups == C_in` is a depthwise convolution.
    """
    return run_cached_plan(
        _plan_conv, context, (input, weight, bias), stride, padding, dilation, groups
    )


def _plan_conv(
    context: OpContext,
    input: mx.array,
    weight: mx.array,
    bias: mx.array | None,
    stride: PerAxis,
    padding: PerAxis | str,
    dilation: PerAxis,
    groups: int,
) -> Executor:
    op, layout, rank = context
    is_batched = context.is_batched(input)
    out_channels, _, kernel_size = parse_weight_shape(context, weight)
    dtype = promote_dtypes(op, input=input, weight=weight, bias=bias)
    window = Window.parse(op, rank, kernel_size, stride, padding, dilation)
    groups = parse_int(op, "groups", groups, minimum=1)
    convolution = parse_convolution(context, window, input.shape, weight.shape, groups, dtype)
    check_bias(op, bias, out_channels)
    executor = _create_executor(convolution, Role.OUTPUT, layout.to_channels_last, bias is not None)
    return layout.wrap_executor(executor, is_batched)


def conv_transpose(
    context: OpContext,
    /,
    input: mx.array,
    weight: mx.array,
    bias: mx.array | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> mx.array:
    """Apply the transpose of `conv{rank}d`, which is its input gradient.

    An axis of length `n` becomes
    `(n - 1) * stride - 2 * padding + dilation * (kernel_size - 1) + output_padding + 1`.

    Args:
        input: `(N | C_in | {spatial})` or `(| C_in | {spatial})`.
        weight: `(C_in, C_out / groups, *kernel_size)` channels first, as in PyTorch, and
            `(C_out, *kernel_size, C_in / groups)` channels last, as in MLX.
        bias: `(C_out,)`.
        stride: The window stride in the output. This, both paddings and `dilation` take one int,
            or one per axis.
        padding: The width cropped from both sides of the output.
        output_padding: The width added at the end; less than `stride` or than `dilation`.
        groups: The number of channel groups.
        dilation: The spacing between kernel elements.
    """
    options = stride, padding, output_padding, groups, dilation
    return run_cached_plan(_plan_conv_transpose, context, (input, weight, bias), *options)


def _plan_conv_transpose(
    context: OpContext,
    input: mx.array,
    weight: mx.array,
    bias: mx.array | None,
    stride: PerAxis,
    padding: PerAxis,
    output_padding: PerAxis,
    groups: int,
    dilation: PerAxis,
) -> Executor:
    op, layout, rank = context
    is_batched = context.is_batched(input)
    *_, kernel_size = parse_weight_shape(context, weight, is_transposed=True)
    dtype = promote_dtypes(op, input=input, weight=weight, bias=bias)
    window = Window.parse_numeric(op, rank, kernel_size, stride, padding, dilation)
    output_widths = parse_per_axis(op, "output_padding", output_padding, rank, minimum=0)
    groups = parse_int(op, "groups", groups, minimum=1)
    conv = _parse_transposed_convolution(
        context, window, output_widths, input.shape, weight.shape, groups, dtype
    )
    check_bias(op, bias, groups * conv.filter.group_in)
    convert_weight = (
        partial(swap_weight_channels, groups=groups)
        if layout.is_channels_last
        else layout.to_channels_last
    )
    executor = _create_executor(conv, Role.INPUT, convert_weight, bias is not None)
    return layout.wrap_executor(executor, is_batched)


def swap_weight_channels(weight: mx.array, groups: int) -> mx.array:
    """Convert between MLX's and the internal weight layout of a transposed convolution.

    These are (C_out, *kernel_size, C_in / groups) and (C_in, *kernel_size, C_out / groups).
    """
    return mx.unflatten(weight, 0, (groups, -1)).swapaxes(1, -1).flatten(0, 1)


def _create_executor(
    conv: Convolution, role: Role, convert_weight: Executor, has_bias: bool
) -> Executor:
    """`convert_weight` maps the caller's weight to the layout of `Role.WEIGHT`."""
    convolve, dtype = plan_convolution(conv, role, has_bias), conv.filter.dtype

    def execute(input: mx.array, weight: mx.array, bias: mx.array | None) -> mx.array:
        operands = input.astype(dtype), convert_weight(weight).astype(dtype)
        return convolve(*operands) if bias is None else convolve(*operands, bias.astype(dtype))

    return execute


def parse_weight_shape(
    context: OpContext, weight: mx.array, is_transposed: bool = False
) -> tuple[int, int, Shape]:
    """Validate `weight`; return its first axis length, channel axis length and kernel size."""
    op, layout, rank = context
    if check_array(op, "weight", weight).ndim != rank + 2 or weight.size == 0:
        is_swapped = is_transposed and not layout.is_channels_last
        channels = "C_in | C_out" if is_swapped else "C_out | C_in"
        axes = layout.format_shapes(f"({channels} / groups | *kernel_size)")
        raise ValueError(
            f"{op}: weight must have {rank + 2} axes {axes}, none empty, got {weight.shape}"
        )
    return weight.shape[0], *context.split_shape(weight.shape)[1:]


def check_bias(op: str, bias: mx.array | None, channels: int) -> None:
    if bias is not None:
        check_shape(op, "bias", bias, (channels,), "C_out")


def parse_convolution(
    context: OpContext,
    window: Window,
    input_shape: Shape,
    weight_shape: Shape,
    groups: int | None,
    dtype: mx.Dtype,
) -> Convolution:
    """Validate the shapes. If `groups` is None, it is inferred from the channel counts."""
    op, layout, rank = context
    leading, channels, spatial = context.split_shape(input_shape)
    (out_channels,), group_in, _ = context.split_shape(weight_shape)

    def channels_match(channels: int, group_in: int) -> bool:
        group_count = groups or channels // group_in
        return channels == group_count * group_in and out_channels % group_count == 0

    if not channels_match(channels, group_in):
        hint = layout.format_hint(
            "input", channels_match(layout.opposite.split_shape(input_shape, rank)[1], group_in)
        )
        hint = hint or layout.format_hint(
            "weight", channels_match(channels, layout.opposite.split_shape(weight_shape, rank)[1])
        )
        raise ValueError(
            f"{op}: input {input_shape} has {channels} channels, but weight {weight_shape} needs "
            f"{group_in} for each group, and groups{f'={groups}' if groups else ''} to divide its "
            f"{out_channels} output channels{hint}"
        )
    window.check_fits(op, spatial)
    group_count = channels // group_in
    filter = Filter(window, group_count, group_in, out_channels // group_count, dtype)
    conv = Convolution(filter, math.prod(leading), spatial)
    check_addressable(
        op, input=input_shape, weight=weight_shape, output=conv.get_shape(Role.OUTPUT)
    )
    return conv


def _parse_transposed_convolution(
    context: OpContext,
    window: Window,
    output_padding: Shape,
    input_shape: Shape,
    weight_shape: Shape,
    groups: int,
    dtype: mx.Dtype,
) -> Convolution:
    """Validate the shapes; return the convolution whose output shape is `input_shape`."""
    op, layout, rank = context
    leading, channels, input_spatial = context.split_shape(input_shape)
    # (C_in, C_out) of the weight, in PyTorch's layout and in MLX's.
    first, second, last = weight_shape[0], weight_shape[1], weight_shape[-1]
    channel_counts = [(first, second * groups), (last * groups, first)]
    in_channels, out_channels = channel_counts[layout.is_channels_last]
    if channels != in_channels:
        hint = layout.format_hint(
            "input", layout.opposite.split_shape(input_shape, rank)[1] == in_channels
        )
        if not hint and channels == channel_counts[not layout.is_channels_last][0]:
            hint = "; weight looks like " + _TRANSPOSED_WEIGHT_LAYOUTS[not layout.is_channels_last]
        raise ValueError(
            f"{op}: input {input_shape} has {channels} channels, but weight {weight_shape} needs "
            f"{in_channels}{hint}"
        )
    for name, count in (("input", channels), ("output", out_channels)):
        if count % groups:
            raise ValueError(f"{op}: groups must divide {name}'s {count} channels, got {groups}")
    window, spatial = window.transpose(op, input_spatial, output_padding)
    window.check_fits(op, spatial)
    filter = Filter(window, groups, out_channels // groups, channels // groups, dtype)
    conv = Convolution(filter, math.prod(leading), spatial)
    check_addressable(op, input=input_shape, weight=weight_shape, output=conv.get_shape(Role.INPUT))
    return conv
