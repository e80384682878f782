"""The convolution layers whose argument order differs between `mlx.nn` and PyTorch."""

import mlx.core as mx

from mlx_modops._core.arguments import PerAxis
from mlx_modops._core.modules.module import ChannelsLast
from mlx_modops._ops.conv import layers
from mlx_modops._ops.conv.layers import ConvTransposeBase


class Conv3d(ChannelsLast, layers.Conv3d):
    """Applies `nhwc.functional.conv3d`, with `weight` `(C_out, kD, kH, kW, C_in / groups)`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        bias: bool = True,
        *,
        groups: int = 1,
        padding_mode: str = "zeros",
        dtype: mx.Dtype | None = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        super().__init__(
            in_channels, out_channels, *window, groups, bias, padding_mode, None, dtype
        )


class _ConvTranspose(ChannelsLast, ConvTransposeBase):
    """A transposed convolution with `weight` `(C_out, *kernel_size, C_in / groups)`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        output_padding: PerAxis = 0,
        bias: bool = True,
        *,
        groups: int = 1,
        dtype: mx.Dtype | None = None,
    ) -> None:
        window = kernel_size, stride, padding, output_padding
        super().__init__(in_channels, out_channels, *window, groups, bias, dilation, dtype=dtype)


class ConvTranspose1d(_ConvTranspose):
    """Applies `nhwc.functional.conv_transpose1d`, with `weight` `(C_out, kL, C_in / groups)`."""

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """Applies `nhwc.functional.conv_transpose2d`; `weight` is `(C_out, kH, kW, C_in / groups)`."""

    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    """Applies `nhwc.functional.conv_transpose3d`, with `weight` as in two dimensions."""

    _rank = 3
