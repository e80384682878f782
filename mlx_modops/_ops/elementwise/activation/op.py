"""Selects the implementation of an activation. Arrays are in the caller's layout."""

from collections.abc import Sequence
from functools import lru_cache, partial

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays, Differentiable
from mlx_modops._core.bits import apply_bit_mask
from mlx_modops._core.layout import (
    Layout,
    apply_elementwise,
    guess_channels_last,
    record_memory_order,
)
from mlx_modops._core.limits import CACHE_SIZE, INDEX_LIMIT
from mlx_modops._core.plans import Executor
from mlx_modops._gpu import dialects
from mlx_modops._gpu.self_test import (
    SelfTest,
    combine_self_tests,
    compare_with_reference,
    create_test_values,
    is_kernel_usable,
)
from mlx_modops._ops._shared.epilogue import Activation, apply_activation, compute_leaky_relu_factor
from mlx_modops._ops.elementwise import kernels

# A smaller slope is 0 in float32, and 0 * inf would propagate NaN through `mx.maximum`.
_MIN_SLOPE = 2.0**-126


def plan_activation(layout: Layout, activation: Activation, input: mx.array) -> Executor:
    """Except for ReLU, each pass needs several MLX ops, which `mx.grad` would not fuse."""
    name = activation.name
    has_kernel = name != "relu" and 0 < input.size <= INDEX_LIMIT
    if has_kernel and is_kernel_usable(name, _build_self_test, name, input.dtype):
        executor = _create_kernel_op(activation).plan(input)
    elif name in ("relu", "relu6") or _MIN_SLOPE <= activation.negative_slope < 1:
        executors = [
            _create_relu_op(activation, is_channels_last, dialects.has_gpu()).plan(input)
            for is_channels_last in (False, True)
        ]
        return (
            executors[0]
            if layout.is_channels_last
            else partial(_dispatch_on_memory_order, executors)
        )
    else:
        executor = _compile_reference(activation)
    return executor if layout.is_channels_last else partial(apply_elementwise, executor)


def _dispatch_on_memory_order(executors: Sequence[Executor], input: mx.array) -> mx.array:
    is_channels_last = guess_channels_last(input)
    return record_memory_order(executors[is_channels_last](input), is_channels_last)


@lru_cache(CACHE_SIZE)
def _compile_reference(activation: Activation) -> Executor:
    return mx.compile(lambda input: apply_activation(activation, input)[0], shapeless=True)


@lru_cache(CACHE_SIZE)
def _create_kernel_op(activation: Activation) -> Differentiable:
    return Differentiable(
        partial(apply_activation, activation),
        partial(kernels.launch_activation, activation),
        {(0,): partial(kernels.launch_activation_gradient, activation)},
    )


def _build_self_test(name: str, dtype: mx.Dtype) -> SelfTest:
    op = _create_kernel_op(Activation(name, 0.25))
    return combine_self_tests(
        *(compare_with_reference(op, [4 * each]) for each in create_self_test_inputs(dtype))
    )


def create_self_test_inputs(dtype: mx.Dtype) -> Arrays:
    """A row-major array and a channels-first view."""
    return [
        create_test_values((3, 29, 11), dtype),
        create_test_values((3, 11, 29), dtype).swapaxes(1, 2),
    ]


@lru_cache(CACHE_SIZE)
def _create_relu_op(activation: Activation, is_channels_last: bool, on_gpu: bool) -> Differentiable:
    """ReLU, ReLU6 or leaky ReLU without `mx.where`, which is slow on the CPU."""
    slope, is_relu6 = activation.negative_slope, activation.name == "relu6"
    uses_where = on_gpu and activation.name == "relu"

    def clamp(input: mx.array) -> mx.array:
        if slope:
            return mx.maximum(input, (input.astype(mx.float32) * slope).astype(input.dtype))
        return mx.clip(input, 0, 6 if is_relu6 else None)

    compiled_clamp = mx.compile(clamp, shapeless=True)

    def forward(input: mx.array) -> Arrays:
        # An op with a scalar operand preserves any memory order.
        return [
            apply_elementwise(compiled_clamp, input, is_channels_last=is_channels_last)
            if slope
            else compiled_clamp(input)
        ]

    def mask_cotangent(input: mx.array, cotangent: mx.array) -> mx.array:
        if slope:
            return cotangent * compute_leaky_relu_factor(slope, input)
        # Select, because MLX's own gradient multiplies, which gives NaN for an infinite cotangent.
        if uses_where:
            return mx.where(input <= 0, 0, cotangent)
        is_clamped = (input <= 0).view(mx.uint8)
        is_clamped = is_clamped | (input >= 6).view(mx.uint8) if is_relu6 else is_clamped
        return apply_bit_mask(cotangent, 1 - is_clamped)

    def compute_gradient(cotangent: mx.array, saved: Arrays, input: mx.array) -> Arrays:
        return [
            apply_elementwise(mask_cotangent, input, cotangent, is_channels_last=is_channels_last)
        ]

    reference = partial(apply_activation, activation)
    return Differentiable(
        reference, forward, {(0,): compute_gradient}, has_transformable_rules=uses_where
    )
