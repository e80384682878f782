"""Resizing layers."""

import mlx.core as mx

from mlx_modops._core.arguments import PerAxis
from mlx_modops._core.modules.attribute_repr import format_attributes
from mlx_modops._core.modules.module import Layer
from mlx_modops._ops.resize.functional import ResizeOptions, ScaleFactor, interpolate

_OPTION_NAMES = ("size", "scale_factor", "mode", "align_corners", "recompute_scale_factor")


class Upsample(Layer):
    """Applies `functional.interpolate`. It requires `size` or `scale_factor`."""

    def __init__(
        self,
        size: PerAxis | None = None,
        scale_factor: ScaleFactor | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        options = (size, scale_factor, mode, align_corners, recompute_scale_factor)
        self.size, self.scale_factor, *_ = ResizeOptions.parse(type(self).__name__, *options, False)
        self.mode = mode
        self.align_corners = align_corners
        self.recompute_scale_factor = recompute_scale_factor

    def forward(self, input: mx.array) -> mx.array:
        return interpolate(self._context, input, *(getattr(self, name) for name in _OPTION_NAMES))

    def _extra_repr(self) -> str:
        return format_attributes(self, *_OPTION_NAMES)


class UpsamplingNearest2d(Upsample):
    """`Upsample` in mode `"nearest"`."""

    def __init__(
        self, size: PerAxis | None = None, scale_factor: ScaleFactor | None = None
    ) -> None:
        super().__init__(size, scale_factor, "nearest")


class UpsamplingBilinear2d(Upsample):
    """`Upsample` in mode `"bilinear"`, with `align_corners=True`."""

    def __init__(
        self, size: PerAxis | None = None, scale_factor: ScaleFactor | None = None
    ) -> None:
        super().__init__(size, scale_factor, "bilinear", align_corners=True)
