"""Launch plans of direct convolution, for depthwise filters and groups too small for GEMM tiles."""

import math
from functools import lru_cache
from typing import NamedTuple

import mlx.core as mx

from mlx_modops._core.limits import CACHE_SIZE, INDEX_LIMIT
from mlx_modops._gpu import dialects
from mlx_modops._gpu.launcher import (
    SIMD_WIDTH,
    Constants,
    Launch,
    ceil_div,
    fill_optional,
    get_vector_width,
)
from mlx_modops._ops.conv.geometry import Convolution, Filter, Pass, Role
from mlx_modops._ops.conv.routes.kernel_common import (
    WeightGradientPass,
    get_gather_constants,
    get_gather_roles,
    get_gather_sizes,
    get_tap_period,
)

_MAX_GROUP_CHANNELS = 8
_MAX_SEGMENT_TAPS = 8
_MAX_TILE_WIDTH = 8
_CHANNEL_BLOCK_BYTES = 256
# Register limits per thread: output accumulators, wgrad accumulators, source values, and the total.
_MAX_ACCUMULATORS = 32
_MAX_WGRAD_ACCUMULATORS = 48
_MAX_SOURCES = 64
_MAX_REGISTERS = 128
# Threadgroup memory for staged weights, in floats.
_MAX_STAGED_WEIGHTS = 6144
# With fewer weights per pack, staging them again costs less than a partly filled last wave.
_SMALL_PACK_WEIGHTS = 96
# Threads per threadgroup, and resident threadgroups per core.
_GROUP_SIZE, _RESIDENT_GROUPS = 128, 4
_WGRAD_GROUP_SIZE, _WGRAD_RESIDENT_GROUPS = 256, 2


class _Tiling(NamedTuple):
    """The work partition of a pass. conv_direct_tiling.h defines the fields, in upper case."""

    pack_groups: int
    pack_weights: int
    block_packs: int
    segment_taps: int
    tile_width: int
    pixel_spacing: int
    tap_shift: int


def supports_filter(filter: Filter) -> bool:
    _, groups, group_in, group_out, _ = filter
    has_small_groups = max(group_in, group_out) <= (_MAX_GROUP_CHANNELS if groups > 1 else 1)
    return has_small_groups and _count_staged_packs(filter, pack_groups=1) > 0


def plan_pass(conv: Convolution, role: Role, has_bias: bool) -> Pass:
    core_count = dialects.get_dialect().core_count
    if role == Role.WEIGHT:
        return plan_weight_gradient(conv, core_count)
    return _plan_fprop_or_dgrad(conv, role, has_bias, core_count)


