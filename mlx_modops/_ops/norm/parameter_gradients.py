"""Reduces the partial sums that a norm's kernels write to the weight and bias gradients."""

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays, Function
from mlx_modops._gpu import column_reductions
from mlx_modops._ops._shared.row_sums import SumRows
from mlx_modops._ops.norm.channel import tiles as norm_tiles
from mlx_modops._ops.norm.layer import kernels as layer_norm_kernels


def add_parameter_reduction(
    rule: Function, variant: norm_tiles.Variant | layer_norm_kernels.Variant
) -> Function:
    """Wrap `rule`, replacing its last result with the weight gradient and the bias gradient.

    That result is float32 partial sums (1, row_count, 2 * C), or their total (2 * C,).
    """

    def compute_gradients(cotangent: mx.array, saved: Arrays, *inputs: mx.array | None) -> Arrays:
        *gradients, sums = rule(cotangent, saved, *inputs)
        if not (variant.has_weight or variant.has_bias):
            # Both are discarded, so a self-test would never evaluate the reduction's kernel.
            return [*gradients, sums, sums]
        if sums.ndim > 1:
            sums = _reduce_rows(sums, variant.parameter_dtype).flatten()
        return [*gradients, *sums.split(2)]

    return compute_gradients


def _reduce_rows(partial_sums: mx.array, dtype: mx.Dtype) -> mx.array:
    """A norm's self-test covers a single-pass reduction. `SumRows` self-tests the two-pass one."""
    if column_reductions.uses_partial_sums(partial_sums):
        return SumRows(partial_sums.shape[1:2])(partial_sums).astype(dtype)
    return column_reductions.sum_columns(partial_sums, dtype)
