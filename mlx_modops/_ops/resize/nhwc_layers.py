"""The resizing layer of `mlx.nn`, whose modes accept any spatial rank."""

import mlx.core as mx

from mlx_modops._core.arguments import PerAxis, parse_optional_flag
from mlx_modops._core.modules.attribute_repr import format_attributes
from mlx_modops._core.modules.module import ChannelsLast
from mlx_modops._ops.resize.functional import ResizeOptions, ScaleFactor, resize_with_options

_FILTER_MODES = {"linear": "bilinear", "cubic": "bicubic"}
_OPTION_NAMES = (
    "scale_factor",
    "mode",
    "align_corners",
    "antialias",
    "size",
    "recompute_scale_factor",
)


class Upsample(ChannelsLast):
    """Applies `nhwc.functional.interpolate`. It requires `scale_factor` or `size`.

    Modes `"linear"` and `"cubic"` take one to three spatial axes. The result is PyTorch's, from
    which that of `mlx.nn.Upsample` differs at most fractional scales.
    """

    def __init__(
        self,
        scale_factor: ScaleFactor | None = None,
        mode: str = "nearest",
        align_corners: bool = False,
        antialias: bool = False,
        *,
        size: PerAxis | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        self.mode, self.align_corners, self.antialias = mode, align_corners, antialias
        arguments = mode, align_corners, antialias, size, recompute_scale_factor
        self.size, self.scale_factor, *_ = parse_upsample_options(
            self._context.op, scale_factor, *arguments
        )
        self.recompute_scale_factor = recompute_scale_factor

    def forward(self, input: mx.array) -> mx.array:
        arguments = (getattr(self, name) for name in _OPTION_NAMES)
        return resize_with_options(self._context, input, parse_upsample_options, *arguments)

    def _extra_repr(self) -> str:
        return format_attributes(self, *_OPTION_NAMES)


def parse_upsample_options(
    op: str,
    scale_factor: ScaleFactor | None,
    mode: str,
    align_corners: bool,
    antialias: bool,
    size: PerAxis | None = None,
    recompute_scale_factor: bool | None = None,
) -> ResizeOptions:
    if not isinstance(mode, str):
        raise TypeError(f"{op}: mode must be a string, got {mode!r}")
    is_aligned = parse_optional_flag(op, "align_corners", align_corners) or None
    antialias = parse_optional_flag(op, "antialias", antialias)
    if is_aligned and antialias and mode in _FILTER_MODES:
        raise ValueError(f"{op}: in mode {mode!r}, antialias needs align_corners=False, got True")
    arguments = _FILTER_MODES.get(mode, mode), is_aligned, recompute_scale_factor, antialias
    options = ResizeOptions.parse(op, size, scale_factor, *arguments)
    return options._replace(accepts_any_rank=mode in _FILTER_MODES)
