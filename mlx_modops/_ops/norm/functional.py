"""Normalization."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from mlx_modops._core.arguments import (
    PerAxis,
    check_addressable,
    get_float_dtype,
    parse_flag,
    parse_float,
    parse_int,
    promote_dtypes,
)
from mlx_modops._core.autodiff import Arrays, Inputs
from mlx_modops._core.layout import Layout, record_memory_order
from mlx_modops._core.op_context import OpContext
from mlx_modops._core.plans import Executor, run_cached_plan
from mlx_modops._core.state.guards import Update, commit_updates
from mlx_modops._ops._shared.epilogue import IDENTITY, Activation
from mlx_modops._ops.norm.channel.op import plan_channel_norm
from mlx_modops._ops.norm.channel.tiles import Norm
from mlx_modops._ops.norm.layer.op import plan_layer_norm

_MIXED_PRECISION_ARGUMENTS = ("weight", "bias", "running_mean", "running_var")


def batch_norm(
    context: OpContext,
    /,
    input: mx.array,
    running_mean: mx.array | None,
    running_var: mx.array | None,
    weight: mx.array | None = None,
    bias: mx.array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> mx.array:
    """Normalizes each channel over the whole batch.

    Args:
        input: `(N | C | ...)`.
        running_mean: `(C,)`, or None in training. It has no gradient, and training updates it in
            place: under `mx.compile`, include it in `inputs` and `outputs`.
        running_var: As `running_mean`, for the unbiased variance.
        weight: `(C,)`, the scale of the normalized values.
        bias: `(C,)`, added after scaling.
        training: Whether to use the batch statistics instead of the running statistics.
        momentum: The weight of the batch statistics in the running average.
        eps: Added to the variance.
    """
    uses_input_stats = parse_flag(context.op, "training", training)
    arrays = input, weight, bias, running_mean, running_var
    output, statistics = normalize_channels(context, arrays, True, uses_input_stats, momentum, eps)
    return commit_statistics(context, output, _create_in_place_updates(arrays[3:], statistics))


def instance_norm(
    context: OpContext,
    /,
    input: mx.array,
    running_mean: mx.array | None = None,
    running_var: mx.array | None = None,
    weight: mx.array | None = None,
    bias: mx.array | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> mx.array:
    """Normalizes each channel of each sample of `input`, which is `(N | C | ...)`.

    The other arguments are as in `batch_norm`, with `use_input_stats` for `training`. The running
    statistics are updated with the mean of the per-sample statistics.
    """
    uses_input_stats = parse_flag(context.op, "use_input_stats", use_input_stats)
    arrays = input, weight, bias, running_mean, running_var
    output, statistics = normalize_channels(
        context, arrays, not uses_input_stats, uses_input_stats, momentum, eps
    )
    return commit_statistics(context, output, _create_in_place_updates(arrays[3:], statistics))


def normalize_channels(
    context: OpContext,
    arrays: Inputs,
    reduces_batch: bool,
    uses_input_stats: bool,
    momentum: float,
    eps: float,
    activation: Activation = IDENTITY,
) -> tuple[mx.array, Arrays]:
    """The channels-last output, and any new running statistics.

    Args:
        arrays: The input, weight, bias, running mean and running variance.
        activation: The epilogue, fused into the same kernel.
    """
    options = reduces_batch, uses_input_stats, momentum, eps
    return run_cached_plan(_plan_batch_or_instance_norm, (context, activation), arrays, *options)


def commit_statistics(context: OpContext, output: mx.array, updates: Sequence[Update]) -> mx.array:
    """Store the new running statistics, and return the output in the caller's layout."""
    if updates:
        advice = "For inference, call eval()"
        output = commit_updates(context.op, "the running statistics", advice, output, updates)
    return context.layout.from_channels_last(output)


def _create_in_place_updates(old: Sequence[Any], new: Arrays) -> list[Update]:
    return [Update(each, ..., each, value) for each, value in zip(old, new, strict=False)]


