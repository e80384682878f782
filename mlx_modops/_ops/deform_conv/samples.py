"""The record of deformable convolution."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from mlx_modops._core.window import Shape
from mlx_modops._ops._shared import records
from mlx_modops._ops._shared.records import Arguments, GoldenCase, InvalidCall, OpRecord, normal
from mlx_modops._ops.conv import samples as conv


def make_deform(
    shape: Shape, out_channels: int, kernel: Shape = (3, 3), **options: Any
) -> Arguments:
    """`options` are those of `make_conv`, `offset_groups`, `offset_scale` and the flag `mask`."""
    points = options.pop("offset_groups", 1) * math.prod(kernel)
    scale, has_mask = options.pop("offset_scale", 1.5), options.pop("mask", True)
    arguments, grid = conv.make_conv(shape, out_channels, kernel, **options), np.array(shape[-2:])
    if (padding := options.get("padding", 0)) != "same":
        extent = options.get("dilation", 1) * (np.array(kernel) - 1) + 1
        grid = (grid + 2 * np.array(padding) - extent) // options.get("stride", 1) + 1
    del arguments["groups"]
    arguments["offset"] = normal(*shape[:-3], 2 * points, *grid.tolist(), scale=scale)
    mask = dict(mask=normal(*shape[:-3], points, *grid.tolist())) if has_mask else {}
    return arguments | mask


def _draw_kernel_samples(rank: int) -> Iterator[Arguments]:
    input = records.draw_images(2)
    batch, channels, *size = input.shape
    offset = records.draw_coordinates(-3, 3, batch, 18, *size)
    mask = records.draw_normal(batch, 9, *size)
    weight, bias = records.draw_weight(channels, channels, 3, 3), records.draw_normal(channels)
    yield dict(input=input, offset=offset, weight=weight, bias=bias, mask=mask, padding=1)


def _draw_workloads(sizes: records.BenchSizes) -> Iterator[records.Workload]:
    input, weight = sizes.draw_images(2)[: sizes.batch // 4], records.draw_weight(64, 3, 3, 64)
    offset = records.draw_coordinates(-3, 3, *input.shape[:-1], 18)
    yield records.Workload(dict(input=input, offset=offset, weight=weight, padding=1), "3x3")


GROUPED: Arguments = dict(groups=2, offset_groups=2, padding=1)
DEFORM_CONV2D = OpRecord(
    "deform_conv2d",
    samples={
        "grouped": make_deform((2, 8, 6, 5), 6, **GROUPED),
        "v1": make_deform((2, 4, 7, 6), 5, mask=False, bias=False),
        "strided": make_deform(
            (2, 3, 9, 8), 4, (3, 2), stride=(2, 3), padding=(2, 0), dilation=(2, 1)
        ),
        "crossing groups": make_deform((1, 12, 5, 5), 6, (2, 2), groups=3, offset_groups=2),
        "depthwise": make_deform((2, 5, 6, 6), 10, groups=5, padding=1),
        "odd channels": make_deform((1, 37, 5, 4), 19, (1, 3), padding=(0, 1)),
        "eight offset groups": make_deform((1, 64, 5, 6), 40, (2, 1), offset_groups=8),
        "wide": make_deform((1, 64, 4, 5), 136, (1, 2)),
        "long sums": make_deform((1, 128, 3, 4), 8, padding=1),
        "many pixels": make_deform((3, 4, 15, 14), 3, (1, 1), mask=False),
        "zero offsets": make_deform((2, 8, 6, 5), 6, **GROUPED, offset_scale=0),
        "far offsets": make_deform((2, 8, 6, 5), 6, **GROUPED, offset_scale=8),
        "under 8 elements": make_deform((1, 1, 1, 3), 1, (1, 1), offset_scale=0.4),
        "empty batch": make_deform((0, 2, 5, 6), 3),
    },
    invalid_calls=[
        *conv.INVALID_CONV2D_CALLS,
        InvalidCall("offset must be an mx.array", TypeError, offset=None),
        InvalidCall(
            r"offset must have shape \(2, 18 \* offset_groups, 6, 5\).*got \(2, 36, 4, 3\)",
            offset=normal(2, 36, 4, 3),
        ),
        InvalidCall("offset must have shape", offset=normal(1, 36, 6, 5)),
        InvalidCall("offset looks channels-last", offset=normal(2, 6, 5, 36)),
        InvalidCall("multiple of 18.*got 27", offset=normal(2, 27, 6, 5)),
        InvalidCall("3 offset groups.*8 chan", offset=normal(2, 54, 6, 5)),
        InvalidCall(r"mask must have shape \(2, 18, 6, 5\)", mask=normal(2, 9, 6, 5)),
        InvalidCall("mask looks channels-last", mask=normal(2, 6, 5, 18)),
        InvalidCall("mask must be float32", TypeError, mask=np.ones((2, 18, 6, 5), bool)),
    ],
    golden_cases=[
        GoldenCase(
            input=[[[[0, 2, 4]]]], offset=[[[[0, 0, 0]], [[0.5, 0.5, 0.5]]]], weight=[[[[1]]]]
        ).expect([1, 3, 2], input=[0.5, 1, 1], offset=[-1, -3, -2, 2, 2, -4], weight=[6])
    ],
    kernel_samples=_draw_kernel_samples,
    workloads=_draw_workloads,
    uses_gemm="always",
    transform_samples=["v1"],
    coordinates=["offset"],
)

RECORDS = {"deformable convolution": [DEFORM_CONV2D]}

OPTIONS, (IMAGES,) = conv.LAYERS["Conv2d"]
LAYERS = {
    "DeformConv2d": (OPTIONS, [IMAGES, normal(2, 12, 3, 4), normal(2, 6, 3, 4)]),
    "LearnedDeformConv2d": (OPTIONS, [IMAGES]),
}
