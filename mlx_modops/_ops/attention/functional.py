"""Scaled dot-product attention."""

import math

import mlx.core as mx

from mlx_modops._core.arguments import (
    FLOAT_DTYPES,
    check_addressable,
    check_array,
    parse_flag,
    parse_float,
    promote_dtypes,
)
from mlx_modops._core.plans import Executor, run_cached_plan
from mlx_modops._core.window import Shape
from mlx_modops._ops.attention.kernels import Attention
from mlx_modops._ops.attention.op import add_seeds, plan_attention

_OP = "scaled_dot_product_attention"


def scaled_dot_product_attention(
    query: mx.array,
    key: mx.array,
    value: mx.array,
    attn_mask: mx.array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> mx.array:
    """`softmax(scale * query @ key.T + mask) @ value`, in memory linear in `L` and `S`.

    Args:
        query: `(..., L, E)`. The leading axes of all three broadcast.
        key: `(..., S, E)`.
        value: `(..., S, Ev)`.
        attn_mask: Broadcasts to `(..., L, S)`. Booleans are True where a query may attend to a key,
            and floats are added to the scores. A fully masked query gives zeros.
        dropout_p: The probability of dropping each weight, in training or not. See `dropout`.
        is_causal: Whether query `i` attends only to keys up to `i`. It excludes `attn_mask`.
        scale: `1 / sqrt(E)` by default.
        enable_gqa: Grouped-query attention: keys and values may have fewer heads (axis -3), each
            used by consecutive query heads.

    Returns:
        `(..., L, Ev)`.
    """
    arrays = query, key, value, attn_mask
    return run_cached_plan(_plan_call, _OP, arrays, dropout_p, is_causal, scale, enable_gqa)


def _plan_call(
    op: str,
    query: mx.array,
    key: mx.array,
    value: mx.array,
    attn_mask: mx.array | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Executor:
    for name, array in (("query", query), ("key", key), ("value", value)):
        if check_array(op, name, array).ndim < 2:
            raise ValueError(f"{op}: {name} must have shape (..., length, size), got {array.shape}")
    has_additive_mask = attn_mask is not None and check_mask(op, "attn_mask", attn_mask) != mx.bool_
    additive_mask = attn_mask if has_additive_mask else None
    dtype = promote_dtypes(
        op, ["attn_mask"], query=query, key=key, value=value, attn_mask=additive_mask
    )
    (query_count, size), key_count = query.shape[-2:], key.shape[-2]
    if key.shape[-1] != size or value.shape[-2] != key_count:
        raise ValueError(
            f"{op}: query, key and value must have shapes (..., L, E), (..., S, E) and "
            f"(..., S, Ev), got {query.shape}, {key.shape} and {value.shape}"
        )
    is_causal = parse_flag(op, "is_causal", is_causal)
    if is_causal and attn_mask is not None:
        raise ValueError(f"{op}: attn_mask must be None with is_causal; merge the two masks")
    scale = max(size, 1) ** -0.5 if scale is None else parse_float(op, "scale", scale)
    attention = Attention(scale, is_causal, parse_float(op, "dropout_p", dropout_p, 0, 1))

    leading, key_leading = _broadcast_leading_axes(
        query, key, value, parse_flag(op, "enable_gqa", enable_gqa)
    )
    shape = (*leading, query_count, value.shape[-1])
    check_addressable(
        op, query=(*leading, query_count, size), key=(*key_leading, key_count, size), output=shape
    )
    scores_shape = *leading, query_count, key_count
    reshape_mask = None if attn_mask is None else _plan_mask(attn_mask.shape, scores_shape)

    def reshape_inputs(
        query: mx.array, key: mx.array, value: mx.array, mask: mx.array | None
    ) -> tuple[mx.array, mx.array, mx.array, mx.array | None]:
        return (
            _reshape_to_4d(query.astype(dtype), leading),
            _reshape_to_4d(key.astype(dtype), key_leading),
            _reshape_to_4d(value.astype(dtype), key_leading),
            None if reshape_mask is None else reshape_mask(mask),
        )

    inputs = reshape_inputs(query, key, value, attn_mask)
    seeds = mx.zeros(inputs[0].shape[:3], mx.uint32) if attention.dropout else None
    attend = plan_attention(attention, *inputs, seeds)

    def execute(*arrays: mx.array) -> mx.array:
        inputs = reshape_inputs(*arrays)
        return attend(*add_seeds(op, attention, *inputs)).reshape(shape)

    return execute


def check_mask(op: str, name: str, mask: mx.array) -> mx.Dtype:
    dtype = check_array(op, name, mask).dtype
    if dtype != mx.bool_ and dtype not in FLOAT_DTYPES:
        raise TypeError(f"{op}: {name} must be bool, float32, float16 or bfloat16, got {dtype}")
    return dtype


def broadcast_in_float32(array: mx.array, shape: Shape) -> mx.array:
    """`mx.broadcast_to`, with a gradient that is summed in float32."""
    upcast = array if array.dtype == mx.bool_ else array.astype(mx.float32)
    return mx.broadcast_to(upcast, shape).astype(array.dtype)


def _broadcast_leading_axes(
    query: mx.array, key: mx.array, value: mx.array, enable_gqa: bool
) -> tuple[Shape, Shape]:
    """The leading axes of the output, and those of the keys and values, with their head count."""
    shapes = [each.shape[:-2] for each in (query, key, value)]
    if shapes[0] == shapes[1] == shapes[2]:
        return shapes[0], shapes[0]
    head_counts = [shape[-1] if shape else 1 for shape in shapes]
    query_heads = head_counts[0] if head_counts[0] != 1 else math.lcm(*head_counts)
    key_heads = math.lcm(*head_counts[1:])
    is_grouped = enable_gqa and key_heads > 0 and head_counts[0] % key_heads == 0
    try:
        batch_shape = mx.broadcast_shapes(*(shape[:-1] for shape in shapes))
        if not is_grouped:
            mx.broadcast_shapes(*((each,) for each in head_counts))
    except ValueError:
        advice = "heads must divide the query's" if enable_gqa else "grouped heads need enable_gqa"
        raise ValueError(
            f"{_OP}: the leading axes of query, key and value must broadcast, and {advice}, "
            f"got {query.shape}, {key.shape} and {value.shape}"
        ) from None
    return (*batch_shape, query_heads), (*batch_shape, key_heads)


def _reshape_to_4d(array: mx.array, leading: Shape) -> mx.array:
    """Broadcast the leading axes to `leading`, and reshape to (N, heads, length, size)."""
    if array.shape[:-2] != leading:
        if array.ndim > 2 and 1 < array.shape[-3] < leading[-1]:
            grouped_shape = (*array.shape[:-2], leading[-1] // array.shape[-3], *array.shape[-2:])
            array = broadcast_in_float32(mx.expand_dims(array, -3), grouped_shape).flatten(-4, -3)
        array = broadcast_in_float32(array, (*leading, *array.shape[-2:]))
    if len(leading) == 2:
        return array
    return array.reshape(math.prod(leading[:-1]), *(leading[-1:] or (1,)), *array.shape[-2:])


def _plan_mask(mask_shape: Shape, scores_shape: Shape) -> Executor:
    """Reshapes the mask to four axes, keeping broadcast axes at length 1 where possible."""
    shape = (1,) * (len(scores_shape) - len(mask_shape)) + mask_shape
    lengths = zip(shape, scores_shape, strict=True)
    if len(shape) > len(scores_shape) or any(m not in (1, n) for m, n in lengths):
        raise ValueError(f"{_OP}: attn_mask must broadcast to {scores_shape}, got {mask_shape}")
    batch_shape = scores_shape[:-3] if math.prod(shape[:-3]) != 1 else shape[:-3]
    leading = (*batch_shape, *shape[-3:-2])
    return lambda array: _reshape_to_4d(array.reshape(shape), leading)
