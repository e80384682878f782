"""Elementwise and channelwise dropout. Both use MLX's global RNG state."""

import mlx.core as mx

from mlx_modops._core.arguments import check_addressable, get_float_dtype, parse_flag, parse_float
from mlx_modops._core.layout import IMAGE_RANK, apply_elementwise, guess_channels_last
from mlx_modops._core.op_context import OpContext
from mlx_modops._core.plans import Executor, run_cached_plan
from mlx_modops._ops.elementwise.activation.functional import wrap_in_place
from mlx_modops._ops.elementwise.dropout.op import plan_dropout
from mlx_modops._ops.elementwise.kernels import Dropout


def dropout(
    context: OpContext,
    /,
    input: mx.array,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> mx.array:
    """Zeroes each element with probability `p`, and divides the others by `1 - p`.

    It advances `mx.random.state`, so `mx.compile` must have that in its `inputs` and `outputs`. To
    checkpoint it, use `mlx_modops.checkpoint`.

    Args:
        input: Any shape.
        p: From 0 to 1.
        training: If False, the result is `input`.
        inplace: As in `relu`.
    """
    return run_cached_plan(_plan_elementwise, context, (input,), p, training, inplace)


def _plan_elementwise(
    context: OpContext, input: mx.array, p: float, training: bool, inplace: bool
) -> Executor:
    if not _parse_is_active(context.op, input, p, training, inplace):
        return _return_input
    check_addressable(context.op, input=input.shape)
    executor = plan_dropout(context.op, Dropout(float(p), by_channel=False), input)
    if context.layout.is_channels_last or input.ndim < 3:
        return wrap_in_place(executor, inplace)
    transposed = Dropout(float(p), by_channel=False, is_transposed=True)
    is_image = input.ndim >= IMAGE_RANK

    def execute_transposed(values: mx.array) -> mx.array:
        matrices = values.flatten(2) if is_image else values
        return run_cached_plan(_plan_transposed, transposed, (matrices,), context.op).reshape(
            values.shape
        )

    def execute(input: mx.array) -> mx.array:
        """The mask's index order depends only on the rank, not on the inferred memory order."""
        has_default_order = guess_channels_last(input) == is_image
        return apply_elementwise(executor if has_default_order else execute_transposed, input)

    return wrap_in_place(execute, inplace)


def _plan_transposed(dropout: Dropout, input: mx.array, op: str) -> Executor:
    return plan_dropout(op, dropout, input)


def channel_dropout(
    context: OpContext,
    /,
    input: mx.array,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> mx.array:
    """As `dropout`, but each channel of each sample is kept or zeroed as a whole.

    Args:
        input: `(N | C | {spatial})` or `(| C | {spatial})`.
    """
    return run_cached_plan(_plan_channelwise, context, (input,), p, training, inplace)


def _plan_channelwise(
    context: OpContext, input: mx.array, p: float, training: bool, inplace: bool
) -> Executor:
    op, layout, rank = context
    is_active = _parse_is_active(op, input, p, training, inplace)
    if input.ndim not in (rank + 1, rank + 2):
        shapes = context.format_shapes("(N | C | {spatial}) or (| C | {spatial})")
        raise ValueError(f"{op}: input must have shape {shapes}, got {input.shape}")
    if not is_active:
        return _return_input
    # `dropout2d` interprets three axes as (N, C, L) in PyTorch, and as (H, W, C) in MLX.
    is_batched = input.ndim == rank + 2 or (rank == 2 and not layout.is_channels_last)
    executor = plan_dropout(
        op, Dropout(float(p), by_channel=True), layout.to_channels_last(input, is_batched)
    )
    return wrap_in_place(layout.wrap_executor(executor, is_batched), inplace)


def _return_input(input: mx.array) -> mx.array:
    return input


def _parse_is_active(op: str, input: mx.array, p: float, training: bool, inplace: bool) -> bool:
    """Validate the arguments, and return whether dropout is active."""
    get_float_dtype(op, "input", input)
    parse_flag(op, "inplace", inplace)
    p = parse_float(op, "p", p, 0, 1)
    return parse_flag(op, "training", training) and p > 0
