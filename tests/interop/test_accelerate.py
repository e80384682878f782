"""`accelerate` changes how a model computes, and nothing else."""

import copy
import pickle
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx.utils import tree_flatten

from mlx_modops import accelerate
from mlx_modops._interop.accelerate.dispatch import SwappedLayer
from mlx_modops._interop.accelerate.layers import REPLACEMENTS
from mlx_modops._ops._shared.records import normal
from tests import oracle
from tests.stock_layers import (
    SAMPLES,
    Sample,
    assert_equivalent,
    create_swapped_copy,
    record_behavior,
    record_stock_behavior,
)


@pytest.fixture
def prefer_own_ops(monkeypatch):
    """Swapped layers run our ops even where the stock layer is as fast."""
    for layer_class in REPLACEMENTS.values():
        monkeypatch.setattr(layer_class, "_is_faster", SwappedLayer._is_faster)


def test_every_replacement_class_has_a_sample():
    assert {each.name for each in SAMPLES} == {layer_class.__name__ for layer_class in REPLACEMENTS}


@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_swapped_layer_matches_stock_layer(sample, prefer_own_ops, monkeypatch):
    monkeypatch.delattr(SwappedLayer, "_call_stock")
    stock = sample.build_layer(nn)
    layer = create_swapped_copy(stock)
    assert isinstance(layer, type(stock))
    assert (repr(layer), vars(layer)) == (repr(stock), vars(stock))
    assert_equivalent(layer, stock, sample.create_input())


@pytest.mark.parametrize("half_operands", ["input", "parameters", "both"])
@pytest.mark.parametrize("sample", {each.name: each for each in SAMPLES}.values(), ids=str)
def test_dtype_promotion_matches_stock_layer(sample, half_operands, prefer_own_ops):
    stock, input = sample.build_layer(nn), sample.create_input()
    if half_operands != "input":
        stock.set_dtype(mx.bfloat16)
    if half_operands != "parameters" and sample.name != "Embedding":
        input = input.astype(mx.bfloat16)
    actual = record_behavior(create_swapped_copy(stock), input)
    expected = record_stock_behavior(stock, input)
    assert {k: v.dtype for k, v in actual.items()} == {k: v.dtype for k, v in expected.items()}


@pytest.mark.parametrize(
    ("parameters", "input"), [(mx.float16, mx.float32), (mx.float32, mx.float16)]
)
@pytest.mark.parametrize("affine", [True, False])
def test_running_statistics_dtype_matches_stock_layer(parameters, input, affine, prefer_own_ops):
    sample = Sample("BatchNorm", (4, 0.1, 0.3, affine))
    stock = sample.build_layer(nn)
    stock.set_dtype(parameters)
    layer = create_swapped_copy(stock)
    assert_equivalent(
        layer, stock, sample.create_input().astype(input), oracle.TOLERANCES[mx.float16]
    )


@pytest.mark.usefixtures("prefer_own_ops")
@settings(max_examples=60)
@given(
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from([0.3, 0.5, 1, 1.5, 2, 3, 41]),
    st.sampled_from([(False, False), (True, False), (False, True)]),
    st.integers(4, 40),
)
def test_upsample_is_swapped_only_if_equivalent(mode, scale, flags, length):
    stock = nn.Upsample(scale, mode, flags[0], flags[1] and mode != "nearest")
    layer = copy.deepcopy(stock)
    is_equivalent = scale == int(scale) or (flags[0] and mode != "nearest")
    assert bool(accelerate(layer).swapped) == is_equivalent
    if is_equivalent:
        assert_equivalent(layer, stock, mx.array(normal(1, length, 4)))


@pytest.mark.parametrize(
    ("stock", "input"),
    [
        (nn.Embedding(5, 3), mx.array([-1, -5, 2])),
        (nn.Embedding(300, 3), mx.array([-1, 100], mx.int8)),
        (nn.Embedding(5, 3), 2),
        (nn.MaxPool1d(2), mx.arange(8).reshape(1, 4, 2)),
        (nn.Upsample(2, "linear"), mx.arange(8).reshape(1, 4, 2)),
        (nn.Upsample(2), mx.array(normal(1, 2, 2, 2, 2, 1))),
        (nn.InstanceNorm(2), mx.array(normal(3, 1, 2))),
        (nn.AvgPool3d(3, 1, 1), mx.array(normal(1, 2, 2, 2, 1))),
    ],
    ids=lambda value: type(value).__name__,
)
def test_input_supported_only_by_mlx_is_accepted(stock, input, monkeypatch):
    monkeypatch.setattr(REPLACEMENTS[type(stock)], "_is_faster", SwappedLayer._is_faster)
    oracle.assert_close(create_swapped_copy(stock)(input), stock(input))


@pytest.mark.parametrize(("row_count", "is_large"), [(2, False), (2**12, True)])
def test_stock_layer_runs_where_it_is_as_fast(row_count, is_large, path, monkeypatch):
    calls, layer = [], create_swapped_copy(nn.LayerNorm(64))
    monkeypatch.setattr(type(layer), "_call_own_op", calls.append)
    layer(mx.zeros((row_count, 64)))
    assert len(calls) == (is_large and path != "reference")


def test_scale_factor_set_after_the_swap_is_used():
    stock, input = nn.Upsample(2, "linear"), mx.array(normal(1, 5, 2))
    layer = create_swapped_copy(stock)
    stock.scale_factor = layer.scale_factor = 1.5
    oracle.assert_close(layer(input), stock(input))


