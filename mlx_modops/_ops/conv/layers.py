"""Convolution and transposed convolution layers."""

from collections.abc import Sequence
from typing import ClassVar

import mlx.core as mx

from mlx_modops._core.arguments import PerAxis, parse_int, parse_optional_flag, parse_per_axis
from mlx_modops._core.modules.weighted import WeightedLayer
from mlx_modops._core.window import Shape, Window
from mlx_modops._ops.conv.functional import conv, conv_transpose
from mlx_modops._ops.rearrange.pad.functional import pad

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class ConvBase(WeightedLayer):
    """The options and parameters common to all convolution layers."""

    _rank = 2
    transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: None = None,
        dtype: mx.Dtype | None = None,
    ) -> None:
        layer = type(self).__name__
        in_channels = parse_int(layer, "in_channels", in_channels, minimum=1)
        out_channels = parse_int(layer, "out_channels", out_channels, minimum=1)
        groups = parse_int(layer, "groups", groups, minimum=1)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{layer}: groups must divide in_channels={in_channels} and "
                f"out_channels={out_channels}, got {groups}"
            )
        modes = _PADDING_MODES[:1] if self.transposed else _PADDING_MODES
        if not isinstance(padding_mode, str) or padding_mode not in modes:
            choices = " or ".join(map(repr, modes))
            raise ValueError(f"{layer}: padding_mode must be {choices}, got {padding_mode!r}")
        parse = Window.parse_numeric if self.transposed else Window.parse
        window = parse(layer, self._rank, kernel_size, stride, padding, dilation)
        is_swapped = self.transposed and not self._layout.is_channels_last
        first, second = (in_channels, out_channels)[:: 1 if is_swapped else -1]
        weight_shape = self._layout.join_shape((first,), second // groups, window.shape)
        bias_size = out_channels if parse_optional_flag(layer, "bias", bias) else None
        super().__init__(weight_shape, bias_size, device, dtype)
        if self.bias is not None and self._layout.is_channels_last:
            self.bias = mx.zeros_like(self.bias)  # as in mlx.nn
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.groups = groups
        self.padding_mode = padding_mode
        self.kernel_size, self.stride, self.dilation, low, *_ = zip(*window.axes, strict=True)
        self.padding: Shape | str = padding if isinstance(padding, str) else low
        self.output_padding = (0,) * self._rank

    def _check_input(self, input: mx.array) -> None:
        layer, layout, rank = context = self._context
        context.is_batched(input)
        if context.split_shape(input.shape)[1] != self.in_channels:
            raise ValueError(
                f"{layer}: input must have {self.in_channels} channels, got shape {input.shape}"
                + layout.format_hint(
                    "input", layout.opposite.split_shape(input.shape, rank)[1] == self.in_channels
                )
            )

    def _parse_window(self) -> Window:
        arguments = (self.kernel_size, self.stride, self.padding, self.dilation)
        return Window.parse(type(self).__name__, self._rank, *arguments)

    def _apply_padding_mode(self, input: mx.array) -> tuple[mx.array, Shape | str]:
        """Pad unless `padding_mode` is "zeros"; return the input and the remaining `padding`."""
        if self.padding_mode == "zeros":
            return input, self.padding
        self._check_input(input)
        axes = self._parse_window().axes
        widths = [width for axis in axes[::-1] for width in (axis.low, axis.high)]
        return pad(self._context, input, widths, self.padding_mode), "valid"

    def _extra_repr(self) -> str:
        mode = "" if self.padding_mode == "zeros" else f", padding_mode={self.padding_mode!r}"
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding!r}, dilation={self.dilation}, "
            f"groups={self.groups}, bias={self.bias is not None}{mode}"
        )


class _Conv(ConvBase):
    def forward(self, input: mx.array) -> mx.array:
        input, padding = self._apply_padding_mode(input)
        return conv(
            self._context,
            input,
            self.weight,
            self.bias,
            self.stride,
            padding,
            self.dilation,
            self.groups,
        )


class Conv1d(_Conv):
    """Applies `functional.conv1d`, with `weight` `(C_out, C_in / groups, kL)`."""

    _rank = 1


class Conv2d(_Conv):
    """Applies `functional.conv2d`, with `weight` `(C_out, C_in / groups, kH, kW)`."""

    _rank = 2


class Conv3d(_Conv):
    """Applies `functional.conv3d`, with `weight` `(C_out, C_in / groups, kD, kH, kW)`."""

    _rank = 3


class ConvTransposeBase(ConvBase):
    transposed = True
    padding: Shape

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
        padding_mode: str = "zeros",
        device: None = None,
        dtype: mx.Dtype | None = None,
    ) -> None:
        window = (kernel_size, stride, padding, dilation)
        super().__init__(
            in_channels, out_channels, *window, groups, bias, padding_mode, device, dtype
        )
        layer = type(self).__name__
        self.output_padding = parse_per_axis(
            layer, "output_padding", output_padding, self._rank, minimum=0
        )

    def forward(self, input: mx.array, output_size: Sequence[int] | None = None) -> mx.array:
        """`output_size`, a spatial or a full shape, overrides `output_padding`."""
        output_padding = self.output_padding
        if output_size is not None:
            output_padding = self._infer_output_padding(input, output_size)
        return conv_transpose(
            self._context,
            input,
            self.weight,
            self.bias,
            self.stride,
            self.padding,
            output_padding,
            self.groups,
            self.dilation,
        )

    def _infer_output_padding(self, input: mx.array, output_size: Sequence[int]) -> Shape:
        layer, _, rank = context = self._context
        context.is_batched(input)
        if not isinstance(output_size, (tuple, list)) or len(output_size) not in (rank, input.ndim):
            raise ValueError(
                f"{layer}: output_size must hold {rank} or {input.ndim} ints, got {output_size!r}"
            )
        spatial = (
            output_size if len(output_size) == rank else context.split_shape(tuple(output_size))[2]
        )
        size = parse_per_axis(layer, "output_size", spatial, rank, minimum=1)
        extents = self._parse_window().get_span(context.split_shape(input.shape)[2])
        min_size = tuple(n - 2 * padding for n, padding in zip(extents, self.padding, strict=True))
        max_size = tuple(n + stride - 1 for n, stride in zip(min_size, self.stride, strict=True))
        if not all(low <= n <= high for low, n, high in zip(min_size, size, max_size, strict=True)):
            raise ValueError(
                f"{layer}: output_size must be from {min_size} to {max_size} for input "
                f"{input.shape}, got {size}"
            )
        return tuple(n - low for n, low in zip(size, min_size, strict=True))

    def _extra_repr(self) -> str:
        return f"{super()._extra_repr()}, output_padding={self.output_padding}"


class ConvTranspose1d(ConvTransposeBase):
    """Applies `functional.conv_transpose1d`, with `weight` `(C_in, C_out / groups, kL)`."""

    _rank = 1


class ConvTranspose2d(ConvTransposeBase):
    """Applies `functional.conv_transpose2d`, with `weight` `(C_in, C_out / groups, kH, kW)`."""

    _rank = 2


class ConvTranspose3d(ConvTransposeBase):
    """Applies `functional.conv_transpose3d`, with `weight` `(C_in, C_out / groups, kD, kH, kW)`."""

    _rank = 3
