"""`nn.Module` as in PyTorch: tied weights, any attribute name, and flat listings."""

import copy
import pickle
from collections import OrderedDict
from functools import partial

import mlx.core as mx
import mlx.nn
import mlx.optimizers
import pytest
import torch
from mlx.utils import tree_flatten, tree_map, tree_unflatten

import mlx_modops
from mlx_modops import nhwc, nn
from tests.oracle import assert_close

IDS = [[0, 3, 1], [4, 3, 2]]
BASES = pytest.mark.parametrize("base", [nn.Module, mlx.nn.Module], ids=["ours", "MLX's"])


def create_tied_model(layers, base):
    class LanguageModel(base):
        def __init__(self):
            super().__init__()
            self.embedding = layers.Embedding(5, 4)
            self.blocks = layers.ModuleList([layers.Linear(4, 4), layers.Linear(4, 5)])
            self.blocks[1].weight = self.embedding.weight

        def forward(self, ids):
            return self.blocks[1](self.blocks[0](self.embedding(ids)))

        __call__ = forward

    return LanguageModel()


def get_names(tree):
    return [name for name, _ in tree_flatten(tree)]


def load_state(model, reference):
    return model.load_weights([(k, mx.array(v.numpy())) for k, v in reference.state_dict().items()])


def assert_same_state(model, reference):
    weights = dict(tree_flatten(model.parameters()))
    assert weights.keys() == reference.state_dict().keys()
    for name, expected in reference.state_dict().items():
        assert_close(weights[name], expected, 1e-4, name)


def train(model, optimizer, function=None):
    loss = mlx.nn.value_and_grad(model, lambda: mx.square((function or model)(mx.array(IDS))).sum())
    optimizer.update(model, loss()[1])


def is_tied(model):
    before = model.embedding.weight
    train(model, mlx.optimizers.SGD(0.01))
    assert not mx.array_equal(before, model.embedding.weight)
    return mx.array_equal(model.embedding.weight, model.blocks[1].weight).item()


@BASES
@pytest.mark.parametrize("mode", ["eager", "compiled", "checkpoint", "MLX's checkpoint"])
def test_tied_weights_train_as_in_pytorch(base, mode):
    torch.manual_seed(0)
    reference = create_tied_model(torch.nn, torch.nn.Module)
    model = load_state(create_tied_model(nn, base), reference)
    optimizer = mlx.optimizers.Adam(0.1, bias_correction=True)
    reference_optimizer = torch.optim.Adam(reference.parameters(), 0.1)
    checkpoints = {"checkpoint": mlx_modops.checkpoint, "MLX's checkpoint": mlx.nn.utils.checkpoint}
    step = partial(train, model, optimizer, checkpoints.get(mode, lambda f: f)(model))
    if mode == "compiled":
        step = mx.compile(
            step, inputs=[model.state, optimizer.state], outputs=[model.state, optimizer.state]
        )
    for _ in range(5):
        step()
        reference_optimizer.zero_grad()
        reference(torch.tensor(IDS)).square().sum().backward()
        reference_optimizer.step()
    assert_same_state(model, reference)
    assert sorted(get_names(model.trainable_parameters())) == sorted(
        dict(reference.named_parameters())
    )

    model.embedding.weight[0] = 7
    assert model.blocks[1].weight[0].tolist() == [7] * 4


@BASES
def test_a_gradient_over_every_name_trains_one_parameter(base):
    model = create_tied_model(nn, base)
    expected = copy.deepcopy(model)
    for _ in range(2):
        train(expected, mlx.optimizers.SGD(0.01))
        parameters = model.parameters()
        gradients = mx.grad(lambda p: mx.square(model.update(p)(mx.array(IDS))).sum())(parameters)
        model.update(tree_map(lambda p, g: p - 0.01 * g, parameters, gradients))
    tree_map(assert_close, model.parameters(), expected.parameters())


@BASES
def test_a_tie_survives_saving_casting_and_copying(base, tmp_path):
    model, file_path = create_tied_model(nn, base), str(tmp_path / "model.safetensors")
    model.save_weights(file_path)
    assert is_tied(create_tied_model(nn, base).load_weights(file_path))
    weight, duplicate = model.embedding.weight, copy.deepcopy(model)
    assert is_tied(duplicate)
    assert model.embedding.weight is model.blocks[1].weight is weight
    model.set_dtype(mx.bfloat16)
    assert is_tied(model.apply(lambda array: mx.random.normal(array.shape, array.dtype)))


def test_a_tie_survives_pickling():
    model = nn.Sequential(nhwc.nn.Embedding(5, 4), nhwc.nn.Linear(4, 5))
    model[1].weight = model[0].weight
    restored = pickle.loads(pickle.dumps(model))
    restored[0].update({"weight": mx.ones((5, 4))})
    assert restored[1].weight is restored[0].weight is not model[0].weight


