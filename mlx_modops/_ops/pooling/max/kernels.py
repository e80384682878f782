"""Launch plans for the max-pooling kernels. Arrays are channels last."""

import math
from functools import lru_cache

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays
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

_GROUP_SIZE = 256
# A window with more taps is split across threads, and its argmax does not fit uint8.
_MAX_UNSPLIT_TAPS = 256
_SPLIT_COUNT = 32


def run_forward(window: Window, return_indices: bool, input: mx.array) -> Arrays:
    """The maxima and the argmax: flat spatial indices with `return_indices`, or else taps."""
    return _plan_launches(window, return_indices, input.shape, input.dtype)[0](input)


def run_backward(
    window: Window, return_indices: bool, cotangent: mx.array, saved: Arrays, input: mx.array
) -> Arrays:
    return _plan_launches(window, return_indices, input.shape, input.dtype)[1](cotangent, *saved)


@lru_cache(CACHE_SIZE)
def _plan_launches(
    window: Window, return_indices: bool, shape: Shape, dtype: mx.Dtype
) -> tuple[Launch, Launch]:
    batch, *spatial, channels = shape
    out_shape = (batch, *window.get_output_shape(spatial), channels)
    is_large = window.tap_count > _MAX_UNSPLIT_TAPS
    argmax_dtype = mx.int32 if return_indices or is_large else mx.uint8
    vector_width = get_vector_width(dtype, channels)
    constants = {
        **get_window_constants(window),
        "T": dtype,
        "ArgmaxIndex": argmax_dtype,
        "WIDTH": vector_width,
        "SAVES_FLAT_INDEX": return_indices,
    }

    item_count = math.prod(out_shape) // vector_width
    split_count = _SPLIT_COUNT if is_large else 1
    split_threads = ceil_div(item_count * split_count, _GROUP_SIZE) * _GROUP_SIZE
    forward = Launch.plan(
        "max_pool_forward",
        inputs=["input"],
        outputs={"output": (out_shape, dtype), "argmax": (out_shape, argmax_dtype)},
        constants={**constants, "SPLIT_COUNT": split_count},
        sizes={
            **get_window_sizes(window, spatial),
            "packs": channels // vector_width,
            "item_count": item_count,
        },
        thread_count=split_threads if is_large else item_count,
        group_size=_GROUP_SIZE,
    )

    backward = plan_input_tiles(
        "max_pool_backward", ["cotangent", "argmax"], window, shape, dtype, vector_width, constants
    )
    return forward, backward
