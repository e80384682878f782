"""Dropout layers. They are active only in training mode."""

import mlx.core as mx

from mlx_modops._core.arguments import parse_flag, parse_float
from mlx_modops._core.modules.attribute_repr import format_attributes
from mlx_modops._core.modules.module import Layer
from mlx_modops._ops.elementwise.dropout.functional import channel_dropout, dropout


class _Dropout(Layer):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        self.p = parse_float(type(self).__name__, "p", p, 0, 1)
        self.inplace = parse_flag(type(self).__name__, "inplace", inplace)

    def forward(self, input: mx.array) -> mx.array:
        function = channel_dropout if self._rank else dropout
        return function(self._context, input, self.p, self.training, self.inplace)

    def _extra_repr(self) -> str:
        return format_attributes(self, "p", "inplace")


class Dropout(_Dropout):
    """Applies `functional.dropout`."""


class Dropout1d(_Dropout):
    """Applies `functional.dropout1d`."""

    _rank = 1


class Dropout2d(_Dropout):
    """Applies `functional.dropout2d`."""

    _rank = 2


class Dropout3d(_Dropout):
    """Applies `functional.dropout3d`."""

    _rank = 3
