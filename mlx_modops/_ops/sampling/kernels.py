"""Launch plans for the three kernels of each op that is built on sample_taps.h."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import mlx.core as mx

from mlx_modops._core.window import Shape
from mlx_modops._gpu.launcher import SIMD_WIDTH, Constants, Launch, ceil_div, get_vector_width

_GROUP_SIZE = 128
_MAX_NARROW_CHANNELS = 4
_TAP_INPUTS = ("coordinates", "weights", "table")


class SamplerLaunches(NamedTuple):
    """The last three inputs of each launch are the coordinates, the weights and the table.

    Attributes:
        forward: From the images, the output.
        scatter_add: From the cotangent, the image gradient in float32.
        coordinate_gradients: From the images and the cotangent, the gradients of the coordinates
            and the weights.
    """

    forward: Launch
    scatter_add: Launch
    coordinate_gradients: Launch


def plan_sampler_launches(
    taps_source: str,
    *,
    image_shape: Shape,
    output_shape: Shape,
    channels: int,
    dtype: mx.Dtype,
    coordinates: tuple[Shape, mx.Dtype],
    weights: tuple[Shape, mx.Dtype] = ((1,), mx.float32),
    constants: Constants,
    sizes: Mapping[str, int],
    is_bilinear: bool = True,
    resident_groups: int = 8,
) -> SamplerLaunches:
    """Plan the launches for `taps_source`.h. An item is a run of `channels` output elements.

    Without `is_bilinear`, each tap reads one pixel. `resident_groups` is as in `Launch.plan`.
    """
    item_count = math.prod(output_shape) // channels

    def plan_pass(
        name: str,
        inputs: tuple[str, ...],
        outputs: Mapping[str, tuple[Shape, mx.Dtype]],
        vector_width: int,
        threads_per_item: int,
        column_split: int = 1,
    ) -> Launch:
        thread_count = item_count * threads_per_item * column_split
        if name == "coordinate_gradients":  # its lane shuffles need whole groups
            thread_count = ceil_div(thread_count, _GROUP_SIZE) * _GROUP_SIZE
        return Launch.plan(
            f"{taps_source}__sampler_{name}",
            inputs=(*inputs, *_TAP_INPUTS),
            outputs=outputs,
            constants={
                "PITCH": channels,
                **constants,
                "T": dtype,
                "CoordinateValue": coordinates[1],
                "Weight": weights[1],
                "WIDTH": vector_width,
                "PACKS": channels // vector_width,
                "THREADS_PER_ITEM": threads_per_item,
                "COLUMN_SPLIT": column_split,
                "IS_BILINEAR": is_bilinear,
            },
            sizes={**sizes, "item_count": item_count},
            thread_count=thread_count,
            group_size=_GROUP_SIZE,
            resident_groups=resident_groups,
            zero_outputs=name == "scatter_add",
        )

    vector_width = get_vector_width(dtype, channels)
    atomic_width = get_vector_width(mx.float32, channels)
    load_threads = _choose_threads_per_item(channels // vector_width, vector_width * dtype.size)
    # Adjacent lanes must add to adjacent addresses, as no cache coalesces atomic adds.
    atomic_threads = _choose_threads_per_item(channels // atomic_width, 16)
    column_split = 2 if is_bilinear and channels <= _MAX_NARROW_CHANNELS else 1
    reduction_lanes = min(SIMD_WIDTH, 2 ** (load_threads.bit_length() - 1))
    gradients = {"coordinate_gradient": coordinates, "weight_gradient": weights}
    return SamplerLaunches(
        plan_pass(
            "forward", ("input",), {"output": (output_shape, dtype)}, vector_width, load_threads
        ),
        plan_pass(
            "scatter_add",
            ("cotangent",),
            {"gradient": (image_shape, mx.float32)},
            atomic_width,
            atomic_threads,
            column_split,
        ),
        plan_pass(
            "coordinate_gradients", ("input", "cotangent"), gradients, vector_width, reduction_lanes
        ),
    )


def _choose_threads_per_item(pack_count: int, pack_bytes: int) -> int:
    """Each thread recomputes its item's taps, and amortizes that over several packs."""
    return ceil_div(pack_count, 4 if pack_bytes < 16 else 2 if pack_count >= 16 else 1)
