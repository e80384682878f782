"""Cross entropy and the negative log likelihood over the last axis, in float32."""

import math
from functools import partial

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays, Backward, Differentiable
from mlx_modops._core.layout import make_row_major
from mlx_modops._core.limits import INDEX_LIMIT
from mlx_modops._core.plans import Executor
from mlx_modops._core.window import Shape
from mlx_modops._gpu.launcher import cast_indices
from mlx_modops._gpu.self_test import (
    SelfTest,
    compare_with_reference,
    create_test_values,
    is_kernel_usable,
)
from mlx_modops._ops.loss import kernels
from mlx_modops._ops.loss.kernels import Loss, Variant

_SUM_BLOCK_SIZE = 1024


def plan_loss(
    op: str, loss: Loss, scores: mx.array, target: mx.array, weight: mx.array | None
) -> Executor:
    """`target` holds probabilities if it has the rank of `scores`, and else class indices."""
    if target.ndim == scores.ndim:
        return _select_executor(op, loss, scores, target, weight)
    executor = _select_executor(op, loss, scores, cast_indices(target), weight)
    return lambda scores, ids, weight: executor(scores, mx.stop_gradient(cast_indices(ids)), weight)


def _select_executor(
    op: str, loss: Loss, scores: mx.array, target: mx.array, weight: mx.array | None
) -> Executor:
    if scores.size > INDEX_LIMIT:
        return partial(_compute_in_chunks, op, loss)
    self_test_loss = loss._replace(ignore_index=1, smoothing=0.25 * (loss.smoothing > 0))
    variant = Variant.from_inputs(scores, target, weight)
    if not (scores.size and is_kernel_usable(op, _build_self_test, self_test_loss, variant)):
        return lambda *arrays: _compute_reference(loss, *arrays)[0]
    executor = _create_kernel_op(loss, variant, scores.shape).plan(scores, target, weight)
    if scores.ndim <= 2:
        return executor
    # Copy scores that are not channels last once here, instead of once in each pass.
    return lambda scores, *others: executor(make_row_major(scores), *others)


def _compute_in_chunks(
    op: str, loss: Loss, scores: mx.array, target: mx.array, weight: mx.array | None
) -> mx.array:
    """Splits the rows into chunks of at most `INDEX_LIMIT` scores, which a kernel can address."""
    class_count, unreduced = scores.shape[-1], loss._replace(reduction="none", dtype=mx.float32)
    rows = scores.reshape(-1, class_count)
    targets = target.reshape(len(rows), *target.shape[scores.ndim - 1 :])
    split_indices = tuple(range(0, len(rows), INDEX_LIMIT // class_count))[1:]
    chunks = zip(rows.split(split_indices), targets.split(split_indices), strict=True)
    losses = mx.concatenate(
        [_select_executor(op, unreduced, *chunk, weight)(*chunk, weight) for chunk in chunks]
    )
    labels = _Labels(loss, scores, target, weight)
    return _reduce_losses(loss, losses.reshape(scores.shape[:-1]), labels)


class _Labels:
    """Per-row values derived from the target.

    Attributes:
        index: The target class, clipped into range, with a last axis of 1. None for probabilities.
        is_counted: Whether the target differs from `ignore_index`.
        weights: The target's class weight, which is the row's term in the divisor of a mean.
        validity: 1, or NaN for an out-of-range class. As a factor, it makes the gradient NaN too.
    """

    def __init__(
        self, loss: Loss, scores: mx.array, target: mx.array, weight: mx.array | None
    ) -> None:
        self.index, self.validity = None, mx.array(1.0)
        self.is_counted = mx.array(True)
        self.weights = mx.array(1.0)
        if target.ndim < scores.ndim:
            index = mx.clip(mx.stop_gradient(target), 0, scores.shape[-1] - 1)
            self.index, self.is_counted = index[..., None], target != loss.ignore_index
            self.validity = mx.where(mx.logical_and(self.is_counted, index != target), math.nan, 1)
            if weight is not None:
                weights = mx.take_along_axis(weight.astype(mx.float32), index.flatten(), axis=0)
                self.weights = weights.reshape(index.shape)


def _compute_reference(
    loss: Loss, scores: mx.array, target: mx.array, weight: mx.array | None
) -> Arrays:
    labels = _Labels(loss, scores, target, weight)
    if loss.takes_logits and scores.size:
        # Subtracting the maximum first preserves small differences between large logits.
        scores = scores.astype(mx.float32) - mx.stop_gradient(scores).max(axis=-1, keepdims=True)
        log_sum_exp = mx.logsumexp(scores, axis=-1, keepdims=True)
    else:
        log_sum_exp = mx.array(0.0)
    class_losses = log_sum_exp - scores if weight is None else (log_sum_exp - scores) * weight

    if labels.index is None:
        losses = (class_losses * target).sum(axis=-1)
    else:
        target_scores = mx.take_along_axis(scores, labels.index, axis=-1).astype(mx.float32)
        losses = (log_sum_exp - target_scores).squeeze(-1) * labels.weights
    if loss.smoothing:
        losses = losses * (1 - loss.smoothing) + class_losses.mean(axis=-1) * loss.smoothing
    losses = mx.where(labels.is_counted, losses * labels.validity, 0.0)
    return [_reduce_losses(loss, losses, labels)]


def _reduce_losses(loss: Loss, losses: mx.array, labels: _Labels) -> mx.array:
    if loss.reduction == "sum":
        losses = _sum_in_blocks(losses)
    elif loss.reduction == "mean":
        counts, _ = mx.broadcast_arrays(mx.where(labels.is_counted, labels.weights, 0), losses)
        total = _sum_in_blocks(counts)
        # If all rows are ignored, the mean is NaN and the gradient is zero, as in PyTorch.
        losses = _sum_in_blocks(losses / mx.where(labels.is_counted, total, 1.0)) + 0 / total
    return losses.astype(loss.dtype)


def _sum_in_blocks(values: mx.array) -> mx.array:
    """Blocked summation: the CPU's sequential float32 sum loses accuracy and saturates at 2**24."""
    while values.size > _SUM_BLOCK_SIZE:
        padded = mx.pad(values.flatten(), (0, -values.size % _SUM_BLOCK_SIZE))
        values = padded.reshape(-1, _SUM_BLOCK_SIZE).sum(axis=1)
    return values.sum()


def _create_kernel_op(loss: Loss, variant: Variant, shape: Shape) -> Differentiable:
    launches = kernels.plan_launches(loss, variant, shape)
    # Probabilities and class weights are rarely trained, so the reference differentiates them.
    reference_indices = (1, 2) if variant.has_probabilities else (2,)
    rules: Backward = {(0,): launches.compute_gradient, reference_indices: None}
    return Differentiable(partial(_compute_reference, loss), launches.forward, rules)


def _build_self_test(loss: Loss, variant: Variant) -> SelfTest:
    shape = (9, variant.find_min_class_count())
    if variant.has_probabilities:
        target = mx.abs(create_test_values(shape, variant.target_dtype)) / shape[1]
    else:
        target = mx.array([row * 5 % shape[1] for row in range(shape[0])], variant.target_dtype)
    weight = (
        None
        if variant.weight_dtype is None
        else mx.abs(create_test_values(shape[1:], variant.weight_dtype)) + 1
    )
    inputs = [create_test_values(shape, variant.dtype), target, weight]
    return compare_with_reference(
        _create_kernel_op(loss, variant, shape), inputs, constant_indices=(1, 2)
    )
