"""A model, and the files that release 0.6.2 (commit 416a19b) saved for it: format version 1.

`save_files` made them, with that commit's package on the path. They must never be made again.
"""

from pathlib import Path

import mlx.core as mx
import mlx.nn
import mlx.optimizers
from mlx.utils import tree_flatten

from mlx_modops import nhwc, nn

DIRECTORY = Path(__file__).parent


class Model(nn.Module):
    """It has tied weights, skipped numbers, running statistics, buffers and both layouts."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(6, 4)
        self.features = nn.Sequential()
        self.features.add_module("4", nn.Conv1d(4, 4, 3, padding=1, bias=False))
        self.features.add_module("5", nn.BatchNorm1d(4))
        self.features.append(nn.Conv1d(4, 4, 1))
        self.mixer = nhwc.nn.Sequential(nhwc.nn.Conv1d(4, 4, 4, padding="same"), nhwc.nn.Tanh())
        self.head = nn.Linear(4, 6, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("offset", mx.arange(6.0))
        self.register_buffer("_scale", mx.array(0.5), persistent=False)

    def forward(self, ids):
        hidden = self.features(self.embedding(ids).swapaxes(1, 2)).swapaxes(1, 2)
        return self.head(self.mixer(hidden)) * self._scale + self.offset


def create_optimizer():
    return mlx.optimizers.Adam(0.05)


def train(model, optimizer):
    ids = mx.array([[0, 3, 1, 5], [4, 3, 2, 2]])
    _, gradients = mlx.nn.value_and_grad(model, lambda: mx.sin(model(ids)).sum())()
    optimizer.update(model, gradients)


def save_files():
    mx.random.seed(0)
    model, optimizer = Model(), create_optimizer()
    for _ in range(3):
        train(model, optimizer)
    for name in ("weights.safetensors", "weights.npz"):
        model.save_weights(str(DIRECTORY / name))
    mx.save_safetensors(DIRECTORY / "optimizer.safetensors", dict(tree_flatten(optimizer.state)))
    train(model, optimizer)
    model.save_weights(str(DIRECTORY / "next_step.safetensors"))
    model.set_dtype(mx.bfloat16)
    model.save_weights(str(DIRECTORY / "bfloat16.safetensors"))
