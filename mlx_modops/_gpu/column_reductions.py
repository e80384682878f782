"""Launch plans for the split column reductions: sums, and maxima with their argmax."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays, Function
from mlx_modops._core.limits import CACHE_SIZE
from mlx_modops._core.plans import Executor
from mlx_modops._core.window import Shape
from mlx_modops._gpu import dialects
from mlx_modops._gpu.launcher import Constants, Launch, ceil_div, get_dummy_array, get_vector_width

_GROUP_SIZE = 256
_GROUPS_PER_CORE = 4
# Rows per thread: the minimum within a split, and the threshold above which splitting is faster.
_MIN_ROWS_PER_THREAD = 24
_SPLIT_THRESHOLD = 96


def sum_columns(matrices: mx.array, dtype: mx.Dtype, divisor: int = 1) -> mx.array:
    """Reduce (N, *rows, C) to (N, 1, ..., C) of `dtype`, deterministically and in float32."""
    return plan_column_sums(matrices, dtype, divisor)(matrices)


def plan_column_sums(matrices: mx.array, dtype: mx.Dtype, divisor: int) -> Executor:
    return _plan_sums(
        matrices.shape, matrices.dtype, dtype, divisor, dialects.get_dialect().core_count
    )


def uses_partial_sums(matrices: mx.array) -> bool:
    """Whether `sum_columns` first writes float32 partial sums, with a kernel variant of its own."""
    return _count_splits(matrices.shape, matrices.dtype, dialects.get_dialect().core_count) > 1


def find_column_maxima(matrices: mx.array) -> Arrays:
    """Reduce (N, *rows, C) to (N, 1, ..., C): the maxima, and their flat row indices."""
    return _plan_maxima(matrices.shape, matrices.dtype, False, dialects.get_dialect().core_count)(
        matrices, get_dummy_array(mx.int32)
    )


class _Partition(NamedTuple):
    """The partition of column_reduction.h. Splits need a second launch, but raise occupancy."""

    matrix_shape: Shape
    dtype: mx.Dtype
    vector_width: int
    chunk: int
    rows_per_split: int
    split_count: int
    output_shape: Shape

    @classmethod
    def create(cls, shape: Shape, dtype: mx.Dtype, core_count: int) -> "_Partition":
        matrix_shape = batch, rows, columns = shape[0], math.prod(shape[1:-1]), shape[-1]
        width = get_vector_width(dtype, columns)
        packs = columns // width
        # A group spans a cache line or, with few rows, more columns and even several samples.
        preferred_chunk = max(min(8, packs), _GROUP_SIZE // ceil_div(rows, 8))
        chunk = ceil_div(packs, ceil_div(packs, preferred_chunk)) * max(1, preferred_chunk // packs)
        chunk = min(chunk, batch * packs)
        group_count = ceil_div(batch * packs, chunk)
        rows_per_thread = ceil_div(rows, _GROUP_SIZE // chunk)
        # Rounded down, as a few excess groups would form a nearly empty last wave.
        max_splits = max(1, _GROUPS_PER_CORE * core_count // group_count)
        max_splits = min(max_splits, ceil_div(rows_per_thread, _MIN_ROWS_PER_THREAD))
        rows_per_split = ceil_div(rows, max_splits) if rows_per_thread > _SPLIT_THRESHOLD else rows
        split_count = ceil_div(rows, rows_per_split)
        output_shape = (batch, split_count, *[1] * (len(shape) - 3), columns)
        return cls(matrix_shape, dtype, width, chunk, rows_per_split, split_count, output_shape)

    def plan_launch(
        self,
        name: str,
        inputs: Sequence[str],
        outputs: Mapping[str, mx.Dtype],
        constants: Constants,
        **sizes: int,
    ) -> Launch:
        _, rows, columns = self.matrix_shape
        item_count = math.prod(self.output_shape) // self.vector_width
        return Launch.plan(
            name,
            inputs=inputs,
            strided_ranks={"input": 3},
            outputs={output: (self.output_shape, dtype) for output, dtype in outputs.items()},
            constants={"T": self.dtype, "WIDTH": self.vector_width, **constants},
            sizes={
                "count": math.prod(self.matrix_shape),
                "rows": rows,
                "packs": columns // self.vector_width,
                "chunk": self.chunk,
                "items": item_count,
                "thread_rows": min(_GROUP_SIZE // self.chunk, rows),
                "rows_per_split": self.rows_per_split,
                "splits": self.split_count,
                **sizes,
            },
            thread_count=ceil_div(item_count, self.chunk) * _GROUP_SIZE,
            group_size=_GROUP_SIZE,
        )


@lru_cache(CACHE_SIZE)
def _count_splits(shape: Shape, dtype: mx.Dtype, core_count: int) -> int:
    return _Partition.create(shape, dtype, core_count).split_count


@lru_cache(CACHE_SIZE)
def _plan_sums(
    shape: Shape, dtype: mx.Dtype, out_dtype: mx.Dtype, divisor: int, core_count: int
) -> Executor:
    partition = _Partition.create(shape, dtype, core_count)
    matrix_shape, is_split = partition.matrix_shape, partition.split_count > 1
    if divisor == matrix_shape[1] == 1:
        return lambda matrices: matrices.astype(out_dtype)
    stored_dtype = mx.float32 if is_split else out_dtype
    launch = partition.plan_launch(
        "column_sums",
        ["input"],
        {"sums": stored_dtype},
        {"Output": stored_dtype},
        divisor=1 if is_split else divisor,
    )
    if not is_split:
        return lambda matrices: launch(matrices.reshape(matrix_shape))[0]
    merge_splits = _plan_sums(partition.output_shape, stored_dtype, out_dtype, divisor, core_count)
    return lambda matrices: merge_splits(launch(matrices.reshape(matrix_shape))[0])


@lru_cache(CACHE_SIZE)
def _plan_maxima(shape: Shape, dtype: mx.Dtype, merges_splits: bool, core_count: int) -> Function:
    partition = _Partition.create(shape, dtype, core_count)
    matrix_shape, outputs = partition.matrix_shape, {"output": dtype, "indices": mx.int32}
    launch = partition.plan_launch(
        "column_maxima", ["input", "input_indices"], outputs, {"MERGES_SPLITS": merges_splits}
    )
    if partition.split_count == 1:
        return lambda matrices, indices: launch(matrices.reshape(matrix_shape), indices)
    merge_splits = _plan_maxima(partition.output_shape, dtype, True, core_count)
    return lambda matrices, indices: merge_splits(*launch(matrices.reshape(matrix_shape), indices))
