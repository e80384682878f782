"""Launch plans for resample.h, which applies resampling matrices to (N, *spatial, C)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_modops._core.resampling.matrix import ResamplingMatrices, RowRanges, cache_tables
from mlx_modops._core.window import Shape
from mlx_modops._gpu.launcher import MIN_INPUT_SIZE, Launch, ceil_div, get_vector_width
from mlx_modops._gpu.row_ranges import build_range_table, concatenate_tables

_GROUP_SIZE = 128
# Loads that a thread issues before it uses their results.
_LOADS_IN_FLIGHT = 8
# Float accumulators per thread.
_MAX_ACCUMULATORS = 16
# With more loads per thread than this, the kernel is latency-bound unless occupancy is full.
_MAX_LOADS_PER_THREAD = 256
_THREADS_PER_CORE = 1024
_PARTIAL_SUM_LENGTH = 64


class KernelVariant(NamedTuple):
    """The kernel's compile-time parameters. Every variant supports row ranges of any length."""

    rank: int
    is_box: bool
    has_weights: bool
    has_divisors: bool
    tile_height: int
    tap_count: int
    vector_width: int
    dtype: mx.Dtype
    out_dtype: mx.Dtype


class Stage(NamedTuple):
    """One launch with its tables."""

    variant: KernelVariant
    launch: Launch
    range_table: mx.array
    weights: mx.array

    def __call__(self, input: mx.array) -> mx.array:
        return self.launch(input, self.range_table, self.weights)[0]


