"""Launch plans of the im2col (unfold) and col2im (fold) kernels. Arrays are channels last."""

import math
from functools import lru_cache

import mlx.core as mx

from mlx_modops._core.limits import CACHE_SIZE
from mlx_modops._core.window import Shape, Window
from mlx_modops._gpu.input_tiles import plan_input_tiles
from mlx_modops._gpu.launcher import (
    Launch,
    ceil_div,
    get_vector_width,
    get_window_constants,
    get_window_sizes,
)

# A thread copies the same columns of this many consecutive windows.
_WINDOWS_PER_THREAD = 4


def launch_unfold(window: Window, input: mx.array) -> mx.array:
    return _plan_unfold(window, input.shape, input.dtype)(input)[0]


def launch_fold(window: Window, spatial: Shape, columns: mx.array) -> mx.array:
    shape = (columns.shape[0], *spatial, columns.shape[-1] // window.tap_count)
    return _plan_fold(window, shape, columns.dtype)(columns)[0]


def get_store_width(window: Window, dtype: mx.Dtype, channels: int) -> int:
    """The vector width of the im2col kernel's stores, in columns."""
    return get_vector_width(dtype, channels * window.tap_count)


@lru_cache(CACHE_SIZE)
def _plan_unfold(window: Window, shape: Shape, dtype: mx.Dtype) -> Launch:
    batch, *spatial, channels = shape
    grid, columns = (batch, *window.get_output_shape(spatial)), channels * window.tap_count
    width = get_store_width(window, dtype, channels)
    tiles_per_row = ceil_div(grid[-1], _WINDOWS_PER_THREAD)
    return Launch.plan(
        "unfold",
        inputs=["input"],
        outputs={"columns": ((*grid, columns), dtype)},
        constants={
            **get_window_constants(window),
            "T": dtype,
            "WIDTH": width,
            "WINDOWS_PER_THREAD": _WINDOWS_PER_THREAD,
        },
        sizes={
            **get_window_sizes(window, spatial),
            "channels": channels,
            "packs": columns // width,
            "tiles_per_row": tiles_per_row,
        },
        thread_count=math.prod(grid[:-1]) * tiles_per_row * columns // width,
    )


@lru_cache(CACHE_SIZE)
def _plan_fold(window: Window, shape: Shape, dtype: mx.Dtype) -> Launch:
    constants = {**get_window_constants(window), "T": dtype, "WIDTH": 1}
    return plan_input_tiles("fold", ["columns"], window, shape, dtype, 1, constants, tile_side=4)
