"""Launch plans of the implicit GEMM kernels, which gather the im2col matrix as they load it."""

import math
from functools import lru_cache

import mlx.core as mx

from mlx_modops._core.kernel_mode import allows_tf32
from mlx_modops._core.limits import CACHE_SIZE, INDEX_LIMIT
from mlx_modops._gpu import dialects
from mlx_modops._gpu.dialects import Dialect
from mlx_modops._gpu.gemm import Gemm, Tiling, choose_tiling
from mlx_modops._gpu.launcher import (
    Constants,
    ceil_div,
    fill_optional,
    get_vector_width,
    label_axes,
)
from mlx_modops._ops.conv.geometry import Convolution, Pass, Role
from mlx_modops._ops.conv.routes.kernel_common import (
    WeightGradientPass,
    get_gather_constants,
    get_gather_roles,
    get_gather_sizes,
)

_TILINGS = (
    Tiling(4, 1, 32, 16, 128, resident_groups=4),
    Tiling(4, 1, 32, 32, 128, resident_groups=4),
    Tiling(4, 1, 32, 64, 128, resident_groups=3),
    Tiling(2, 2, 32, 32, 128, resident_groups=4),
    Tiling(2, 2, 64, 64, 64, resident_groups=2),
)


def plan_pass(conv: Convolution, role: Role, has_bias: bool) -> Pass:
    if role == Role.WEIGHT:
        return plan_weight_gradient(conv, dialects.get_dialect(), allows_tf32())
    return _plan_fprop_or_dgrad(conv, role, has_bias, dialects.get_dialect(), allows_tf32())


@lru_cache(CACHE_SIZE)
def _plan_fprop_or_dgrad(
    conv: Convolution, role: Role, has_bias: bool, dialect: Dialect, tf32: bool
) -> Pass:
    """A batch of GEMMs, one per channel group and stride phase."""
    window, groups, *_, dtype = conv.filter
    shape, is_transposed = conv.get_shape(role), role == Role.INPUT
    phase_counts = [
        min(axis.stride, length) if is_transposed else 1
        for axis, length in zip(window.axes, shape[1:-1], strict=True)
    ]
    phase_shape = list(map(ceil_div, shape[1:-1], phase_counts))
    rows = conv.batch * math.prod(phase_shape)
    in_channels, out_channels = map(conv.filter.get_group_channels, get_gather_roles(role))
    problem_shape = (
        groups * math.prod(phase_counts),
        rows,
        out_channels,
        window.tap_count * in_channels,
    )
    launch = Gemm(*problem_shape, False, is_transposed, _select_tiling(conv, role, dialect)).plan(
        "conv_implicit_gemm",
        ("source", "weight", "bias"),
        {"result": (shape, dtype)},
        {**_get_constants(conv, role, tf32), "HAS_BIAS": has_bias},
        {
            **get_gather_sizes(conv, role),
            **label_axes("phases_z phases_y phases_x", phase_counts),
            **label_axes("phase_depth phase_height phase_width", phase_shape),
            "rows": rows,
        },
    )
    return lambda source, weight, bias=None: launch(source, weight, fill_optional(bias, weight))[0]


@lru_cache(CACHE_SIZE)
def plan_weight_gradient(conv: Convolution, dialect: Dialect, tf32: bool) -> WeightGradientPass:
    window, groups, group_in, group_out, _ = conv.filter
    shape = (*window.shape, group_in, groups * group_out)
    problem_shape = (groups, window.tap_count * group_in, group_out, conv.window_count)
    gemm = Gemm(*problem_shape, True, True, _select_tiling(conv, Role.WEIGHT, dialect))
    split_count = gemm.choose_split_count(dialect.core_count, INDEX_LIMIT // math.prod(shape))
    launch = gemm.plan(
        "conv_implicit_gemm_weight_gradient",
        ("input", "cotangent"),
        {"partial_sums": ((1, split_count, math.prod(shape)), mx.float32)},
        _get_constants(conv, Role.WEIGHT, tf32),
        {**get_gather_sizes(conv, Role.WEIGHT), "rows": conv.window_count},
        split_count,
    )
    return WeightGradientPass(launch, split_count, shape, out_axis=-1)


def _select_tiling(conv: Convolution, role: Role, dialect: Dialect) -> Tiling:
    _, _, group_in, group_out, dtype = conv.filter
    columns = conv.filter.get_group_channels(get_gather_roles(role)[1])
    return choose_tiling(
        _TILINGS, columns, get_vector_width(dtype, group_in, group_out), dialect.max_accumulators
    )


def _get_constants(conv: Convolution, role: Role, tf32: bool) -> Constants:
    _, _, group_in, group_out, dtype = conv.filter
    return {
        **get_gather_constants(conv.filter, role),
        "IN_WIDTH": get_vector_width(dtype, group_in),
        "OUT_WIDTH": get_vector_width(dtype, group_out),
        "ALLOWS_TF32": tf32,
    }