@lru_cache(CACHE_SIZE)
def _plan_fprop_or_dgrad(conv: Convolution, role: Role, has_bias: bool, core_count: int) -> Pass:
    tiling, window = _select_tiling(conv.filter, role), conv.filter.window
    sizes = _get_sizes(conv, role, tiling)
    block_count = ceil_div(conv.filter.groups // tiling.pack_groups, tiling.block_packs)
    total_iterations = ceil_div(sizes["tile_count"], _GROUP_SIZE // tiling.block_packs)
    # A threadgroup stages its weights once for all its iterations.
    wave_count = 16 if window.tap_count * tiling.pack_weights < _SMALL_PACK_WEIGHTS else 1
    max_groups_per_block = max(1, wave_count * _RESIDENT_GROUPS * core_count // block_count)
    iterations = ceil_div(total_iterations, max_groups_per_block)
    max_stage_rows = _count_staged_packs(conv.filter, tiling.pack_groups) // tiling.block_packs
    launch = Launch.plan(
        "conv_direct",
        inputs=("source", "weight", "bias"),
        outputs={"result": (conv.get_shape(role), conv.filter.dtype)},
        constants={
            **_get_constants(conv.filter, role, tiling),
            "STAGE_ROWS": min(window.tap_count // window.shape[-1], max_stage_rows),
            "HAS_BIAS": has_bias,
        },
        sizes={**sizes, "iterations": iterations},
        thread_count=ceil_div(total_iterations, iterations) * block_count * _GROUP_SIZE,
        group_size=_GROUP_SIZE,
        resident_groups=_RESIDENT_GROUPS,
    )
    return lambda source, weight, bias=None: launch(source, weight, fill_optional(bias, weight))[0]


@lru_cache(CACHE_SIZE)
def plan_weight_gradient(conv: Convolution, core_count: int) -> WeightGradientPass:
    window, groups, group_in, group_out, dtype = conv.filter
    tiling, shape = _select_tiling(conv.filter, Role.WEIGHT), conv.get_shape(Role.WEIGHT)
    pack_groups, pack_weights, block_packs, segment_taps, tile_width, _, tap_shift = tiling
    sizes = _get_sizes(conv, Role.WEIGHT, tiling)
    segment_count = window.tap_count // window.shape[-1] * ceil_div(window.shape[-1], segment_taps)
    # A thread holds the source values of all its segments at once, and one tile of cotangents.
    value_count = _count_source_pixels(tile_width, tap_shift, segment_taps) * pack_groups * group_in
    segment_registers = segment_taps * pack_weights + value_count * dtype.size // 4
    free_registers = _MAX_REGISTERS - tile_width * pack_groups * group_out
    partition_size = _get_balanced_size(segment_count, max(1, free_registers // segment_registers))
    partition_count = ceil_div(segment_count, partition_size)
    block_partitions = _get_balanced_size(partition_count, _WGRAD_GROUP_SIZE // block_packs)
    channel_blocks = ceil_div(groups // pack_groups, block_packs)
    blocks_per_split = channel_blocks * ceil_div(partition_count, block_partitions)
    concurrent_tiles = _WGRAD_GROUP_SIZE // (block_packs * block_partitions)
    total_iterations = ceil_div(sizes["tile_count"], concurrent_tiles)
    resident_splits = _WGRAD_RESIDENT_GROUPS * core_count // blocks_per_split
    max_splits = min(resident_splits, INDEX_LIMIT // math.prod(shape))
    iterations = ceil_div(total_iterations, max(1, max_splits))
    split_count = ceil_div(total_iterations, iterations)
    launch = Launch.plan(
        "conv_direct_weight_gradient",
        inputs=("input", "cotangent"),
        outputs={"partial_sums": ((1, split_count, math.prod(shape)), mx.float32)},
        constants={
            **_get_constants(conv.filter, Role.WEIGHT, tiling),
            "PARTITION_SEGMENTS": partition_size,
            "BLOCK_PARTITIONS": block_partitions,
        },
        sizes={**sizes, "iterations": iterations},
        thread_count=split_count * blocks_per_split * _WGRAD_GROUP_SIZE,
        group_size=_WGRAD_GROUP_SIZE,
        resident_groups=_WGRAD_RESIDENT_GROUPS,
    )
    return WeightGradientPass(launch, split_count, shape, out_axis=0)


def _select_tiling(filter: Filter, role: Role) -> _Tiling:
    window, groups, group_in, group_out, dtype = filter
    axis = window.axes[-1]
    taps, is_wgrad = ceil_div(axis.size, get_tap_period(axis, role)), role == Role.WEIGHT
    # Up to 3 taps leave registers for full vectors or, in wgrad, accumulators for several rows.
    max_pack_channels = 4 if taps > 3 else get_vector_width(dtype) // (2 if is_wgrad else 1)
    pack_groups = next(
        count
        for count in (8, 4, 2, 1)
        if count == 1
        or (
            groups % count == 0
            and count * max(group_in, group_out) <= max_pack_channels
            and _count_staged_packs(filter, count)
        )
    )
    source_width, target_width = (
        pack_groups * filter.get_group_channels(operand) for operand in get_gather_roles(role)
    )
    weights = pack_groups * group_in * group_out
    tap_limit = _MAX_WGRAD_ACCUMULATORS // weights if is_wgrad else _MAX_SOURCES // source_width
    segment_taps = _get_balanced_size(taps, max(1, min(_MAX_SEGMENT_TAPS, tap_limit)))

    divisor = math.gcd(axis.stride, axis.dilation)
    reduced_dilation = axis.dilation // divisor
    spacing = reduced_dilation * (axis.stride if role == Role.INPUT else 1)
    tap_shift = 1 if role == Role.INPUT else axis.stride // divisor
    tile_width = _MAX_TILE_WIDTH
    while tile_width > 1 and (
        tile_width * target_width > _MAX_ACCUMULATORS
        or _count_source_pixels(tile_width, tap_shift, segment_taps) * source_width > _MAX_SOURCES
        # A tile with a large pixel spacing would lie mostly out of bounds.
        or tile_width * reduced_dilation > 32
        # Offsets within a tile must not overflow.
        or tile_width * reduced_dilation * axis.stride > 2**16
    ):
        tile_width //= 2
    # A wider channel block stages more weights, and has fewer tiles that reuse cached input.
    pack_width = max(source_width, target_width)
    max_packs = min(
        _CHANNEL_BLOCK_BYTES // (pack_width * dtype.size),
        SIMD_WIDTH // (2 if pack_width >= 4 else 1),
        _count_staged_packs(filter, pack_groups),
    )
    block_packs = _get_balanced_size(groups // pack_groups, max_packs)
    spacing = spacing if tile_width > 1 else 1
    return _Tiling(pack_groups, weights, block_packs, segment_taps, tile_width, spacing, tap_shift)


def _count_source_pixels(tile_width: int, tap_shift: int, segment_taps: int) -> int:
    """The number of source pixels that a register tile loads per tap segment."""
    return (tile_width - 1) * min(tap_shift, segment_taps) + segment_taps


def _count_staged_packs(filter: Filter, pack_groups: int) -> int:
    """The number of packs whose weights for one window row fit in threadgroup memory."""
    weight_count = pack_groups * filter.group_in * filter.group_out
    return _MAX_STAGED_WEIGHTS // (filter.window.shape[-1] * weight_count)


def _get_balanced_size(count: int, max_size: int) -> int:
    """The size that splits `count` into the fewest near-equal partitions of at most `max_size`."""
    return ceil_div(count, ceil_div(count, max_size))


def _get_sizes(conv: Convolution, role: Role, tiling: _Tiling) -> dict[str, int]:
    *outer_shape, width, _ = conv.get_shape(get_gather_roles(role)[1])
    span_count, remainder = divmod(width, tiling.tile_width * tiling.pixel_spacing)
    row_tiles = span_count * tiling.pixel_spacing + min(remainder, tiling.pixel_spacing)
    tile_sizes = {"tiles_per_row": row_tiles, "tile_count": math.prod(outer_shape) * row_tiles}
    return get_gather_sizes(conv, role) | tile_sizes


def _get_constants(filter: Filter, role: Role, tiling: _Tiling) -> Constants:
    fields = {name.upper(): value for name, value in tiling._asdict().items()}
    return {**get_gather_constants(filter, role), **fields}
