"""Launch plans of the deformable convolution kernels.

Arrays are channels last. Weights are (kH, kW, C_in / groups, C_out) with each group's output
channels padded to `weight_columns`.

Each kernel is an implicit GEMM. Bilinear sampling (deformable im2col) is fused into its operand
loader, or the sampling gradient (col2im) into its epilogue, so no im2col matrix is stored.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays
from mlx_modops._core.limits import CACHE_SIZE, INDEX_LIMIT
from mlx_modops._core.window import Shape, Window
from mlx_modops._gpu import dialects
from mlx_modops._gpu.dialects import Dialect
from mlx_modops._gpu.gemm import Gemm, Tiling, choose_tiling
from mlx_modops._gpu.launcher import (
    Constants,
    Launch,
    ceil_div,
    fill_optional,
    get_vector_width,
    get_window_constants,
)

_UNUSED = (1,)  # the shape of an output that a launch does not write
# Few rows per thread, because bilinear sampling needs many registers per row.
_TILINGS = (
    Tiling(4, 1, 16, 16, 128, resident_groups=4),
    Tiling(4, 1, 16, 32, 128, resident_groups=4),
    Tiling(4, 2, 16, 32, 128, resident_groups=2),
    Tiling(2, 4, 32, 32, 128, resident_groups=2),
    Tiling(2, 4, 64, 64, 64, resident_groups=1),
)


class Variant(NamedTuple):
    """The per-layer parameters. Kernels specialize on these, not on batch or image size."""

    window: Window
    groups: int
    group_in: int
    group_out: int
    offset_groups: int
    dtype: mx.Dtype
    offset_dtype: mx.Dtype
    mask_dtype: mx.Dtype | None
    has_bias: bool
    allows_tf32: bool

    @property
    def im2col_columns(self) -> int:
        """The reduction length (K) of the forward GEMM."""
        return self.window.tap_count * self.group_in

    @property
    def point_channels(self) -> int:
        """The number of adjacent channels in one weight group and one offset group."""
        return math.gcd(self.group_in, self.groups * self.group_in // self.offset_groups)

    @property
    def weight_columns(self) -> int:
        """A group's output channels, rounded up to whole vectors."""
        width = get_vector_width(self.dtype)
        return ceil_div(self.group_out, width) * width

    @property
    def weight_shape(self) -> Shape:
        return (*self.window.shape, self.group_in, self.groups * self.weight_columns)


def get_padded_channel_count(channels: int, input: mx.array) -> int:
    """The zero-padded size for blocks of `channels` channels with one sampling point.

    The kernels use vector loads along channels, and distribute the coordinate computation over a
    power-of-two number of lanes. Padding that enables both costs far less than it saves.
    """
    for multiple, max_growth in ((32, 1.15), (16, 1.25), (8, 1.4), (4, 1.7)):
        padded = ceil_div(channels, multiple) * multiple
        if padded <= max_growth * channels and input.size // channels * padded <= INDEX_LIMIT:
            return padded
    return channels


def launch_forward(
    variant: Variant,
    input: mx.array,
    offset: mx.array,
    mask: mx.array | None,
    weight: mx.array,
    bias: mx.array | None,
    split_count: int | None = None,
) -> mx.array:
    """`split_count` overrides the split-K factor."""
    launch = _plan_forward(variant, input.shape, dialects.get_dialect(), split_count)
    output, partial_sums = launch(
        input, offset, fill_optional(mask, offset), weight, fill_optional(bias, weight)
    )
    return partial_sums.sum(axis=0).astype(variant.dtype) if output.shape == _UNUSED else output


def launch_weight_gradient(
    variant: Variant, cotangent: mx.array, input: mx.array, offset: mx.array, mask: mx.array | None
) -> mx.array:
    """The float32 weight gradient."""
    launch = _plan_weight_gradient(variant, input.shape, dialects.get_dialect())
    return launch(input, offset, fill_optional(mask, offset), cotangent)[0]


def launch_sample_gradients(
    variant: Variant,
    cotangent: mx.array,
    input: mx.array,
    offset: mx.array,
    mask: mx.array | None,
    weight: mx.array,
) -> Arrays:
    """The float32 gradients of input, offset and mask."""
    launch = _plan_sample_gradients(variant, input.shape)
    return launch(input, offset, fill_optional(mask, offset), weight, cotangent)


