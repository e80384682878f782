"""Padding."""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlx_modops._core.arguments import (
    check_addressable,
    check_nonempty,
    convert_to_float,
    get_copyable_dtype,
    parse_choice,
    parse_int,
)
from mlx_modops._core.limits import INDEX_LIMIT
from mlx_modops._core.op_context import OpContext
from mlx_modops._core.plans import Executor, run_cached_plan
from mlx_modops._core.window import Shape
from mlx_modops._ops.rearrange.pad.kernels import MODES, AxisPadding
from mlx_modops._ops.rearrange.pad.op import Pad


def pad(
    context: OpContext,
    /,
    input: mx.array,
    pad: Sequence[int],
    mode: str = "constant",
    value: float | None = None,
) -> mx.array:
    """Pad the last axes of an array, which may also hold integers or booleans.

    Args:
        input: Any shape in constant mode. Otherwise `(N | C | ...)` or `(| C | ...)`, with one to
            three more axes, all of them padded.
        pad: The widths before and after the last axis, then those of the axis before it, and so on.
            A negative width crops. Channels last, they start from the axis before the channels.
        mode: `"constant"` fills with `value`, `"reflect"` mirrors the input about its edge
            elements, `"replicate"` repeats them, and `"circular"` wraps around.
        value: The fill value; zero by default.
    """
    return run_cached_plan(_plan_pad, context, (input,), pad, mode, value)


def _plan_pad(
    context: OpContext, input: mx.array, pad: Sequence[int], mode: str, value: float | None
) -> Executor:
    op, layout, _ = context
    dtype = get_copyable_dtype(op, "input", input)
    widths = parse_pad_widths(op, "pad", pad)
    parse_choice(op, "mode", mode, MODES)
    fill = _format_fill_value(op, 0 if value is None else value, dtype)
    if mode != "constant" and value:
        raise ValueError(f"{op}: value is only for mode 'constant', got {value} with {mode!r}")
    _check_widths(context, input.shape, widths, mode)
    # If the widths include axis 1, the input is (N, L, C) or similar, and is not transposed.
    if mode == "constant" and not (
        layout.is_channels_last or 0 < len(widths) <= 2 * (input.ndim - 2)
    ):
        return _plan_stages(input.shape, input.dtype, widths, mode, fill)
    is_batched = layout.is_channels_last or input.ndim > len(widths) // 2 + 1
    shape = layout.to_channels_last(input, is_batched).shape
    return layout.wrap_executor(
        _plan_stages(shape, input.dtype, (0, 0, *widths), mode, fill), is_batched
    )


def parse_pad_widths(op: str, name: str, value: object) -> Shape:
    if not isinstance(value, (tuple, list)):
        raise TypeError(f"{op}: {name} must be a tuple of ints, got {value!r}")
    return tuple(parse_int(op, name, width, minimum=-INDEX_LIMIT) for width in value)


def parse_pad_value(op: str, value: object) -> float:
    """Convert to a Python number. Integers stay exact, as a float would round 64-bit values."""
    return (
        int(value) if isinstance(value, (int, np.integer)) else convert_to_float(op, "value", value)
    )


def _format_fill_value(op: str, value: float, dtype: mx.Dtype) -> str:
    """Check that `value` fits `dtype`, and format it for `Pad.fill`."""
    if type(value) not in (int, float):
        value = parse_pad_value(op, value)
    if dtype == mx.bool_:
        return repr(int(bool(value)))
    is_float = mx.issubdtype(dtype, mx.floating)
    limits = mx.finfo(dtype) if is_float else mx.iinfo(dtype)
    is_non_finite = is_float and not abs(value) < math.inf
    if not (is_non_finite or limits.min <= value <= limits.max):
        raise ValueError(f"{op}: value must fit input's {dtype}, got {value}")
    return repr(float(value) if is_float else int(value))


def _get_axis_paddings(shape: Shape, widths: Shape) -> tuple[AxisPadding, ...]:
    """One entry per axis of `shape`."""
    pairs = [*zip(widths[::2], widths[1::2], strict=True), *[(0, 0)] * len(shape)]
    return tuple(
        AxisPadding(length, *pair) for length, pair in zip(shape[::-1], pairs, strict=False)
    )[::-1]


def _check_widths(context: OpContext, shape: Shape, widths: Shape, mode: str) -> None:
    (op, layout, *_), rank = context, len(widths) // 2
    max_rank = len(shape) - layout.is_channels_last
    if len(widths) % 2 or rank > max_rank:
        raise ValueError(
            f"{op}: pad must hold two widths for each of at most {max_rank} axes, got {widths}"
        )
    if mode != "constant":
        if not (1 <= rank <= 3 and len(shape) - rank in (1, 2)):
            shapes = layout.format_shapes("(N | C | ...) or (| C | ...)")
            raise ValueError(
                f"{op}: mode {mode!r} pads one to three axes of {shapes}, all but N and C, got "
                f"pad {widths} for shape {shape}"
            )
        check_nonempty(op, shape, rank + 1)
    paddings = _get_axis_paddings(shape, (0, 0) * layout.is_channels_last + widths)
    for length, low, high in paddings:
        cropped_length = length + min(0, low) + min(0, high)
        is_valid_crop = {"constant": cropped_length >= 0, "circular": cropped_length > 0}.get(
            mode, length + low + high > 0
        )
        if not is_valid_crop and (low or high):
            raise ValueError(f"{op}: pad {widths} crops too much from shape {shape}")
        max_width = {"reflect": length - 1, "circular": cropped_length}.get(mode, INDEX_LIMIT)
        if max(low, high) > max(0, max_width):
            raise ValueError(
                f"{op}: mode {mode!r} can add at most {max_width} at either end of an axis of "
                f"length {length}, got pad {widths} for shape {shape}"
            )
    check_addressable(op, input=shape, output=[padding.padded_length for padding in paddings])


def _plan_stages(shape: Shape, dtype: mx.Dtype, widths: Shape, mode: str, fill: str) -> Executor:
    """Pad a row-major array in stages of up to three axes."""
    paddings = _get_axis_paddings(shape, widths)
    crop = None
    # Circular mode wraps the cropped input, so it crops first.
    if max(widths, default=0) <= 0 or (mode == "circular" and min(widths) < 0):
        crop = tuple(slice(max(0, -low), length + min(0, high)) for length, low, high in paddings)
        paddings = tuple(
            AxisPadding(length + min(0, low) + min(0, high), max(0, low), max(0, high))
            for length, low, high in paddings
        )
    stages, lengths = [], [padding.length for padding in paddings]
    pending_axes = [axis for axis, padding in enumerate(paddings) if padding.low or padding.high]
    while pending_axes:
        start = pending_axes[0]
        stop = max(axis for axis in pending_axes if axis < start + 3) + 1
        view_shape = (math.prod(lengths[:start]), *lengths[start:stop], math.prod(lengths[stop:]))
        lengths[start:stop] = [padding.padded_length for padding in paddings[start:stop]]
        stage = Pad(mode, paddings[start:stop], fill).plan(mx.zeros(view_shape, dtype))
        stages.append((view_shape, stage, tuple(lengths)))
        pending_axes = [axis for axis in pending_axes if axis >= stop]

    def execute(input: mx.array) -> mx.array:
        input = input if crop is None else input[crop]
        for view_shape, stage, result_shape in stages:
            input = stage(input.reshape(view_shape)).reshape(result_shape)
        return input

    return execute
