"""Unfold, fold and pixel shuffle layers."""

import mlx.core as mx

from mlx_modops._core.arguments import PerAxis, parse_int, parse_per_axis
from mlx_modops._core.modules.attribute_repr import format_attributes
from mlx_modops._core.modules.module import Layer
from mlx_modops._core.window import Window
from mlx_modops._ops.rearrange.unfold.functional import fold, pixel_shuffle, pixel_unshuffle, unfold


class _SlidingWindowLayer(Layer):
    def __init__(
        self, kernel_size: PerAxis, dilation: PerAxis = 1, padding: PerAxis = 0, stride: PerAxis = 1
    ) -> None:
        super().__init__()
        window = Window.parse_numeric(
            type(self).__name__, 2, kernel_size, stride, padding, dilation
        )
        self.kernel_size, self.stride, self.dilation, self.padding, *_ = zip(
            *window.axes, strict=True
        )

    def _extra_repr(self) -> str:
        return format_attributes(self, "kernel_size", "dilation", "padding", "stride")


class Unfold(_SlidingWindowLayer):
    """Applies `functional.unfold`."""

    def forward(self, input: mx.array) -> mx.array:
        return unfold(
            self._context, input, self.kernel_size, self.dilation, self.padding, self.stride
        )


class Fold(_SlidingWindowLayer):
    """Applies `functional.fold`."""

    def __init__(
        self,
        output_size: PerAxis,
        kernel_size: PerAxis,
        dilation: PerAxis = 1,
        padding: PerAxis = 0,
        stride: PerAxis = 1,
    ) -> None:
        super().__init__(kernel_size, dilation, padding, stride)
        self.output_size = parse_per_axis("Fold", "output_size", output_size, 2, minimum=1)

    def forward(self, input: mx.array) -> mx.array:
        return fold(
            self._context,
            input,
            self.output_size,
            self.kernel_size,
            self.dilation,
            self.padding,
            self.stride,
        )

    def _extra_repr(self) -> str:
        return f"output_size={self.output_size}, {super()._extra_repr()}"


class PixelShuffle(Layer):
    """Applies `functional.pixel_shuffle`."""

    def __init__(self, upscale_factor: int) -> None:
        super().__init__()
        self.upscale_factor = parse_int("PixelShuffle", "upscale_factor", upscale_factor, minimum=1)

    def forward(self, input: mx.array) -> mx.array:
        return pixel_shuffle(self._context, input, self.upscale_factor)

    def _extra_repr(self) -> str:
        return f"upscale_factor={self.upscale_factor}"


class PixelUnshuffle(Layer):
    """Applies `functional.pixel_unshuffle`."""

    def __init__(self, downscale_factor: int) -> None:
        super().__init__()
        self.downscale_factor = parse_int(
            "PixelUnshuffle", "downscale_factor", downscale_factor, minimum=1
        )

    def forward(self, input: mx.array) -> mx.array:
        return pixel_unshuffle(self._context, input, self.downscale_factor)

    def _extra_repr(self) -> str:
        return f"downscale_factor={self.downscale_factor}"
