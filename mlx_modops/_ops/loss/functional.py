"""Losses."""

import mlx.core as mx

from mlx_modops._core.arguments import (
    check_array,
    check_shape,
    get_float_dtype,
    parse_float,
    parse_int,
    promote_dtypes,
)
from mlx_modops._core.limits import INDEX_LIMIT
from mlx_modops._core.op_context import OpContext
from mlx_modops._core.plans import Executor, run_cached_plan
from mlx_modops._ops.loss.kernels import Loss
from mlx_modops._ops.loss.op import plan_loss


def cross_entropy(
    context: OpContext,
    /,
    input: mx.array,
    target: mx.array,
    weight: mx.array | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> mx.array:
    """The cross entropy of logits against class indices or class probabilities.

    Args:
        input: Logits: `(C,)`, `(N, C)` or `(N | C | d1, ...)`.
        target: Integer class indices, shaped as `input` without `C`, or float probabilities, shaped
            as `input`. An out-of-range index makes its loss NaN.
        weight: `(C,)`, the class weights.
        size_average: Deprecated in PyTorch, and refused: use `reduction`.
        ignore_index: A class index that is excluded from the loss and from the mean's divisor.
        reduce: As `size_average`.
        reduction: `"mean"`, `"sum"` or `"none"`.
        label_smoothing: The weight of the uniform distribution that is mixed into each target.
    """
    options = size_average, ignore_index, reduce, reduction, label_smoothing
    return run_cached_plan(_plan_call, context, (input, target, weight), True, *options)


def nll_loss(
    context: OpContext,
    /,
    input: mx.array,
    target: mx.array,
    weight: mx.array | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
) -> mx.array:
    """The negative log likelihood of class indices.

    `input` holds log-probabilities, and `target` integers. All else is as in `cross_entropy`.
    """
    options = size_average, ignore_index, reduce, reduction, 0
    return run_cached_plan(_plan_call, context, (input, target, weight), False, *options)


def check_loss_options(
    op: str, size_average: None, ignore_index: int, reduce: None, reduction: str
) -> None:
    if size_average is not None or reduce is not None:
        raise ValueError(
            f"{op}: size_average and reduce must be None, got {size_average!r} and {reduce!r}; "
            "use reduction"
        )
    parse_int(op, "ignore_index", ignore_index, minimum=-INDEX_LIMIT)
    if not isinstance(reduction, str) or reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{op}: reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


def _plan_call(
    context: OpContext,
    input: mx.array,
    target: mx.array,
    weight: mx.array | None,
    takes_logits: bool,
    size_average: None,
    ignore_index: int,
    reduce: None,
    reduction: str,
    label_smoothing: float,
) -> Executor:
    op, layout, _ = context
    check_loss_options(op, size_average, ignore_index, reduce, reduction)
    smoothing = parse_float(op, "label_smoothing", label_smoothing, 0, 1)
    has_indices = mx.issubdtype(check_array(op, "target", target).dtype, mx.integer)
    if not (takes_logits or has_indices):
        raise TypeError(f"{op}: target must be integer classes, got {target.dtype}")
    get_float_dtype(op, "input", input)
    rank = max(input.ndim - 2, 0)
    leading, class_count, spatial = layout.split_shape(input.shape or (0,), rank)
    if class_count == 0:
        shapes = layout.format_shapes("(C,) or (N | C | ...)")
        raise ValueError(f"{op}: input must have shape {shapes} with C > 0, got {input.shape}")
    if target.dtype == mx.bool_:
        raise TypeError(f"{op}: target must be integer classes or float probabilities, got bool")
    if has_indices:
        dtype = promote_dtypes(op, ["weight"], input=input, weight=weight)
        shape = leading + spatial
        if target.shape != shape and not (input.ndim == 1 and target.size == 1):
            other_shape = leading + layout.opposite.split_shape(input.shape, rank)[2]
            raise ValueError(
                f"{op}: a target of class indices must have shape {shape} (input's without C), "
                f"got {target.shape}" + layout.format_hint("input", target.shape == other_shape)
            )
    else:
        dtype = promote_dtypes(op, ["weight"], input=input, target=target, weight=weight)
        meaning = "input's, as floats are probabilities; class indices must be integers"
        check_shape(op, "target", target, input.shape, meaning, layout)
        if ignore_index >= 0:
            raise ValueError(f"{op}: ignore_index={ignore_index} needs a target of class indices")
    if weight is not None:
        check_shape(op, "weight", weight, (class_count,), "one for each class")

    def move_classes_last(scores: mx.array, target: mx.array) -> tuple[mx.array, mx.array]:
        if scores.ndim > 2:
            target = target if has_indices else layout.to_channels_last(target)
            return layout.to_channels_last(scores), target
        return scores, target.squeeze() if has_indices and scores.ndim == 1 else target

    loss = Loss(takes_logits, int(ignore_index), reduction, smoothing, dtype)
    executor = plan_loss(op, loss, *move_classes_last(input, target), weight)
    return lambda scores, target, weight: executor(*move_classes_last(scores, target), weight)
