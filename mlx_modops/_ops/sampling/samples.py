"""The records of grid sampling, `roi_align` and deformable attention."""

import math
from collections.abc import Iterator, Sequence

import mlx.core as mx
import numpy as np

from mlx_modops._ops._shared import records
from mlx_modops._ops._shared.records import Arguments, GoldenCase, InvalidCall, OpRecord, normal

IMAGES, VOLUMES = normal(2, 8, 7, 10), normal(2, 3, 4, 5, 6)
GRID, VOLUME_GRID = normal(2, 5, 6, 2), normal(2, 3, 2, 4, 3)
PADDINGS = ("zeros", "border", "reflection")
# The golden cases sample the center of this image.
SQUARE = [[[[0, 2], [4, 6]]]]


def _make_grid_sample(*values: object) -> Arguments:
    return dict(zip(("input", "grid", "mode", "padding_mode"), values, strict=True))


def _draw_locations(sizes: Sequence[int], *shape: int) -> mx.array:
    """(*shape, x y z) on an image that spans 0 to 1, and a little beyond its border."""
    extents = mx.array([*reversed(sizes)], mx.float32)
    return (records.draw_coordinates(-2, extents + 1, *shape, len(sizes)) + 0.5) / extents


def _draw_grid_arguments(input: mx.array, sizes: Sequence[int]) -> Arguments:
    return dict(input=input, grid=2 * _draw_locations(sizes, len(input), *sizes) - 1)


def _draw_grid_kernel_samples(rank: int) -> Iterator[Arguments]:
    bilinear = _draw_grid_arguments(records.draw_images(rank), records.SPATIAL_SIZES[rank])
    yield bilinear
    yield dict(bilinear, mode="bicubic", padding_mode="reflection")


def _draw_grid_workloads(sizes: records.BenchSizes) -> Iterator[records.Workload]:
    yield records.Workload(_draw_grid_arguments(sizes.draw_images(), [sizes.side] * 2))


def _draw_roi_kernel_samples(rank: int) -> Iterator[Arguments]:
    """The boxes avoid the border, where samples drop to zero."""
    input = records.draw_images(2)
    corners, sides = mx.random.uniform(1, input.shape[2] / 2 - 1, (2, 13, 2))
    boxes = mx.concatenate([mx.random.randint(0, len(input), (13, 1)), corners, corners + sides], 1)
    yield dict(input=input, boxes=boxes, output_size=5, sampling_ratio=2)


def _draw_attention_kernel_samples(rank: int) -> Iterator[Arguments]:
    levels, batch, queries, heads, points = ((11, 13), (5, 7)), 3, 37, 3, 3
    locations = [_draw_locations(level, batch, queries, heads, points) for level in levels]
    yield dict(
        value=records.draw_normal(batch, sum(map(math.prod, levels)), heads, 24),
        value_spatial_shapes=levels,
        sampling_locations=mx.stack(locations, 3),
        attention_weights=records.draw_normal(batch, queries, heads, len(levels), points),
    )


