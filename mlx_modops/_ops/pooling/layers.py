"""Pooling and unpooling layers."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, cast

import mlx.core as mx

from mlx_modops._core.arguments import PerAxis, parse_flag
from mlx_modops._core.modules.attribute_repr import format_attributes
from mlx_modops._core.modules.module import Layer
from mlx_modops._core.window import Window
from mlx_modops._ops.pooling.adaptive.functional import (
    OutputSize,
    adaptive_avg_pool,
    adaptive_max_pool,
    parse_output_size,
)
from mlx_modops._ops.pooling.average import avg_pool, parse_divisor
from mlx_modops._ops.pooling.max.functional import max_pool, parse_pool_window
from mlx_modops._ops.pooling.unpool.functional import max_unpool, parse_unpool_window


class _Pool(Layer):
    """A layer that passes the attributes in `_option_names` to `_function`, by keyword."""

    _function: ClassVar[Callable[..., Any]]
    _option_names: ClassVar[tuple[str, ...]]

    def _store_window(self, window: Window) -> None:
        # Stored as tuples: MLX treats a list as a container of parameters.
        fields = ("kernel_size", "stride", "dilation", "padding")
        for name, values in zip(fields, zip(*window.axes, strict=True), strict=False):
            if name in self._option_names:
                setattr(self, name, values)

    def _call_function(self, *arrays: mx.array, **extra_options: object) -> Any:
        options = {name: getattr(self, name) for name in self._option_names}
        return self._function(self._context, *arrays, **options, **extra_options)

    def forward(self, input: mx.array) -> Any:
        """The pooled values; with `return_indices`, a pair of those and their indices."""
        return self._call_function(input)

    def _extra_repr(self) -> str:
        return format_attributes(self, *self._option_names)


class _MaxPool(_Pool):
    _function = staticmethod(max_pool)
    _option_names = ("kernel_size", "stride", "padding", "dilation", "return_indices", "ceil_mode")

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        layer = type(self).__name__
        self._store_window(
            parse_pool_window(layer, self._rank, kernel_size, stride, padding, dilation, ceil_mode)
        )
        self.return_indices = parse_flag(layer, "return_indices", return_indices)
        self.ceil_mode = parse_flag(layer, "ceil_mode", ceil_mode)


class _AvgPool(_Pool):
    _function = staticmethod(avg_pool)
    _option_names = (
        "kernel_size",
        "stride",
        "padding",
        "ceil_mode",
        "count_include_pad",
        "divisor_override",
    )

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__()
        layer = type(self).__name__
        self._store_window(
            parse_pool_window(layer, self._rank, kernel_size, stride, padding, 1, ceil_mode)
        )
        self.ceil_mode = parse_flag(layer, "ceil_mode", ceil_mode)
        self.count_include_pad = parse_flag(layer, "count_include_pad", count_include_pad)
        self.divisor_override = parse_divisor(layer, divisor_override)


class _AdaptiveAvgPool(_Pool):
    _function = staticmethod(adaptive_avg_pool)
    _option_names = ("output_size",)

    def __init__(self, output_size: OutputSize) -> None:
        super().__init__()
        self.output_size = parse_output_size(type(self).__name__, self._rank, output_size)


class _AdaptiveMaxPool(_Pool):
    _function = staticmethod(adaptive_max_pool)
    _option_names = ("output_size", "return_indices")

    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        super().__init__()
        layer = type(self).__name__
        self.output_size = parse_output_size(layer, self._rank, output_size)
        self.return_indices = parse_flag(layer, "return_indices", return_indices)


class _MaxUnpool(_Pool):
    _function = staticmethod(max_unpool)
    _option_names = ("kernel_size", "stride", "padding")

    def __init__(
        self, kernel_size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0
    ) -> None:
        super().__init__()
        self._store_window(
            parse_unpool_window(type(self).__name__, self._rank, kernel_size, stride, padding)
        )

    def forward(  # type: ignore[override]
        self, input: mx.array, indices: mx.array, output_size: Sequence[int] | None = None
    ) -> mx.array:
        return cast(mx.array, self._call_function(input, indices, output_size=output_size))


class MaxPool1d(_MaxPool):
    """Applies `functional.max_pool1d` to `(N, C, L)` or `(C, L)`."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """Applies `functional.max_pool2d` to `(N, C, H, W)` or `(C, H, W)`."""

    _rank = 2


class MaxPool3d(_MaxPool):
    """Applies `functional.max_pool3d` to `(N, C, D, H, W)` or `(C, D, H, W)`."""

    _rank = 3


class AvgPool1d(_AvgPool):
    """Applies `functional.avg_pool1d` to `(N, C, L)` or `(C, L)`."""

    _rank = 1


class AvgPool2d(_AvgPool):
    """Applies `functional.avg_pool2d` to `(N, C, H, W)` or `(C, H, W)`."""

    _rank = 2


class AvgPool3d(_AvgPool):
    """Applies `functional.avg_pool3d` to `(N, C, D, H, W)` or `(C, D, H, W)`."""

    _rank = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Applies `functional.adaptive_avg_pool1d` to `(N, C, L)` or `(C, L)`."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Applies `functional.adaptive_avg_pool2d` to `(N, C, H, W)` or `(C, H, W)`."""

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """Applies `functional.adaptive_avg_pool3d` to `(N, C, D, H, W)` or `(C, D, H, W)`."""

    _rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Applies `functional.adaptive_max_pool1d` to `(N, C, L)` or `(C, L)`."""

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Applies `functional.adaptive_max_pool2d` to `(N, C, H, W)` or `(C, H, W)`."""

    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """Applies `functional.adaptive_max_pool3d` to `(N, C, D, H, W)` or `(C, D, H, W)`."""

    _rank = 3


class MaxUnpool1d(_MaxUnpool):
    """Applies `functional.max_unpool1d` to `(N, C, L)` or `(C, L)`."""

    _rank = 1


class MaxUnpool2d(_MaxUnpool):
    """Applies `functional.max_unpool2d` to `(N, C, H, W)` or `(C, H, W)`."""

    _rank = 2


class MaxUnpool3d(_MaxUnpool):
    """Applies `functional.max_unpool3d` to `(N, C, D, H, W)` or `(C, D, H, W)`."""

    _rank = 3
