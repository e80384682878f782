"""RoI Align."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlx_modops._core.arguments import (
    PerAxis,
    check_addressable,
    check_array,
    check_nonempty,
    get_float_dtype,
    parse_flag,
    parse_int,
    parse_per_axis,
    parse_positive_float,
)
from mlx_modops._core.limits import INDEX_LIMIT
from mlx_modops._core.op_context import OpContext
from mlx_modops._ops.sampling.roi_align.op import RoiAlign
from mlx_modops._ops.sampling.roi_align.reference import BinOptions

Boxes = mx.array | Sequence[mx.array]

# A bin has `sampling_ratio`**2 samples, which the reference implementation stores all at once.
_MAX_SAMPLING_RATIO = 64


def roi_align(
    context: OpContext,
    /,
    input: mx.array,
    boxes: Boxes,
    output_size: PerAxis,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> mx.array:
    """Divide each box into bins, and average bilinear samples in each bin.

    A box with a non-finite coordinate or an out-of-range image index gives NaN. Boxes have no
    gradient.

    Args:
        input: `(N | C | H, W)`.
        boxes: `(K, 5)`: an image's index, then x1, y1, x2 and y2. Or a list with an `(L, 4)` array
            for each image. They may have any float dtype.
        output_size: The number of bins in a box: one int, or rows and columns.
        spatial_scale: The factor that maps box coordinates to pixel coordinates of `input`.
        sampling_ratio: Samples along each side of a bin, at most 64. For 0 or less, the bin's size
            in pixels, rounded up.
        aligned: Whether coordinates are shifted by half a pixel, so that pixel centers are at
            half-integers, as in Detectron2. Otherwise a box is also at least one pixel high and
            wide.

    Returns:
        `(K | C | *output_size)`.
    """
    op, layout, _ = context
    get_float_dtype(op, "input", input)
    if input.ndim != 4:
        shape = layout.format_shapes("(N | C | H, W)")
        raise ValueError(f"{op}: input must have shape {shape}, got {input.shape}")
    check_nonempty(op, input.shape, 3)
    options = parse_bin_options(op, output_size, spatial_scale, sampling_ratio, aligned)
    rois = _parse_rois(op, boxes, len(input))
    images = layout.to_channels_last(input)
    output_shape = (len(rois), images.shape[-1], *options.output_size)
    check_addressable(op, input=input.shape, boxes=rois.shape, output=output_shape)
    return layout.from_channels_last(RoiAlign(options, images.shape)(images, rois))


def parse_bin_options(
    op: str, output_size: PerAxis, spatial_scale: float, sampling_ratio: int, aligned: bool
) -> BinOptions:
    ratio = parse_int(op, "sampling_ratio", sampling_ratio, minimum=-INDEX_LIMIT)
    if ratio > _MAX_SAMPLING_RATIO:
        raise ValueError(f"{op}: sampling_ratio must be at most {_MAX_SAMPLING_RATIO}, got {ratio}")
    return BinOptions(
        parse_per_axis(op, "output_size", output_size, 2, minimum=1),
        parse_positive_float(op, "spatial_scale", spatial_scale),
        max(ratio, 0),
        parse_flag(op, "aligned", aligned),
    )


def _parse_rois(op: str, boxes: Boxes, batch: int) -> mx.array:
    """Convert `boxes` to one float32 array of shape (K, 5)."""
    if not isinstance(boxes, (tuple, list)):
        return _parse_box_array(op, boxes, 5, "an image's index, x1, y1, x2, y2")
    if not 0 < len(boxes) <= batch:
        raise ValueError(
            f"{op}: a list of boxes has arrays for at most input's {batch} images, got {len(boxes)}"
        )
    rows = [
        _parse_box_array(op, image_boxes, 4, "x1, y1, x2, y2, in a list") for image_boxes in boxes
    ]
    batch_indices = np.repeat(
        np.arange(len(rows), dtype=np.float32), [len(image_boxes) for image_boxes in rows]
    )
    return mx.concatenate([mx.array(batch_indices[:, None]), mx.concatenate(rows)], axis=1)


def _parse_box_array(
    op: str, boxes: object, column_count: int, column_description: str
) -> mx.array:
    rows = check_array(op, "boxes", boxes)
    get_float_dtype(op, "boxes", rows)
    if rows.ndim != 2 or rows.shape[1] != column_count:
        raise ValueError(
            f"{op}: boxes must have shape (K, {column_count}) ({column_description}), "
            f"got {rows.shape}"
        )
    return rows.astype(mx.float32)
