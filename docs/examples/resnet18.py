"""Ports ResNet-18 from PyTorch, loads trained weights from Hugging Face, and classifies a photo.

The weights are `timm/resnet18.a1_in1k`, by Ross Wightman, under the Apache 2.0 licence.
"""

import mlx.core as mx
from huggingface_hub import hf_hub_download
from sklearn.datasets import load_sample_image

import mlx_modops
import mlx_modops.functional as F
from mlx_modops import nn

WEIGHTS = "timm/resnet18.a1_in1k", "model.safetensors"


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: mx.array) -> mx.array:
        change = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        return F.relu(F.add(change, self.downsample(x)))  # `+` works too, and is slower


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(BasicBlock(64, 64), BasicBlock(64, 64))
        self.layer2 = nn.Sequential(BasicBlock(64, 128, 2), BasicBlock(128, 128))
        self.layer3 = nn.Sequential(BasicBlock(128, 256, 2), BasicBlock(256, 256))
        self.layer4 = nn.Sequential(BasicBlock(256, 512, 2), BasicBlock(512, 512))
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: mx.array) -> mx.array:
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, stride=2, padding=1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))


def photo() -> mx.array:
    """The middle of scikit-learn's picture of a Chinese pavilion, as (1, 3, 224, 224)."""
    pixels = mx.array(load_sample_image("china.jpg")[None, :, 106:533]) / 255
    pixels = (pixels - mx.array([0.485, 0.456, 0.406])) / mx.array([0.229, 0.224, 0.225])
    return F.interpolate(pixels.transpose(0, 3, 1, 2), 224, mode="bicubic", antialias=True)


def main() -> None:
    model = mlx_modops.load_torch(ResNet18(), hf_hub_download(*WEIGHTS))
    model.eval()
    chances = mx.softmax(model(photo())[0])
    for label in mx.argsort(-chances)[:3]:
        print(f"ImageNet class {label.item()}: {chances[label].item():.1%}")


if __name__ == "__main__":
    main()
