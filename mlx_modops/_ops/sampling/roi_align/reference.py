"""Reference implementation of RoI Align. MLX never transforms this code.

A fixed `sampling_ratio` uses the point sampler. An adaptive one depends on box values, which a lazy
op cannot read, so it uses dense row and column weight matrices for each box.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from mlx_modops._core.window import Shape
from mlx_modops._ops._shared.sampler import Taps, compute_linear_taps, gather_weighted_sum
from mlx_modops._ops.sampling.chunks import ChunkedSampler

# Samples are over half a pixel apart, so this many consecutive ones include all that read a pixel.
_MAX_SAMPLES_PER_PIXEL = 6


class BinOptions(NamedTuple):
    """`sampling_ratio` is the sample count per bin and axis; 0 means about one per pixel."""

    output_size: Shape
    spatial_scale: float
    sampling_ratio: int
    aligned: bool


def compute_forward(options: BinOptions, images: mx.array, boxes: mx.array) -> mx.array:
    boxes, is_valid = _sanitize_boxes(options, boxes, len(images))
    if options.sampling_ratio:
        result = _create_sampler(options).run_forward(images, boxes[None])[0].squeeze(0)
    else:
        encoded = _compute_dense_forward(options, _encode_non_finite(images), boxes)
        result = _decode_non_finite(encoded).astype(images.dtype)
    return result + mx.where(is_valid, 0, math.nan).astype(images.dtype)


def compute_adjoint(
    options: BinOptions, shape: Shape, cotangent: mx.array, boxes: mx.array
) -> mx.array:
    """The adjoint, in float32."""
    boxes, is_valid = _sanitize_boxes(options, boxes, shape[0])
    cotangent = mx.where(is_valid, cotangent, 0)
    if options.sampling_ratio:
        sampler = _create_sampler(options)
        return sampler.compute_image_gradient(cotangent[None], (), mx.zeros(shape), boxes[None])[0]
    encoded = _compute_dense_adjoint(options, shape[:-1], _encode_non_finite(cotangent), boxes)
    return _decode_non_finite(encoded)


def _sanitize_boxes(options: BinOptions, boxes: mx.array, batch: int) -> tuple[mx.array, mx.array]:
    """The boxes in pixel coordinates, with invalid ones zeroed, and the validity mask."""
    batch_index = mx.floor(boxes[:, :1])
    corners = boxes[:, 1:] * options.spatial_scale - options.aligned / 2
    is_finite = mx.isfinite(corners[:, 2:] - corners[:, :2]).all(axis=1, keepdims=True)
    is_valid = is_finite & (batch_index >= 0) & (batch_index < batch)
    boxes = mx.where(is_valid, mx.concatenate([batch_index, corners], 1), 0)
    return boxes, is_valid[..., None, None]


def _compute_bin_bounds(
    options: BinOptions, boxes: mx.array, axis: int
) -> tuple[mx.array, mx.array]:
    """Bin starts, (K, bins, 1), and bin size, (K, 1, 1). `axis` is 0 for y and 1 for x."""
    start, stop = (boxes[:, column - axis, None, None] for column in (2, 4))
    bin_count = options.output_size[axis]
    size = (stop - start if options.aligned else mx.maximum(stop - start, 1)) / bin_count
    return start + mx.arange(bin_count)[:, None] * size, size


def _clamp_samples(position: mx.array, length: int) -> tuple[mx.array, mx.array]:
    """Positions clamped to the image, and a mask of those at most one pixel outside it."""
    return mx.clip(position, 0, length - 1), (position >= -1) & (position <= length)


def _create_sampler(options: BinOptions) -> ChunkedSampler:
    tap_count = math.prod(options.output_size) * 4 * options.sampling_ratio**2
    return ChunkedSampler(partial(_sample_bins, options), tap_count)


def _sample_bins(options: BinOptions, images: mx.array, boxes: mx.array) -> mx.array:
    """`boxes` has shape (1, K, 5). The batch is sampled as an extra spatial axis."""
    boxes, point_shape = boxes.squeeze(0), (1, boxes.shape[1], *options.output_size, 1)
    taps = [Taps(boxes[:, 0].reshape(1, -1, 1, 1, 1, 1), mx.ones((*point_shape, 1)))]
    for axis, length in enumerate(images.shape[1:3]):
        starts, size = _compute_bin_bounds(options, boxes, axis)
        offsets = (mx.arange(options.sampling_ratio) + 0.5) * size / options.sampling_ratio
        position, is_in_range = _clamp_samples(starts + offsets, length)
        positions, weights = compute_linear_taps(position)
        arrays = mx.where(is_in_range[..., None], positions, -1), weights / options.sampling_ratio
        taps.append(Taps(*(mx.expand_dims(array.flatten(-2), (2 - axis, 3)) for array in arrays)))
    return gather_weighted_sum(images[None, ..., None, :], taps).squeeze(-2)


def _compute_dense_weights(
    options: BinOptions, boxes: mx.array, axis: int, length: int
) -> mx.array:
    """Each pixel's weight in each bin along `axis`, of shape (K, bins, `length`)."""
    starts, size = (array[..., None] for array in _compute_bin_bounds(options, boxes, axis))
    sample_count, pixels = mx.maximum(mx.ceil(size), 1), mx.arange(length)[:, None]
    first_sample = mx.floor((pixels - 1 - starts) / mx.maximum(size / sample_count, 0.5) - 0.5)
    first_sample = mx.where(sample_count > 1, mx.maximum(first_sample, 0), 0)
    indices = first_sample + mx.arange(_MAX_SAMPLES_PER_PIXEL)
    position, is_in_range = _clamp_samples(starts + (indices + 0.5) * size / sample_count, length)
    weights = mx.maximum(1 - mx.abs(position - pixels), 0) / sample_count
    return mx.where(is_in_range & (indices < mx.ceil(size)), weights, 0).sum(axis=-1)


