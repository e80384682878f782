"""Attention through `mx.fast.scaled_dot_product_attention`, adapted to PyTorch's semantics."""

import io
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays
from mlx_modops._gpu import dialects
from mlx_modops._ops.attention.kernels import Attention
from mlx_modops._ops.attention.reference import make_additive_mask

# On CUDA, MLX fuses the backward pass only if the query count is a multiple of this.
_QUERY_TILE_ROWS = 128
# Mask rows below this are shifted to 0: MLX saves a log-sum-exp, which would lose the row sum, and
# on Metal the lowest float overflows.
_MIN_MASK_MAXIMUM = -1024


def attend(
    attention: Attention, query: mx.array, key: mx.array, value: mx.array, mask: mx.array | None
) -> mx.array | None:
    """None if MLX has no fused kernel, as its unfused attention keeps scores in half precision."""
    if not dialects.has_gpu() or attention.dropout:
        return None
    query_count, key_count, has_visible_key = query.shape[2], key.shape[2], None
    mlx_mask: mx.array | str | None = None
    if attention.is_causal:
        # MLX's causal mask is bottom-right aligned and PyTorch's top-left. They agree if square.
        if query_count > key_count:
            return None
        if query_count < key_count:
            key, value = key[:, :, :query_count], value[:, :, :query_count]
        mlx_mask = "causal"
    elif mask is not None:
        if mx.result_type(mask, query) != query.dtype:
            return None
        mlx_mask, has_visible_key = make_additive_mask(mask, query.dtype, _MIN_MASK_MAXIMUM)
    try:
        output = mx.fast.scaled_dot_product_attention(
            query, key, value, scale=attention.scale, mask=mlx_mask, force_fused=True
        )
    except ValueError:
        return None
    return output if has_visible_key is None else output * has_visible_key


def compute_padded_gradients(
    attention: Attention, cotangent: mx.array, saved: Arrays, *inputs: mx.array
) -> Arrays:
    """The query, key and value gradients, by recomputation with queries padded to whole tiles."""
    query_count = inputs[0].shape[2]

    def pad_rows(
        array: mx.array, row_count: int = query_count + -query_count % _QUERY_TILE_ROWS
    ) -> mx.array:
        return mx.pad(array, [(0, 0), (0, 0), (0, max(0, row_count - array.shape[2])), (0, 0)])

    def attend_padded(query: mx.array, *key_and_value: mx.array) -> mx.array:
        # The padding keys that keep a causal mask square are visible only to padding queries.
        key, value = map(pad_rows, key_and_value) if attention.is_causal else key_and_value
        mask = inputs[3] if inputs[3] is None or inputs[3].shape[2] == 1 else pad_rows(inputs[3])
        output = attend(attention, pad_rows(query), key, value, mask)
        # If MLX refuses, the gradients are unfused zeros, so `detect_support` rejects this route.
        return cotangent if output is None else output[:, :, :query_count]

    return mx.vjp(attend_padded, [*inputs[:3]], [cotangent])[1]


class FusionSupport(NamedTuple):
    """Whether MLX fuses the forward pass in training, and the query padding that fuses backward."""

    is_fused: bool
    padding: int | None = None


def detect_support(attention: Attention, *inputs: mx.array | None) -> FusionSupport:
    """Support depends on the backend, shapes and MLX version, so inspect a traced graph."""
    arrays: list[Any] = [
        each if each is None else mx.zeros(each.shape, each.dtype) for each in inputs
    ]
    cotangent, query_count = attend(attention, *arrays), arrays[0].shape[2]
    if cotangent is None:
        return FusionSupport(is_fused=False)
    output = None

    def attend_unpadded(query: mx.array, key: mx.array, value: mx.array) -> mx.array:
        nonlocal output
        output = attend(attention, query, key, value, arrays[3])
        return cotangent if output is None else output

    _, gradients = mx.vjp(attend_unpadded, arrays[:3], [cotangent])
    if output is None:
        return FusionSupport(is_fused=False)
    if _are_fused(gradients):
        return FusionSupport(True, 0)
    padding = -query_count % _QUERY_TILE_ROWS
    is_fused_with_padding = 0 < padding < query_count and _are_fused(
        compute_padded_gradients(attention, cotangent, [], *arrays)
    )
    return FusionSupport(True, padding if is_fused_with_padding else None)


def _are_fused(gradients: Arrays) -> bool:
    graph = io.StringIO()
    mx.export_to_dot(graph, *gradients)
    return "ScaledDotProductAttentionVJP" in graph.getvalue()
