"""Padding layers. `padding` is one width for all sides, or two per axis as in `pad`."""

from typing import ClassVar

import mlx.core as mx

from mlx_modops._core.arguments import PerAxis
from mlx_modops._core.modules.module import Layer
from mlx_modops._ops.rearrange.pad.functional import pad, parse_pad_value, parse_pad_widths


class _Pad(Layer):
    _mode: ClassVar[str] = "constant"
    value: float | None = None

    def __init__(self, padding: PerAxis) -> None:
        super().__init__()
        layer, width_count = type(self).__name__, 2 * self._rank
        widths = padding if isinstance(padding, (tuple, list)) else (padding,) * width_count
        self.padding = parse_pad_widths(layer, "padding", widths)
        if len(self.padding) % 2:
            raise ValueError(
                f"{layer}: padding must be one int or {width_count} of them, got {padding!r}"
            )

    def forward(self, input: mx.array) -> mx.array:
        return pad(self._context, input, self.padding, self._mode, self.value)

    def _extra_repr(self) -> str:
        return f"padding={self.padding}" + ("" if self.value is None else f", value={self.value}")


class _ConstantPad(_Pad):
    def __init__(self, padding: PerAxis, value: float) -> None:
        super().__init__(padding)
        self.value = None if value is None else parse_pad_value(type(self).__name__, value)


class ZeroPad1d(_Pad):
    """Pads the last axis with zeros."""

    _rank, value = 1, 0.0


class ZeroPad2d(_Pad):
    """Pads the last two axes with zeros."""

    _rank, value = 2, 0.0


class ZeroPad3d(_Pad):
    """Pads the last three axes with zeros."""

    _rank, value = 3, 0.0


class ConstantPad1d(_ConstantPad):
    """Pads the last axis with `value`."""

    _rank = 1


class ConstantPad2d(_ConstantPad):
    """Pads the last two axes with `value`."""

    _rank = 2


class ConstantPad3d(_ConstantPad):
    """Pads the last three axes with `value`."""

    _rank = 3


class ReflectionPad1d(_Pad):
    """Pads the last axis by reflection."""

    _rank, _mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    """Pads the last two axes by reflection."""

    _rank, _mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    """Pads the last three axes by reflection."""

    _rank, _mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    """Pads the last axis by replicating the edge elements."""

    _rank, _mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    """Pads the last two axes by replicating the edge elements."""

    _rank, _mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    """Pads the last three axes by replicating the edge elements."""

    _rank, _mode = 3, "replicate"


class CircularPad1d(_Pad):
    """Pads the last axis by wrapping around."""

    _rank, _mode = 1, "circular"


class CircularPad2d(_Pad):
    """Pads the last two axes by wrapping around."""

    _rank, _mode = 2, "circular"


class CircularPad3d(_Pad):
    """Pads the last three axes by wrapping around."""

    _rank, _mode = 3, "circular"
