"""Deformable convolution."""

import mlx.core as mx

from mlx_modops._core.arguments import (
    PerAxis,
    check_addressable,
    check_array,
    check_shape,
    promote_dtypes,
)
from mlx_modops._core.layout import Layout
from mlx_modops._core.op_context import OpContext
from mlx_modops._core.plans import Executor, run_cached_plan
from mlx_modops._core.window import Shape, Window
from mlx_modops._ops.conv.functional import check_bias, parse_convolution, parse_weight_shape
from mlx_modops._ops.deform_conv.op import plan_deform_conv


def deform_conv2d(
    context: OpContext,
    /,
    input: mx.array,
    offset: mx.array,
    weight: mx.array,
    bias: mx.array | None = None,
    stride: PerAxis = (1, 1),
    padding: PerAxis | str = (0, 0),
    dilation: PerAxis = (1, 1),
    mask: mx.array | None = None,
) -> mx.array:
    """Convolve images, with each tap displaced by an offset (v1) and scaled by a mask (v2).

    Taps are sampled bilinearly, with zero padding. The numbers of weight groups and of offset
    groups are inferred from the shapes. `input`, `offset` and `mask` may all omit `N`.

    Args:
        input: `(N | C_in | H, W)`.
        offset: `(N | 2 * offset_groups * kH * kW | H_out, W_out)`, in pixels. Its channel order is
            (offset group, tap, y or x). It may be float32 with half-precision input.
        weight: `(C_out | C_in / groups | kH, kW)`.
        bias: `(C_out,)`.
        stride: As in `conv2d`.
        padding: As in `conv2d`.
        dilation: As in `conv2d`.
        mask: `(N | offset_groups * kH * kW | H_out, W_out)`. It may be float32, as `offset` may.

    Returns:
        `(N | C_out | H_out, W_out)`.
    """
    return run_cached_plan(
        _plan_deform_conv2d, context, (input, offset, mask, weight, bias), stride, padding, dilation
    )


def _plan_deform_conv2d(
    context: OpContext,
    input: mx.array,
    offset: mx.array,
    mask: mx.array | None,
    weight: mx.array,
    bias: mx.array | None,
    stride: PerAxis,
    padding: PerAxis | str,
    dilation: PerAxis,
) -> Executor:
    op, layout, _ = context = context._replace(rank=2)
    is_batched = context.is_batched(input)
    check_array(op, "offset", offset)
    out_channels, _, kernel_size = parse_weight_shape(context, weight)
    dtype = promote_dtypes(
        op, ("offset", "mask"), input=input, offset=offset, weight=weight, bias=bias, mask=mask
    )
    window = Window.parse(op, 2, kernel_size, stride, padding, dilation)
    conv = parse_convolution(context, window, input.shape, weight.shape, None, dtype)
    check_bias(op, bias, out_channels)
    _check_offset_and_mask(context, input, offset, mask, window.tap_count, conv.out_spatial)

    def convert_operands(
        input: mx.array,
        offset: mx.array,
        mask: mx.array | None,
        weight: mx.array,
        bias: mx.array | None,
    ) -> tuple[mx.array, mx.array, mx.array | None, mx.array, mx.array | None]:
        return (
            input.astype(dtype),
            layout.to_channels_last(offset, is_batched),
            None if mask is None else layout.to_channels_last(mask, is_batched),
            layout.to_channels_last(weight.astype(dtype)),
            None if bias is None else bias.astype(dtype),
        )

    arrays = convert_operands(
        layout.to_channels_last(input, is_batched), offset, mask, weight, bias
    )
    convolve = plan_deform_conv(*arrays, window)
    return layout.wrap_executor(lambda *arrays: convolve(*convert_operands(*arrays)), is_batched)


def _check_offset_and_mask(
    context: OpContext,
    input: mx.array,
    offset: mx.array,
    mask: mx.array | None,
    tap_count: int,
    out_size: Shape,
) -> None:
    op, layout, _ = context
    batch, channels, _ = context.split_shape(input.shape)

    def matches_layout(layout: Layout) -> bool:
        return offset.ndim == input.ndim and layout.split_shape(offset.shape, 2)[::2] == (
            batch,
            out_size,
        )

    if not matches_layout(layout):
        batch_text, (height, width) = "".join(map(str, batch)), out_size
        expected = f"({batch_text} | {2 * tap_count} * offset_groups | {height}, {width})"
        raise ValueError(
            f"{op}: offset must have shape {layout.format_shapes(expected)}, the output's batch "
            f"and size, got {offset.shape}"
            + layout.format_hint("offset", matches_layout(layout.opposite))
        )
    offset_channels = context.split_shape(offset.shape)[1]
    offset_groups, remainder = divmod(offset_channels, 2 * tap_count)
    if remainder or not offset_groups:
        raise ValueError(
            f"{op}: offset must have a multiple of {2 * tap_count} channels (y and x for each of "
            f"{tap_count} taps), got {offset_channels}"
        )
    if channels % offset_groups:
        raise ValueError(
            f"{op}: offset {offset.shape} has {offset_groups} offset groups, which must divide "
            f"input's {channels} channels"
        )
    if mask is not None:
        shape = layout.join_shape(batch, offset_groups * tap_count, out_size)
        check_shape(op, "mask", mask, shape, "offset's, with half the channels", layout)
    check_addressable(op, offset=offset.shape)