GRID_SAMPLE = OpRecord(
    "grid_sample",
    {
        "default": dict(input=IMAGES, grid=GRID),
        **{
            f"{prefix}{mode}, {padding}": _make_grid_sample(input, grid, mode, padding)
            | dict(align_corners=(i + j) % 2 == 0)
            for prefix, input, grid in [("", IMAGES, GRID), ("volume, ", VOLUMES, VOLUME_GRID)]
            for i, mode in enumerate(["bilinear", "nearest", "bicubic"])
            for j, padding in enumerate(PADDINGS)
            if (i + j) % 2 == (prefix != "")
        },
        "wide volume, bicubic": _make_grid_sample(
            normal(1, 21, 2, 1, 4), VOLUME_GRID[:1], "bicubic", "reflection"
        ),
        "wide": dict(input=normal(1, 280, 3, 4), grid=GRID[:1] / 2),
        "volume, bicubic, zeros": _make_grid_sample(VOLUMES, VOLUME_GRID, "bicubic", "zeros"),
        "odd channels": dict(input=normal(2, 21, 1, 4), grid=GRID / 2),
        "empty batch": dict(input=IMAGES[:0], grid=GRID[:0]),
        "no points": dict(input=IMAGES, grid=GRID[:, :0]),
    },
    [
        InvalidCall(r"input must have shape \(N, C, H, W\) or", input=IMAGES[0]),
        InvalidCall(r"grid must have shape \(2, H, W, 2\)", grid=GRID[:1]),
        InvalidCall("move its coordinates to the last axis", grid=normal(2, 2, 5, 6)),
        InvalidCall("grid must be an mx.array", TypeError, grid=None),
        InvalidCall("grid must be float32", TypeError, grid=GRID.astype("i4")),
        InvalidCall("only the batch axis", input=IMAGES[:, :, :0]),
        InvalidCall("mode must be one of", mode="trilinear"),
        InvalidCall("padding_mode must be one of", padding_mode="reflect"),
    ],
    golden_cases=[
        GoldenCase(input=SQUARE, grid=[[[[0, 0]]]]).expect([3], input=[0.25] * 4, grid=[2, 4])
    ],
    kernel_samples=_draw_grid_kernel_samples,
    workloads=_draw_grid_workloads,
    transform_samples=[
        "bicubic, reflection",
        "volume, bilinear, border",
        "volume, bicubic, border",
    ],
    coordinates=["grid"],
)

AFFINE_GRID = OpRecord(
    "affine_grid",
    {
        "image": dict(theta=normal(2, 2, 3), size=(2, 3, 5, 6)),
        "aligned volume": dict(theta=normal(2, 3, 4), size=[2, 1, 3, 4, 5], align_corners=True),
        "one row": dict(theta=normal(1, 2, 3), size=(1, 1, 1, 9)),
        "large": dict(theta=normal(1, 2, 3), size=(1, 1, 30, 41), align_corners=True),
    },
    [
        InvalidCall(r"theta must have shape \(1, 2, 3\)", size=(1, 3, 5, 6)),
        InvalidCall(r"size must be \(N, C, H, W\)", size=(5, 6)),
        InvalidCall("size must be a tuple", TypeError, size=5),
        InvalidCall("size must be at least 1", size=(2, 3, 0, 6)),
        InvalidCall("theta must be float32", TypeError, theta=np.ones((2, 2, 3), "i4")),
    ],
    golden_cases=[
        GoldenCase(theta=[[[-1, 0, 0], [0, 1, 0]]], size=(1, 1, 1, 2)).expect(
            [0.5, 0, -0.5, 0], cotangent=[1, 0, 0, 0], theta=[-0.5, 0, 1, 0, 0, 0]
        )
    ],
)

# Inside, over each border, beyond the image, around it, empty, and inverted.
BOXES = np.array(
    [
        [1, 1.25, 0.5, 8.5, 6.25],
        [0, -2.5, -3, 4, 3.75],
        [1, 5.5, 3.25, 13, 9.5],
        [0, 20, 20, 25, 31],
        [0, -30, -21, 45, 33],
        [1, 3, 3, 3, 3],
        [0, 7, 5.5, 2.25, 1],
    ],
    "f4",
)

