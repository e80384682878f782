"""Launch plans for the adaptive max-pooling kernels. Arrays are channels last."""

import math
from typing import NamedTuple

import mlx.core as mx

from mlx_modops._core.resampling.matrix import ResamplingMatrices, RowRanges, cache_tables
from mlx_modops._core.resampling.pooling import AdaptiveMean
from mlx_modops._core.window import Shape
from mlx_modops._gpu.launcher import Launch, ceil_div, get_vector_width, label_axes
from mlx_modops._gpu.row_ranges import build_range_table, concatenate_tables

_GROUP_SIZE = 256
_TILE_WIDTH = 4
# A window with more taps is split across threads, if occupancy would otherwise be low.
_MAX_UNSPLIT_TAPS = 128
_THREADS_PER_CORE = 512


class Launches(NamedTuple):
    """The forward and backward launches, each with its row range table."""

    forward: Launch
    forward_table: mx.array
    backward: Launch
    backward_table: mx.array


def choose_split_count(
    matrices: ResamplingMatrices, shape: Shape, vector_width: int, core_count: int
) -> int:
    """The number of threads that reduce each window."""
    output_count = math.prod(matrix.output_size for matrix in matrices)
    thread_count = shape[0] * output_count * shape[-1] // vector_width
    is_large = math.prod(shape[1:-1]) > _MAX_UNSPLIT_TAPS * output_count
    return 32 if is_large and thread_count < core_count * _THREADS_PER_CORE else 1


@cache_tables
def plan_launches(
    matrices: ResamplingMatrices, shape: Shape, dtype: mx.Dtype, split_count: int
) -> Launches:
    batch, *spatial, channels = shape
    out_shape = (batch, *(matrix.output_size for matrix in matrices), channels)
    vector_width = get_vector_width(dtype, channels)
    item_count = math.prod(out_shape) // vector_width
    tile_count = ceil_div(spatial[-1], _TILE_WIDTH)
    unit_axes = (AdaptiveMean(1, 1),) * (3 - len(matrices))
    axes = [matrix.build_row_ranges() for matrix in unit_axes + matrices]

    def build_table(axes: list[RowRanges]) -> tuple[mx.array, dict[str, int]]:
        range_table, offsets = concatenate_tables([build_range_table(ranges) for ranges in axes])
        return range_table, {
            **label_axes("depth height width", spatial),
            **label_axes("out_depth out_height out_width", out_shape[1:-1]),
            "y_range_offset": offsets[1],
            "x_range_offset": offsets[2],
            "packs": channels // vector_width,
        }

    forward_table, sizes = build_table(axes)
    split_threads = ceil_div(item_count * split_count, _GROUP_SIZE) * _GROUP_SIZE
    forward = Launch.plan(
        "adaptive_max_forward",
        inputs=["input", "range_table"],
        outputs={"output": (out_shape, dtype), "argmax": (out_shape, mx.int32)},
        constants={"T": dtype, "WIDTH": vector_width, "SPLIT_COUNT": split_count},
        sizes={**sizes, "item_count": item_count},
        thread_count=split_threads if split_count > 1 else item_count,
        group_size=_GROUP_SIZE,
    )
    backward_table, sizes = build_table([ranges.transpose() for ranges in axes])
    backward = Launch.plan(
        "adaptive_max_backward",
        inputs=["cotangent", "argmax", "range_table"],
        outputs={"gradient": (shape, dtype)},
        constants={"T": dtype, "WIDTH": vector_width, "TILE_WIDTH": _TILE_WIDTH},
        sizes={**sizes, "tile_count": tile_count},
        thread_count=math.prod(shape) // (spatial[-1] * vector_width) * tile_count,
        group_size=128,
    )
    return Launches(forward, forward_table, backward, backward_table)
