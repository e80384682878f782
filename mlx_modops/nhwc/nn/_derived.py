"""Layers that take the arguments of `mlx_modops.nn`'s, which start with any of `mlx.nn`'s."""

from typing import Any

from mlx_modops import nn
from mlx_modops._layout import LAST
from mlx_modops.nn._module import Layer


class ChannelsLast(Layer):
    """Puts a layer of `mlx_modops.nn` into MLX's layout."""

    _layout = LAST

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if ChannelsLast in cls.__bases__ and not cls.__doc__:
            cls.__doc__ = f"`mlx_modops.nn.{cls.__name__}`, for channels-last arrays."


class AdaptiveAvgPool1d(ChannelsLast, nn.AdaptiveAvgPool1d): ...


class AdaptiveAvgPool2d(ChannelsLast, nn.AdaptiveAvgPool2d): ...


class AdaptiveAvgPool3d(ChannelsLast, nn.AdaptiveAvgPool3d): ...


class AdaptiveMaxPool1d(ChannelsLast, nn.AdaptiveMaxPool1d): ...


class AdaptiveMaxPool2d(ChannelsLast, nn.AdaptiveMaxPool2d): ...


class AdaptiveMaxPool3d(ChannelsLast, nn.AdaptiveMaxPool3d): ...


class AvgPool1d(ChannelsLast, nn.AvgPool1d): ...


class AvgPool2d(ChannelsLast, nn.AvgPool2d): ...


class AvgPool3d(ChannelsLast, nn.AvgPool3d): ...


class BatchNorm1d(ChannelsLast, nn.BatchNorm1d): ...


class BatchNorm2d(ChannelsLast, nn.BatchNorm2d): ...


class BatchNorm3d(ChannelsLast, nn.BatchNorm3d): ...


class CircularPad1d(ChannelsLast, nn.CircularPad1d): ...


class CircularPad2d(ChannelsLast, nn.CircularPad2d): ...


class CircularPad3d(ChannelsLast, nn.CircularPad3d): ...


class ConstantPad1d(ChannelsLast, nn.ConstantPad1d): ...


class ConstantPad2d(ChannelsLast, nn.ConstantPad2d): ...


class ConstantPad3d(ChannelsLast, nn.ConstantPad3d): ...


class Conv1d(ChannelsLast, nn.Conv1d): ...


class Conv2d(ChannelsLast, nn.Conv2d): ...


class CrossEntropyLoss(ChannelsLast, nn.CrossEntropyLoss): ...


class DeformConv2d(ChannelsLast, nn.DeformConv2d): ...


class Dropout(ChannelsLast, nn.Dropout): ...


class Dropout1d(ChannelsLast, nn.Dropout1d): ...


class Dropout2d(ChannelsLast, nn.Dropout2d): ...


class Dropout3d(ChannelsLast, nn.Dropout3d): ...


class Flatten(ChannelsLast, nn.Flatten): ...


class Fold(ChannelsLast, nn.Fold): ...


class InstanceNorm1d(ChannelsLast, nn.InstanceNorm1d): ...


class InstanceNorm2d(ChannelsLast, nn.InstanceNorm2d): ...


class InstanceNorm3d(ChannelsLast, nn.InstanceNorm3d): ...


class LeakyReLU(ChannelsLast, nn.LeakyReLU): ...


class MaxPool1d(ChannelsLast, nn.MaxPool1d): ...


class MaxPool2d(ChannelsLast, nn.MaxPool2d): ...


class MaxPool3d(ChannelsLast, nn.MaxPool3d): ...


class MaxUnpool1d(ChannelsLast, nn.MaxUnpool1d): ...


class MaxUnpool2d(ChannelsLast, nn.MaxUnpool2d): ...


class MaxUnpool3d(ChannelsLast, nn.MaxUnpool3d): ...


class NLLLoss(ChannelsLast, nn.NLLLoss): ...


class PixelShuffle(ChannelsLast, nn.PixelShuffle): ...


class PixelUnshuffle(ChannelsLast, nn.PixelUnshuffle): ...


class ReLU(ChannelsLast, nn.ReLU): ...


class ReLU6(ChannelsLast, nn.ReLU6): ...


class ReflectionPad1d(ChannelsLast, nn.ReflectionPad1d): ...


class ReflectionPad2d(ChannelsLast, nn.ReflectionPad2d): ...


class ReflectionPad3d(ChannelsLast, nn.ReflectionPad3d): ...


class ReplicationPad1d(ChannelsLast, nn.ReplicationPad1d): ...


class ReplicationPad2d(ChannelsLast, nn.ReplicationPad2d): ...


class ReplicationPad3d(ChannelsLast, nn.ReplicationPad3d): ...


class RoIAlign(ChannelsLast, nn.RoIAlign): ...


class SiLU(ChannelsLast, nn.SiLU): ...


class Sigmoid(ChannelsLast, nn.Sigmoid): ...


class Tanh(ChannelsLast, nn.Tanh): ...


class Unfold(ChannelsLast, nn.Unfold): ...


class UpsamplingBilinear2d(ChannelsLast, nn.UpsamplingBilinear2d): ...


class UpsamplingNearest2d(ChannelsLast, nn.UpsamplingNearest2d): ...


class ZeroPad1d(ChannelsLast, nn.ZeroPad1d): ...


class ZeroPad2d(ChannelsLast, nn.ZeroPad2d): ...


class ZeroPad3d(ChannelsLast, nn.ZeroPad3d): ...


class LearnedDeformConv2d(ChannelsLast, nn.LearnedDeformConv2d):
    _predictor_type = Conv2d
