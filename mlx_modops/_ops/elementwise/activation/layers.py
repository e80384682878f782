"""Activation layers."""

import mlx.core as mx

from mlx_modops._core.arguments import parse_choice, parse_flag, parse_float
from mlx_modops._core.modules.attribute_repr import format_attributes
from mlx_modops._core.modules.module import Layer
from mlx_modops._ops._shared.epilogue import Activation
from mlx_modops._ops.elementwise.activation.functional import (
    APPROXIMATIONS,
    gelu,
    leaky_relu,
    relu,
    relu6,
    sigmoid,
    silu,
    tanh,
)


class _InPlaceActivation(Layer):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = parse_flag(type(self).__name__, "inplace", inplace)

    def _extra_repr(self) -> str:
        return "inplace=True" if self.inplace else ""


class ReLU(_InPlaceActivation):
    """Applies `functional.relu`."""

    _activation = Activation("relu")

    def forward(self, input: mx.array) -> mx.array:
        return relu(self._context, input, self.inplace)


class ReLU6(_InPlaceActivation):
    """Applies `functional.relu6`."""

    _activation = Activation("relu6")

    def forward(self, input: mx.array) -> mx.array:
        return relu6(self._context, input, self.inplace)


class SiLU(_InPlaceActivation):
    """Applies `functional.silu`."""

    _activation = Activation("silu")

    def forward(self, input: mx.array) -> mx.array:
        return silu(self._context, input, self.inplace)


class LeakyReLU(_InPlaceActivation):
    """Applies `functional.leaky_relu`."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = parse_float("LeakyReLU", "negative_slope", negative_slope)

    @property
    def _activation(self) -> Activation:
        return Activation("leaky_relu", self.negative_slope)

    def forward(self, input: mx.array) -> mx.array:
        return leaky_relu(self._context, input, self.negative_slope, self.inplace)

    def _extra_repr(self) -> str:
        return format_attributes(self, "negative_slope", "inplace")


class GELU(Layer):
    """Applies `functional.gelu`."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = parse_choice("GELU", "approximate", approximate, APPROXIMATIONS)

    def forward(self, input: mx.array) -> mx.array:
        return gelu(self._context, input, self.approximate)

    def _extra_repr(self) -> str:
        return format_attributes(self, "approximate")


class Sigmoid(Layer):
    """Applies `functional.sigmoid`."""

    def forward(self, input: mx.array) -> mx.array:
        return sigmoid(self._context, input)


class Tanh(Layer):
    """Applies `functional.tanh`."""

    def forward(self, input: mx.array) -> mx.array:
        return tanh(self._context, input)
