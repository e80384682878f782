"""Trains a small deformable CNN on scikit-learn's digits, and draws where it samples."""

import argparse
from functools import partial
from pathlib import Path

import mlx.core as mx
import mlx.nn
import mlx.optimizers
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import mlx_modops.functional as F
from mlx_modops import nn

EPOCHS = 20
BATCH_SIZE = 32
LEARNING_RATE = 1e-2


class DigitNet(mlx.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1, 16, 3, padding=1)
        self.deform = nn.LearnedDeformConv2d(16, 32, 3, padding=1)
        self.classifier = nn.Linear(32 * 2 * 2, 10)

    def features(self, images: mx.array) -> mx.array:
        return F.max_pool2d(F.relu(self.conv(images)), 2)

    def __call__(self, images: mx.array) -> mx.array:
        pooled = F.max_pool2d(F.relu(self.deform(self.features(images))), 2)
        return self.classifier(pooled.flatten(1))


def load() -> list[mx.array]:
    """Training images, held-out images, training labels and held-out labels."""
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    parts = train_test_split(
        images, digits.target, test_size=0.2, stratify=digits.target, random_state=0
    )
    return [mx.array(part) for part in parts]


def train(model: DigitNet, images: mx.array, labels: mx.array) -> None:
    # Whole batches only, so that the step compiles once.
    batches = len(images) // BATCH_SIZE
    slow, fast = (
        mlx.optimizers.Adam(
            mlx.optimizers.cosine_decay(rate, EPOCHS * batches), bias_correction=True
        )
        for rate in (LEARNING_RATE / 10, LEARNING_RATE)
    )
    # As usual for deformable layers, offsets learn more slowly than the weights that read them.
    optimizer = mlx.optimizers.MultiOptimizer([slow, fast], [lambda name, _: "predictor" in name])
    optimizer.init(model.trainable_parameters())
    state = [model.state, slow.state, fast.state]

    def loss_of(images: mx.array, labels: mx.array) -> mx.array:
        return F.cross_entropy(model(images), labels, label_smoothing=0.1)

    @partial(mx.compile, inputs=state, outputs=state)
    def step(images: mx.array, labels: mx.array) -> mx.array:
        loss: mx.array
        loss, gradients = mlx.nn.value_and_grad(model, loss_of)(images, labels)
        optimizer.update(model, gradients)
        return loss

    with tqdm(total=EPOCHS * batches, unit="step") as progress:
        for _ in range(EPOCHS):
            order = mx.random.permutation(len(images))[: batches * BATCH_SIZE]
            for batch in order.reshape(batches, BATCH_SIZE):
                loss = step(images[batch], labels[batch])
                mx.eval(loss, state)
                progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
                progress.update()


def draw_sampling_points(model: DigitNet, images: mx.array, labels: mx.array, path: Path) -> None:
    """For one image of each digit, the nine points that one deformable output reads."""
    examples = images[mx.array([np.array(labels).tolist().index(digit) for digit in range(10)])]
    offset, mask = model.deform.offset_and_mask(model.features(examples))
    row, column = 1, 2
    grid = np.mgrid[row - 1 : row + 2, column - 1 : column + 2].reshape(2, 9).T
    shifts = np.array(offset[:, :, row, column]).reshape(10, 9, 2)
    # The layer sees the image pooled by 2, so its pixel i is centred on the image's 2i + 0.5.
    regular, learned = 2 * grid + 0.5, 2 * (grid + shifts) + 0.5

    figure = Figure(figsize=(12, 5.6), layout="constrained")
    for digit, axes in enumerate(figure.subplots(2, 5).flat):
        points, scales = learned[digit], np.array(mask)[digit, :, row, column]
        axes.imshow(np.array(examples[digit, 0]), cmap="gray_r", alpha=0.6)
        for start, end in zip(regular, points, strict=True):
            axes.plot((start[1], end[1]), (start[0], end[0]), color="tab:red", linewidth=0.8)
        axes.scatter(
            points[:, 1], points[:, 0], 5 + 30 * scales, "tab:red", label="learned (area: mask)"
        )
        axes.scatter(
            regular[:, 1], regular[:, 0], marker="+", color="tab:blue", label="regular grid"
        )
        axes.set(xlim=(-2.5, 9.5), ylim=(9.5, -2.5), xticks=[], yticks=[])
    figure.suptitle("Where one output of the deformable layer samples each digit")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, default=Path("sampling_points.png"))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    mx.random.seed(options.seed)
    train_images, test_images, train_labels, test_labels = load()
    model = DigitNet()
    train(model, train_images, train_labels)
    accuracy = mx.mean(mx.equal(model(test_images).argmax(axis=1), test_labels)).item()
    print(f"Held-out accuracy: {accuracy:.1%}")
    draw_sampling_points(model, test_images, test_labels, options.picture)
    print(f"Sampling points: {options.picture}")


if __name__ == "__main__":
    main()
