"""The RoI Align layer."""

import mlx.core as mx

from mlx_modops._core.arguments import PerAxis
from mlx_modops._core.modules.attribute_repr import format_attributes
from mlx_modops._core.modules.module import Layer
from mlx_modops._ops.sampling.roi_align.functional import Boxes, parse_bin_options, roi_align


class RoIAlign(Layer):
    """Applies `functional.roi_align`."""

    def __init__(
        self, output_size: PerAxis, spatial_scale: float, sampling_ratio: int, aligned: bool = False
    ) -> None:
        super().__init__()
        options = parse_bin_options("RoIAlign", output_size, spatial_scale, sampling_ratio, aligned)
        self.output_size, self.spatial_scale = options.output_size, options.spatial_scale
        self.sampling_ratio, self.aligned = int(sampling_ratio), bool(aligned)

    def forward(self, input: mx.array, rois: Boxes) -> mx.array:
        return roi_align(
            self._context,
            input,
            rois,
            self.output_size,
            self.spatial_scale,
            self.sampling_ratio,
            self.aligned,
        )

    def _extra_repr(self) -> str:
        return format_attributes(self, "output_size", "spatial_scale", "sampling_ratio", "aligned")
