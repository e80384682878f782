"""Max unpooling, and its gradient."""

import math
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from mlx_modops._core.autodiff import LinearMap
from mlx_modops._core.plans import Executor, plan_zeros
from mlx_modops._core.window import Shape, Window
from mlx_modops._gpu.launcher import get_vector_width
from mlx_modops._gpu.self_test import SelfTest, create_test_values, is_kernel_usable
from mlx_modops._ops.pooling.unpool import kernels


@dataclass(frozen=True)
class Unpool(LinearMap):
    """Scatters values into zeros at int32 indices. The adjoint gathers from those indices.

    For duplicate indices the last value is stored but, as in PyTorch, all receive the gradient. An
    out-of-range index sets its channel of that sample, and its own gradient, to NaN.

    Attributes:
        window: The max pool's window. It affects only speed: in-window indices are fastest.
    """

    window: Window
    spatial: Shape
    is_adjoint: bool = False

    def plan_computation(self, input: mx.array, indices: mx.array) -> Executor:
        if input.size == 0:
            spatial = indices.shape[1:-1] if self.is_adjoint else self.spatial
            return plan_zeros((input.shape[0], *spatial, input.shape[-1]), input.dtype)
        vector_width = get_vector_width(mx.int32, input.shape[-1])
        if is_kernel_usable(
            "max_unpool", _create_self_test, self.window, input.dtype, vector_width
        ):
            return self.run_kernels
        return self.run_reference

    def get_adjoint(self) -> LinearMap:
        return replace(self, is_adjoint=not self.is_adjoint)

    def run_kernels(self, input: mx.array, indices: mx.array) -> mx.array:
        launch = kernels.run_backward if self.is_adjoint else kernels.run_forward
        return launch(self.window, self.spatial, input, indices)

    def run_reference(self, input: mx.array, indices: mx.array) -> mx.array:
        batch, channels, volume = input.shape[0], input.shape[-1], math.prod(self.spatial)
        values = input.flatten(1, -2)
        # As uint32, negative indices are out of range too. All such indices map to an extra row.
        rows = mx.minimum(indices.astype(mx.uint32), volume).flatten(1, -2)
        nan = mx.array(math.nan, input.dtype)
        if self.is_adjoint:
            padded = mx.pad(values, [(0, 0), (0, 1), (0, 0)], constant_values=nan)
            return mx.take_along_axis(padded, rows, axis=1).reshape(indices.shape)
        # Scatter-max finds each output's last writer. A plain scatter would be nondeterministic.
        last_writers = mx.zeros((batch, volume + 1, channels), mx.int32)
        scatter_indices = (mx.arange(batch)[:, None, None], rows, mx.arange(channels))
        last_writers = last_writers.at[scatter_indices].maximum(
            mx.arange(1, rows.shape[1] + 1)[:, None]
        )
        padded = mx.pad(values, [(0, 0), (1, 0), (0, 0)])
        output = mx.take_along_axis(padded, last_writers[:, :volume], axis=1)
        output = output + mx.where(last_writers[:, volume:] > 0, nan, 0)
        return output.reshape(batch, *self.spatial, channels)


def _create_self_test(window: Window, dtype: mx.Dtype, vector_width: int) -> SelfTest:
    """Sample 0 has in-window indices, and sample 1 has out-of-window indices."""
    spatial = tuple(axis.get_test_length() for axis in window.axes)
    pooled_size = window.get_output_shape(spatial)
    # An odd multiple, or the channels would fit a wider vector than `width`.
    shape, rng = (2, *pooled_size, 3 * vector_width), np.random.default_rng(0)
    positions = [
        np.clip(
            window_index * axis.stride - axis.low + rng.integers(axis.size, size=shape), 0, n - 1
        )
        for window_index, axis, n in zip(np.indices(shape)[1:-1], window.axes, spatial, strict=True)
    ]
    flat_indices = np.ravel_multi_index(tuple(positions), spatial)
    flat_indices[1] = rng.integers(math.prod(spatial), size=shape[1:])
    indices, unpool = mx.array(flat_indices, mx.int32), Unpool(window, spatial)
    calls = [
        (unpool, create_test_values(shape, dtype)),
        (replace(unpool, is_adjoint=True), create_test_values((2, *spatial, shape[-1]), dtype)),
    ]
    return (
        lambda: [op.run_kernels(input, indices) for op, input in calls],
        lambda: [op.run_reference(input, indices) for op, input in calls],
    )
