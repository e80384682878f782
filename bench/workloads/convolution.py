"""Builds workloads of convolutions and rearranging ops."""

import math
from functools import partial
from typing import Any

import mlx.core as mx

from bench.workloads import base
from bench.workloads.base import MlxOp, Shape, Workload, bind_layer, bind_op, format_label
from mlx_modops import nn
from mlx_modops._core.window import Window
from mlx_modops._ops._shared.records import make_functional
from mlx_modops._ops.conv.geometry import Convolution, Filter

_PADS = dict(constant="Zero", reflect="Reflection", replicate="Replication", circular="Circular")


def build_deform_conv(
    model: str,
    shape: Shape,
    dtype: str = "float32",
    out_channels: int | None = None,
    stride: int = 1,
    groups: int = 1,
    offset_groups: int = 1,
    modulated: bool = True,
) -> Workload:
    """A 3x3 deformable convolution with padding 1 and a bias."""
    batch, channels, height, width = shape
    grid = ((height - 1) // stride + 1, (width - 1) // stride + 1)
    outputs = out_channels or channels
    inputs: list[tuple[Shape, float]] = [
        (shape, 1.0),
        ((batch, 18 * offset_groups, *grid), base.OFFSET_STD),
        ((outputs, channels // groups, 3, 3), (9 * channels / groups) ** -0.5),
        ((outputs,), 1.0),
    ]
    if modulated:
        inputs.append(((batch, 9 * offset_groups, *grid), 1.0))

    def call(library: Any, *arrays: Any) -> Any:
        return library.deform_conv2d(*arrays[:4], stride, 1, 1, *arrays[4:])

    def build_layer() -> MlxOp:
        module = nn.DeformConv2d(channels, outputs, 3, stride, 1, groups=groups)
        apply = make_functional(module, "weight", "bias")
        return lambda input, offset, weight, bias, *mask: apply(input, weight, bias, offset, *mask)

    counts = {"stride {}": stride, "{} groups": groups, "{} offset groups": offset_groups}
    details = [text.format(count) for text, count in counts.items() if count > 1]
    details = [f"{outputs} out" * bool(out_channels), *details, "" if modulated else "v1"]
    name = format_label(model, shape, *details)
    return Workload("deform_conv2d", name, dtype, inputs, call, layer=build_layer, weight_index=2)


def build_conv(
    model: str,
    shape: Shape,
    out_channels: int,
    kernel: int,
    dtype: str = "float32",
    stride: int = 1,
    padding: int | None = None,
    dilation: int = 1,
    groups: int = 1,
    bias: bool = False,
    transposed: bool = False,
) -> Workload:
    """By default, the padding makes the sizes differ by the stride alone."""
    rank, channels = len(shape) - 2, shape[1]
    if padding is None:
        padding = (dilation * (kernel - 1) + 2 - stride) // 2
    first, second = (channels, out_channels) if transposed else (out_channels, channels)
    weight = (first, second // groups, *[kernel] * rank)
    inputs = [(shape, 1.0), (weight, math.prod(weight[1:]) ** -0.5), ((out_channels,), 1.0)]
    op = f"conv_transpose{rank}d" if transposed else f"conv{rank}d"
    class_name = f"Conv{'Transpose' * transposed}{rank}d"
    options = dict(stride=stride, padding=padding, dilation=dilation, groups=groups)

    def call_stock(input: mx.array, weight: mx.array, *bias: mx.array) -> mx.array:
        output: mx.array = getattr(mx, op)(input, weight, **options)
        return output + bias[0] if bias else output

    def reorder_weight(weight: mx.array) -> mx.array:
        return mx.unflatten(weight, 0, (groups, -1)).swapaxes(1, 2).flatten(0, 1)

    window, spatial = Window.parse(op, rank, kernel, stride, padding, dilation), shape[2:]
    if transposed:
        window, spatial = window.transpose(op, spatial, (0,) * rank)
    filter = Filter(window, groups, second // groups, first // groups, getattr(mx, dtype))
    sizes = dict(in_channels=channels, out_channels=out_channels, kernel_size=kernel, bias=bias)
    is_depthwise = groups == channels
    family = "grouped and transposed" if groups > 1 or transposed else "dense"
    details = (
        f"{out_channels} out" if out_channels != channels else "",
        f"{'transposed' if transposed else 'window'} {kernel}/{stride}",
        f"dilation {dilation}" if dilation > 1 else "",
        f"{groups} groups" if groups > 1 and not is_depthwise else "",
        "bias" if bias else "",
    )
    return Workload(
        f"convolution, {'depthwise' if is_depthwise else family}",
        format_label(model, shape, *details),
        dtype,
        inputs[: 2 + bias],
        bind_op(op, **options),
        call_stock if groups == 1 or rank < 3 else None,
        bind_layer(class_name, *("weight", "bias")[: 1 + bias], **sizes, **options),
        weight_index=1,
        stock_weight=reorder_weight if transposed else None,
        geometry=(Convolution(filter, shape[0], spatial), transposed),
    )


def build_rearrange(
    model: str, op: str, shape: Shape, dtype: str = "float32", **options: Any
) -> Workload:
    """`unfold`, `fold`, `pad` or a pixel shuffle."""
    stock: MlxOp | None = None
    layer = bind_layer(op.title().replace("_", ""), **options)
    if op == "pad":
        widths, mode = options["pad"], options.get("mode", "constant")
        layer = bind_layer(f"{_PADS[mode]}Pad{len(widths) // 2}d", padding=widths)
        pairs = [(0, 0), *zip(widths[-2::-2], widths[::-2], strict=True), (0, 0)]
        if mode != "circular":
            stock = partial(mx.pad, pad_width=pairs, mode=mode.replace("replicate", "edge"))
    name = format_label(model, shape, op, *(f"{key}={value}" for key, value in options.items()))
    call = bind_op(op, **options)
    return Workload("unfold, fold and pad", name, dtype, [(shape, 1.0)], call, stock, layer)
