"""Networks, written once for all backends. None has dropout, so steps are deterministic."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

from bench.adapters import Adapter


class Network(NamedTuple):
    """With `is_segmentation`, there is a label for each pixel, and otherwise for each image."""

    name: str
    build: Callable[[Adapter], Any]
    images: tuple[int, int, int, int]
    classes: int
    is_segmentation: bool = False


def build_resnet18(backend: Adapter) -> Any:
    nn, conv_norm = backend.nn, backend.build_conv_norm

    def build_block(inputs: int, outputs: int) -> Any:
        stride = outputs // inputs
        main = *conv_norm(inputs, outputs, 3, stride), nn.ReLU(), *conv_norm(outputs, outputs, 3)
        shortcut = conv_norm(inputs, outputs, 1, stride) if stride > 1 else []
        return nn.Sequential(backend.build_residual(nn.Sequential(*main), *shortcut), nn.ReLU())

    stem = [*conv_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    blocks = [build_block(*pair) for pair in pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512))]
    return backend.build_classifier([*stem, *blocks], nn.Linear(512, 1000))


def build_mobilenet_v2(backend: Adapter) -> Any:
    nn, conv_norm = backend.nn, backend.build_conv_norm

    def build_block(inputs: int, outputs: int, stride: int) -> Any:
        hidden = 6 * inputs
        expansion = *conv_norm(inputs, hidden, 1), nn.ReLU6()
        depthwise = *conv_norm(hidden, hidden, 3, stride, groups=hidden), nn.ReLU6()
        main = nn.Sequential(*expansion, *depthwise, *conv_norm(hidden, outputs, 1))
        return backend.build_residual(main) if inputs == outputs else main

    layers = [*conv_norm(3, 32, 3, 2), nn.ReLU6()]
    layers += [*conv_norm(32, 32, 3, groups=32), nn.ReLU6(), *conv_norm(32, 16, 1)]
    counts, strides, widths = (2, 3, 4, 3, 3, 1), (2, 2, 2, 1, 2, 1), (16, 24, 32, 64, 96, 160, 320)
    for count, stride, (inputs, outputs) in zip(counts, strides, pairwise(widths), strict=True):
        layers += [build_block(inputs, outputs, stride)]
        layers += [build_block(outputs, outputs, 1) for _ in range(count - 1)]
    layers += [*conv_norm(320, 1280, 1), nn.ReLU6()]
    return backend.build_classifier(layers, nn.Linear(1280, 1000))


def build_convnext_tiny(backend: Adapter) -> Any:
    nn, wrap = backend.nn, backend.wrap_channels_last

    def build_block(width: int) -> Any:
        gamma = backend.build_parameter([0.1] * width)
        scale = backend.build_module(lambda self, x: self.gamma * x, gamma=gamma)
        mlp = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        mixer = nn.Conv2d(width, width, 7, padding=3, groups=width)
        return backend.build_residual(nn.Sequential(mixer, wrap(nn.LayerNorm(width), *mlp, scale)))

    layers = [nn.Conv2d(3, 96, 4, 4), wrap(nn.LayerNorm(96))]
    for width, count in ((96, 3), (192, 3), (384, 9), (768, 3)):
        if width > 96:
            layers += [wrap(nn.LayerNorm(width // 2)), nn.Conv2d(width // 2, width, 2, 2)]
        layers += [build_block(width) for _ in range(count)]
    return backend.build_classifier(layers, nn.LayerNorm(768), nn.Linear(768, 1000))


def build_unet(backend: Adapter, widths: tuple[int, ...] = (32, 64, 128, 256, 512)) -> Any:
    """With group norm. Decoder levels alternate between transposed convolution and resizing."""
    nn, channel_axis = backend.nn, -1 if backend.is_channels_last else 1

    def build_convs(inputs: int, outputs: int) -> Any:
        layers = []
        for each in (inputs, outputs):
            conv = nn.Conv2d(each, outputs, 3, padding=1, bias=False)
            layers += [conv, backend.build_group_norm(8, outputs), nn.ReLU()]
        return nn.Sequential(*layers)

    def forward(self: Any, images: Any) -> Any:
        skipped = self.down(images)
        return self.up(backend.concatenate([skipped, self.inner(skipped)], channel_axis))

    def build_level(inputs: int, width: int, *deeper: int) -> Any:
        if not deeper:
            return build_convs(inputs, width)
        upsample = [nn.ConvTranspose2d(deeper[0], width, 2, 2)]
        if len(deeper) % 2:
            upsample = [nn.Conv2d(deeper[0], width, 1), backend.build_upsample()]
        inner = nn.Sequential(nn.MaxPool2d(2), build_level(width, *deeper), *upsample)
        down, up = build_convs(inputs, width), build_convs(2 * width, width)
        return backend.build_module(forward, down=down, inner=inner, up=up)

    body, head = build_level(3, *widths), nn.Conv2d(widths[0], 21, 1)
    return backend.build_module(lambda self, x: self.head(self.body(x)), body=body, head=head)


NETWORKS = [
    Network("ResNet-18", build_resnet18, (64, 3, 224, 224), 1000),
    Network("MobileNetV2", build_mobilenet_v2, (64, 3, 224, 224), 1000),
    Network("ConvNeXt-T", build_convnext_tiny, (32, 3, 224, 224), 1000),
    Network("U-Net", build_unet, (16, 3, 256, 256), 21, is_segmentation=True),
]
