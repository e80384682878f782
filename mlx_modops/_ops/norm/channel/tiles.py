"""Kernel variants and tiling of batch, instance and group norm, for training and inference."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import mlx.core as mx

from mlx_modops._core.window import Shape
from mlx_modops._gpu import dialects
from mlx_modops._gpu.launcher import Launch, ceil_div, fill_optional
from mlx_modops._ops._shared.epilogue import IDENTITY, Activation

_GROUP_SIZE = 512
_RESIDENT_GROUPS = 2
# The maximum channels per thread. Each takes four float registers.
_MAX_VECTOR_WIDTH = 4
# The minimum tile width. Each thread group reads every partition's partial sums for its channels.
_MIN_TILE_BYTES = 256
# Bytes that a thread prefetches per iteration.
_PREFETCH_BYTES = 64
# The cost model's overheads for a thread group and for an extra launch, in rows per thread.
_GROUP_COST = 8
_LAUNCH_COST = 24


class Norm(NamedTuple):
    """The reduction axes and options of a norm over an array (N, ..., C).

    Attributes:
        channels_per_group: The number of adjacent channels that have the same statistics.
        reduces_batch: Whether the statistics are also reduced over N.
        momentum: The weight of the new statistics in the running average. None for inference mode,
            which normalizes with the running statistics.
        activation: The epilogue, applied in float32 before the output is rounded.
    """

    channels_per_group: int
    reduces_batch: bool
    momentum: float | None
    eps: float
    activation: Activation = IDENTITY


class Variant(NamedTuple):
    """The compile-time parameters of the kernels."""

    dtype: mx.Dtype
    width: int
    is_grouped: bool
    is_inference: bool
    parameter_dtype: mx.Dtype
    has_weight: bool
    has_bias: bool
    running_dtype: mx.Dtype | None
    activation: str

    @classmethod
    def from_inputs(cls, norm: Norm, input: mx.array, *vectors: mx.array | None) -> "Variant":
        weight, bias, running_mean, _ = vectors
        return cls(
            input.dtype,
            math.gcd(_MAX_VECTOR_WIDTH, input.shape[-1]),
            norm.channels_per_group > 1,
            norm.momentum is None,
            fill_optional(weight, fill_optional(bias, input)).dtype,
            weight is not None,
            bias is not None,
            None if running_mean is None else running_mean.dtype,
            norm.activation.name,
        )

    @property
    def pack_bytes(self) -> int:
        return self.width * self.dtype.size

    @property
    def updates_running(self) -> bool:
        """Whether running statistics are updated."""
        return self.running_dtype is not None and not self.is_inference


def fits_thread_group(channels_per_group: int, width: int) -> bool:
    """Whether one thread group can hold a whole channel group."""
    return math.lcm(channels_per_group, width) <= _GROUP_SIZE * width


class Tiles(NamedTuple):
    """The tiling of an array (samples, rows, channels) over thread groups. See norm_tile.h."""

    norm: Norm
    variant: Variant
    sample_count: int
    partition_count: int
    sizes: Mapping[str, int]

    @classmethod
    def from_shape(cls, norm: Norm, variant: Variant, shape: Shape) -> "Tiles":
        sample_count, channel_count = 1 if norm.reduces_batch else shape[0], shape[-1]
        row_count = math.prod(shape) // (sample_count * channel_count)
        pack_count = channel_count // variant.width
        alignment = math.lcm(norm.channels_per_group, variant.width) // variant.width
        tile_width = _choose_tile_width(row_count, pack_count, alignment, variant.pack_bytes)
        column_tiles = ceil_div(pack_count, tile_width)
        thread_rows = min(row_count, _GROUP_SIZE // tile_width)
        tile_count, rows_per_thread = sample_count * column_tiles, ceil_div(row_count, thread_rows)
        partition_count = _choose_partition_count(
            tile_count, rows_per_thread, not variant.is_inference
        )
        sizes = {
            "rows": row_count,
            "pixels": math.prod(shape[1:-1]),
            "channels": channel_count,
            "channels_per_group": norm.channels_per_group,
            "tile_width": tile_width,
            "column_tiles": column_tiles,
            "thread_rows": thread_rows,
            "partitions": partition_count,
            "stride": partition_count * thread_rows,
        }
        return cls(norm, variant, sample_count, partition_count, sizes)

    @property
    def partials_spec(self) -> tuple[Shape, mx.Dtype]:
        """The shape and dtype of a buffer with two floats per partition and channel."""
        return (1, self.sample_count * self.partition_count, 2 * self.sizes["channels"]), mx.float32

    def plan_launch(
        self,
        name: str,
        inputs: str,
        outputs: Mapping[str, tuple[Shape, mx.Dtype]],
        stream_count: int,
        strided: Mapping[str, int] = {},
        **constants: int | mx.Dtype,
    ) -> Launch:
        """Plan a launch of norm_`name`.h, which reads `stream_count` full-size arrays."""
        norm, variant, sizes = self.norm, self.variant, self.sizes
        unroll = min(8, _PREFETCH_BYTES // (stream_count * variant.pack_bytes))
        rows_per_thread = ceil_div(sizes["rows"], sizes["stride"])
        iterations = ceil_div(rows_per_thread, unroll)
        rows_per_iteration = ceil_div(rows_per_thread, iterations)
        return Launch.plan(
            f"norm_{name}",
            inputs=inputs.split(),
            strided_ranks=strided,
            outputs=outputs,
            constants={
                "T": variant.dtype,
                "WIDTH": variant.width,
                "UNROLL": unroll,
                "IS_GROUPED": variant.is_grouped,
                "IS_INFERENCE": variant.is_inference,
                **constants,
            },
            sizes={**sizes, "iterations": iterations, "rows_per_iteration": rows_per_iteration},
            scalars={
                "eps": norm.eps,
                "momentum": norm.momentum or 0,
                "negative_slope": norm.activation.negative_slope,
            },
            thread_count=self.sample_count
            * self.partition_count
            * sizes["column_tiles"]
            * _GROUP_SIZE,
            group_size=_GROUP_SIZE,
            resident_groups=_RESIDENT_GROUPS,
        )


def _choose_tile_width(row_count: int, pack_count: int, alignment: int, pack_bytes: int) -> int:
    """The tile width in packs: a multiple of `alignment`, and wider if `row_count` is small."""
    min_width = max(_MIN_TILE_BYTES // pack_bytes, _GROUP_SIZE // ceil_div(row_count, 8))
    target_width, unit_count = min(min_width, _GROUP_SIZE), pack_count // alignment
    column_tiles = max(pack_count // target_width, ceil_div(unit_count, _GROUP_SIZE // alignment))
    return ceil_div(unit_count, column_tiles) * alignment


def _choose_partition_count(tile_count: int, rows_per_thread: int, needs_extra_launch: bool) -> int:
    """The number of row partitions per sample that minimizes the estimated time on the GPU."""
    group_limit = dialects.get_dialect().core_count * _RESIDENT_GROUPS

    def estimate_time(partition_count: int) -> int:
        group_time = ceil_div(rows_per_thread, partition_count) + _GROUP_COST
        wave_count = ceil_div(tile_count * partition_count, group_limit)
        return wave_count * group_time + _LAUNCH_COST * (needs_extra_launch and partition_count > 1)

    max_count = min(rows_per_thread, 4 * group_limit // tile_count)
    return min(range(1, max_count + 1), key=estimate_time, default=1)
