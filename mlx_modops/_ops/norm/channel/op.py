"""Batch, instance and group norm, which differ only in their reduction axes."""

import math
from collections.abc import Callable
from functools import partial
from typing import cast

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays, Backward, Differentiable, Function, Inputs
from mlx_modops._core.layout import make_row_major
from mlx_modops._core.window import Shape
from mlx_modops._gpu.self_test import (
    SelfTest,
    combine_self_tests,
    compare_with_reference,
    create_test_values,
    is_kernel_usable,
)
from mlx_modops._ops._shared.epilogue import Activation, apply_activation
from mlx_modops._ops._shared.row_sums import SumRows, broadcast_rows
from mlx_modops._ops.norm.channel import inference_kernels, kernels
from mlx_modops._ops.norm.channel.tiles import Norm, Variant, fits_thread_group
from mlx_modops._ops.norm.parameter_gradients import add_parameter_reduction


def plan_channel_norm(op: str, norm: Norm, input: mx.array, *vectors: mx.array | None) -> Function:
    """Plan for an input (N, ..., C) and an optional weight, bias, running mean and variance.

    The executor returns the output, then any updated running statistics: (C,) with
    `norm.reduces_batch`, otherwise (N, C), with one independent update per sample.
    """
    inputs = input, *_prepare_vectors(*vectors)
    variant = Variant.from_inputs(norm, input, *inputs[1:])
    if not (
        fits_thread_group(norm.channels_per_group, variant.width)
        and is_kernel_usable(op, _build_self_test, variant, norm.reduces_batch)
    ):
        return lambda input, *vectors: _compute_reference(norm, input, *_prepare_vectors(*vectors))
    shape = input.shape
    if variant.is_inference:
        # Reshape outside the custom function, so that axes that cannot be merged are copied once.
        view_shape = (shape[0], math.prod(shape[1:-1]), shape[-1])
        inference = _create_kernel_op(norm, variant, view_shape).plan(*inputs)
        return lambda input, *vectors: [
            inference(input.reshape(view_shape), *_prepare_vectors(*vectors)).reshape(shape)
        ]
    result_count = 3 if variant.updates_running else 1
    executor = _create_kernel_op(norm, variant, shape).plan_results(result_count, *inputs)
    return lambda input, *vectors: executor(make_row_major(input), *_prepare_vectors(*vectors))


def _prepare_vectors(*vectors: mx.array | None) -> Inputs:
    weight, bias, mean, variance = vectors
    if mean is not None and variance is not None:
        mean, variance = unify_dtypes(mx.stop_gradient(mean), mx.stop_gradient(variance))
    return *unify_dtypes(weight, bias), mean, variance


def unify_dtypes(first: mx.array | None, second: mx.array | None) -> Inputs:
    if first is None or second is None or first.dtype == second.dtype:
        return first, second
    return first.astype(mx.float32), second.astype(mx.float32)


def center_values(
    values: mx.array, compute_mean: Callable[[mx.array], mx.array]
) -> tuple[mx.array, mx.array, mx.array]:
    """The centered float32 values, their mean and their variance.

    Corrected two-pass algorithm: the mean of the residuals cancels the first mean's rounding error.
    """
    approximate_mean = mx.stop_gradient(compute_mean(mx.stop_gradient(values)))
    centered = values - approximate_mean
    mean_error = compute_mean(centered)
    centered = centered - mean_error
    return centered, approximate_mean + mean_error, compute_mean(mx.square(centered))


def _compute_reference(norm: Norm, input: mx.array, *vectors: mx.array | None) -> Arrays:
    weight, bias, running_mean, running_var = (
        None if each is None else each.astype(mx.float32) for each in vectors
    )
    sample_count, channel_count = 1 if norm.reduces_batch else input.shape[0], input.shape[-1]
    values = input.astype(mx.float32).reshape(sample_count, -1, channel_count)
    row_count = values.shape[1]

    def compute_group_means(values: mx.array) -> mx.array:
        means = SumRows((row_count,), row_count)(values)
        if norm.channels_per_group == 1:
            return means
        groups = means.reshape(sample_count, -1, norm.channels_per_group)
        return mx.broadcast_to(groups.mean(-1, keepdims=True), groups.shape).reshape(means.shape)

    updated: Arrays = []
    if norm.momentum is None:
        assert running_mean is not None and running_var is not None  # noqa: PT018
        centered, variance = values - running_mean, running_var
    else:
        centered, mean, variance = center_values(values, compute_group_means)
        if running_mean is not None and running_var is not None:
            pairs = (running_mean, mean), (running_var, variance * (row_count / (row_count - 1)))
            shape = (channel_count,) if norm.reduces_batch else (sample_count, channel_count)
            averages = [old * (1 - norm.momentum) + new * norm.momentum for old, new in pairs]
            dtype = cast(mx.array, vectors[2]).dtype
            updated = [mx.stop_gradient(each).reshape(shape).astype(dtype) for each in averages]

    scale = mx.rsqrt(variance + norm.eps) * (1 if weight is None else weight)
    output = centered * broadcast_rows(scale, centered.shape)
    output = output if bias is None else output + broadcast_rows(bias, centered.shape)
    (output,) = apply_activation(norm.activation, output)
    return [output.reshape(input.shape).astype(input.dtype), *updated]


def _create_kernel_op(norm: Norm, variant: Variant, shape: Shape) -> Differentiable:
    reference = partial(_compute_reference, norm)
    if variant.is_inference:
        inference_plan = inference_kernels.plan_launches(norm, variant, shape)
        parameter_rule = add_parameter_reduction(inference_plan.sum_parameter_gradients, variant)
        rules: Backward = {(0,): inference_plan.compute_input_gradient, (1, 2): parameter_rule}
        return Differentiable(reference, inference_plan.forward, rules)
    launches = kernels.plan_launches(norm, variant, shape)
    rule = add_parameter_reduction(launches.compute_gradients, variant)
    return Differentiable(reference, launches.forward, {(0, 1, 2): rule})


def _build_self_test(variant: Variant, reduces_batch: bool) -> SelfTest:
    """Covers one partition (5 rows), several (4500) and, in inference mode, strided input."""
    # 11 packs cover a full and a partial column block of the inference kernels.
    channel_count = (11 if variant.is_inference else 3) * variant.width
    channels_per_group = 3 if variant.is_grouped else 1
    momentum = None if variant.is_inference else 0.5
    activation = Activation(variant.activation, 0.25)
    norm = Norm(channels_per_group, reduces_batch, momentum, 0.1, activation)
    parameter = create_test_values((channel_count,), variant.parameter_dtype)
    running = (
        None
        if variant.running_dtype is None
        else mx.abs(create_test_values((channel_count,), variant.running_dtype))
    )
    vectors = [parameter if flag else None for flag in (variant.has_weight, variant.has_bias)]
    inputs = [create_test_values((2, rows, channel_count), variant.dtype) for rows in (5, 4500)]
    # No value may equal its mean, or rounding would decide the ReLU gradient.
    inputs[0][:, 0] += 1 / 64
    if variant.is_inference:
        inputs.append(create_test_values((2, channel_count, 70), variant.dtype).swapaxes(1, 2))
    vectors += [running, running]
    ops = ((_create_kernel_op(norm, variant, input.shape), input) for input in inputs)
    return combine_self_tests(
        *(
            compare_with_reference(op, [input, *vectors], constant_indices=(3, 4))
            for op, input in ops
        )
    )