def test_only_attribute_assignment_ties():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    teacher, student = model
    student.update(teacher.parameters())
    assert len(get_names(model.trainable_parameters())) == len([*model.named_parameters()]) == 4

    student.weight = teacher.weight
    student.weight *= 2
    assert get_names(model.trainable_parameters()) == ["0.weight", "0.bias", "1.bias"]
    assert get_names(student.trainable_parameters()) == ["weight", "bias"]

    weight, student.weight = teacher.weight, mx.array(teacher.weight)
    student.update({"weight": mx.zeros((2, 2))})
    assert teacher.weight is weight


def test_freezing_one_name_freezes_the_parameter():
    model = create_tied_model(nn, nn.Module)
    model.embedding.freeze()
    assert get_names(model.blocks[1].trainable_parameters()) == ["bias"]
    model.freeze().blocks[1].unfreeze()
    assert get_names(model.trainable_parameters()) == ["embedding.weight", "blocks.1.bias"]


@BASES
def test_different_values_for_tied_names_are_both_kept(base):
    model = create_tied_model(nn, base)
    weights = dict(tree_flatten(model.parameters())) | {"blocks.1.weight": mx.ones((5, 4))}
    with pytest.warns(UserWarning, match=r"Linear\.weight is no longer tied") as warnings:
        model.update(tree_unflatten(weights))
    assert warnings[0].filename == __file__
    tree_map(assert_close, dict(tree_flatten(model.parameters())), weights)
    assert not is_tied(model)


def create_private_model(layers, array, base):
    class Inner(layers.Module):
        def __init__(self):
            super().__init__()
            self._stem = layers.Linear(2, 2)
            self._stages = layers.ModuleList()
            self._list = [] if layers is nn else layers.ModuleList()
            self._dict = {} if layers is nn else layers.ModuleDict()
            self._stages.append(layers.Sequential(OrderedDict(_a=layers.Linear(2, 2))))
            self._list.append(layers.Linear(2, 2))
            self._dict["head"] = layers.Linear(2, 2)
            self._cache, self._constant = [array([1.0])], array([2.0])
            self.register_buffer("_saved", array([3.0]))
            self.register_buffer("mask", array([4.0]), persistent=False)

        def forward(self, input):
            for layer in (self._stem, *self._stages, *self._list, self._dict["head"]):
                input = layer(input)
            return input * self._cache[0] * self._constant + self._saved * self.mask

    model = base()
    model.inner = Inner()
    return model


@BASES
@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy])
def test_any_name_is_trained_and_saved_as_in_pytorch(base, duplicate):
    reference = create_private_model(torch.nn, torch.tensor, torch.nn.Module)
    model = load_state(duplicate(create_private_model(nn, mx.array, base)).unfreeze(), reference)
    step = mlx.nn.value_and_grad(model, lambda: model.inner(mx.ones(2)).sum())
    mlx.optimizers.SGD(0.1).update(model, step()[1])
    reference.inner(torch.ones(2)).sum().backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    assert_same_state(model, reference)
    assert model.inner.state_dict().keys() == reference.inner.state_dict().keys()
    assert get_names(model.freeze().trainable_parameters()) == []
    assert any(name.startswith("_") for name in model.inner.parameters())


def test_a_buffer_keeps_its_persistence_when_assigned_or_pickled():
    module = nn.Module()
    module.register_buffer("a", mx.ones(1))
    module.register_buffer("a", None, persistent=False)
    module.register_buffer("_b", mx.ones(1), persistent=False)
    module.register_buffer("_b", mx.ones(1))
    module.a = mx.zeros(1)
    restored = pickle.loads(pickle.dumps(module))
    assert (restored.a.item(), [*restored.parameters()]) == (0, ["_b"])


@pytest.mark.parametrize(
    "options", [{}, dict(prefix="net"), dict(recurse=False), dict(remove_duplicate=False)], ids=str
)
def test_named_parameters_and_state_dict_match_pytorch(options):
    def create_model(layers, parameter):
        model = create_tied_model(layers, layers.Module)
        model.norm = model.same_norm = layers.BatchNorm1d(2)
        model.scale = parameter
        return model

    model = create_model(nn, mx.ones(1)).freeze()
    reference = create_model(torch.nn, torch.nn.Parameter(torch.ones(1)))
    assert [*dict(model.named_parameters(**options))] == [
        *dict(reference.named_parameters(**options))
    ]
    assert [*model.state_dict(prefix="a.")] == [*reference.state_dict(prefix="a.")]
    assert model.state_dict()["blocks.1.weight"] is model.embedding.weight


def test_a_private_alias_or_a_list_of_ancestors_changes_no_name():
    model = nn.Module()
    model.layer = nn.Linear(2, 2)
    model._weight, model.layer._parent = model.layer.weight, [model]
    assert get_names(model.trainable_parameters()) == ["layer.weight", "layer.bias"]
