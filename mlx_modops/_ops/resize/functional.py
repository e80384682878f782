"""Resizing: `interpolate`, its validation and its resampling matrices."""

import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_modops._core.arguments import (
    PerAxis,
    check_nonempty,
    check_resizable,
    get_copyable_dtype,
    get_float_dtype,
    parse_choice,
    parse_int,
    parse_optional_flag,
    parse_positive_float,
)
from mlx_modops._core.autodiff import LinearMap
from mlx_modops._core.layout import SPATIAL_AXES
from mlx_modops._core.limits import INDEX_LIMIT
from mlx_modops._core.op_context import OpContext
from mlx_modops._core.plans import Executor, run_cached_plan
from mlx_modops._core.resampling.matrix import ResamplingMatrices, ResamplingMatrix
from mlx_modops._core.resampling.pooling import AdaptiveMean
from mlx_modops._core.resampling.resizing import (
    AntialiasMatrix,
    AreaMatrix,
    InterpolationMatrix,
    NearestMatrix,
    TwoTapAreaMatrix,
)
from mlx_modops._core.window import Shape
from mlx_modops._ops._shared.resample.op import create_resample_op

ScaleFactor = float | Sequence[float]

_NEAREST_MODES = ("nearest", "nearest-exact")
# The spatial rank and the filter of each filtering mode.
_FILTERS = {
    "linear": (1, "linear"),
    "bilinear": (2, "linear"),
    "trilinear": (3, "linear"),
    "bicubic": (2, "cubic"),
    "lanczos": (2, "lanczos"),
}
_MODES = (*_NEAREST_MODES, *_FILTERS, "area", "inter-area")
# The spatial rank of each mode that requires a fixed one.
_MODE_RANKS = {mode: rank for mode, (rank, _) in _FILTERS.items()} | {"inter-area": 2}
# PyTorch's CPU backend uses another kernel if output height + output width is at most this.
_SMALL_IMAGE_MAX_SIZE_SUM = 128
_MAX_SCALE_FACTOR = sys.float_info.max


class ResizeOptions(NamedTuple):
    """The arguments of `interpolate`, after the validation that does not depend on the input.

    Attributes:
        accepts_any_rank: Whether `mode` selects only the filter, as in `mlx.nn.Upsample`.
    """

    size: int | Shape | None
    scale_factor: float | tuple[float, ...] | None
    mode: str
    align_corners: bool
    recompute_scale_factor: bool
    antialias: bool
    accepts_any_rank: bool = False

    @classmethod
    def parse(
        cls,
        op: str,
        size: PerAxis | None,
        scale_factor: ScaleFactor | None,
        mode: str,
        align_corners: bool | None,
        recompute_scale_factor: bool | None,
        antialias: bool | None,
    ) -> "ResizeOptions":
        parse_choice(op, "mode", mode, _MODES)
        if (size is None) == (scale_factor is None):
            raise ValueError(
                f"{op}: give either size or scale_factor, got {size!r} and {scale_factor!r}"
            )
        if align_corners is not None and mode not in _FILTERS:
            raise ValueError(
                f"{op}: align_corners must be None in mode {mode!r}, got {align_corners}"
            )
        is_aligned = parse_optional_flag(op, "align_corners", align_corners)
        recomputes_scale = parse_optional_flag(op, "recompute_scale_factor", recompute_scale_factor)
        if recomputes_scale and size is not None:
            raise ValueError(f"{op}: recompute_scale_factor needs scale_factor, got size {size!r}")
        antialias = parse_optional_flag(op, "antialias", antialias)
        if antialias and mode not in ("bilinear", "bicubic", "lanczos"):
            raise ValueError(
                f"{op}: antialias needs mode 'bilinear', 'bicubic' or 'lanczos', got {mode!r}"
            )
        if mode == "lanczos" and (is_aligned or not antialias):
            raise ValueError(
                f"{op}: mode 'lanczos' needs interpolate's antialias=True, and no align_corners"
            )
        sizes = _parse_scalar_or_tuple(size, lambda n: parse_int(op, "size", n, minimum=1))
        scales = _parse_scalar_or_tuple(
            scale_factor,
            lambda scale: parse_positive_float(op, "scale_factor", scale, _MAX_SCALE_FACTOR),
        )
        return cls(sizes, scales, mode, is_aligned, recomputes_scale, antialias)


def interpolate(
    context: OpContext,
    /,
    input: mx.array,
    size: PerAxis | None = None,
    scale_factor: ScaleFactor | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool | None = False,
) -> mx.array:
    """Resize the spatial axes of `(N | C | L)`, `(N | C | H, W)` or `(N | C | D, H, W)`.

    Args:
        input: The array to resize. The nearest modes also accept integer and boolean dtypes.
        size: The output size: one int, or one for each axis.
        scale_factor: Instead of `size`, a multiplier for each axis. The output size is rounded
            down.
        mode: `"nearest"`, `"nearest-exact"` (which measures from pixel centers) or `"area"` for any
            rank; `"linear"`, `"bilinear"` or `"trilinear"` for one, two or three axes; `"bicubic"`,
            `"lanczos"` or `"inter-area"` (OpenCV's `INTER_AREA`) for two.
        align_corners: In the linear modes and `"bicubic"`, whether the centers of the input's and
            output's corner pixels are aligned. Otherwise their outer edges are.
        recompute_scale_factor: Whether samples are spaced by the ratio of the two sizes, and not by
            `scale_factor`.
        antialias: Whether the filter's support widens when downsampling, as in Pillow. It applies
            to `"bilinear"` and `"bicubic"`, and `"lanczos"` requires it.
    """
    arguments = size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    return resize_with_options(context, input, ResizeOptions.parse, *arguments)


