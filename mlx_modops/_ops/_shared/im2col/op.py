"""im2col (`Unfold`) and col2im (`Fold`), each the adjoint of the other.

The im2col matrix is (N, *grid, C * taps), with each channel's taps adjacent.
"""

from dataclasses import dataclass
from functools import partial

import mlx.core as mx
import numpy as np

from mlx_modops._core.arguments import FLOAT_DTYPES
from mlx_modops._core.autodiff import LinearMap
from mlx_modops._core.plans import Executor
from mlx_modops._core.sliding_windows import (
    crop_padding,
    is_sparse,
    iterate_tap_regions,
    overlap_add,
    pad_input,
    view_windows,
)
from mlx_modops._core.window import Shape, Window
from mlx_modops._gpu.self_test import SelfTest, create_test_values, is_kernel_usable
from mlx_modops._ops._shared.im2col import kernels


@dataclass(frozen=True)
class Unfold(LinearMap):
    window: Window
    spatial: Shape

    def plan_computation(self, input: mx.array) -> Executor:
        if _can_use_kernel("unfold", self.window, input, input.shape[-1]):
            return partial(kernels.launch_unfold, self.window)
        return partial(_compute_im2col, self.window)

    def get_adjoint(self) -> LinearMap:
        return Fold(self.window, self.spatial)


@dataclass(frozen=True)
class Fold(LinearMap):
    window: Window
    spatial: Shape

    def plan_computation(self, input: mx.array) -> Executor:
        if _can_use_kernel("fold", self.window, input, input.shape[-1] // self.window.tap_count):
            return partial(kernels.launch_fold, self.window, self.spatial)
        return partial(_compute_col2im, self.window, self.spatial)

    def get_adjoint(self) -> LinearMap:
        return Unfold(self.window, self.spatial)


def _compute_im2col(window: Window, input: mx.array) -> mx.array:
    rank, (batch, *spatial, channels) = len(window.axes), input.shape
    if is_sparse(window, tuple(spatial)):
        shape = (batch, *window.get_output_shape(spatial), channels)
        tap_values = {tap: mx.zeros(shape, input.dtype) for tap in np.ndindex(window.shape)}
        for tap, inputs, outputs in iterate_tap_regions(window, tuple(spatial)):
            tap_values[tap][(slice(None), *outputs)] = input[(slice(None), *inputs)]
        return mx.stack([*tap_values.values()], axis=-1).flatten(-2)
    windows = view_windows(pad_input(input, window), window)
    return mx.moveaxis(windows, -1, 1 + rank).flatten(1 + rank)


def _compute_col2im(window: Window, spatial: Shape, columns: mx.array) -> mx.array:
    rank, channels = len(window.axes), columns.shape[-1] // window.tap_count
    windows = mx.moveaxis(mx.unflatten(columns, -1, (channels, *window.shape)), 1 + rank, -1)
    if any(axis.extent > axis.stride for axis in window.axes):
        windows = windows.astype(mx.float32)
    if is_sparse(window, spatial):
        total = mx.zeros((columns.shape[0], *spatial, channels), windows.dtype)
        for tap, inputs, outputs in iterate_tap_regions(window, spatial):
            total[(slice(None), *inputs)] += windows[(slice(None), *outputs, *tap)]
        return total.astype(columns.dtype)
    return crop_padding(overlap_add(windows, window), window, spatial).astype(columns.dtype)


def _can_use_kernel(op: str, window: Window, array: mx.array, channels: int) -> bool:
    if array.size == 0 or array.dtype not in FLOAT_DTYPES:
        return False
    width = kernels.get_store_width(window, array.dtype, channels) if op == "unfold" else 1
    return is_kernel_usable(op, _create_self_test, op, window, array.dtype, width)


def _create_self_test(op: str, window: Window, dtype: mx.Dtype, width: int) -> SelfTest:
    spatial = tuple(axis.get_test_length() for axis in window.axes)
    if op == "fold":
        columns = create_test_values(
            (2, *window.get_output_shape(spatial), 3 * window.tap_count), dtype
        )
        return (
            lambda: [kernels.launch_fold(window, spatial, columns)],
            lambda: [_compute_col2im(window, spatial, columns)],
        )
    channels = next(n for n in (3, 2, 4, 8) if kernels.get_store_width(window, dtype, n) == width)
    input = create_test_values((2, *spatial, channels), dtype)
    return lambda: [kernels.launch_unfold(window, input)], lambda: [_compute_im2col(window, input)]
