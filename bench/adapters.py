"""Backend adapters: the layers and ops with which each provider builds a network."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn
import torch

from mlx_modops import functional, nhwc, nn


@dataclass(frozen=True)
class Adapter:
    """`nn` has the layers, and `functional` the ops. Stock MLX has no `functional`."""

    nn: Any
    functional: Any
    is_channels_last: bool
    add: Callable[..., Any] = operator.add
    concatenate: Callable[..., Any] = mx.concatenate

    def build_module(self, forward: Callable[..., Any], **members: Any) -> Any:
        module = torch.nn.Module() if self.nn is torch.nn else nn.Module()
        for name, member in {**members, "forward": partial(forward, module)}.items():
            setattr(module, name, member)
        return module

    def build_parameter(self, values: list[float]) -> Any:
        return torch.nn.Parameter(torch.tensor(values)) if self.nn is torch.nn else mx.array(values)

    def build_conv_norm(
        self, inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
    ) -> list[Any]:
        conv = self.nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
        norm = self.nn.BatchNorm if self.is_channels_last else self.nn.BatchNorm2d
        return [conv, norm(outputs)]

    def build_group_norm(self, groups: int, channels: int) -> Any:
        options = {"pytorch_compatible": True} if self.is_channels_last else {}
        return self.nn.GroupNorm(groups, channels, **options)

    def build_upsample(self) -> Any:
        mode = "linear" if self.is_channels_last else "bilinear"
        return self.nn.Upsample(scale_factor=2, mode=mode)

    def build_residual(self, main: Any, *shortcut: Any) -> Any:
        def forward(module: Any, images: Any) -> Any:
            return self.add(module.main(images), module.shortcut(images))

        return self.build_module(forward, main=main, shortcut=self.nn.Sequential(*shortcut))

    def build_classifier(self, layers: list[Any], *head: Any) -> Any:
        def forward(module: Any, images: Any) -> Any:
            maps = module.features(images)
            if self.functional is None:
                return module.head(maps.mean(axis=(1, 2)))
            return module.head(self.functional.adaptive_avg_pool2d(maps, 1).flatten(1))

        features = self.nn.Sequential(*layers)
        return self.build_module(forward, features=features, head=self.nn.Sequential(*head))

    def wrap_channels_last(self, *layers: Any) -> Any:
        def forward(module: Any, images: Any) -> Any:
            if self.is_channels_last:
                return module.body(images)
            permute: Any = torch.permute if self.nn is torch.nn else mx.transpose
            return permute(module.body(permute(images, (0, 2, 3, 1))), (0, 3, 1, 2))

        return self.build_module(forward, body=self.nn.Sequential(*layers))

    def compute_loss(self, logits: Any, labels: Any) -> Any:
        return (self.functional or mlx.nn.losses).cross_entropy(logits, labels, reduction="mean")


PYTORCH = Adapter(torch.nn, torch.nn.functional, False, concatenate=torch.cat)
STOCK = Adapter(mlx.nn, None, True)
NCHW_OPERATORS = Adapter(nn, functional, False)
ADAPTERS = {
    "stock": STOCK,
    "accelerate": STOCK,
    "nhwc": Adapter(nhwc.nn, nhwc.functional, True),
    "nchw": replace(NCHW_OPERATORS, add=functional.add, concatenate=functional.cat),
    "nchw_operators": NCHW_OPERATORS,
}