def resize_with_options(
    context: OpContext, input: mx.array, parse: Callable[..., ResizeOptions], *arguments: object
) -> mx.array:
    """Resize `input` with the options that `parse(context.op, *arguments)` returns."""
    return run_cached_plan(_plan_resize, (context, parse), (input,), *arguments)


def _plan_resize(
    key: tuple[OpContext, Callable[..., ResizeOptions]], input: mx.array, *arguments: object
) -> Executor:
    context, parse = key
    op, layout, _ = context
    options = parse(op, *arguments)
    (get_copyable_dtype if options.mode in _NEAREST_MODES else get_float_dtype)(op, "input", input)
    return layout.wrap_executor(
        _create_resize_op(context, input.shape, options).plan(layout.to_channels_last(input))
    )


def _parse_scalar_or_tuple[Number: (int, float)](
    value: object, parse: Callable[[object], Number]
) -> Number | tuple[Number, ...] | None:
    if isinstance(value, (tuple, list)):
        return tuple(map(parse, value))
    return None if value is None else parse(value)


def _create_resize_op(context: OpContext, shape: Shape, options: ResizeOptions) -> LinearMap:
    (op, layout, *_), mode, rank = context, options.mode, len(shape) - 2
    has_fixed_rank = mode in _MODE_RANKS and not options.accepts_any_rank
    valid_ranks = [_MODE_RANKS[mode]] if has_fixed_rank else [*SPATIAL_AXES]
    if rank not in valid_ranks:
        shapes = layout.format_shapes(
            " or ".join(f"(N | C | {SPATIAL_AXES[valid_rank]})" for valid_rank in valid_ranks)
        )
        raise ValueError(f"{op}: in mode {mode!r}, input must have shape {shapes}, got {shape}")
    check_nonempty(op, shape, rank + 1)
    batch, channels, spatial = layout.split_shape(shape, rank)

    name = "scale_factor" if options.size is None else "size"
    argument = getattr(options, name)
    values = argument if isinstance(argument, tuple) else (argument,) * rank
    if len(values) != rank:
        raise ValueError(
            f"{op}: {name} must be one number, or one for each of the {rank} spatial axes of "
            f"{shape}, got {argument}"
        )
    output_size, scales = values, [None] * rank
    if options.size is None:
        output_size = tuple(
            int(min(n * s, INDEX_LIMIT)) for n, s in zip(spatial, values, strict=True)
        )
        scales = scales if options.recompute_scale_factor else [*values]
    if min(output_size) < 1:
        raise ValueError(
            f"{op}: scale_factor {argument} leaves {output_size} of spatial size {spatial}"
        )
    check_resizable(op, (*batch, channels), spatial, output_size)
    if mode == "inter-area":
        return create_resample_op(_build_inter_area_matrices(spatial, output_size, scales))
    is_small_image = len(output_size) == 2 and sum(output_size) <= _SMALL_IMAGE_MAX_SIZE_SUM
    axes = zip(spatial, output_size, scales, strict=True)
    return create_resample_op(
        tuple(_build_axis_matrix(options, is_small_image, *axis) for axis in axes)
    )


def _build_inter_area_matrices(
    input_size: Shape, output_size: Shape, scale_factors: Sequence[float | None]
) -> ResamplingMatrices:
    """The scales of both axes select one filter for both. An unchanged size is a copy."""
    if input_size == output_size:
        return tuple(NearestMatrix(length, length, 1.0) for length in input_size)
    axes = [
        (sources, outputs, scale or outputs / sources)
        for sources, outputs, scale in zip(input_size, output_size, scale_factors, strict=True)
    ]
    if any(scale > 1 for *_, scale in axes):
        return tuple(TwoTapAreaMatrix(*axis) for axis in axes)
    # Integer ratios give average pooling, which needs no weight table.
    if all(
        sources % outputs == 0 and scale == outputs / sources for sources, outputs, scale in axes
    ):
        return tuple(map(AdaptiveMean, input_size, output_size))
    return tuple(AreaMatrix(*axis) for axis in axes)


def _build_axis_matrix(
    options: ResizeOptions, is_small_image: bool, sources: int, outputs: int, scale: float | None
) -> ResamplingMatrix:
    mode = options.mode
    if mode == "area":
        return AdaptiveMean(sources, outputs)
    if options.align_corners:
        step = float(np.float32(sources - 1) / np.float32(outputs - 1)) if outputs > 1 else 0.0
    else:
        step = float(np.float32(1 / scale) if scale else np.float32(sources) / np.float32(outputs))
    if mode == "nearest-exact":
        return NearestMatrix(
            sources, outputs, step, from_centers=True, rounds_twice=not is_small_image
        )
    if mode == "nearest":
        ignores_scale = is_small_image and outputs in (sources, 2 * sources)
        return NearestMatrix(sources, outputs, sources / outputs if ignores_scale else step)
    filter = _FILTERS[mode][1]
    if sources == outputs and (step == 1 or filter == "linear" or options.antialias):
        return NearestMatrix(sources, outputs, 1.0)
    if options.antialias:
        return AntialiasMatrix(sources, outputs, step, filter)
    return InterpolationMatrix(sources, outputs, step, filter, options.align_corners)
