"""Samples of the `mlx.nn` layers that this library replaces, and equivalence checks for them."""

import copy
from typing import NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_modops import accelerate
from mlx_modops._ops._shared.records import normal
from tests import oracle


class Sample(NamedTuple):
    """Arguments are positional, so that their order is tested."""

    name: str
    arguments: tuple
    rank: int = 2

    def build_layer(self, namespace):
        layer = getattr(namespace, self.name)(*self.arguments)
        return layer.apply(lambda array: 0.5 + mx.abs(oracle.normal_like(array)))

    def create_input(self):
        if self.name == "Embedding":
            return mx.array([[0, 4, 4], [1, 0, 2]])
        return mx.array(normal(2, *(6, 7, 5, 3)[: self.rank], 4))

    def __str__(self):
        return f"{self.name}{self.arguments}-{self.rank}d".replace(" ", "")


RANKS = (1, 2, 3)
SAMPLES = [
    Sample("Conv1d", (4, 6, 3, 2, 1, 2, 2), 1),
    Sample("Conv2d", (4, 8, (3, 2), 2, (1, 0), (1, 2), 4, False)),
    Sample("Conv2d", (4, 3, 1)),
    Sample("Conv3d", (4, 3, 2, (1, 2, 1), 1, 2, False), 3),
    *(Sample(f"ConvTranspose{rank}d", (4, 3, 3, 2, 1, 1, 1), rank) for rank in RANKS),
    Sample("ConvTranspose2d", (4, 3, (2, 3), (3, 1), 0, 2, (2, 1), False)),
    *(Sample(f"{mode}Pool{r}d", (3, 2, 1), r) for mode in ("Max", "Avg") for r in RANKS),
    Sample("MaxPool2d", ((2, 3),)),
    *(Sample("BatchNorm", (4, 0.1, 0.3), rank) for rank in (0, 1, 2)),
    Sample("BatchNorm", (4, 0.1, 0.3, False)),
    Sample("BatchNorm", (4, 0.1, 0.3, True, False)),
    Sample("InstanceNorm", (4, 0.1, True), 3),
    Sample("InstanceNorm", (4,), 1),
    *(
        Sample("GroupNorm", (groups, 4, 0.1, affine, compatible))
        for groups, affine in ((2, True), (2, False), (4, True))
        for compatible in (False, True)
    ),
    Sample("LayerNorm", (4, 0.1)),
    Sample("LayerNorm", (4, 0.1, True, False), 0),
    Sample("Upsample", ((2, 3),)),
    *(
        Sample("Upsample", (3, is_training), rank)
        for is_training in ("linear", "cubic")
        for rank in RANKS
    ),
    *(Sample("Upsample", ((1.7, 0.6), is_training, True)) for is_training in ("linear", "cubic")),
    *(
        Sample("Upsample", ((2, 1), is_training, False, True))
        for is_training in ("linear", "cubic")
    ),
    Sample("Embedding", (5, 3)),
]
# Layers that `accelerate` does not swap.
UNSWAPPED_SAMPLES = [
    Sample("Linear", (4, 3)),
    Sample("LeakyReLU", (0.3,)),
    *(Sample("GELU", (approx,)) for approx in ("none", "precise", "tanh", "fast")),
    *(Sample(name, ()) for name in ("ReLU", "ReLU6", "SiLU", "Sigmoid", "Tanh")),
]


def copy_layer(layer):
    # MLX's pools hold a function that cannot be copied.
    return copy.deepcopy(layer, {id(each): each for each in (mx.max, mx.mean)})


def create_swapped_copy(stock):
    layer = copy_layer(stock)
    assert accelerate(layer).swapped[""] == type(stock).__name__
    return layer


def record_behavior(layer, input):
    """A flat dict of outputs and gradients in training and in evaluation, and the final state."""
    arrays = {}
    for is_training in (True, False):
        layer.train(is_training)

        def compute_loss(parameters, input):
            output = layer.update(parameters)(input)
            return (output * oracle.normal_like(output)).sum(), output

        argnums = (0, 1) if mx.issubdtype(input.dtype, mx.floating) else 0
        if argnums == 0 and not layer.trainable_parameters():
            arrays[is_training] = layer(input)
        else:
            (_, output), gradients = mx.value_and_grad(compute_loss, argnums)(
                layer.trainable_parameters(), input
            )
            arrays[is_training] = output, gradients
    return dict(tree_flatten([arrays, layer.parameters()]))


def record_stock_behavior(stock, input):
    """Runs on the CPU, as MLX's instance and group norms can be wrong or crash on CUDA."""
    with mx.stream(mx.cpu):
        return record_behavior(stock, input)


def assert_equivalent(layer, stock, input, tolerance=oracle.TOLERANCES[mx.float32]):
    actual, expected = record_behavior(layer, input), record_stock_behavior(stock, input)
    assert actual.keys() == expected.keys()
    for name, expected_array in expected.items():
        assert actual[name].dtype == expected_array.dtype, name
        oracle.assert_close(actual[name], expected_array, tolerance, name)