@cache_tables
def plan_stages(
    matrices: ResamplingMatrices, shape: Shape, dtype: mx.Dtype, core_count: int
) -> list[Stage]:
    """Plan one fused launch, or one per axis if that would give few threads long reductions."""
    axes = [matrix.build_row_ranges() for matrix in matrices]
    min_threads = core_count * _THREADS_PER_CORE
    out_shape = (shape[0], *(matrix.output_size for matrix in matrices), shape[-1])
    fused = _select_variant(axes, shape[-1], dtype, dtype)
    thread_count = math.prod(out_shape) // (fused.vector_width * fused.tile_height)
    load_count = math.prod(ranges.max_length for ranges in axes) * max(1, fused.tile_height // 2)
    if thread_count >= min_threads or load_count <= _MAX_LOADS_PER_THREAD:
        return [plan_stage(fused, axes, out_shape)]

    # Outer axes go first, as their inner blocks are contiguous. Upsampled axes go last.
    lengths, passes = list(shape), []
    for axis, ranges in sorted(
        enumerate(axes, 1), key=lambda a: a[1].output_size > a[1].input_size
    ):
        outer, inner = math.prod(lengths[:axis]), math.prod(lengths[axis + 1 :])
        needs_split = (
            outer * ranges.output_size * inner < min_threads
            and ranges.max_length > _MAX_LOADS_PER_THREAD
        )
        for pass_ranges in ranges.split_rows(_PARTIAL_SUM_LENGTH) if needs_split else [ranges]:
            passes.append((pass_ranges, (outer, pass_ranges.output_size, inner)))
        lengths[axis] = ranges.output_size
    dtypes = [dtype, *[mx.float32] * (len(passes) - 1), dtype]
    stages = []
    for i, (ranges, view_shape) in enumerate(passes):
        variant = _select_variant([ranges], view_shape[-1], dtypes[i], dtypes[i + 1])
        stage_shape = out_shape if i == len(passes) - 1 else view_shape
        stages.append(
            plan_stage(variant._replace(tile_height=1), [ranges], view_shape, stage_shape)
        )
    return stages


def _select_variant(
    axes: Sequence[RowRanges], channels: int, dtype: mx.Dtype, out_dtype: mx.Dtype
) -> KernelVariant:
    y_ranges, *other_axes = _to_kernel_axis_order(axes)
    vector_width = get_vector_width(dtype if dtype.size >= out_dtype.size else out_dtype, channels)
    max_x_taps = other_axes[0].max_length if other_axes else 1
    # A register tile would load the gaps between row ranges, and uncoalesce a short row's stores.
    has_gaps = bool((y_ranges.starts[1:] > y_ranges.stops[:-1]).any())
    row_length = channels * (other_axes[0].output_size if other_axes else 1)
    is_tiled = not has_gaps and (row_length >= 8 or bool(other_axes))
    return KernelVariant(
        rank=len(axes),
        is_box=y_ranges.weights is None,
        has_weights=y_ranges.weights is not None or y_ranges.scales is not None,
        has_divisors=y_ranges.divisors is not None,
        tile_height=min(8, _MAX_ACCUMULATORS // vector_width) if is_tiled else 1,
        tap_count=max_x_taps if max_x_taps <= 4 else _LOADS_IN_FLIGHT,
        vector_width=vector_width,
        dtype=dtype,
        out_dtype=out_dtype,
    )


def plan_stage(
    variant: KernelVariant,
    axes: Sequence[RowRanges],
    view_shape: Shape,
    out_shape: Shape | None = None,
) -> Stage:
    """Plan a stage that computes `view_shape` and returns it as `out_shape`, if that is given."""
    y_ranges, *other_axes = ordered = _to_kernel_axis_order(axes)
    tables = [_build_tile_table(y_ranges, variant.tile_height), *map(_build_axis_table, other_axes)]
    weight_offsets = np.cumsum([0, *(weights.size for _, weights in tables)])
    for (rows, _), start in zip(tables, weight_offsets, strict=False):
        rows[:, 2] += start
    range_table, table_offsets = concatenate_tables([rows for rows, _ in tables])
    padding = np.zeros(MIN_INPUT_SIZE, "f4")
    weights = np.concatenate([*(weights.ravel() for _, weights in tables), padding])

    height, width, depth = [*(ranges.input_size for ranges in ordered), 1, 1][:3]
    out_height, out_width, out_depth = [*(ranges.output_size for ranges in ordered), 1, 1][:3]
    tile_count = ceil_div(out_height, variant.tile_height)
    pack_count = view_shape[-1] // variant.vector_width
    launch = Launch.plan(
        "resample",
        inputs=["input", "range_table", "weights"],
        outputs={"output": (out_shape or view_shape, variant.out_dtype)},
        constants={
            "T": variant.dtype,
            "Result": variant.out_dtype,
            "RANK": variant.rank,
            "IS_BOX": variant.is_box,
            "HAS_WEIGHTS": variant.has_weights,
            "HAS_DIVISORS": variant.has_divisors,
            "TILE_HEIGHT": variant.tile_height,
            "TAPS": variant.tap_count,
            "ROWS_IN_FLIGHT": min(4, _LOADS_IN_FLIGHT // variant.tap_count),
            "WIDTH": variant.vector_width,
        },
        sizes={
            "depth": depth,
            "height": height,
            "width": width,
            "out_depth": out_depth,
            "out_height": out_height,
            "out_width": out_width,
            "tile_count": tile_count,
            "packs": pack_count,
            "x_range_offset": table_offsets[1],
            "z_range_offset": table_offsets[-2],
        },
        thread_count=view_shape[0] * out_depth * tile_count * out_width * pack_count,
        group_size=_GROUP_SIZE,
        resident_groups=6 if variant.vector_width == 4 else 8,
    )
    return Stage(variant, launch, range_table, mx.array(weights))


def _to_kernel_axis_order(axes: Sequence[RowRanges]) -> list[RowRanges]:
    """Reorder `axes` as Y, X, Z."""
    return [*axes[-2:], *axes[:-2]]


def _build_axis_table(ranges: RowRanges) -> tuple[np.ndarray, np.ndarray]:
    """One axis's rows of the range table, and the weights that they index."""
    if ranges.weights is None:
        scales = np.zeros(0, "f4") if ranges.scales is None else ranges.scales
        return build_range_table(ranges, ranges.starts), scales
    weight_offsets = np.arange(ranges.output_size) * ranges.weights.shape[1]
    return build_range_table(ranges, weight_offsets), ranges.weights


def _build_tile_table(ranges: RowRanges, tile_height: int) -> tuple[np.ndarray, np.ndarray]:
    """As `_build_axis_table`, in the layout that `TileRanges` in resample.h reads."""
    padded_count = ceil_div(ranges.output_size, tile_height) * tile_height
    output_indices: np.ndarray = np.minimum(np.arange(padded_count), ranges.output_size - 1)
    if ranges.weights is None:
        rows, scales = _build_axis_table(ranges)
        return rows[output_indices], scales
    output_indices = output_indices.reshape(-1, 1, tile_height)
    first = ranges.starts[output_indices[:, 0, 0]]
    lengths = ranges.stops[output_indices[:, 0, -1]] - first
    taps = (first[:, None] + np.arange(lengths.max()))[..., None] - ranges.starts[output_indices]
    tap_weights = ranges.weights[output_indices, np.clip(taps, 0, ranges.weights.shape[1] - 1)]
    is_in_range = (taps >= 0) & (taps < ranges.lengths[output_indices])
    weights = np.where(is_in_range, tap_weights, np.float32("inf")).reshape(len(first), -1)
    return _build_axis_table(RowRanges(ranges.input_size, first, lengths, weights))
