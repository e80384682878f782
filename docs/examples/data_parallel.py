"""Trains on a share of each batch in each process, and checks that against the whole batch.

mlx.launch -n 2 python docs/examples/data_parallel.py
"""

import mlx.core as mx
import mlx.nn
import mlx.optimizers
from mlx.utils import tree_flatten

import mlx_modops.functional as F
from mlx_modops import nn

STEPS, BATCH = 3, 24


class Network(nn.Module):
    """With group norm: batch norm would measure each process's share alone."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.head = nn.Linear(8 * 4 * 4, 10)

    def forward(self, images: mx.array) -> mx.array:
        return self.head(self.features(images).flatten(1))


def main() -> None:
    world = mx.distributed.init()
    if BATCH % world.size():
        raise SystemExit(f"The number of processes must divide the batch of {BATCH}.")
    mx.random.seed(0)  # so that every process has the same weights and batches
    model, optimizer = Network(), mlx.optimizers.SGD(0.1)
    differentiated = mlx.nn.value_and_grad(model, lambda x, y: F.cross_entropy(model(x), y))
    share = slice(world.rank(), None, world.size())

    for step in range(1, STEPS + 1):
        images, labels = mx.random.normal((BATCH, 3, 8, 8)), mx.random.randint(0, 10, (BATCH,))
        _, gradients = differentiated(images[share], labels[share])
        # MLX's ring of processes, the default on one machine, communicates on the CPU.
        gradients = mlx.nn.average_gradients(
            gradients, communication_stream=mx.default_stream(mx.cpu)
        )

        averaged, whole = (
            dict(tree_flatten(each)) for each in (gradients, differentiated(images, labels)[1])
        )
        gap = max(float(mx.abs(averaged[name] - each).max()) for name, each in whole.items())
        optimizer.update(model, gradients)
        mx.eval(model.state)
        if world.rank() == 0:
            print(f"Step {step}, {world.size()} processes: within {gap:.1e} of one's gradients")


if __name__ == "__main__":
    main()
