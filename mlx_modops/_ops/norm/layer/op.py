"""Layer norm over the last axis."""

import math
from functools import partial

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays, Differentiable
from mlx_modops._core.plans import Executor
from mlx_modops._core.window import Shape
from mlx_modops._gpu.self_test import (
    SelfTest,
    compare_with_reference,
    create_test_values,
    is_kernel_usable,
)
from mlx_modops._ops._shared.row_sums import broadcast_rows
from mlx_modops._ops.norm.channel.op import center_values, plan_channel_norm, unify_dtypes
from mlx_modops._ops.norm.channel.tiles import Norm
from mlx_modops._ops.norm.layer import kernels
from mlx_modops._ops.norm.layer.kernels import Variant
from mlx_modops._ops.norm.parameter_gradients import add_parameter_reduction

# A row longer than `kernels.MAX_LENGTH` is reshaped to at most this many columns.
_MAX_COLUMNS = 128
# Reductions over blocks shorter than this are slow on the CPU.
_MIN_BLOCK_SIZE = 256


def plan_layer_norm(
    eps: float, input: mx.array, weight: mx.array | None, bias: mx.array | None
) -> Executor:
    if input.shape[-1] > kernels.MAX_LENGTH:
        return _plan_long_rows(eps, input.shape)
    variant = Variant.from_inputs(input, *unify_dtypes(weight, bias))
    if not is_kernel_usable("layer_norm", _build_self_test, variant):
        return lambda *arrays: _compute_reference(eps, *arrays)[0]
    executor = _create_kernel_op(eps, variant, input.shape).plan(input, weight, bias)
    return lambda input, weight, bias: executor(input, *unify_dtypes(weight, bias))


def _plan_long_rows(eps: float, shape: Shape) -> Executor:
    """A row that does not fit in registers is normalized as one group of a group norm."""
    column_count, no_vectors = math.gcd(shape[-1], _MAX_COLUMNS), [None] * 4
    grouped_shape = (math.prod(shape[:-1]), shape[-1] // column_count, column_count)
    norm = Norm(column_count, False, 0, eps)
    executor = plan_channel_norm("layer_norm", norm, mx.zeros(grouped_shape), *no_vectors)

    def execute(input: mx.array, weight: mx.array | None, bias: mx.array | None) -> mx.array:
        (normalized,) = executor(input.astype(mx.float32).reshape(grouped_shape), *no_vectors)
        return _apply_affine(normalized.reshape(shape), weight, bias).astype(input.dtype)

    return execute


def _compute_reference(
    eps: float, input: mx.array, weight: mx.array | None, bias: mx.array | None
) -> Arrays:
    length, values = input.shape[-1], input.astype(mx.float32)
    max_block_count = min(math.isqrt(length), length // _MIN_BLOCK_SIZE + 1)
    block_count = next(n for n in range(max_block_count, 0, -1) if length % n == 0)

    def compute_mean(addends: mx.array) -> mx.array:
        """Blocked summation, because one sequential sum accumulates rounding error on the CPU."""
        block_sums = mx.unflatten(addends, -1, (block_count, -1)).sum(axis=-1)
        return block_sums.sum(axis=-1, keepdims=True) / length

    centered, _, variance = center_values(values, compute_mean)
    return [_apply_affine(centered * mx.rsqrt(variance + eps), weight, bias).astype(input.dtype)]


def _apply_affine(normalized: mx.array, weight: mx.array | None, bias: mx.array | None) -> mx.array:
    def broadcast_to_rows(parameter: mx.array) -> mx.array:
        return broadcast_rows(parameter.astype(mx.float32), (1, *normalized.shape)).squeeze(0)

    normalized = normalized if weight is None else normalized * broadcast_to_rows(weight)
    return normalized if bias is None else normalized + broadcast_to_rows(bias)


def _create_kernel_op(eps: float, variant: Variant, shape: Shape) -> Differentiable:
    launches = kernels.plan_launches(eps, variant, shape)
    rule = add_parameter_reduction(launches.compute_gradients, variant)
    return Differentiable(partial(_compute_reference, eps), launches.forward, {(0, 1, 2): rule})


def _build_self_test(variant: Variant) -> SelfTest:
    parameter = create_test_values((variant.length,), variant.parameter_dtype)
    parameters = [parameter if flag else None for flag in (variant.has_weight, variant.has_bias)]
    # Two thread groups, so that the parameters' partial sums need their reduction.
    row_count = kernels.count_group_rows(variant.length) + 3
    input = create_test_values((row_count, variant.length), variant.dtype)
    op = _create_kernel_op(0.1, variant, input.shape)
    return compare_with_reference(op, [input, *parameters])
