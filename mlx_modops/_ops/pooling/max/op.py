"""Max pooling: selects the kernels or the reference implementation."""

from functools import lru_cache, partial

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays, Differentiable, Function
from mlx_modops._core.layout import make_row_major
from mlx_modops._core.limits import CACHE_SIZE
from mlx_modops._core.sliding_windows import MIN_REDUCED_ROW_LENGTH
from mlx_modops._core.window import Window
from mlx_modops._gpu.launcher import get_vector_width
from mlx_modops._gpu.self_test import (
    SelfTest,
    compare_with_reference,
    create_test_values,
    is_kernel_usable,
)
from mlx_modops._ops.pooling import max_reference
from mlx_modops._ops.pooling.max import kernels
from mlx_modops._ops.pooling.max.tiled_reference import (
    MAX_LOOPED_TAPS,
    compute_tile_gradient,
    compute_tile_maxima,
)

# For a smaller input, the launch overhead of a loop over taps outweighs its speedup.
_MIN_LOOP_INPUT_SIZE = 2**17


def plan_max_pool(input: mx.array, window: Window, return_indices: bool) -> Function:
    """Plan the maxima and, with `return_indices`, their flat spatial indices."""
    if input.size == 0:
        return partial(
            max_reference.create_empty_results, spatial=window.get_output_shape(input.shape[1:-1])
        )
    vector_width = get_vector_width(input.dtype, input.shape[-1])
    uses_kernels = is_kernel_usable(
        "max_pool", _create_self_test, window, return_indices, input.dtype, vector_width
    )
    op = (_create_kernel_op if uses_kernels else create_max_pool_reference)(window, return_indices)
    return op.plan_results(1 + return_indices, input)


@lru_cache(CACHE_SIZE)
def create_max_pool_reference(window: Window, return_indices: bool) -> Differentiable:
    """The argmax is computed only for a gradient or for `return_indices`."""
    reference = partial(_gather_maxima, window, return_indices)
    find_maxima = partial(max_reference.find_maxima, window.axes, return_indices)
    if window != Window.from_tile_shape(window.shape):
        return Differentiable(reference, lambda input: find_maxima(make_row_major(input)))

    def find_and_save_maxima(input: mx.array) -> Arrays:
        is_loop_slow = window.tap_count > MAX_LOOPED_TAPS or input.size < _MIN_LOOP_INPUT_SIZE
        uses_reduction = (
            is_loop_slow and input.shape[-1] >= MIN_REDUCED_ROW_LENGTH and not return_indices
        )
        input = make_row_major(input)
        results = (
            [compute_tile_maxima(window.shape, input)] if uses_reduction else find_maxima(input)
        )
        return [*results, results[0]]

    return Differentiable(
        reference, find_and_save_maxima, {(0,): partial(compute_tile_gradient, window.shape)}
    )


@lru_cache(CACHE_SIZE)
def _create_kernel_op(window: Window, return_indices: bool) -> Differentiable:
    return Differentiable(
        partial(_gather_maxima, window, return_indices),
        partial(kernels.run_forward, window, return_indices),
        {(0,): partial(kernels.run_backward, window, return_indices)},
    )


def _create_self_test(
    window: Window, return_indices: bool, dtype: mx.Dtype, vector_width: int
) -> SelfTest:
    # With padding, an input shorter than the dilation could give a window of only padding.
    spatial = (
        max(axis.get_test_length(), axis.dilation if axis.low else 1) for axis in window.axes
    )
    input = create_test_values((2, *spatial, vector_width), dtype)
    return compare_with_reference(_create_kernel_op(window, return_indices), [input])


def _gather_maxima(window: Window, return_indices: bool, input: mx.array) -> Arrays:
    return max_reference.gather_maxima(window.axes, input)[: 1 + return_indices]
