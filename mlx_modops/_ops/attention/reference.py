"""Reference attention. Arrays are (N, heads, length, size); a mask broadcasts to the scores.

Keys and values may have fewer heads than the queries (grouped-query attention), each used by
consecutive query heads. With dropout, every query has a seed.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays
from mlx_modops._core.rng import compute_dropout_factors
from mlx_modops._ops.attention.kernels import Attention

# The minimum number of scores in a block of queries.
_MIN_BLOCK_SCORES = 2**20
# The minimum ratio of a block's scores to the key elements, which every block reads.
_MIN_SCORES_PER_KEY_ELEMENT = 4


def attend(attention: Attention, *inputs: Any, first_query: int = 0) -> Arrays:
    """`inputs` is query, key, value, mask and seeds. `first_query` offsets a causal mask."""
    query, key, value, mask, seeds = inputs
    weights, has_visible_key = _compute_softmax(attention, query, key, mask, seeds, first_query)
    output = _matmul_grouped_heads(weights, value.astype(mx.float32))
    return [(output if has_visible_key is None else output * has_visible_key).astype(query.dtype)]


def compute_weights(
    attention: Attention,
    query: mx.array,
    key: mx.array,
    mask: mx.array | None,
    seeds: mx.array | None,
) -> mx.array:
    """The attention weights after dropout, in float32."""
    if 0 in (*query.shape[:3], key.shape[2]):
        return mx.zeros((*query.shape[:3], key.shape[2]))
    weights, has_visible_key = _compute_softmax(attention, query, key, mask, seeds, 0)
    return weights if has_visible_key is None else weights * has_visible_key


def make_additive_mask(
    mask: mx.array, dtype: mx.Dtype, min_maximum: float | None = None
) -> tuple[mx.array, mx.array]:
    """The additive form of `mask`, with fully masked rows zeroed, and which rows are not.

    A row with a maximum below `min_maximum` is shifted to 0, which does not change its softmax.
    """
    if mask.dtype == mx.bool_:
        has_visible_key = mask.any(axis=-1, keepdims=True)
        return mx.where(mask == has_visible_key, 0, mx.array(-math.inf, dtype)), has_visible_key
    row_maxima = mx.stop_gradient(mask).max(axis=-1, keepdims=True)
    has_visible_key = row_maxima != -math.inf
    mask = mask if min_maximum is None else mask - mx.where(row_maxima < min_maximum, row_maxima, 0)
    return mx.where(has_visible_key, mask, 0).astype(dtype), has_visible_key


def get_block_length(query: mx.array, key: mx.array) -> int:
    scores_per_query = query.shape[0] * query.shape[1] * key.shape[2]
    return max(_MIN_SCORES_PER_KEY_ELEMENT * key.shape[3], _MIN_BLOCK_SCORES // scores_per_query, 1)


class BlockedAttention(NamedTuple):
    """The passes of `attend` over blocks of queries, in memory linear in the sequence length."""

    attention: Attention

    def forward(self, *inputs: mx.array) -> Arrays:
        results = [inputs[0]]
        for rows, _, block in _iterate_blocks(self.attention, *inputs):
            # Without this dependency, MLX would keep the scores of all blocks in memory at once.
            block = _add_dependencies(block, results[-1:])
            (result,) = attend(self.attention, *block, first_query=rows.start)
            results.append(result.astype(inputs[0].dtype))
        return [mx.concatenate(results[1:], axis=2)]

    def compute_gradients(self, cotangent: mx.array, saved: Arrays, *inputs: mx.array) -> Arrays:
        return _compute_gradients((0, 1, 2), self.attention, cotangent, *inputs)

    def compute_mask_gradient(
        self, cotangent: mx.array, saved: Arrays, *inputs: mx.array
    ) -> Arrays:
        return _compute_gradients((3,), self.attention, cotangent, *inputs)


def _compute_gradients(
    input_indices: tuple[int, ...], attention: Attention, cotangent: mx.array, *inputs: mx.array
) -> Arrays:
    """The gradients of the inputs at `input_indices`. Each block's scores are recomputed."""
    totals = [mx.zeros(inputs[i].shape) for i in input_indices]
    for rows, keys, block in _iterate_blocks(attention, *inputs):
        block = _add_dependencies(block, totals)

        def attend_block(
            *arrays: mx.array, block: Arrays = block, first_query: int = rows.start
        ) -> Arrays:
            replaced = dict(enumerate(block)) | dict(zip(input_indices, arrays, strict=True))
            return attend(attention, *replaced.values(), first_query=first_query)

        primals = [block[i].astype(mx.float32) for i in input_indices]
        dtype = mx.float32 if 0 in input_indices else block[0].dtype
        _, block_gradients = mx.vjp(attend_block, primals, [cotangent[:, :, rows].astype(dtype)])
        for total, i, gradient in zip(totals, input_indices, block_gradients, strict=True):
            total[:, :, keys if i in (1, 2) else _get_row_slice(total, rows)] += gradient
    return totals


def _iterate_blocks(
    attention: Attention, *inputs: mx.array
) -> Iterator[tuple[slice, slice, Arrays]]:
    """Each block's query slice, its slice of visible keys, and the inputs restricted to both."""
    query, key, value, mask, seeds = inputs
    length = get_block_length(query, key)
    float32_operands = [each.astype(mx.float32) for each in (key, value)]
    for start in range(0, query.shape[2], length):
        rows = slice(start, start + length)
        keys = slice(rows.stop if attention.is_causal else None)
        mask_and_seeds = (
            None if each is None else each[:, :, _get_row_slice(each, rows)]
            for each in (mask, seeds)
        )
        key_and_value = (each[:, :, keys] for each in float32_operands)
        yield rows, keys, [query[:, :, rows], *key_and_value, *mask_and_seeds]


def _get_row_slice(array: mx.array, rows: slice) -> slice:
    return rows if array.shape[2] > 1 else slice(None)


def _add_dependencies(arrays: Arrays, dependencies: Arrays) -> Arrays:
    dependents = iter(mx.depends([each for each in arrays if each is not None], [*dependencies]))
    return [None if each is None else next(dependents) for each in arrays]


def _compute_softmax(
    attention: Attention,
    query: mx.array,
    key: mx.array,
    mask: mx.array | None,
    seeds: mx.array | None,
    first_query: int,
) -> tuple[mx.array, mx.array | None]:
    """The weights, valid only in rows that have a visible key, and which rows those are."""
    scaled = query.astype(mx.float32) * attention.scale
    scores = _matmul_grouped_heads(scaled, key.astype(mx.float32).swapaxes(-1, -2))
    has_visible_key = None
    if attention.is_causal:
        query_indices = mx.arange(first_query, first_query + query.shape[2])
        is_visible = mx.arange(key.shape[2]) <= query_indices[:, None]
        scores = scores + mx.where(is_visible, 0, -math.inf)
    elif mask is not None:
        mask, has_visible_key = make_additive_mask(mask, mx.float32)
        scores = scores + mask
    weights = mx.softmax(scores, axis=-1)
    if seeds is not None:
        weights = weights * compute_dropout_factors(attention.dropout, seeds, key.shape[2])
    return weights, has_visible_key


def _matmul_grouped_heads(left: mx.array, right: mx.array) -> mx.array:
    """A matmul that stacks all heads of `left` that use the same head of `right` as one matrix."""
    row_count = left.shape[1] // right.shape[1] * left.shape[2]
    product = left.reshape(*right.shape[:2], row_count, left.shape[-1]) @ right
    return product.reshape(*left.shape[:3], right.shape[-1])
