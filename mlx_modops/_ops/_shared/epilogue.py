"""Activation descriptors and their reference implementation, also used as a norm's epilogue."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays

# In the order of the enum in activation_epilogue.h.
_NAMES = ("identity", "relu", "relu6", "leaky_relu", "silu", "gelu", "gelu_tanh")


class Activation(NamedTuple):
    name: str
    negative_slope: float = 0

    @property
    def code(self) -> int:
        return _NAMES.index(self.name)


IDENTITY = Activation("identity")


def apply_activation(activation: Activation, input: mx.array) -> Arrays:
    """`input * factor(input)`, in float32: half precision is inaccurate for factors near 0 or 1."""
    if activation.name == IDENTITY.name:
        return [input]
    if activation.name in ("relu", "relu6"):
        clamped = mx.where(input >= 6, 6, input) if activation.name == "relu6" else input
        return [mx.where(input <= 0, 0, clamped)]
    factor_functions: dict[str, Callable[[mx.array], mx.array]] = {
        "leaky_relu": partial(compute_leaky_relu_factor, activation.negative_slope),
        "silu": mx.sigmoid,
        "gelu": _compute_normal_cdf,
        "gelu_tanh": _approximate_normal_cdf,
    }
    input_float32 = input.astype(mx.float32)
    return [(input_float32 * factor_functions[activation.name](input_float32)).astype(input.dtype)]


def compute_leaky_relu_factor(negative_slope: float, x: mx.array) -> mx.array:
    is_positive = (x > 0).astype(mx.float32)
    return is_positive + (1 - is_positive) * negative_slope


def _compute_normal_cdf(x: mx.array) -> mx.array:
    return 0.5 + 0.5 * mx.erf(x * math.sqrt(0.5))


def _approximate_normal_cdf(x: mx.array) -> mx.array:
    """GELU's tanh approximation, using `(1 + tanh(u)) / 2 == sigmoid(2 * u)`."""
    factor = math.sqrt(8 / math.pi)
    return mx.sigmoid(x * (factor + factor * 0.044715 * mx.square(x)))
