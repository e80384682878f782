"""Launch plans for the max-unpooling kernels. Arrays are channels last, and indices int32."""

import math
from functools import lru_cache

import mlx.core as mx

from mlx_modops._core.limits import CACHE_SIZE
from mlx_modops._core.window import Shape, Window
from mlx_modops._gpu.input_tiles import plan_input_tiles
from mlx_modops._gpu.launcher import (
    MIN_INPUT_SIZE,
    Launch,
    get_vector_width,
    get_window_constants,
    get_window_sizes,
)


def run_forward(window: Window, spatial: Shape, input: mx.array, indices: mx.array) -> mx.array:
    check_indices, forward, _ = _plan_launches(window, spatial, indices.shape, input.dtype)
    return forward(input, indices, check_indices(indices)[0])[0]


def run_backward(window: Window, spatial: Shape, input: mx.array, indices: mx.array) -> mx.array:
    return _plan_launches(window, spatial, indices.shape, input.dtype)[2](input, indices)[0]


@lru_cache(CACHE_SIZE)
def _plan_launches(
    window: Window, spatial: Shape, pooled_shape: Shape, dtype: mx.Dtype
) -> tuple[Launch, Launch, Launch]:
    batch, *pooled_size, channels = pooled_shape
    vector_width = get_vector_width(mx.int32, channels)
    # The end padding that gives one window for each pooled pixel. It may be negative.
    extents = zip(window.axes, window.get_span(pooled_size), spatial, strict=True)
    window = Window(tuple(axis._replace(high=span - axis.low - n) for axis, span, n in extents))
    pack_count = channels // vector_width
    thread_count = batch * math.prod(pooled_size) * pack_count
    constants = {**get_window_constants(window), "T": dtype, "WIDTH": vector_width}
    check_indices = Launch.plan(
        "unpool_check_indices",
        inputs=["indices"],
        outputs={"index_flags": ((max(MIN_INPUT_SIZE, batch * channels),), mx.float32)},
        constants={**get_window_constants(window), "WIDTH": vector_width},
        sizes={**get_window_sizes(window, spatial), "packs": pack_count},
        thread_count=thread_count,
        zero_outputs=True,
    )
    inputs, shape = ["input", "indices", "index_flags"], (batch, *spatial, channels)
    forward = plan_input_tiles(
        "unpool_forward", inputs, window, shape, dtype, vector_width, constants
    )
    backward = Launch.plan(
        "unpool_backward",
        inputs=["input", "indices"],
        outputs={"output": (pooled_shape, dtype)},
        constants={"T": dtype, "WIDTH": vector_width},
        sizes={
            "packs": pack_count,
            "window_count": math.prod(pooled_size),
            "volume": math.prod(spatial),
        },
        thread_count=thread_count,
    )
    return check_indices, forward, backward
