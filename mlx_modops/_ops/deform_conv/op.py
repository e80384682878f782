"""Deformable convolution: kernel or reference dispatch, and the operand layouts of the kernels."""

import math
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays, Backward, Differentiable
from mlx_modops._core.kernel_mode import allows_tf32
from mlx_modops._core.layout import make_row_major
from mlx_modops._core.limits import CACHE_SIZE
from mlx_modops._core.plans import Executor
from mlx_modops._core.window import Window
from mlx_modops._gpu.self_test import (
    SelfTest,
    compare_with_reference,
    create_test_values,
    is_kernel_usable,
)
from mlx_modops._ops._shared.bias import compute_bias_gradient
from mlx_modops._ops.deform_conv import kernels, reference


def plan_deform_conv(
    input: mx.array,
    offset: mx.array,
    mask: mx.array | None,
    weight: mx.array,
    bias: mx.array | None,
    window: Window,
) -> Executor:
    """The last axis of `offset` is (offset group, tap, y or x); of `mask`, (offset group, tap)."""
    if input.size == 0:
        shape = reference.get_output_shape(input, weight, window)
        return lambda input, *operands: input.reshape(shape)
    groups = input.shape[-1] // weight.shape[-1]
    offset_groups = offset.shape[-1] // (2 * window.tap_count)
    block_channels = math.gcd(weight.shape[-1], input.shape[-1] // offset_groups)
    padded_channels = kernels.get_padded_channel_count(block_channels, input)
    variant = kernels.Variant(
        window,
        groups=groups,
        group_in=weight.shape[-1] // block_channels * padded_channels,
        group_out=weight.shape[0] // groups,
        offset_groups=offset_groups,
        dtype=input.dtype,
        offset_dtype=offset.dtype,
        mask_dtype=None if mask is None else mask.dtype,
        has_bias=bias is not None,
        allows_tf32=allows_tf32(),
    )
    if not is_kernel_usable("deform_conv2d", _create_self_test, variant):
        return reference.create_differentiable(window).plan(input, offset, mask, weight, bias)
    convolve = _create_kernel_op(variant).plan(input, offset, mask, weight, bias)

    def execute(
        input: mx.array,
        offset: mx.array,
        mask: mx.array | None,
        weight: mx.array,
        bias: mx.array | None,
    ) -> mx.array:
        input = _pad_channel_blocks(input, block_channels, padded_channels)
        weight = mx.moveaxis(_pad_channel_blocks(weight, block_channels, padded_channels), 0, -1)
        weight = _pad_channel_blocks(weight, variant.group_out, variant.weight_columns)
        # Three kernels read these, so any copy to channels-last memory is made once, here.
        inputs = input, offset, mask, weight, bias
        return convolve(*(array if array is None else make_row_major(array) for array in inputs))

    return execute


def _pad_channel_blocks(array: mx.array, block_channels: int, padded_channels: int) -> mx.array:
    """Zero-pad each block of `block_channels` channels to `padded_channels`."""
    if padded_channels == block_channels:
        return array
    blocks = mx.unflatten(array, -1, (-1, block_channels))
    return mx.pad(blocks, [(0, 0)] * array.ndim + [(0, padded_channels - block_channels)]).flatten(
        -2
    )


@lru_cache(CACHE_SIZE)
def _create_kernel_op(variant: kernels.Variant) -> Differentiable:
    def compute_reference(
        input: mx.array,
        offset: mx.array,
        mask: mx.array | None,
        weight: mx.array,
        bias: mx.array | None,
    ) -> Arrays:
        grouped = mx.unflatten(weight, -1, (variant.groups, -1))[..., : variant.group_out]
        weight = mx.moveaxis(grouped.flatten(-2), -1, 0)
        return reference.compute_output(variant.window, input, offset, mask, weight, bias)

    def compute_sample_gradients(cotangent: mx.array, saved: Arrays, *inputs: Any) -> Arrays:
        return kernels.launch_sample_gradients(variant, cotangent, *inputs[:4])

    def compute_weight_gradient(cotangent: mx.array, saved: Arrays, *inputs: Any) -> Arrays:
        return [kernels.launch_weight_gradient(variant, cotangent, *inputs[:3])]

    backward: Backward = {
        (0, 1, 2): compute_sample_gradients,
        (3,): compute_weight_gradient,
        (4,): compute_bias_gradient,
    }
    return Differentiable(
        compute_reference, lambda *inputs: [kernels.launch_forward(variant, *inputs)], backward
    )


def _create_self_test(variant: kernels.Variant) -> SelfTest:
    window, dtype, out_channels = variant.window, variant.dtype, variant.groups * variant.group_out
    spatial = [axis.get_test_length() for axis in window.axes]
    grid, point_count = (
        (2, *window.get_output_shape(spatial)),
        variant.offset_groups * window.tap_count,
    )

    def compute_forward(*inputs: Any) -> Arrays:
        """Small inputs use split-K and large ones do not, so test both."""
        unsplit, split = (
            partial(kernels.launch_forward, variant, split_count=n)(*inputs) for n in (1, 2)
        )
        return [(unsplit + split) / 2]

    inputs = [
        create_test_values((2, *spatial, variant.groups * variant.group_in), dtype),
        create_test_values((*grid, 2 * point_count), variant.offset_dtype),
        create_test_values((*grid, point_count), variant.mask_dtype)
        if variant.mask_dtype
        else None,
        create_test_values(variant.weight_shape, dtype),
        create_test_values((out_channels,), dtype) if variant.has_bias else None,
    ]
    return compare_with_reference(
        replace(_create_kernel_op(variant), forward=compute_forward), inputs
    )
