"""Launch plans for activations and dropout."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import mlx.core as mx

from mlx_modops._core import rng
from mlx_modops._core.autodiff import Arrays
from mlx_modops._core.limits import CACHE_SIZE, INDEX_LIMIT
from mlx_modops._core.window import Shape
from mlx_modops._gpu.launcher import Constants, Launch, ceil_div, get_vector_width
from mlx_modops._ops._shared.epilogue import Activation

# The number of dropout's random samples that use one seed.
SAMPLES_PER_SEED = 1024
# Consecutive threads that load adjacent pixels of a channels-first array.
_COALESCE_WIDTH = 16


class Dropout(NamedTuple):
    """Dropout options. An element's RNG counter, which decides its mask, is its row-major index.

    Attributes:
        by_channel: Arrays are (N, ..., C), with one counter per sample and channel.
        is_transposed: Arrays have three axes, and are indexed with the last two swapped.
    """

    p: float
    by_channel: bool
    is_transposed: bool = False


def launch_activation(activation: Activation, input: mx.array) -> Arrays:
    launch, view_shape = _plan_activation(activation, False, input.shape, input.dtype)
    values = input.reshape(view_shape)
    return launch(values, values)


def launch_activation_gradient(
    activation: Activation, cotangent: mx.array, saved: Arrays, input: mx.array
) -> Arrays:
    launch, view_shape = _plan_activation(activation, True, input.shape, input.dtype)
    return launch(input.reshape(view_shape), cotangent.reshape(view_shape))


def launch_dropout(dropout: Dropout, input: mx.array, seeds: mx.array) -> Arrays:
    launch, view_shape = _plan_dropout(dropout, input.shape, input.dtype)
    return launch(input.reshape(view_shape), seeds)


@lru_cache(CACHE_SIZE)
def _plan_activation(
    activation: Activation, is_gradient: bool, shape: Shape, dtype: mx.Dtype
) -> tuple[Launch, Shape]:
    constants = {"IS_BINARY": is_gradient, "ACTIVATION": activation.code}
    numbers = {"negative_slope": activation.negative_slope}
    return _plan_launch("activation", "cotangent", shape, dtype, constants, {}, numbers)


@lru_cache(CACHE_SIZE)
def _plan_dropout(dropout: Dropout, shape: Shape, dtype: mx.Dtype) -> tuple[Launch, Shape]:
    constants = {
        "IS_BINARY": False,
        "BY_CHANNEL": dropout.by_channel,
        "IS_TRANSPOSED": dropout.is_transposed,
        "SAMPLES_PER_SEED": SAMPLES_PER_SEED,
    }
    sizes = {
        "drop_threshold": rng.compute_drop_threshold(dropout.p),
        "pixels": math.prod(shape[1:-1]),
    }
    numbers = {"keep_scale": rng.compute_keep_scale(dropout.p)}
    return _plan_launch("dropout", "seeds", shape, dtype, constants, sizes, numbers)


def _plan_launch(
    name: str,
    second_input: str,
    shape: Shape,
    dtype: mx.Dtype,
    constants: Constants,
    sizes: Mapping[str, int],
    numbers: Mapping[str, float],
) -> tuple[Launch, Shape]:
    """The launch, and the three-axis shape to which its inputs must be reshaped."""
    width, element_count = get_vector_width(dtype), math.prod(shape)
    sample_count, channel_count = math.prod(shape[:-1][:1]), math.prod(shape[-1:])
    block_packs = min(
        _COALESCE_WIDTH * channel_count // math.gcd(channel_count, width), INDEX_LIMIT
    )
    launch = Launch.plan(
        name,
        inputs=["input", second_input],
        strided_ranks={each: 3 for each in ("input", second_input) if each != "seeds"},
        outputs={"result": (shape, dtype)},
        constants={"T": dtype, "WIDTH": width, "COALESCE_WIDTH": _COALESCE_WIDTH, **constants},
        sizes={
            "element_count": element_count,
            "sample_size": element_count // sample_count,
            "channels": channel_count,
            "block_packs": block_packs,
            **sizes,
        },
        scalars=numbers,
        thread_count=ceil_div(element_count, width),
        resident_groups=6,
    )
    return launch, (sample_count, element_count // (sample_count * channel_count), channel_count)
