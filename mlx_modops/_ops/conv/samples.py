"""The records of convolution and transposed convolution."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_modops._core.window import Shape
from mlx_modops._ops._shared import records
from mlx_modops._ops._shared.records import Arguments, GoldenCase, InvalidCall, OpRecord, normal


def make_conv(
    shape: Shape, out_channels: int, kernel: Shape = (3, 3), groups: int = 1, **options: Any
) -> Arguments:
    """`options` are the op's own, and the flags `bias` and `transposed`."""
    channels = (shape[-len(kernel) - 1], out_channels)[:: 1 if options.pop("transposed", 0) else -1]
    weight = normal(channels[0], channels[1] // groups, *kernel)
    bias = dict(bias=normal(out_channels)) if options.pop("bias", True) else {}
    return dict(input=normal(*shape), weight=weight, groups=groups, **options, **bias)


make_transposed = partial(make_conv, transposed=True)
_make_record = partial(OpRecord, uses_gemm="always")


def _draw_kernel_samples(rank: int) -> Iterator[Arguments]:
    """For the direct kernels, and for MLX's own."""
    input, bias = records.draw_images(rank), records.draw_normal(24)
    depthwise, dense = (records.draw_weight(*pair, *[3] * rank) for pair in [(24, 1), (16, 24)])
    yield dict(input=input, weight=depthwise, bias=bias, stride=2, padding=1, groups=24)
    yield dict(input=input, weight=dense, padding=1)


def _draw_transposed_kernel_samples(rank: int) -> Iterator[Arguments]:
    """For the implicit GEMM kernels."""
    input, weight = records.draw_images(rank), records.draw_weight(24, 12, *[3] * rank)
    yield dict(input=input, weight=weight, bias=normal(24), stride=2, padding=1, groups=2)


def _draw_workloads(sizes: records.BenchSizes) -> Iterator[records.Workload]:
    dense = dict(input=sizes.draw_images(), weight=records.draw_weight(64, 3, 3, 64), padding=1)
    yield records.Workload(dense, "3x3", partial(mx.conv2d, padding=1))
    depthwise = dict(input=sizes.draw_images(2), weight=records.draw_weight(64, 7, 7, 1))
    stock = partial(mx.conv2d, padding=3, groups=64)
    yield records.Workload(depthwise | stock.keywords, "depthwise 7x7", stock)


INVALID_CONV2D_CALLS = [
    InvalidCall(r"input must have shape \(N, C, H, W\)", input=normal(7, 7)),
    InvalidCall("weight must be an mx.array, got NoneType", TypeError, weight=None),
    InvalidCall("weight must have 4 axes", weight=normal(6, 4, 3)),
    InvalidCall("weight must be float", TypeError, weight=np.ones((6, 4, 3, 3), "i4")),
    InvalidCall("has 7 channels.*needs 4", input=normal(2, 7, 6, 5)),
    InvalidCall("groups.* to divide its 5 output", weight=normal(5, 4, 3, 3)),
    InvalidCall("input looks channels-last", input=normal(2, 6, 5, 8)),
    InvalidCall("weight looks channels-last", weight=normal(6, 3, 3, 4)),
    InvalidCall(r"bias must have shape \(6,\).*got \(5,\)", bias=normal(5)),
    InvalidCall("does not fit", input=normal(2, 8, 2, 5), padding=0),
    InvalidCall("dilation must be at least 1", dilation=(1, 0)),
    InvalidCall("'same' or 'valid', got 'full'", padding="full"),
    InvalidCall("'same' needs stride 1", padding="same", stride=2),
]


CONV1D = _make_record(
    "conv1d",
    {
        "dense": make_conv((2, 4, 9), 6, (3,), stride=2, padding=1),
        "dilated": make_conv((2, 16, 20), 16, (3,), dilation=5, padding="same"),
        "long depthwise": make_conv((2, 12, 40), 12, (31,), groups=12, padding=15),
        "24 channels a group": make_conv((2, 48, 11), 48, (5,), groups=2, stride=2, bias=False),
        "one channel": make_conv((3, 1, 50), 1, (12,), stride=4),
        "unbatched": make_conv((2, 5), 3, (1,)),
    },
    [
        InvalidCall(r"input must have shape \(N, C, L\)", input=normal(9)),
        InvalidCall("does not fit", input=normal(1, 4, 2), padding=0),
        InvalidCall("stride must be one int or 1 of them", stride=(1, 2)),
    ],
    golden_cases=[
        GoldenCase(input=[[1, 2, 3, 4]], weight=[[[1, 10]]], bias=[5]).expect(
            [26, 37, 48], input=[1, 11, 11, 10], weight=[6, 9], bias=[3]
        ),
        # With 16 channels it is a GEMM, which takes other routes.
        GoldenCase(input=[[1, 2, 3]] * 16, weight=[[[1, 10]] * 16] * 16).expect(
            [336, 512] * 16, input=[16, 176, 160] * 16, weight=[3, 5] * 256
        ),
    ],
)

CONV2D = _make_record(
    "conv2d",
    {
        "grouped": make_conv((2, 8, 6, 5), 6, groups=2, padding=1),
        "strided": make_conv(
            (2, 3, 9, 8), 4, (3, 2), stride=(2, 3), padding=(2, 0), dilation=(2, 1)
        ),
        "depthwise": make_conv((2, 16, 16, 16), 16, groups=16, stride=2, bias=False),
        "depthwise 7x7": make_conv((2, 68, 9, 11), 68, (7, 7), groups=68, padding=3),
        "multiplier": make_conv((2, 5, 7, 9), 15, groups=5, padding=2, dilation=2),
        "8 channels a group": make_conv((1, 24, 6, 7), 24, groups=3, stride=2, padding=1),
        "16 channels a group": make_conv((2, 32, 6, 7), 32, groups=2, padding=1),
        "pointwise": make_conv((2, 16, 5, 6), 24, (1, 1)),
        "stem": make_conv((2, 3, 9, 10), 32, stride=3, padding=1),
        "shortcut": make_conv((2, 16, 6, 8), 32, (1, 1), stride=2, bias=False),
        "grouped and dilated": make_conv((2, 4, 23, 25), 4, (4, 4), groups=4, stride=2, dilation=2),
        "grouped and overpadded": make_conv((2, 4, 6, 7), 4, (2, 2), groups=2, padding=2),
        "same": make_conv((1, 2, 5, 6), 3, (2, 4), padding="same"),
        "valid": make_conv((1, 2, 5, 6), 3, padding="valid"),
        "unbatched": make_conv((2, 5, 6), 3),
        "empty batch": make_conv((0, 2, 5, 6), 3),
        "under 8 elements": make_conv((1, 2, 1, 3), 2, (1, 2), groups=2),
    },
    [*INVALID_CONV2D_CALLS, InvalidCall("groups must be at least 1", groups=0)],
    kernel_samples=_draw_kernel_samples,
    workloads=_draw_workloads,
    transform_samples=["depthwise"],
)

CONV3D = _make_record(
    "conv3d",
    {
        "grouped": make_conv((1, 4, 5, 5, 5), 4, (3, 3, 3), groups=2),
        "dense": make_conv(
            (2, 5, 5, 6, 7), 7, (2, 3, 2), stride=(2, 1, 3), padding=1, dilation=(1, 2, 1)
        ),
        "depthwise": make_conv((1, 8, 5, 6, 7), 8, (3, 3, 3), groups=8, stride=2, padding=1),
        "wide groups": make_conv((1, 24, 4, 4, 5), 20, (2, 2, 2), groups=2, padding="same"),
    },
    [InvalidCall("weight must have 5 axes", weight=normal(4, 2, 3, 3))],
    kernel_samples=_draw_kernel_samples,
)

CONV_TRANSPOSE1D = _make_record(
    "conv_transpose1d",
    {
        "dense": make_transposed((2, 6, 7), 4, (8,), stride=4, padding=2),
        "depthwise": make_transposed((2, 6, 19), 6, (12,), groups=6, stride=2, bias=False),
        "synthesis": make_transposed((2, 18, 7), 1, (16,), stride=4, padding=3),
        "padding past a stride": make_transposed(
            (2, 3, 6), 2, (2,), stride=2, dilation=5, output_padding=4
        ),
        "unbatched": make_transposed((16, 5), 16, (2,), stride=3, output_padding=1),
    },
    [InvalidCall(r"input must have shape \(N, C, L\)", input=normal(9))],
    golden_cases=[
        GoldenCase(input=[[1, 2]], weight=[[[1, 2, 4]]], stride=2).expect(
            [1, 2, 6, 4, 8], input=[7, 7], weight=[3, 3, 3]
        )
    ],
)

CONV_TRANSPOSE2D = _make_record(
    "conv_transpose2d",
    {
        "grouped": make_transposed(
            (2, 20, 4, 3), 6, groups=2, stride=2, padding=1, output_padding=(1, 0)
        ),
        "dense": make_transposed((2, 16, 4, 5), 16, (4, 4), stride=2, padding=1),
        "dilated depthwise": make_transposed(
            (2, 4, 9, 10), 4, (4, 4), groups=4, stride=2, dilation=2
        ),
        "overpadded groups": make_transposed((2, 4, 9, 10), 4, (2, 2), groups=2, padding=2),
        "overpadded": make_transposed(
            (2, 3, 6, 7), 2, (2, 3), stride=(3, 2), padding=4, bias=False
        ),
        "multiplier": make_transposed((1, 4, 5, 6), 8, groups=4, stride=(2, 3)),
        "empty batch": make_transposed((0, 2, 5, 6), 3),
    },
    [
        InvalidCall(r"4 axes \(C_in, C_out / groups", weight=normal(20, 3, 3)),
        InvalidCall("has 7 channels.*needs 20", input=normal(2, 7, 4, 3)),
        InvalidCall("input looks channels-last", input=normal(2, 4, 3, 20)),
        InvalidCall("weight looks like MLX's", weight=normal(6, 3, 3, 10)),
        InvalidCall("groups must divide input's 20 channels, got 3", groups=3),
        InvalidCall(r"bias must have shape \(6,\)", bias=normal(20)),
        InvalidCall("smaller than stride or dilation", output_padding=2),
        InvalidCall(r"output of spatial size \(2, -1\)", padding=4),
        InvalidCall("padding must be an int or 2 of them", TypeError, padding="same"),
        InvalidCall(r"output must have under 2\*\*31", stride=20000),
    ],
    kernel_samples=_draw_transposed_kernel_samples,
)

CONV_TRANSPOSE3D = _make_record(
    "conv_transpose3d",
    {
        "dense": make_transposed((2, 6, 2, 3, 4), 4, (2, 2, 2), stride=2),
        "grouped": make_transposed((1, 4, 3, 3, 4), 6, (3, 2, 3), 2, stride=2, padding=1)
        | dict(output_padding=1, dilation=(1, 2, 1)),
    },
    [InvalidCall("output_padding must be at least 0", output_padding=-1)],
    kernel_samples=_draw_transposed_kernel_samples,
)

TRANSPOSED = [CONV_TRANSPOSE1D, CONV_TRANSPOSE2D, CONV_TRANSPOSE3D]
RECORDS = {"convolution": [CONV1D, CONV2D, CONV3D, *TRANSPOSED]}

OPTIONS = dict(in_channels=4, out_channels=6, stride=2, padding=1, dilation=2, groups=2)
LAYERS = {
    f"Conv{rank}d": (dict(OPTIONS, kernel_size=size), [records.LAYER_INPUTS[rank]])
    for rank, size in {1: 3, 2: (3, 2), 3: (2, 3, 1)}.items()
} | {
    f"ConvTranspose{rank}d": (dict(OPTIONS, kernel_size=3, output_padding=1), [input])
    for rank, input in records.LAYER_INPUTS.items()
}