@lru_cache(CACHE_SIZE)
def _plan_forward(
    variant: Variant, input_shape: Shape, dialect: Dialect, split_count: int | None
) -> Launch:
    grid, sizes = _get_geometry(variant, input_shape)
    shape = (*grid, variant.groups * variant.group_out)
    problem_shape = (variant.groups, sizes["pixels"], variant.group_out, variant.im2col_columns)
    gemm = Gemm(*problem_shape, False, True, _select_tiling(variant, dialect))
    # The float32 split-K partial sums may use at most half the memory of the im2col matrix.
    max_splits = variant.im2col_columns * variant.dtype.size // (8 * variant.group_out)
    split_count = split_count or gemm.choose_split_count(dialect.core_count, max_splits)
    return gemm.plan(
        "deform_conv_forward",
        ("input", "offset", "mask", "weight", "bias"),
        {
            "output": (shape if split_count == 1 else _UNUSED, variant.dtype),
            "partial_sums": (_UNUSED if split_count == 1 else (split_count, *shape), mx.float32),
        },
        {**_get_constants(variant), "HAS_BIAS": variant.has_bias, "SWIZZLE_ROWS": True},
        sizes,
        split_count,
    )


@lru_cache(CACHE_SIZE)
def _plan_weight_gradient(variant: Variant, input_shape: Shape, dialect: Dialect) -> Launch:
    _, sizes = _get_geometry(variant, input_shape)
    problem_shape = (variant.groups, variant.im2col_columns, variant.group_out, sizes["pixels"])
    gemm = Gemm(*problem_shape, True, True, _select_tiling(variant, dialect))
    return gemm.plan(
        "deform_conv_weight_gradient",
        ("input", "offset", "mask", "cotangent"),
        {"weight_gradient": (variant.weight_shape, mx.float32)},
        _get_constants(variant),
        sizes,
        gemm.choose_split_count(dialect.core_count),
        zero_outputs=True,
    )


@lru_cache(CACHE_SIZE)
def _plan_sample_gradients(variant: Variant, input_shape: Shape) -> Launch:
    grid, sizes = _get_geometry(variant, input_shape)
    point_count = variant.window.tap_count * variant.offset_groups
    # Atomic adds dominate, and many small threadgroups hide their latency best.
    has_large_k = variant.group_out > 16 and get_vector_width(variant.dtype, variant.group_out) >= 4
    tiling = Tiling(4, 2, 32, 32, 128, 3) if has_large_k else Tiling(4, 1, 16, 32, 64, 8)
    problem_shape = (variant.groups, sizes["pixels"], variant.im2col_columns, variant.group_out)
    return Gemm(*problem_shape, False, False, tiling).plan(
        "deform_conv_sample_gradients",
        ("input", "offset", "mask", "weight", "cotangent"),
        {
            "input_gradient": (input_shape, mx.float32),
            "offset_gradient": ((*grid, 2 * point_count), mx.float32),
            "mask_gradient": ((*grid, point_count) if variant.mask_dtype else _UNUSED, mx.float32),
        },
        _get_constants(variant),
        sizes,
        zero_outputs=True,
    )


def _select_tiling(variant: Variant, dialect: Dialect) -> Tiling:
    load_width = get_vector_width(variant.dtype, variant.point_channels)
    return choose_tiling(_TILINGS, variant.group_out, load_width, dialect.max_accumulators)


def _get_geometry(variant: Variant, input_shape: Shape) -> tuple[Shape, dict[str, int]]:
    """The output shape without channels, and the run-time sizes of deform_im2col_loader.h."""
    batch, height, width, _ = input_shape
    out_height, out_width = variant.window.get_output_shape((height, width))
    return (batch, out_height, out_width), {
        "pixels": batch * out_height * out_width,
        "height": height,
        "width": width,
        "out_height": out_height,
        "out_width": out_width,
    }


def _get_constants(variant: Variant) -> Constants:
    """The compile-time constants of deform_im2col_loader.h."""
    return {
        **get_window_constants(variant.window),
        "T": variant.dtype,
        "Offset": variant.offset_dtype,
        "Mask": variant.mask_dtype or variant.offset_dtype,
        "GROUPS": variant.groups,
        "GROUP_IN": variant.group_in,
        "GROUP_OUT": variant.group_out,
        "OFFSET_GROUPS": variant.offset_groups,
        "POINT_CHANNELS": variant.point_channels,
        "WEIGHT_COLUMNS": variant.weight_columns,
        "IN_WIDTH": get_vector_width(variant.dtype, variant.point_channels),
        "OUT_WIDTH": get_vector_width(variant.dtype, variant.group_out),
        "HAS_MASK": variant.mask_dtype is not None,
        "ALLOWS_TF32": variant.allows_tf32,
        "SWIZZLE_ROWS": False,
    }