def _iterate_dense_chunks(
    options: BinOptions, shape: Shape, boxes: mx.array
) -> Iterator[tuple[slice, mx.array, mx.array, mx.array]]:
    """Chunks of boxes whose partial sums are about as large as the images.

    Yields the slice of `boxes`, the batch indices, the row weights and the column weights.
    """
    batch, height, width = shape
    chunk_length = max(1, batch * height // options.output_size[0] // 2)
    for start in range(0, len(boxes), chunk_length):
        box_slice = slice(start, start + chunk_length)
        row_weights, column_weights = (
            _compute_dense_weights(options, boxes[box_slice], *axis_and_length)
            for axis_and_length in enumerate((height, width))
        )
        yield box_slice, boxes[box_slice, 0].astype(mx.uint32), row_weights, column_weights


def _compute_dense_forward(options: BinOptions, images: mx.array, boxes: mx.array) -> mx.array:
    results = [images]
    chunks = _iterate_dense_chunks(options, images.shape[:-1], boxes)
    for _, batch_indices, row_weights, column_weights in chunks:
        (row_weights,) = mx.depends([row_weights], results[-1:])
        partial_sums = mx.gather_mm(row_weights, images.flatten(2), rhs_indices=batch_indices)
        results.append(column_weights[:, None] @ mx.unflatten(partial_sums, -1, images.shape[2:]))
    return mx.concatenate(results[1:])


def _compute_dense_adjoint(
    options: BinOptions, shape: Shape, cotangent: mx.array, boxes: mx.array
) -> mx.array:
    order, total = mx.argsort(boxes[:, 0]), mx.zeros((*shape, cotangent.shape[-1]))
    chunks = _iterate_dense_chunks(options, shape, boxes[order])
    for box_slice, batch_indices, row_weights, column_weights in chunks:
        (column_weights,) = mx.depends([column_weights], [total])
        products = column_weights[:, None].swapaxes(-1, -2) @ cotangent[order[box_slice]]
        partial_sums = products.flatten(2).flatten(0, 1)
        box_offsets = (batch_indices < mx.arange(shape[0] + 1)[:, None]).sum(axis=1)
        boundaries = options.output_size[0] * box_offsets
        segments = mx.stack([boundaries[:-1], boundaries[1:]], 1).astype(mx.uint32)
        gradient = mx.segmented_mm(row_weights.flatten(0, 1).T, partial_sums, segments)
        total += gradient.reshape(total.shape)
    return total


def _encode_non_finite(array: mx.array) -> mx.array:
    """Zero non-finite values and flag them in extra channels, as 0 * inf would give NaN."""
    is_finite = mx.isfinite(array)
    return mx.concatenate([mx.where(is_finite, array, 0), ~is_finite], -1).astype(mx.float32)


def _decode_non_finite(array: mx.array) -> mx.array:
    values, non_finite_flags = mx.split(array, 2, axis=-1)
    return mx.where(non_finite_flags > 0, math.nan, values)
