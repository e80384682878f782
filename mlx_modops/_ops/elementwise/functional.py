"""`add`, `mul` and `cat` that preserve channels-last memory order, which MLX's own ops do not."""

from collections.abc import Sequence

import mlx.core as mx

from mlx_modops._core.arguments import (
    check_length,
    convert_to_float,
    get_copyable_dtype,
    get_float_dtype,
    parse_float,
    parse_int,
    promote_dtypes,
)
from mlx_modops._core.layout import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    Layout,
    guess_channels_last,
    record_memory_order,
)
from mlx_modops._core.limits import INDEX_LIMIT
from mlx_modops._core.op_context import OpContext
from mlx_modops._core.plans import Executor, run_cached_plan


def add(
    context: OpContext, /, input: mx.array, other: mx.array | float, *, alpha: float = 1
) -> mx.array:
    """`input + alpha * other`, broadcast. It is faster than `+` between this library's ops.

    `input` holds floats. `other` may also be a number, or hold integers or booleans.
    """
    return _apply_binary(context, mx.add, input, other, alpha)


def mul(context: OpContext, /, input: mx.array, other: mx.array | float) -> mx.array:
    """`input * other`, as in `add`. It is faster than `*` between this library's ops."""
    return _apply_binary(context, mx.multiply, input, other)


def cat(context: OpContext, /, tensors: Sequence[mx.array], dim: int = 0) -> mx.array:
    """Concatenates along `dim`. It is faster than `mx.concatenate` between this library's ops."""
    op = context.op
    if not isinstance(tensors, (tuple, list)) or not tensors:
        raise TypeError(f"{op}: tensors must be a list of one or more arrays, got {tensors!r:.60}")
    for each in tensors:
        get_copyable_dtype(op, "tensors", each)
    shapes, rank = [each.shape for each in tensors], tensors[0].ndim
    if not -rank <= parse_int(op, "dim", dim, minimum=-INDEX_LIMIT) < rank:
        raise ValueError(f"{op}: dim must be an axis of shape {shapes[0]}, got {dim}")
    axis = int(dim) % rank
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"{op}: tensors must differ only along axis {dim}, got shapes {shapes}")
    try:
        if _infer_layout(context, tensors) == CHANNELS_LAST:
            return record_memory_order(mx.concatenate([*tensors], axis), False)
        moved_axis = [0, rank - 1, *range(1, rank - 1)][axis]
        return CHANNELS_FIRST.from_channels_last(
            mx.concatenate([*map(CHANNELS_FIRST.to_channels_last, tensors)], moved_axis)
        )
    except OverflowError:
        check_length(op, "the joined length of tensors", sum(shape[axis] for shape in shapes))
        raise


def _apply_binary(
    context: OpContext,
    function: Executor,
    input: mx.array,
    other: mx.array | float,
    alpha: float = 1,
) -> mx.array:
    if isinstance(other, mx.array):
        return run_cached_plan(_plan_binary, (context, function), (input, other), alpha)
    scaled_function = _scale_second_operand(context, function, alpha)
    dtype = get_float_dtype(context.op, "input", input)
    scalar = mx.array(convert_to_float(context.op, "other", other))
    return context.layout.apply_elementwise(
        lambda values: scaled_function(values, scalar).astype(dtype), input
    )


def _scale_second_operand(context: OpContext, function: Executor, alpha: float) -> Executor:
    factor = parse_float(context.op, "alpha", alpha)
    return function if factor == 1 else lambda first, second: function(first, factor * second)


def _plan_binary(
    plan_key: tuple[OpContext, Executor], input: mx.array, other: mx.array, alpha: float
) -> Executor:
    context, function = plan_key[0], _scale_second_operand(*plan_key, alpha)
    op, dtype = context.op, get_float_dtype(context.op, "input", input)
    if mx.issubdtype(get_copyable_dtype(op, "other", other), mx.floating):
        dtype = promote_dtypes(op, input=input, other=other)
    lengths = zip(input.shape[::-1], other.shape[::-1], strict=False)
    if any(first != second and 1 not in (first, second) for first, second in lengths):
        raise ValueError(f"{op}: shapes must broadcast, got {input.shape} and {other.shape}")
    rank = max(input.ndim, other.ndim)
    shapes = [(1,) * (rank - each.ndim) + each.shape for each in (input, other)]
    # The gradient of a broadcast is a sum, which Metal would accumulate in half precision.
    compute_dtype = dtype if input.shape == other.shape else mx.float32

    def execute(input: mx.array, other: mx.array) -> mx.array:
        layout = _infer_layout(context, [each for each in (input, other) if each.ndim == rank])
        first = layout.to_channels_last(input.reshape(shapes[0])).astype(compute_dtype)
        second = layout.to_channels_last(other.reshape(shapes[1])).astype(compute_dtype)
        result = function(first, second).astype(dtype)
        return (
            record_memory_order(result, False)
            if layout.is_channels_last
            else layout.from_channels_last(result)
        )

    return execute


def _infer_layout(context: OpContext, arrays: Sequence[mx.array]) -> Layout:
    """CHANNELS_FIRST if moving axis 1 to the end makes the arrays row-major."""
    return (
        CHANNELS_FIRST
        if context.layout == CHANNELS_FIRST and any(map(guess_channels_last, arrays))
        else CHANNELS_LAST
    )