@pytest.mark.parametrize(
    "sample", [Sample("BatchNorm", (4,)), Sample("GroupNorm", (2, 4))], ids=str
)
def test_fused_norm_and_activation_match_stock_layers(sample, kernel_path):
    stock = nn.Sequential(sample.build_layer(nn), nn.ReLU())
    assert_equivalent(create_swapped_copy(stock), stock, sample.create_input())


def test_first_of_tied_maxima_receives_the_gradient(prefer_own_ops):
    gradient = mx.grad(lambda x: create_swapped_copy(nn.MaxPool1d(2))(x).sum())(mx.ones((1, 2, 1)))
    assert gradient.flatten().tolist() == [1, 0]


class Padded(nn.Conv2d):
    def __call__(self, x):
        return super().__call__(mx.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        shared = nn.Conv2d(4, 4, 3, padding=1, bias=False)
        self.stem = nn.Sequential(shared, nn.BatchNorm(4), nn.ReLU())
        self.blocks = [{"conv": shared, "norm": nn.GroupNorm(2, 4)}, {"conv": Padded(4, 4, 3)}]
        self.frozen = nn.Conv2d(4, 4, 3, padding=1).freeze(keys="bias")
        self.frozen.weight = shared.weight
        self.eval_norm = nn.BatchNorm(4).eval()
        self.tail = nn.Sequential(nn.AvgPool2d(2, padding=2), nn.Upsample(1.5), nn.RMSNorm(4))

    def __call__(self, x):
        x = self.stem(x)
        for block in self.blocks:
            for layer in block.values():
                x = layer(x)
        return self.tail(self.eval_norm(self.frozen(x)))


def test_a_model_keeps_all_its_state_and_reports_each_layer():
    model = Model()

    def capture_state():
        modules = [(name, id(each), each.training) for name, each in model.named_modules()]
        trees = model.parameters(), model.trainable_parameters(), mx.random.state[0]
        return (
            modules,
            [(name, id(array)) for name, array in tree_flatten(trees[:2])],
            trees[2].tolist(),
        )

    before = capture_state()
    report = accelerate(model)
    assert capture_state() == before
    assert str(report).splitlines() == [
        "Swapped 3 Conv2d, 1 GroupNorm, 2 BatchNorm, 1 Sequential.",
        "Left blocks.1.conv: Padded is a subclass, which may compute something else.",
        "Left tail.layers.0: its padding is uneven, or over half its kernel_size.",
        "Left tail.layers.1: at a fractional scale, MLX samples other positions than PyTorch does.",
        "Left tail.layers.2: this library has no RMSNorm.",
    ]
    assert accelerate(model) == report
    assert type(model.blocks[1]["conv"]) is Padded


def test_statistics_unfrozen_by_a_parent_keep_their_gradient(prefer_own_ops):
    sample = Sample("BatchNorm", (4,))
    stock = nn.Sequential(sample.build_layer(nn), nn.ReLU()).unfreeze()
    assert_equivalent(create_swapped_copy(stock), stock, sample.create_input())


def test_training_continues_with_the_same_optimizer(prefer_own_ops):
    mx.random.seed(0)
    images = mx.array(normal(2, 6, 6, 4))
    stock = Model()
    runs = [(stock, False), (Model().update(stock.parameters()), True)]
    for model, is_accelerated in runs:
        optimizer = mlx.optimizers.SGD(0.05, 0.9)

        def train_step(model, optimizer):
            loss = mlx.nn.value_and_grad(model, lambda: model(images)[..., 0].mean())
            optimizer.update(model, loss()[1])
            mx.eval(model.state, optimizer.state)

        for step_index in range(4):
            if step_index == 1 and is_accelerated:
                accelerate(model)
            train_step(model, optimizer)
    for (name, actual), (_, expected) in zip(
        *(tree_flatten(m.parameters()) for m, _ in runs[::-1]), strict=True
    ):
        oracle.assert_close(actual, expected, what=name)


def test_a_swapped_model_compiles_and_pickles():
    stock, images = nn.Sequential(nn.BatchNorm(4), nn.ReLU6()), mx.array(normal(2, 6, 6, 4))
    model = pickle.loads(pickle.dumps(create_swapped_copy(stock)))
    step = partial(mx.compile, inputs=model.state, outputs=model.state)(lambda x: model(x))
    for _ in range(2):
        oracle.assert_close(step(images), stock(images))
    oracle.assert_close(model.layers[0].running_var, stock.layers[0].running_var)


def test_unsupported_layer_is_reported_and_non_module_is_rejected():
    assert "output_padding" in accelerate(nn.ConvTranspose1d(1, 1, 3, output_padding=1)).left[""]
    with pytest.raises(TypeError, match=r"accelerate: model must be an mlx\.nn\.Module, got list"):
        accelerate([nn.Conv1d(1, 1, 1)])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_half_precision_statistics_converge(is_compiled):
    layer, batch = create_swapped_copy(nn.BatchNorm(1)), mx.array([[9.0], [11.0]], mx.bfloat16)
    layer.set_dtype(mx.bfloat16)
    step = mx.compile(layer, inputs=layer.state, outputs=layer.state) if is_compiled else layer
    for _ in range(100):
        mx.eval(step(batch))
    assert (layer.running_mean.item(), layer.running_mean.dtype) == (10, mx.bfloat16)
    assert layer.parameters().keys() == nn.BatchNorm(1).parameters().keys()

    layer.update({"running_mean": mx.zeros(1, mx.bfloat16)})
    step(batch - 10)
    assert layer.running_mean.item() == 0
