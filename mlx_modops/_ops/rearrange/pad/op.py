"""Padding, and its adjoint, along up to three axes of (N, *spatial, C)."""

from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from mlx_modops._core.arguments import FLOAT_DTYPES
from mlx_modops._core.autodiff import LinearMap
from mlx_modops._core.layout import make_row_major
from mlx_modops._core.plans import Executor
from mlx_modops._core.sliding_windows import slice_axis
from mlx_modops._gpu.launcher import get_vector_width
from mlx_modops._gpu.self_test import SelfTest, create_test_values, is_kernel_usable
from mlx_modops._ops.rearrange.pad import kernels
from mlx_modops._ops.rearrange.pad.kernels import AxisPadding


@dataclass(frozen=True)
class Pad(LinearMap):
    """Pads or, if `is_adjoint`, sums the padded copies of each input position.

    Attributes:
        paddings: One per axis. A negative width crops, and is unsupported in circular mode.
        fill: The fill value's `repr`. As cache keys, -0.0 would equal 0.0, and NaN never match.
    """

    mode: str
    paddings: tuple[AxisPadding, ...]
    fill: str = "0"
    is_adjoint: bool = False

    def plan_computation(self, input: mx.array) -> Executor:
        is_empty = not (input.size and all(p.length and p.padded_length for p in self.paddings))
        if input.dtype in FLOAT_DTYPES and not is_empty and not self._is_crop_only():
            width = get_vector_width(input.dtype, input.shape[-1])
            variant = self.mode, self.is_adjoint, input.dtype, width
            if is_kernel_usable("pad", _create_self_test, *variant):
                return self.plan_kernel(input)
        return self.compute_reference

    def get_adjoint(self) -> LinearMap:
        return replace(self, fill="0", is_adjoint=not self.is_adjoint)

    def _is_crop_only(self) -> bool:
        """Whether the result is a view of the input, so that no kernel is needed."""
        is_non_negative = all(min(low, high) >= 0 for _, low, high in self.paddings)
        return self.mode == "constant" and self.is_adjoint and is_non_negative

    def plan_kernel(self, input: mx.array) -> Executor:
        return kernels.plan_pad(self.mode, self.paddings, self.fill, self.is_adjoint, input)

    def compute_reference(self, input: mx.array) -> mx.array:
        if self.mode == "constant":
            sign = -1 if self.is_adjoint else 1
            widths = [(sign * low, sign * high) for _, low, high in self.paddings]
            is_float = mx.issubdtype(input.dtype, mx.inexact)
            return _pad_constant(input, widths, float(self.fill) if is_float else int(self.fill))
        crops = [(min(0, low), min(0, high)) for _, low, high in self.paddings]
        if not self.is_adjoint:
            for axis, padding in enumerate(self.paddings, start=1):
                input = _pad_axis(self.mode, padding, axis, input)
            return _pad_constant(input, crops, 0)
        cotangent = make_row_major(input).astype(mx.float32)  # strided slices are slow to add
        total = _pad_constant(cotangent, [(-low, -high) for low, high in crops], 0)
        for axis, padding in enumerate(self.paddings, start=1):
            total = _accumulate_padding(self.mode, padding, axis, total)
        return total.astype(input.dtype)


def _pad_constant(array: mx.array, widths: list[tuple[int, int]], value: float) -> mx.array:
    """Pad with a constant, then crop by the negative widths."""
    pad_widths = [(max(0, low), max(0, high)) for low, high in widths]
    if any(map(any, pad_widths)):
        array = mx.pad(
            array,
            [(0, 0), *pad_widths, (0, 0)],
            constant_values=mx.array(np.array(value)).astype(array.dtype),
        )
    if min(map(min, widths)) >= 0:
        return array
    slices = (slice(max(0, -low), high if high < 0 else None) for low, high in widths)
    return array[(slice(None), *slices)]


def _get_source_slices(mode: str, padding: AxisPadding) -> tuple[slice, slice]:
    """The input slices that the low and the high padding copy, in output order."""
    length, low, high = padding.length, max(0, padding.low), max(0, padding.high)
    if mode == "circular":
        return slice(length - low, length), slice(0, high)
    if mode == "replicate":
        return slice(0, 1), slice(length - 1, length)
    return slice(low, 0, -1), slice(-2, -2 - high, -1)


def _pad_axis(mode: str, padding: AxisPadding, axis: int, array: mx.array) -> mx.array:
    before, after = (
        [mx.broadcast_to(slice_axis(array, axis, source), _replace_axis_length(array, axis, width))]
        if width > 0
        else []
        for source, width in zip(_get_source_slices(mode, padding), padding[1:], strict=True)
    )
    return mx.concatenate([*before, array, *after], axis)


def _accumulate_padding(mode: str, padding: AxisPadding, axis: int, array: mx.array) -> mx.array:
    start = max(0, padding.low)
    stop = start + padding.length
    total = slice_axis(array, axis, slice(start, stop))
    for source, region in zip(
        _get_source_slices(mode, padding), (slice(start), slice(stop, None)), strict=True
    ):
        values = slice_axis(array, axis, region)
        if values.size:
            values = values.sum(axis, keepdims=True) if mode == "replicate" else values
            total = total.at[(*[slice(None)] * axis, source)].add(values)
    return total


def _replace_axis_length(array: mx.array, axis: int, length: int) -> tuple[int, ...]:
    return (*array.shape[:axis], length, *array.shape[axis + 1 :])


def _create_self_test(mode: str, is_adjoint: bool, dtype: mx.Dtype, width: int) -> SelfTest:
    paddings = AxisPadding(3, 1, 2), AxisPadding(4, 2, 0), AxisPadding(5, 3, 1)
    op = Pad(mode, paddings, "0", is_adjoint)
    op = op if is_adjoint else replace(op, fill="1.5")
    spatial = [padding.padded_length if is_adjoint else padding.length for padding in op.paddings]
    input = create_test_values((2, *spatial, 3 * width), dtype)
    return lambda: [op.plan_kernel(input)(input)], lambda: [op.compute_reference(input)]
