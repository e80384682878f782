"""Norms: random shapes, numerical stability for large means, and running statistics."""

import math
from functools import partial

import mlx.core as mx
import mlx.nn
import mlx.optimizers
import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from mlx.utils import tree_flatten

from mlx_modops import functional, nn
from mlx_modops._ops._shared.records import normal
from mlx_modops._ops.norm.samples import make_affine, make_stats, make_training
from tests import oracle
from tests.oracle import assert_close
from tests.properties import SHARDS, check_property
from tests.registry import OPS

NORM_OPTIONS = {
    "batch_norm": dict(running_mean=None, running_var=None, training=True),
    "instance_norm": {},
    "group_norm": dict(num_groups=2),
    "layer_norm": dict(normalized_shape=(2500,)),
}


@st.composite
def generate_norm_cases(draw):
    """Channel counts are multiples of 4, to compile few variants. The registry covers the rest."""
    group_count = 2 * draw(st.integers(1, 20))
    channels_per_group = draw(st.sampled_from([2, 4, 6, 10, 34]))
    channels = group_count * channels_per_group
    shape = draw(st.integers(1, 3)), channels, draw(st.integers(5, 5 + 30000 // channels))
    if draw(st.booleans()):
        return OPS["batch_norm"], make_training(*shape) | make_affine(channels)
    return OPS["group_norm"], dict(input=normal(*shape), num_groups=group_count) | make_affine(
        channels
    )


@pytest.mark.parametrize("shard", SHARDS[:2])
def test_random_shapes_match_pytorch(shard, path):
    def check_case(case):
        oracle.check_against_pytorch(case[0], oracle.to_mlx(case[1]))

    check_property(check_case, generate_norm_cases(), shard, 10)


@pytest.mark.parametrize("first_value", [1e6 + 21, 0], ids=["smooth", "one outlier"])
@pytest.mark.parametrize("name", NORM_OPTIONS)
def test_mean_much_larger_than_std_loses_no_accuracy(name, first_value, path):
    """The oracle is float64, because PyTorch's float32 result has an error of a few percent."""
    values = normal(2, 4, 2500) + np.float32(1e6 + 21)
    values[:, :, 0] = first_value
    cotangent = normal(*values.shape, seed=1)
    exact = torch.tensor(values, dtype=torch.float64, requires_grad=True)
    expected = OPS[name].oracle(exact, **NORM_OPTIONS[name])
    function = partial(OPS[name].function, **NORM_OPTIONS[name])
    (output,), (gradient,) = mx.vjp(function, [mx.array(values)], [mx.array(cotangent)])
    assert_close(output, expected)
    assert_close(gradient, torch.autograd.grad(expected, exact, torch.tensor(cotangent))[0])


@pytest.mark.parametrize("name", NORM_OPTIONS)
def test_constant_input_gives_zeros_and_nan_propagates_only_within_its_group(name, path):
    values = np.full((2, 4, 2500), 1e8 / 3, "f4")
    values[1, 3, 7] = math.nan
    output = np.array(OPS[name].function(mx.array(values), **NORM_OPTIONS[name]))
    expected_nan = OPS[name].oracle(torch.tensor(values), **NORM_OPTIONS[name]).isnan().numpy()
    assert (np.isnan(output) == expected_nan).all()
    assert np.abs(output[~expected_nan]).max() < 1e-3


def test_half_precision_squares_do_not_overflow(path):
    input = mx.array([[300], [-300]], mx.float16)
    assert functional.batch_norm(input, None, None, training=True).tolist() == [[1], [-1]]


@pytest.mark.parametrize("name", NORM_OPTIONS)
def test_float32_parameters_with_half_precision_input(name, path):
    arguments = oracle.to_mlx(next(iter(OPS[name].samples.values())))
    arguments["input"] = arguments["input"].astype(mx.bfloat16)
    oracle.check_against_pytorch(OPS[name], arguments)


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
def test_function_updates_running_statistics_in_place(name, path):
    arguments = oracle.to_mlx(
        dict(input=normal(3, 4, 5) + 2, momentum=0.3) | NORM_OPTIONS[name] | make_stats(4)
    )
    tensors = {key: oracle.to_torch(value) for key, value in arguments.items()}
    OPS[name].function(**arguments)
    OPS[name].oracle(**tensors)
    for key in make_stats(4):
        assert_close(arguments[key], tensors[key])


def assert_same_state(layer, reference):
    expected = reference.state_dict()
    assert {key for key, _ in tree_flatten(layer.parameters())} == set(expected)
    for key, value in tree_flatten(layer.parameters()):
        assert_close(value, expected[key], what=key)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("BatchNorm1d", {}),
        ("BatchNorm1d", dict(momentum=None)),
        ("InstanceNorm1d", dict(affine=True, track_running_stats=True)),
    ],
    ids=["batch", "cumulative", "instance"],
)
def test_training_steps_match_pytorch(name, options, is_compiled, path):
    if is_compiled and path == "metal_on_host":
        pytest.skip("the host emulator runs kernels eagerly, so they cannot be compiled")
    layer, reference = getattr(nn, name)(4, **options), getattr(torch.nn, name)(4, **options)
    layer.unfreeze()
    optimizer = mlx.optimizers.SGD(0.1)
    torch_optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    optimizer.init(layer.trainable_parameters())
    state = [layer.state, optimizer.state]

    def train_step(input):
        compute_loss = lambda: (layer(input) * input).mean()  # noqa: E731
        optimizer.update(layer, mlx.nn.value_and_grad(layer, compute_loss)()[1])

    train_step = mx.compile(train_step, inputs=state, outputs=state) if is_compiled else train_step
    for seed in range(3):
        input = normal(3, 4, 5, scale=2, seed=seed) + seed
        train_step(mx.array(input))
        mx.eval(state)
        torch_optimizer.zero_grad()
        (reference(torch.tensor(input)) * torch.tensor(input)).mean().backward()
        torch_optimizer.step()
    assert_same_state(layer, reference)
    assert_close(layer.eval()(mx.array(input)), reference.eval()(torch.tensor(input)))
    assert_same_state(layer, reference)


def test_training_does_not_modify_a_shallow_copy_and_statistics_can_be_reset():
    layer, shallow_copy = nn.BatchNorm2d(4), nn.BatchNorm2d(4)
    shallow_copy.update(layer.parameters())
    layer(mx.array(normal(2, 4, 3, 3)))
    assert_same_state(shallow_copy, torch.nn.BatchNorm2d(4))
    assert layer.running_mean.any()
    layer.reset_running_stats()
    assert_same_state(layer, torch.nn.BatchNorm2d(4))


def test_track_running_stats_can_be_disabled():
    layer = nn.BatchNorm1d(4)
    layer.track_running_stats = False
    assert_close(layer(mx.array(normal(5, 4)) + 3).sum(axis=0) + 1, np.ones(4, "f4"))
    assert_same_state(layer, torch.nn.BatchNorm1d(4))


def test_unfreeze_makes_weights_trainable_but_not_running_statistics():
    model = mlx.nn.Sequential(nn.BatchNorm1d(2))
    assert not tree_flatten(model.freeze().trainable_parameters())
    trainable = tree_flatten(model.unfreeze().trainable_parameters())
    assert {key for key, _ in trainable} == {"layers.0.weight", "layers.0.bias"}