ROIS: Arguments = dict(input=IMAGES, boxes=BOXES, output_size=2)
ROI_ALIGN = OpRecord(
    "roi_align",
    {
        "fixed": dict(ROIS, output_size=(2, 3), sampling_ratio=2, aligned=True),
        "adaptive": dict(ROIS, output_size=3),
        "adaptive, aligned": dict(ROIS, input=IMAGES[:, :3], sampling_ratio=0, aligned=True),
        "scaled": dict(ROIS, input=normal(3, 72, 5, 4), output_size=1)
        | dict(spatial_scale=0.3, sampling_ratio=3),
        "lists": dict(ROIS, boxes=[BOXES[:0, 1:], BOXES[:, 1:]]),
        "no boxes": dict(ROIS, boxes=BOXES[:0]),
    },
    [
        InvalidCall(r"input must have shape \(N, C, H, W\)", input=IMAGES[0]),
        InvalidCall(r"boxes must have shape \(K, 5\)", boxes=BOXES[:, 1:]),
        InvalidCall(r"boxes must have shape \(K, 4\)", boxes=[BOXES]),
        InvalidCall("input's 2 images, got 3", boxes=[BOXES[:, 1:]] * 3),
        InvalidCall("boxes must be float32", TypeError, boxes=BOXES.astype("i4")),
        InvalidCall("output_size must be at least 1", output_size=0),
        InvalidCall("spatial_scale must be finite", spatial_scale=np.inf),
        InvalidCall("spatial_scale must be finite", spatial_scale=1e39),
        InvalidCall("sampling_ratio must be at most 64", sampling_ratio=65),
    ],
    without_gradient=("boxes",),
    golden_cases=[
        GoldenCase(input=SQUARE, boxes=[[0, 0, 0, 1, 1]], output_size=1).expect(
            [3], input=[0.25] * 4
        )
    ],
    kernel_samples=_draw_roi_kernel_samples,
    transform_samples=["adaptive"],
    uses_gemm="reference",
)


def make_attention(
    levels: list[tuple[int, int]], batch: int, queries: int, heads: int, channels: int, points: int
) -> Arguments:
    shape = (batch, queries, heads, len(levels), points)
    return dict(
        value=normal(batch, sum(h * w for h, w in levels), heads, channels),
        value_spatial_shapes=levels,
        sampling_locations=normal(*shape, 2, scale=0.4) + 0.5,
        attention_weights=normal(*shape),
    )


DEFORMABLE_ATTENTION = OpRecord(
    "multi_scale_deformable_attention",
    {
        "two levels": make_attention([(4, 6), (2, 3)], 2, 5, 2, 8, 3),
        "detr": make_attention([(6, 5), (3, 3), (2, 2), (1, 1)], 2, 5, 8, 32, 4),
        "odd": make_attention([(3, 5)], 1, 5, 3, 7, 1),
        "no queries": make_attention([(3, 5)], 2, 0, 2, 8, 3),
    },
    [
        InvalidCall(
            r"pass its tolist\(\)", TypeError, value_spatial_shapes=np.array([[4, 6], [2, 3]], "i4")
        ),
        InvalidCall("for each level", value_spatial_shapes=[4, 6]),
        InvalidCall(r"\(N, 28, heads, C\)", value_spatial_shapes=[(4, 6), (2, 2)]),
        InvalidCall(r"\(2, queries, 2, 1, points, 2\)", value_spatial_shapes=[(5, 6)]),
        InvalidCall("attention_weights must have", attention_weights=normal(2, 5, 2, 6)),
    ],
    golden_cases=[
        GoldenCase(
            value=[[[[0]], [[2]], [[4]], [[6]]]],
            value_spatial_shapes=((2, 2),),
            sampling_locations=[[[[[[0.5, 0.5]]]]]],
            attention_weights=[[[[[2]]]]],
        ).expect([6], value=[0.5] * 4, sampling_locations=[8, 16], attention_weights=[3])
    ],
    kernel_samples=_draw_attention_kernel_samples,
    coordinates=["sampling_locations"],
)

RECORDS = {"sampling": [GRID_SAMPLE, AFFINE_GRID, ROI_ALIGN, DEFORMABLE_ATTENTION]}
LAYERS = {
    "RoIAlign": (
        dict(output_size=(2, 3), spatial_scale=0.5, sampling_ratio=2, aligned=True),
        [records.LAYER_INPUTS[2], np.array([[1, 2, 1, 13, 9]], "f4")],
    ),
    "MultiScaleDeformableAttention": (
        dict(d_model=4, n_levels=1, n_heads=2),
        [normal(1, 3, 4), normal(1, 3, 1, 2), normal(1, 6, 4), [(2, 3)]],
    ),
}
