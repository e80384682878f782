"""Dropout. The backward pass regenerates the mask from the same seeds."""

from functools import lru_cache, partial

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays, Differentiable, Function
from mlx_modops._core.limits import CACHE_SIZE, INDEX_LIMIT
from mlx_modops._core.plans import Executor
from mlx_modops._core.rng import compute_dropout_factors, generate_seeds
from mlx_modops._core.state.guards import generate_checked_seeds
from mlx_modops._gpu.launcher import ceil_div
from mlx_modops._gpu.self_test import (
    SelfTest,
    combine_self_tests,
    compare_with_reference,
    create_test_values,
    is_kernel_usable,
)
from mlx_modops._ops.elementwise import kernels
from mlx_modops._ops.elementwise.activation.op import create_self_test_inputs
from mlx_modops._ops.elementwise.kernels import SAMPLES_PER_SEED, Dropout


def plan_dropout(op: str, dropout: Dropout, input: mx.array) -> Executor:
    # Seeds are generated in pairs.
    shape = (2 * ceil_div(_count_random_samples(dropout, input), 2 * SAMPLES_PER_SEED),)
    is_addressable = 0 < input.size <= INDEX_LIMIT
    if is_addressable and is_kernel_usable("dropout", _build_self_test, *dropout[1:], input.dtype):
        apply_mask = _create_kernel_op(dropout).plan(input, mx.zeros(shape, mx.uint32))
    else:

        def apply_mask(values: mx.array, seeds: mx.array) -> mx.array:
            return _compute_reference(dropout, values, seeds)[0]

    if dropout.p == 1:  # the mask does not depend on the seeds
        return lambda values: apply_mask(values, generate_seeds(shape))
    return lambda values: apply_mask(*generate_checked_seeds(op, shape, values))


def _count_random_samples(dropout: Dropout, input: mx.array) -> int:
    return len(input) * input.shape[-1] if dropout.by_channel else input.size


def _compute_reference(dropout: Dropout, input: mx.array, seeds: mx.array) -> Arrays:
    """The factors stay in float32, because rounding them to half precision would bias the mean."""
    shape = input.shape
    if dropout.by_channel:
        shape = (shape[0], *[1] * (input.ndim - 2), shape[-1])
    factors = compute_dropout_factors(dropout.p, seeds, SAMPLES_PER_SEED).flatten()
    factors = factors[: _count_random_samples(dropout, input)]
    if dropout.is_transposed:
        factors = factors.reshape(shape[0], shape[2], shape[1]).swapaxes(1, 2)
    return [(input * factors.reshape(shape)).astype(input.dtype)]


@lru_cache(CACHE_SIZE)
def _create_kernel_op(dropout: Dropout) -> Differentiable:
    apply_mask: Function = partial(kernels.launch_dropout, dropout)
    return Differentiable(
        partial(_compute_reference, dropout),
        apply_mask,
        {(0,): lambda cotangent, saved, input, seeds: apply_mask(cotangent, seeds)},
    )


def _build_self_test(by_channel: bool, is_transposed: bool, dtype: mx.Dtype) -> SelfTest:
    op = _create_kernel_op(Dropout(0.25, by_channel, is_transposed))
    seeds = mx.random.split(mx.random.key(0), 3).flatten()
    multi_seed_input = create_test_values((3, 3, SAMPLES_PER_SEED // 2 + 1), dtype)
    inputs = [multi_seed_input, *create_self_test_inputs(dtype)[1:]]
    return combine_self_tests(
        *(compare_with_reference(op, [each, seeds], constant_indices=(1,)) for each in inputs)
    )
