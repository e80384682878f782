"""The passes for which `mx.conv_general` is efficient on each backend, from MLX's dispatch code."""

import math

from mlx_modops._core.sliding_windows import is_sparse
from mlx_modops._ops.conv.geometry import Convolution, Role
from mlx_modops._ops.conv.routes import im2col, library

# With fewer channels per group, the implicit GEMM kernels match cuDNN and need no workspace.
_MIN_CUDNN_GROUP_CHANNELS = 256
# Up to this many multiply-adds, MLX's scalar CPU loop costs less than our im2col route's overhead.
_MAX_SCALAR_LOOP_MACS = 2**15


def prefers_library(conv: Convolution, role: Role, backend: str) -> bool:
    predicates = {"cpu": _is_fast_on_cpu, "cuda": _is_fast_on_cudnn, "metal": _is_fast_on_metal}
    return library.supports_pass(conv, role) and predicates[backend](conv, role)


def _is_fast_on_cpu(conv: Convolution, role: Role) -> bool:
    """MLX uses a full im2col matrix or, with dilation or groups, a scalar loop."""
    window, groups, group_in, group_out, _ = conv.filter
    if role != Role.OUTPUT:
        return False
    is_dilated = any(axis.dilation > 1 for axis in window.axes)
    if not is_dilated and _is_mostly_padding(conv):
        return False
    if (
        conv.window_count * window.tap_count * groups * group_in * group_out
        <= _MAX_SCALAR_LOOP_MACS
    ):
        return True
    if is_sparse(window, conv.spatial):
        # The scalar loop skips padding, and a depthwise convolution has no faster GEMM form.
        return is_dilated and group_in == group_out == 1
    is_one_block = conv.window_count * window.tap_count * group_in <= im2col.BLOCK_SIZES["cpu"]
    return groups == 1 and not is_dilated and is_one_block


def _is_mostly_padding(conv: Convolution) -> bool:
    """Whether the padded input, which MLX always materializes, is much larger than the input."""
    batch, *spatial, channels = shape = conv.get_shape(Role.INPUT)
    axes = conv.filter.window.axes
    lengths = (axis.low + length + axis.high for axis, length in zip(axes, spatial, strict=True))
    padded_size = batch * math.prod(lengths) * channels
    return padded_size > max(4 * math.prod(shape), im2col.BLOCK_SIZES["cpu"])


def _is_fast_on_cudnn(conv: Convolution, role: Role) -> bool:
    """Whether MLX dispatches the pass to the matching cuDNN routine."""
    window, groups, group_in, group_out, _ = conv.filter
    if groups > 1 and min(group_in, group_out) < _MIN_CUDNN_GROUP_CHANNELS:
        return False
    if role != Role.WEIGHT:
        return True
    # MLX detects wgrad by transposed operands and an output wider than the window.
    is_transposed = conv.batch > 1 or min(group_in, group_out) > 1
    axis = min(1, len(window.axes) - 1)
    return is_transposed and conv.out_spatial[axis] > window.shape[axis]


def _is_fast_on_metal(conv: Convolution, role: Role) -> bool:
    """Whether MLX has an implicit GEMM Metal kernel for the pass that skips inserted zeros."""
    window, groups, *_ = conv.filter
    if role == Role.WEIGHT:
        return False
    in_channels = conv.filter.get_group_channels(role.operand_roles[0])
    out_channels = conv.filter.get_group_channels(role)
    if groups > 1:
        return fits_metal_tiles(in_channels, out_channels)
    dilates_input = role == Role.INPUT and window.is_strided
    if len(window.axes) == 3:
        # MLX pads other channel counts, and ignores padding that is only at the end of the depth.
        depth = window.axes[0]
        return (
            not dilates_input
            and depth.low == depth.high
            and in_channels % 16 == 0
            and fits_metal_tiles(in_channels, out_channels)
        )
    # MLX's jump table, 8 bytes per stride phase, must fit Metal's 4 KB of inline arguments.
    has_small_strides = all(axis.stride <= 512 for axis in window.axes)
    return not dilates_input or (
        in_channels % 16 == 0 and out_channels % 16 == 0 and has_small_strides
    )


def fits_metal_tiles(in_channels: int, out_channels: int) -> bool:
    """Whether MLX's grouped Metal kernel supports these channel counts per group."""
    return (in_channels <= 4 or in_channels % 16 == 0) and (
        out_channels <= 16 or out_channels % 16 == 0
    )
