"""Embedding lookup, and the `max_norm` renormalization of rows."""

import math
from functools import lru_cache, partial

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays, Backward, Differentiable
from mlx_modops._core.bits import view_as_bits
from mlx_modops._core.limits import CACHE_SIZE
from mlx_modops._core.plans import Executor
from mlx_modops._gpu.launcher import cast_indices, get_vector_width
from mlx_modops._gpu.self_test import (
    SelfTest,
    compare_with_reference,
    create_test_values,
    is_kernel_usable,
)
from mlx_modops._ops.embedding import kernels
from mlx_modops._ops.embedding.kernels import Lookup

# The epsilon that PyTorch adds to a row's norm before dividing by it.
_NORM_EPSILON = 1e-7


def plan_embedding(lookup: Lookup, table: mx.array, ids: mx.array) -> Executor:
    """An id out of range gives a row of NaN, and adds to no row's gradient."""
    if ids.size == 0 or table.size == 0:
        return lambda table, ids: mx.full((*ids.shape, table.shape[1]), math.nan, table.dtype)
    width = get_vector_width(table.dtype, table.shape[1])
    variant = lookup.scales_by_frequency, table.dtype, cast_indices(ids).dtype, width
    uses_kernels = is_kernel_usable("embedding", _build_self_test, *variant)
    executor = _create_op(lookup, uses_kernels).plan(table, ids)
    return lambda table, ids: executor(table, mx.stop_gradient(cast_indices(ids)))


def renormalize_rows(
    rows: mx.array, max_norm: float, order: float, ids: mx.array | None = None
) -> mx.array:
    """Clip the norm of all rows, or those in `ids`, with a straight-through gradient."""
    if rows.size == 0:
        return rows
    values = mx.stop_gradient(rows).astype(mx.float32)
    norms = mx.linalg.norm(values, order, axis=-1, keepdims=True)
    exceeds_max = norms > max_norm
    if ids is not None:
        counts = _count_occurrences(cast_indices(ids), len(rows))
        exceeds_max = mx.logical_and(exceeds_max, counts[:, None] > 0)
    scaled = values * mx.where(exceeds_max, max_norm / (norms + _NORM_EPSILON), 1)
    return _STRAIGHT_THROUGH(rows, scaled.astype(rows.dtype))[0]


def _make_differentiable_zeros(array: mx.array) -> mx.array:
    """Zeros whose derivative with respect to `array` is 1, where `array` is finite."""
    return mx.where(mx.isfinite(array), array - mx.stop_gradient(array), 0)


_STRAIGHT_THROUGH = Differentiable(
    reference=lambda old, new: [mx.stop_gradient(new) + _make_differentiable_zeros(old)],
    forward=lambda old, new: [new],
    backward={(0,): lambda cotangent, *_: [cotangent]},
)


@lru_cache(CACHE_SIZE)
def _create_op(lookup: Lookup, uses_kernels: bool) -> Differentiable:
    forward = kernels.launch_lookup if uses_kernels else _gather_rows
    gradient = kernels.launch_gradient if uses_kernels else _scatter_gradient
    rules: Backward = {(0,): partial(gradient, lookup)}
    return Differentiable(partial(_compute_reference, lookup), partial(forward, lookup), rules)


def _clip_ids(ids: mx.array, row_count: int) -> tuple[mx.array, mx.array]:
    """The ids clipped to [0, `row_count`), and which were in that range."""
    clipped = mx.clip(mx.stop_gradient(ids), 0, row_count - 1)
    return clipped, clipped == ids


def _count_occurrences(ids: mx.array, row_count: int) -> mx.array:
    clipped, is_valid = _clip_ids(ids.flatten(), row_count)
    return mx.zeros(row_count, mx.int32).at[clipped].add(is_valid.astype(mx.int32))


def _gather_rows(lookup: Lookup, table: mx.array, ids: mx.array) -> Arrays:
    if len(table) <= ids.size:
        # Appending a NaN row to the table is then cheaper than masking the output.
        nan_row = mx.full((1, table.shape[1]), math.nan, table.dtype)
        # As unsigned numbers, negative ids are out of range too.
        unsigned = ids.view(mx.uint32 if ids.itemsize == 4 else mx.uint64)
        return [mx.concatenate([table, nan_row])[mx.minimum(unsigned, len(table))]]
    clipped, is_valid = _clip_ids(ids, len(table))
    # A value with all bits set is a NaN. On the CPU, this is much faster than `where`.
    bits = view_as_bits(table)
    return [(bits[clipped] | is_valid.astype(bits.dtype)[..., None] - 1).view(table.dtype)]


def _scatter_gradient(
    lookup: Lookup, cotangent: mx.array, saved: Arrays, table: mx.array, ids: mx.array
) -> Arrays:
    clipped, is_valid = _clip_ids(ids, len(table))
    # An extra row receives the gradients of padding and out-of-range ids.
    rows = mx.where(mx.logical_and(is_valid, ids != lookup.padding_index), clipped, len(table))
    sums = (
        mx.zeros((len(table) + 1, table.shape[1])).at[rows].add(cotangent.astype(mx.float32))[:-1]
    )
    if lookup.scales_by_frequency:
        sums = sums / mx.maximum(_count_occurrences(ids, len(table)), 1)[:, None]
    return [sums]


def _compute_reference(lookup: Lookup, table: mx.array, ids: mx.array) -> Arrays:
    clipped, is_valid = _clip_ids(ids.reshape(-1, 1), len(table))
    rows = mx.take_along_axis(table.astype(mx.float32), clipped, axis=0)
    constant = mx.stop_gradient(rows)
    if lookup.scales_by_frequency:
        counts = _count_occurrences(ids, len(table))[clipped]
        rows = constant + _make_differentiable_zeros(rows) / mx.maximum(counts, 1)
    rows = mx.where(is_valid, mx.where(clipped == lookup.padding_index, constant, rows), math.nan)
    return [rows.reshape(*ids.shape, -1).astype(table.dtype)]


def _build_self_test(
    scales_by_frequency: bool, dtype: mx.Dtype, index_dtype: mx.Dtype, width: int
) -> SelfTest:
    """The segment of id 2 spans several blocks."""
    ids = mx.array([4, 0, 1, 4, *[2] * 70, 0], index_dtype)
    op = _create_op(Lookup(1, scales_by_frequency), uses_kernels=True)
    return compare_with_reference(
        op, [create_test_values((6, 3 * width), dtype), ids], constant_indices=(1,)
    )
