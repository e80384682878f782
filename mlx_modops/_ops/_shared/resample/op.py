"""Separable resampling of (N, *spatial, C), which implements resizing and average pooling."""

import math
from dataclasses import dataclass
from functools import lru_cache, partial, reduce

import mlx.core as mx
import numpy as np

from mlx_modops._core.arguments import FLOAT_DTYPES
from mlx_modops._core.autodiff import LinearMap
from mlx_modops._core.limits import CACHE_SIZE, INDEX_LIMIT
from mlx_modops._core.plans import Executor, plan_zeros
from mlx_modops._core.resampling.matrix import ResamplingMatrices, RowRanges
from mlx_modops._core.resampling.pooling import AdaptiveMean
from mlx_modops._core.resampling.resizing import AntialiasMatrix
from mlx_modops._gpu import dialects
from mlx_modops._gpu.self_test import (
    SelfTest,
    create_test_values,
    is_kernel_usable,
    may_use_kernels,
)
from mlx_modops._ops._shared.resample import kernels, reference
from mlx_modops._ops._shared.row_sums import SumRows

_OP = "resizing and average pooling"


@lru_cache(CACHE_SIZE)
def create_resample_op(matrices: ResamplingMatrices) -> LinearMap:
    """The op for `matrices`. A global mean is a row sum, whose gradient is a broadcast view."""
    if any(matrix.output_size != 1 for matrix in matrices):
        return _Resample(matrices)
    axes = [matrix.build_row_ranges() for matrix in matrices]
    divisor = math.prod(
        0 if ranges.divisors is None else int(ranges.divisors[0]) for ranges in axes
    )
    is_partial = any(ranges.max_length < ranges.input_size for ranges in axes)
    if is_partial or not 0 < abs(divisor) <= INDEX_LIMIT:
        return _Resample(matrices)
    return SumRows(tuple(matrix.input_size for matrix in matrices), divisor)


@dataclass(frozen=True)
class _Resample(LinearMap):
    matrices: ResamplingMatrices

    def plan_computation(self, input: mx.array) -> Executor:
        if input.size == 0 or not all(matrix.output_size for matrix in self.matrices):
            spatial = (matrix.output_size for matrix in self.matrices)
            return plan_zeros((input.shape[0], *spatial, input.shape[-1]), input.dtype)
        if input.dtype in FLOAT_DTYPES and may_use_kernels(_OP):
            # Tables may be large, so the executor reads them from their cache on each call.
            core_count = dialects.get_dialect().core_count
            get_stages = partial(
                kernels.plan_stages, self.matrices, input.shape, input.dtype, core_count
            )
            if all(
                is_kernel_usable(_OP, _create_self_test, stage.variant) for stage in get_stages()
            ):
                return lambda input: reduce(lambda array, stage: stage(array), get_stages(), input)
        return partial(reference.resample, self.matrices)

    def get_adjoint(self) -> LinearMap:
        return _Resample(tuple(matrix.transpose() for matrix in self.matrices))


def _create_self_test(variant: kernels.KernelVariant) -> SelfTest:
    def build_row_ranges(sources: int, outputs: int) -> RowRanges:
        if not variant.is_box:
            return AntialiasMatrix(sources, outputs, sources / outputs, "linear").build_row_ranges()
        box_ranges = AdaptiveMean(sources, outputs).build_row_ranges()
        return box_ranges._replace(
            divisors=box_ranges.divisors if variant.has_divisors else None,
            scales=np.linspace(1, 2, sources, dtype="f4") if variant.has_weights else None,
        )

    axes = [build_row_ranges(3, 2), build_row_ranges(7, 10), build_row_ranges(19, 2)]
    axes = {1: axes[1:2], 2: axes[1:], 3: axes}[variant.rank]
    channels = 2 * variant.vector_width
    input = create_test_values(
        (2, *(ranges.input_size for ranges in axes), channels), variant.dtype
    )
    stage = kernels.plan_stage(
        variant, axes, (2, *(ranges.output_size for ranges in axes), channels)
    )
    return lambda: [stage(input)], lambda: [reference.apply_row_ranges(axes, input)]
