"""Deformable convolution layers."""

import math
from typing import ClassVar

import mlx.core as mx

from mlx_modops._core.arguments import PerAxis, check_length, parse_flag, parse_int
from mlx_modops._ops.conv.layers import Conv2d, ConvBase
from mlx_modops._ops.deform_conv.functional import deform_conv2d


class _DeformConvBase(ConvBase):
    def _convolve(self, input: mx.array, offset: mx.array, mask: mx.array | None) -> mx.array:
        input, padding = self._apply_padding_mode(input)
        return deform_conv2d(
            self._context,
            input,
            offset,
            self.weight,
            self.bias,
            self.stride,
            padding,
            self.dilation,
            mask,
        )


class DeformConv2d(_DeformConvBase):
    """Applies `functional.deform_conv2d`, with offsets from the caller, as in torchvision.

    Its constructor and parameters are those of `Conv2d`.
    """

    def forward(self, input: mx.array, offset: mx.array, mask: mx.array | None = None) -> mx.array:
        # The function infers groups, so it would accept any multiple of a group's channels.
        self._check_input(input)
        return self._convolve(input, offset, mask)


class LearnedDeformConv2d(_DeformConvBase):
    """A deformable convolution that predicts its own offsets and mask, to replace a `Conv2d`.

    A `Conv2d` named `predictor`, with the same window, outputs the offsets and then the mask
    logits. It is zero-initialized and the mask is `2 * sigmoid(logit)`, so a new layer equals a
    `Conv2d` with the same `weight` and `bias`.

    Args:
        offset_groups: The number of input channel groups with separate offsets.
        modulated: Whether to predict a mask (DCNv2) or offsets only (DCNv1).

    The other arguments are those of `Conv2d`.
    """

    _predictor_type: ClassVar[type[Conv2d]] = Conv2d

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
        *,
        offset_groups: int = 1,
        modulated: bool = True,
    ) -> None:
        window = (kernel_size, stride, padding, dilation)
        super().__init__(
            in_channels, out_channels, *window, groups, bias, padding_mode, device, dtype
        )
        layer = type(self).__name__
        self.offset_groups = parse_int(layer, "offset_groups", offset_groups, minimum=1)
        self.modulated = parse_flag(layer, "modulated", modulated)
        if self.in_channels % self.offset_groups:
            raise ValueError(
                f"{layer}: offset_groups must divide in_channels={in_channels}, got {offset_groups}"
            )
        point_count = self.offset_groups * math.prod(self.kernel_size)
        predictor_channels = point_count * (3 if modulated else 2)
        check_length(layer, "the number of offsets and masks", predictor_channels)
        self.predictor = self._predictor_type(
            in_channels,
            predictor_channels,
            *window,
            padding_mode=padding_mode,
            dtype=dtype,
        )
        self.predictor.apply(mx.zeros_like)

    def forward(self, input: mx.array) -> mx.array:
        return self._convolve(input, *self.offset_and_mask(input))

    def offset_and_mask(self, input: mx.array) -> tuple[mx.array, mx.array | None]:
        """The `offset` and `mask` that the layer passes to `functional.deform_conv2d`."""
        self._check_input(input)
        predicted = self.predictor(input)
        if not self.modulated:
            return predicted, None
        # Split in channels-last order, or the gradient would be in channels-first memory.
        is_batched, layout = input.ndim == 4, self._layout
        predicted = layout.to_channels_last(predicted, is_batched)
        offset, logits = mx.split(predicted, [predicted.shape[-1] // 3 * 2], axis=-1)
        offset = layout.from_channels_last(offset, is_batched)
        return offset, layout.from_channels_last(2 * mx.sigmoid(logits), is_batched)

    def _extra_repr(self) -> str:
        options = f"offset_groups={self.offset_groups}, modulated={self.modulated}"
        return f"{super()._extra_repr()}, {options}"
