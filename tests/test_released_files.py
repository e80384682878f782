"""Weights and optimizer state that a release saved open whole."""

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten, tree_unflatten

import mlx_modops
from tests.oracle import assert_close
from tests.released import DIRECTORY, Model, create_optimizer, train


def assert_holds_file(model, file_name, tolerance):
    actual, expected = dict(tree_flatten(model.parameters())), mx.load(DIRECTORY / file_name)
    assert actual.keys() == expected.keys()
    assert not mx.array_equal(expected["head.weight"], expected["embedding.weight"])
    for name, array in expected.items():
        assert_close(actual[name], array, tolerance, name)


@pytest.mark.parametrize("load", [Model.load_weights, mlx_modops.load_torch])
@pytest.mark.parametrize("name", ["weights.safetensors", "weights.npz", "bfloat16.safetensors"])
def test_weights_open_whole_though_tied_ones_have_diverged(name, load):
    with pytest.warns(UserWarning, match="tied"):
        model = load(Model(), str(DIRECTORY / name))
    assert_holds_file(model, name, 0)
    assert model.features[1].running_mean.dtype == mx.float32


def test_training_resumes():
    model, optimizer = Model(), create_optimizer()
    with pytest.warns(UserWarning, match="tied"):
        model.load_weights(str(DIRECTORY / "weights.safetensors"))
    optimizer.state = tree_unflatten(mx.load(DIRECTORY / "optimizer.safetensors"))
    train(model, optimizer)
    assert_holds_file(model, "next_step.safetensors", 1e-4)
