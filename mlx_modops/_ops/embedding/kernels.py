"""Launch plans for embedding: a gather, and a sort and segmented reduction for its gradient."""

import math
from functools import lru_cache
from typing import NamedTuple

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays
from mlx_modops._core.limits import CACHE_SIZE
from mlx_modops._core.window import Shape
from mlx_modops._gpu.launcher import Launch, ceil_div, get_vector_width

# Packs of a row per thread, and rows that a thread prefetches per iteration.
_PACKS = 2
_UNROLL = 4
# The minimum ids per block. A thread sums at most one block of rows, then one carry per block.
_MIN_BLOCK_SIZE = 32


class Lookup(NamedTuple):
    """Options of the gradient. `padding_index` is the row that gets no gradient, or -1."""

    padding_index: int
    scales_by_frequency: bool


def launch_lookup(lookup: Lookup, table: mx.array, ids: mx.array) -> Arrays:
    return _plan_launches(lookup, table.shape, table.dtype, ids.shape, ids.dtype).lookup(table, ids)


def launch_gradient(
    lookup: Lookup, cotangent: mx.array, saved: Arrays, table: mx.array, ids: mx.array
) -> Arrays:
    plan = _plan_launches(lookup, table.shape, table.dtype, ids.shape, ids.dtype)
    order = mx.argsort(ids.flatten())
    return plan.gradient(cotangent, order, *plan.segments(cotangent, ids, order))


class _Plan(NamedTuple):
    lookup: Launch
    segments: Launch
    gradient: Launch


@lru_cache(CACHE_SIZE)
def _plan_launches(
    lookup: Lookup, table_shape: Shape, dtype: mx.Dtype, ids_shape: Shape, index_dtype: mx.Dtype
) -> _Plan:
    (row_count, column_count), id_count = table_shape, math.prod(ids_shape)
    width = get_vector_width(dtype, column_count)
    threads_per_row = ceil_div(column_count // width, _PACKS)
    block_size = max(_MIN_BLOCK_SIZE, math.isqrt(id_count) // 2)
    block_count = ceil_div(id_count, block_size)

    def plan_launch(
        name: str, inputs: str, threads: int, **outputs: tuple[Shape, mx.Dtype]
    ) -> Launch:
        return Launch.plan(
            f"embedding_{name}",
            inputs=inputs.split(),
            outputs=outputs,
            constants={
                "T": dtype,
                "Index": index_dtype,
                "WIDTH": width,
                "PACKS": _PACKS,
                "UNROLL": _UNROLL,
                "SCALES_BY_FREQUENCY": lookup.scales_by_frequency,
            },
            sizes={
                "row_count": row_count,
                "column_count": column_count,
                "threads_per_row": threads_per_row,
                "id_count": id_count,
                "block_size": block_size,
                "carry_threads": block_count * threads_per_row,
                "padding_index": lookup.padding_index,
            },
            thread_count=threads,
        )

    output_spec = (*ids_shape, column_count), dtype
    return _Plan(
        plan_launch("lookup", "table ids", id_count * threads_per_row, rows=output_spec),
        plan_launch(
            "segments",
            "cotangent ids order",
            block_count * threads_per_row + row_count + 1,
            carries=((block_count, column_count), mx.float32),
            segment_starts=((row_count + 1,), mx.int32),
        ),
        plan_launch(
            "gradient",
            "cotangent order carries segment_starts",
            row_count * threads_per_row,
            gradient=(table_shape, dtype),
        ),
    )
