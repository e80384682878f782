"""Adaptive max pooling, whose windows are the row ranges of resampling matrices."""

import math
from functools import lru_cache, partial

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays, Differentiable, Function
from mlx_modops._core.limits import CACHE_SIZE
from mlx_modops._core.resampling.matrix import ResamplingMatrices
from mlx_modops._core.resampling.pooling import AdaptiveMean
from mlx_modops._core.window import Window
from mlx_modops._gpu import dialects
from mlx_modops._gpu.column_reductions import find_column_maxima
from mlx_modops._gpu.launcher import get_vector_width
from mlx_modops._gpu.self_test import (
    SelfTest,
    combine_self_tests,
    compare_with_reference,
    create_test_values,
    is_kernel_usable,
)
from mlx_modops._ops.pooling import max_reference
from mlx_modops._ops.pooling.adaptive import kernels
from mlx_modops._ops.pooling.max.op import create_max_pool_reference

_OP = "adaptive_max_pool"


def plan_adaptive_max_pool(
    input: mx.array, matrices: ResamplingMatrices, return_indices: bool
) -> Function:
    """Plan the maxima and, with `return_indices`, their flat spatial indices."""
    if input.size == 0 or not all(matrix.output_size for matrix in matrices):
        return partial(
            max_reference.create_empty_results,
            spatial=tuple(matrix.output_size for matrix in matrices),
        )
    if all(matrix.output_size == 1 for matrix in matrices):
        return _plan_global(input, matrices, return_indices)
    return _plan_windowed(input, matrices, return_indices)


def _plan_windowed(input: mx.array, matrices: ResamplingMatrices, return_indices: bool) -> Function:
    vector_width = get_vector_width(input.dtype, input.shape[-1])
    split_count = kernels.choose_split_count(
        matrices, input.shape, vector_width, dialects.get_dialect().core_count
    )
    if is_kernel_usable(_OP, _create_self_test, input.dtype, vector_width, split_count):
        return _create_kernel_op(matrices, split_count).plan_results(1 + return_indices, input)
    return _create_reference_op(matrices, return_indices).plan_results(1 + return_indices, input)


def _plan_global(input: mx.array, matrices: ResamplingMatrices, return_indices: bool) -> Function:
    vector_width = get_vector_width(input.dtype, input.shape[-1])
    if is_kernel_usable(_OP, _create_global_self_test, input.dtype, vector_width):
        return _create_global_kernel_op(matrices).plan_results(1 + return_indices, input)
    pixels = input.flatten(1, -2)
    op = _create_reference_op((AdaptiveMean(pixels.shape[1], 1),), return_indices)
    return partial(_pool_flattened, op.plan_results(1 + return_indices, pixels))


def _pool_flattened(pool: Function, images: mx.array) -> Arrays:
    """Apply the global `pool` to `images`, with their spatial axes flattened into one."""
    shape = (len(images), *[1] * (images.ndim - 2), images.shape[-1])
    return [result.reshape(shape) for result in pool(images.flatten(1, -2))]


@lru_cache(CACHE_SIZE)
def _create_reference_op(matrices: ResamplingMatrices, return_indices: bool) -> Differentiable:
    if not any(matrix.input_size % matrix.output_size for matrix in matrices):
        window = Window.from_tile_shape(
            [matrix.input_size // matrix.output_size for matrix in matrices]
        )
        return create_max_pool_reference(window, return_indices)

    def reference(input: mx.array) -> Arrays:
        return max_reference.gather_maxima(matrices, input)[: 1 + return_indices]

    return Differentiable(reference, partial(max_reference.find_maxima, matrices, return_indices))


@lru_cache(CACHE_SIZE)
def _create_kernel_op(matrices: ResamplingMatrices, split_count: int) -> Differentiable:
    def forward(input: mx.array) -> Arrays:
        launches = kernels.plan_launches(matrices, input.shape, input.dtype, split_count)
        return launches.forward(input, launches.forward_table)

    def backward(cotangent: mx.array, saved: Arrays, input: mx.array) -> Arrays:
        launches = kernels.plan_launches(matrices, input.shape, input.dtype, split_count)
        return launches.backward(cotangent, *saved, launches.backward_table)

    return Differentiable(partial(max_reference.gather_maxima, matrices), forward, {(0,): backward})


@lru_cache(CACHE_SIZE)
def _create_global_kernel_op(matrices: ResamplingMatrices) -> Differentiable:
    flat_matrices = (AdaptiveMean(math.prod(matrix.input_size for matrix in matrices), 1),)
    reference = partial(_pool_flattened, partial(max_reference.gather_maxima, flat_matrices))
    return Differentiable(reference, find_column_maxima, _create_kernel_op(matrices, 1).backward)


def _create_global_self_test(dtype: mx.Dtype, vector_width: int) -> SelfTest:
    """Covers the one-pass reduction, the two-pass reduction and channels-first strides."""
    inputs = [
        create_test_values((2, pixel_count, 3 * vector_width), dtype) for pixel_count in (5, 9000)
    ]
    inputs[1][:, -7, ::2] = 4  # puts the maximum in a later partition
    inputs.append(create_test_values((2, 3 * vector_width, 70), dtype).swapaxes(1, 2))
    ops = (_create_global_kernel_op((AdaptiveMean(input.shape[1], 1),)) for input in inputs)
    return combine_self_tests(
        *(compare_with_reference(op, [input]) for op, input in zip(ops, inputs, strict=True))
    )


def _create_self_test(dtype: mx.Dtype, vector_width: int, split_count: int) -> SelfTest:
    matrices = (AdaptiveMean(3, 2), AdaptiveMean(2, 3), AdaptiveMean(21, 2))
    return compare_with_reference(
        _create_kernel_op(matrices, split_count),
        [create_test_values((2, 3, 2, 21, 3 * vector_width), dtype)],
    )