def group_norm(
    context: OpContext,
    /,
    input: mx.array,
    num_groups: int,
    weight: mx.array | None = None,
    bias: mx.array | None = None,
    eps: float = 1e-5,
) -> mx.array:
    """Normalizes each group of adjacent channels of each sample.

    Args:
        input: `(N | C | ...)`.
        num_groups: A divisor of `C`.
        weight: `(C,)`, the scale of the normalized values.
        bias: `(C,)`, added after scaling.
        eps: Added to the variance.
    """
    return normalize_groups(context, input, num_groups, weight, bias, eps)


def normalize_groups(
    context: OpContext,
    input: mx.array,
    num_groups: int,
    weight: mx.array | None,
    bias: mx.array | None,
    eps: float,
    activation: Activation = IDENTITY,
) -> mx.array:
    """`group_norm`, with `activation` as its epilogue."""
    return run_cached_plan(
        _plan_group_norm, (context, activation), (input, weight, bias), num_groups, eps
    )


def _plan_group_norm(
    plan_key: tuple[OpContext, Activation],
    input: mx.array,
    weight: mx.array | None,
    bias: mx.array | None,
    num_groups: int,
    eps: float,
) -> Executor:
    context, activation = plan_key
    op, layout, _ = context
    values = _validate_input(context, input, (weight, bias, None, None))
    group_count, channels = parse_int(op, "num_groups", num_groups, minimum=1), values.shape[-1]
    if channels % group_count:
        raise ValueError(
            f"{op}: num_groups must divide the {channels} channels of input {input.shape}, "
            f"got {group_count}"
            + layout.format_hint("input", _get_other_channels(layout, input) % group_count == 0)
        )
    eps = parse_float(op, "eps", eps, minimum=0)
    norm = Norm(channels // group_count, False, 0, eps, activation)
    if input.size == group_count:
        raise ValueError(f"{op}: a group must have more than one value, got input {input.shape}")
    dtype = values.dtype
    if input.size == 0:
        return _plan_cast(dtype)
    executor = plan_channel_norm(op, norm, values, weight, bias, None, None)
    return layout.wrap_executor(
        lambda values, weight, bias: executor(values.astype(dtype), weight, bias, None, None)[0]
    )


def layer_norm(
    input: mx.array,
    normalized_shape: PerAxis,
    weight: mx.array | None = None,
    bias: mx.array | None = None,
    eps: float = 1e-5,
) -> mx.array:
    """Normalizes over the last axes.

    Args:
        input: `(..., *normalized_shape)`.
        normalized_shape: The lengths of the normalized axes.
        weight: `normalized_shape`, the scale of the normalized values.
        bias: `normalized_shape`, added after scaling.
        eps: Added to the variance.
    """
    return run_cached_plan(
        _plan_layer_norm, "layer_norm", (input, weight, bias), normalized_shape, eps
    )


def _plan_layer_norm(
    op: str,
    input: mx.array,
    weight: mx.array | None,
    bias: mx.array | None,
    normalized_shape: PerAxis,
    eps: float,
) -> Executor:
    get_float_dtype(op, "input", input)
    dtype = promote_dtypes(op, _MIXED_PRECISION_ARGUMENTS, input=input, weight=weight, bias=bias)
    shape = parse_normalized_shape(op, normalized_shape)
    eps = parse_float(op, "eps", eps, minimum=0)
    if input.shape[-len(shape) :] != shape:
        raise ValueError(f"{op}: input must end in normalized_shape {shape}, got {input.shape}")
    for name, array in (("weight", weight), ("bias", bias)):
        if array is not None and array.shape != shape:
            raise ValueError(f"{op}: {name} must have normalized_shape {shape}, got {array.shape}")
    check_addressable(op, input=input.shape)
    if input.size == 0:
        return _plan_cast(dtype)
    executor = plan_layer_norm(eps, input.astype(dtype).flatten(-len(shape)), weight, bias)
    if len(shape) == 1:
        return lambda rows, weight, bias: record_memory_order(
            executor(rows.astype(dtype), weight, bias), False
        )

    def execute(input: mx.array, *parameters: mx.array | None) -> mx.array:
        rows = input.astype(dtype).flatten(-len(shape))
        flat_parameters = (None if each is None else each.flatten() for each in parameters)
        return record_memory_order(executor(rows, *flat_parameters).reshape(input.shape), False)

    return execute


def parse_normalized_shape(op: str, shape: PerAxis) -> tuple[int, ...]:
    lengths = shape if isinstance(shape, (tuple, list)) else [shape]
    if not lengths:
        raise ValueError(f"{op}: normalized_shape must name at least one axis, got {shape!r}")
    return tuple([parse_int(op, "normalized_shape", each, minimum=0) for each in lengths])


def _plan_batch_or_instance_norm(
    plan_key: tuple[OpContext, Activation],
    input: mx.array,
    weight: mx.array | None,
    bias: mx.array | None,
    running_mean: mx.array | None,
    running_var: mx.array | None,
    reduces_batch: bool,
    uses_input_stats: bool,
    momentum: float,
    eps: float,
) -> Callable[..., tuple[mx.array, Arrays]]:
    context, activation = plan_key
    op, layout, _ = context
    vectors = weight, bias, running_mean, running_var
    values = _validate_input(context, input, vectors)
    running = [each for each in vectors[2:] if each is not None]
    momentum, eps = parse_float(op, "momentum", momentum), parse_float(op, "eps", eps, minimum=0)
    if len(running) == 1 or not (running or uses_input_stats):
        condition = "or neither" if uses_input_stats else "unless input statistics are used"
        raise ValueError(f"{op}: running_mean and running_var must both be given, {condition}")
    reduction_size = math.prod(values.shape[1:-1]) * (len(input) if reduces_batch else 1)
    if uses_input_stats and reduction_size == 1:
        raise ValueError(
            f"{op}: statistics need more than one value for each channel, got input {input.shape}"
        )
    dtype = values.dtype
    if input.size == 0:
        return lambda input, *vectors: (layout.to_channels_last(input).astype(dtype), [])
    norm = Norm(1, reduces_batch, momentum if uses_input_stats else None, eps, activation)
    executor = plan_channel_norm(op, norm, values, *vectors)

    def execute(input: mx.array, *vectors: mx.array) -> tuple[mx.array, Arrays]:
        output, *updated = executor(layout.to_channels_last(input).astype(dtype), *vectors)
        if not reduces_batch:
            updated = [each.astype(mx.float32).mean(axis=0) for each in updated]
        return output, updated

    return execute


def _plan_cast(dtype: mx.Dtype) -> Executor:
    """The executor for an empty input."""
    return lambda input, *vectors: input.astype(dtype)


def _validate_input(
    context: OpContext, input: mx.array, vectors: Sequence[mx.array | None]
) -> mx.array:
    """Validate the arrays, and return the input channels last, in the output dtype."""
    op, layout, _ = context
    get_float_dtype(op, "input", input)
    named_vectors = dict(zip(_MIXED_PRECISION_ARGUMENTS, vectors, strict=True))
    dtype = promote_dtypes(op, _MIXED_PRECISION_ARGUMENTS, input=input, **named_vectors)
    if input.ndim < 2:
        shape = layout.format_shapes("(N | C | ...)")
        raise ValueError(f"{op}: input must have shape {shape}, got {input.shape}")
    values = layout.to_channels_last(input.astype(dtype))
    channels = values.shape[-1:]
    for name, array in named_vectors.items():
        if array is not None and array.shape != channels:
            raise ValueError(
                f"{op}: {name} must have shape {channels} (the channels of input {input.shape}), "
                f"got {array.shape}"
                + layout.format_hint("input", array.shape == (_get_other_channels(layout, input),))
            )
    check_addressable(op, input=input.shape)
    return values


def _get_other_channels(layout: Layout, input: mx.array) -> int:
    return layout.opposite.split_shape(input.shape, input.ndim - 2)[1]
