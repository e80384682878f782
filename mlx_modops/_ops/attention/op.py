"""Selects attention's route. Array shapes are as in reference.py."""

from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays, Backward, Differentiable
from mlx_modops._core.kernel_mode import call_in_mode, get_kernel_mode
from mlx_modops._core.layout import make_row_major
from mlx_modops._core.plans import Executor, plan_zeros
from mlx_modops._core.rng import generate_seeds
from mlx_modops._core.state.guards import generate_checked_seeds
from mlx_modops._gpu import dialects
from mlx_modops._gpu.self_test import (
    SelfTest,
    compare_with_reference,
    create_test_values,
    is_kernel_usable,
)
from mlx_modops._ops.attention import kernels, mlx_fast, reference
from mlx_modops._ops.attention.kernels import Attention, Variant

# With up to this many queries, the scores are smaller than the keys and underfill a query tile.
_MAX_DECODING_QUERIES = 8


def add_seeds(op: str, attention: Attention, query: mx.array, *others: Any) -> tuple[Any, ...]:
    """The query, key, value and mask, then one dropout seed per query, or None."""
    if attention.dropout in (0, 1):  # the mask does not depend on the seeds
        return query, *others, generate_seeds(query.shape[:3]) if attention.dropout else None
    query, seeds = generate_checked_seeds(op, query.shape[:3], query, *others)
    return query, *others, seeds


def plan_attention(attention: Attention, *inputs: Any) -> Executor:
    """`inputs` is the query, key and value, then the optional mask and seeds."""
    query, _, value, mask, _ = inputs
    if 0 in (*query.shape[:3], *value.shape):
        return plan_zeros((*query.shape[:3], value.shape[3]), query.dtype)
    is_decoding = query.shape[2] <= _MAX_DECODING_QUERIES
    # In decoding, the key count changes at each step, and `detect_support` would dominate.
    is_fused, padding = (
        (False, None) if is_decoding else mlx_fast.detect_support(attention, *inputs[:4])
    )
    # MLX may fuse a mask in inference but not in training, which only the call itself reveals.
    may_fuse = mask is not None and not is_fused and dialects.get_dialect().name == "metal"
    if not (is_decoding or padding == 0 or may_fuse):
        return _plan_custom_op(attention, is_fused, bool(padding), *inputs)
    # MLX's unfused backward pass materializes all scores in the input dtype.
    uses_mlx_gradients = padding == 0 or (is_decoding and query.dtype == mx.float32)
    custom_executors: dict[bool, Executor] = {}
    mode = get_kernel_mode()

    def execute(*inputs: Any) -> mx.array:
        fused = mlx_fast.attend(attention, *inputs[:4])
        if fused is not None and uses_mlx_gradients:
            return fused
        if (fuses_forward := fused is not None) not in custom_executors:
            custom_executors[fuses_forward] = call_in_mode(
                mode, _plan_custom_op, attention, fuses_forward, False, *inputs
            )
        return custom_executors[fuses_forward](*inputs)

    return execute


def _plan_custom_op(
    attention: Attention, fuses_forward: bool, fuses_gradients: bool, *inputs: Any
) -> Executor:
    query, key, value, mask, _ = inputs
    variant = Variant.from_inputs(attention, query, value, mask)
    is_supported = (
        query.shape[2] > _MAX_DECODING_QUERIES
        and variant.key_size > 0
        and max(variant.key_size, variant.value_size) <= kernels.MAX_HEAD_SIZE
    )
    needs_kernels = not fuses_gradients or variant.has_additive_mask
    uses_kernels = (
        is_supported and needs_kernels and is_kernel_usable("attention", _build_self_test, variant)
    )
    is_fused = uses_kernels or fuses_forward
    if not is_fused and query.shape[2] <= reference.get_block_length(query, key):
        return lambda *inputs: reference.attend(attention, *inputs)[0]
    route = _Route(uses_kernels, fuses_forward, fuses_gradients)
    executor = _create_op(attention, route, variant, *inputs).plan(*inputs)
    if fuses_gradients or not uses_kernels:
        return executor
    # Copy transposed views once here, instead of once in each kernel launch.
    return lambda *inputs: executor(*map(make_row_major, inputs[:3]), *inputs[3:])


class _Route(NamedTuple):
    """Passes that `mx.fast` does not fuse run on our kernels, or else on the blocked reference."""

    uses_kernels: bool
    fuses_forward: bool
    fuses_gradients: bool


def _create_op(
    attention: Attention, route: _Route, variant: Variant, *inputs: Any
) -> Differentiable:
    passes: kernels.Plan | reference.BlockedAttention = reference.BlockedAttention(attention)
    if route.uses_kernels:
        query, key, _, mask, _ = inputs
        mask_shape = (1, 1, 1, 1) if mask is None else mask.shape
        passes = kernels.plan_launches(attention, variant, query.shape, key.shape, mask_shape)

    def forward_with_mlx(*inputs: mx.array) -> Arrays:
        """Saves no statistics, so the backward pass recomputes the forward pass."""
        output = mlx_fast.attend(attention, *inputs[:4])
        return passes.forward(*inputs)[:1] if output is None else [output]

    padded_rule = partial(mlx_fast.compute_padded_gradients, attention)
    rules: Backward = {
        (0, 1, 2): padded_rule if route.fuses_gradients else passes.compute_gradients,
        **({(3,): passes.compute_mask_gradient} if variant.has_additive_mask else {}),
    }
    forward = forward_with_mlx if route.fuses_forward else passes.forward
    return Differentiable(partial(reference.attend, attention), forward, rules)


def _build_self_test(variant: Variant) -> SelfTest:
    attention = Attention(1 / variant.key_size, variant.is_causal, 0.25 * variant.has_dropout)
    query = create_test_values((1, 2, 11, variant.key_size), variant.dtype)
    key, value = (create_test_values((1, 1, 70, size), variant.dtype) for size in variant[1:3])
    mask_dtype = variant.mask_dtype
    mask = None if mask_dtype is None else create_test_values((1, 1, 11, 70), mask_dtype)
    seeds = mx.random.split(mx.random.key(0), 11).reshape(1, 2, 11) if variant.has_dropout else None
    inputs = [query, key, value, mask, seeds]
    op = _create_op(attention, _Route(True, False, False), variant, *inputs)
    return compare_with_reference(
        op, inputs, constant_indices=(4,) if variant.has_additive_mask else (3, 4)
    )
