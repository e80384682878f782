"""Launch plans for input_tiles.h, which computes the adjoint of a window op as a gather."""

import math
from collections.abc import Sequence

import mlx.core as mx

from mlx_modops._core.window import Shape, Window
from mlx_modops._gpu.launcher import Constants, Launch, ceil_div, get_window_sizes, label_axes

# Float accumulators that a thread keeps in registers.
_MAX_ACCUMULATORS = 32


def plan_input_tiles(
    name: str,
    inputs: Sequence[str],
    window: Window,
    shape: Shape,
    dtype: mx.Dtype,
    width: int,
    constants: Constants,
    tile_side: int = 2,
) -> Launch:
    """A launch for a result of `shape`, with `width` channels and one input tile per thread."""
    batch, *spatial, channels = shape
    tile_shape = _choose_tile_shape(window, width, tile_side)
    tile_counts = [
        ceil_div(axis.low % tile + length, tile)
        for axis, length, tile in zip(window.axes, spatial, tile_shape, strict=True)
    ]
    return Launch.plan(
        name,
        inputs=inputs,
        outputs={"result": (shape, dtype)},
        constants={**constants, **label_axes("TILE_Z TILE_Y TILE_X", tile_shape)},
        sizes={
            **get_window_sizes(window, spatial),
            **label_axes("tiles_z tiles_y tiles_x", tile_counts),
            "packs": channels // width,
        },
        thread_count=batch * math.prod(tile_counts) * channels // width,
        group_size=128,
    )


def _choose_tile_shape(window: Window, width: int, tile_side: int) -> list[int]:
    """The input tile: about `tile_side` long on each axis, in whole strides if those are short.

    The same windows overlap all inputs within a stride, so the tile loads each window once.
    """
    tile_shape: list[int] = []
    for axis in reversed(window.axes):
        length = max(1, tile_side // axis.stride) * axis.stride if axis.stride <= 4 else tile_side
        fits = math.prod(tile_shape) * length * max(width, 8 // tile_side) <= _MAX_ACCUMULATORS
        # With a larger dilation, adjacent inputs would have no window in common.
        tile_shape.insert(0, length if fits and axis.dilation <= length else 1)
    return tile_shape
