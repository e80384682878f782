"""Trains three small networks in PyTorch and here, from one source, and prints both losses.

Each network is a function of `nn`, which is `torch.nn` or `mlx_modops.nn`, and of `ops`, which is
`torch` or `mlx_modops.functional`.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn
import mlx.optimizers
import numpy as np
import torch

import mlx_modops

STEPS, RATE, MOMENTUM = 20, 0.03, 0.9
IGNORED = 255

type Batch = tuple[np.ndarray, np.ndarray]


def unet(nn: Any, ops: Any) -> Any:
    def convs(inputs: int, outputs: int) -> Any:
        conv = nn.Conv2d(inputs, outputs, 3, padding=1)
        return nn.Sequential(conv, nn.GroupNorm(2, outputs), nn.SiLU())

    class UNet(nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.down = nn.ModuleList([convs(3, 8), convs(8, 8), convs(8, 16)])
            self.pool = nn.AvgPool2d(2)
            resize = nn.Upsample(scale_factor=2, mode="bilinear")
            self.grow = nn.ModuleList([nn.ConvTranspose2d(16, 8, 2, stride=2), resize])
            self.up = nn.ModuleList([convs(16, 8), convs(16, 8)])
            self.head = nn.Conv2d(8, 3, 1)

        def forward(self, x: Any) -> Any:
            x, skipped = self.down[0](x), []
            for down in self.down[1:]:
                skipped.append(x)
                x = down(self.pool(x))
            for grow, up in zip(self.grow, self.up, strict=True):
                x = up(ops.cat([skipped.pop(), grow(x)], dim=1))
            return self.head(x)

    return UNet()


def convnext(nn: Any, ops: Any) -> Any:
    class Block(nn.Module):  # type: ignore[misc]
        def __init__(self, width: int) -> None:
            super().__init__()
            self.mixer = nn.Conv2d(width, width, 7, padding=3, groups=width)
            self.mlp = nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 4 * width),
                nn.GELU(),
                nn.Linear(4 * width, width),
            )

        def forward(self, x: Any) -> Any:
            tokens = self.mixer(x).moveaxis(1, -1)
            return ops.add(x, self.mlp(tokens).moveaxis(-1, 1))

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
    return nn.Sequential(nn.Conv2d(3, 8, 2, stride=2), Block(8), Block(8), *head)


def transformer(nn: Any, ops: Any) -> Any:
    class Block(nn.Module):  # type: ignore[misc]
        def __init__(self, width: int) -> None:
            super().__init__()
            self.norm = nn.LayerNorm(width)
            self.attention = nn.MultiheadAttention(width, 2, batch_first=True)
            self.mlp = nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 2 * width),
                nn.GELU(),
                nn.Linear(2 * width, width),
            )

        def forward(self, x: Any) -> Any:
            normed = self.norm(x)
            x = x + self.attention(normed, normed, normed, need_weights=False)[0]
            return x + self.mlp(x)

    class Transformer(nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.words = nn.Embedding(11, 16, padding_idx=0)
            self.places = nn.Embedding(12, 16)
            self.blocks = nn.Sequential(Block(16), Block(16), nn.LayerNorm(16), nn.Linear(16, 11))

        def forward(self, ids: Any) -> Any:
            return self.blocks(self.words(ids) + self.places.weight).moveaxis(-1, 1)

    return Transformer()


def brightest_at_each_pixel(rng: np.random.Generator) -> Batch:
    images = rng.standard_normal((4, 3, 12, 12), np.float32)
    return images, np.where(rng.random((4, 12, 12)) < 0.2, IGNORED, images.argmax(1))


def brightest_channel(rng: np.random.Generator) -> Batch:
    images = rng.standard_normal((8, 3, 12, 12), np.float32) + rng.standard_normal(
        (8, 3, 1, 1), np.float32
    )
    return images, images.mean((2, 3)).argmax(1)


def next_number(rng: np.random.Generator) -> Batch:
    ids = rng.integers(0, 11, (4, 12))
    return ids, (ids + 1) % 11


TASKS = {
    "U-Net": (unet, brightest_at_each_pixel),
    "ConvNeXt": (convnext, brightest_channel),
    "Transformer": (transformer, next_number),
}


def losses(
    network: Callable[[Any, Any], Any], draw: Callable[[np.random.Generator], Batch]
) -> list[tuple[float, float]]:
    """Our loss and PyTorch's, at each step."""
    torch.manual_seed(0)
    reference = network(torch.nn, torch)
    model = network(mlx_modops.nn, mlx_modops.functional)
    mlx_modops.load_torch(model, reference.state_dict())
    ours, theirs = (
        mlx.optimizers.SGD(RATE, MOMENTUM),
        torch.optim.SGD(reference.parameters(), RATE, MOMENTUM),
    )

    def loss_of(inputs: mx.array, targets: mx.array) -> mx.array:
        return mlx_modops.functional.cross_entropy(model(inputs), targets, ignore_index=IGNORED)

    rng, history = np.random.default_rng(0), []
    for _ in range(STEPS):
        batch = draw(rng)
        loss, gradients = mlx.nn.value_and_grad(model, loss_of)(*map(mx.array, batch))
        ours.update(model, gradients)
        mx.eval(model.state, ours.state)

        inputs, targets = map(torch.tensor, batch)
        expected = torch.nn.functional.cross_entropy(
            reference(inputs), targets, ignore_index=IGNORED
        )
        theirs.zero_grad()
        expected.backward()
        theirs.step()
        history.append((float(loss), expected.item()))
    return history


def main() -> None:
    for name, task in TASKS.items():
        for step, (loss, expected) in enumerate(losses(*task), 1):
            print(f"{name}, step {step}: {loss:.6f} here, {expected:.6f} in PyTorch")


if __name__ == "__main__":
    main()
