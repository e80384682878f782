"""Modules and containers: PyTorch's parameter names, with MLX's utilities and optimizers."""

import copy
import pickle
from collections import OrderedDict

import mlx.core as mx
import mlx.nn
import mlx.optimizers
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx.utils import tree_flatten, tree_map, tree_map_with_path, tree_unflatten

from mlx_modops import nhwc, nn
from mlx_modops._ops._shared.records import normal
from tests import oracle

INPUT = normal(3, 2, 6)


def build_features(layers):
    """The first and last children have no parameters, and "10" sorts before "2" as a string."""
    named = OrderedDict(act=layers.Tanh(), mix=layers.Conv1d(2, 2, 1))
    block = layers.Sequential(
        layers.Conv1d(2, 2, 1, bias=False), layers.BatchNorm1d(2), layers.ReLU()
    )
    convolutions = [layers.Conv1d(2, 2, 1) for _ in range(8)]
    return layers.Sequential(
        layers.Identity(7), block, layers.Sequential(named), *convolutions, layers.Tanh()
    )


def build_nested_model(layers, base):
    class Network(base):
        def __init__(self):
            super().__init__()
            self.features = build_features(layers)
            self.heads = layers.ModuleList(
                [layers.ModuleList([layers.Linear(6, 6), layers.Tanh()])]
            )

        def forward(self, input):
            input = self.features(input)
            for linear, activation in self.heads:
                input = activation(linear(input))
            return input

        __call__ = forward

    return Network()


@pytest.fixture(params=["top level", "in nn.Module", "in mlx.nn.Module"])
def model_pair(request, tmp_path):
    """Our model, loaded by MLX's own strict loader, and PyTorch's."""
    torch.manual_seed(0)
    if request.param == "top level":
        model, reference = build_features(nn), build_features(torch.nn)
    else:
        base = nn.Module if request.param == "in nn.Module" else mlx.nn.Module
        model = build_nested_model(nn, base)
        reference = build_nested_model(torch.nn, torch.nn.Module)
    reference(torch.tensor(INPUT))
    safetensors.torch.save_file(reference.state_dict(), tmp_path / "pytorch.safetensors")
    return model.load_weights(str(tmp_path / "pytorch.safetensors")), reference


def compute_gradients(model):
    return mlx.nn.value_and_grad(model, lambda: mx.square(model(mx.array(INPUT))).sum())()[1]


def assert_same_weights(model, reference):
    weights = dict(tree_flatten(model.parameters()))
    assert weights.keys() == reference.state_dict().keys()
    for name, expected in reference.state_dict().items():
        oracle.assert_close(weights[name], expected, what=name)


def test_training_and_saving_match_pytorch(model_pair, tmp_path):
    model, reference = model_pair
    optimizer = mlx.optimizers.SGD(0.01, 0.9)
    torch_optimizer = torch.optim.SGD(reference.parameters(), 0.01, 0.9)
    model.freeze().unfreeze()
    for _ in range(3):
        optimizer.update(model, compute_gradients(model))
        torch_optimizer.zero_grad()
        reference(torch.tensor(INPUT)).square().sum().backward()
        torch_optimizer.step()
    assert_same_weights(model, reference)

    model.save_weights(str(tmp_path / "mlx.safetensors"))
    reference.load_state_dict(safetensors.torch.load_file(tmp_path / "mlx.safetensors"))
    oracle.assert_close(model.eval()(mx.array(INPUT)), reference.eval()(torch.tensor(INPUT)))


def test_optimizer_state_is_restored_as_documented(model_pair):
    model, _ = model_pair
    first, second = mlx.optimizers.Adam(0.1), mlx.optimizers.Adam(0.1)
    first.update(model, compute_gradients(model))
    saved, restored = dict(tree_flatten(first.state)), copy.deepcopy(model)
    if isinstance(model, nn.Module):
        second.state = tree_unflatten(saved)
    else:
        second.init(restored.trainable_parameters())
        second.state = tree_map_with_path(lambda name, _: saved[name], second.state)
    first.update(model, compute_gradients(model))
    second.update(restored, compute_gradients(restored))
    tree_map(oracle.assert_close, restored.parameters(), model.parameters())


def test_optimizers_accept_unflattened_gradients():
    """`average_gradients` and `MultiOptimizer` both rebuild the tree from its names."""
    model = build_nested_model(nn, nn.Module)
    initialized = mlx.optimizers.SGD(0.1)
    initialized.init(model.trainable_parameters())
    optimizers = [mlx.optimizers.SGD(0.1), mlx.optimizers.SGD(0.1)]
    multi_optimizer = mlx.optimizers.MultiOptimizer(optimizers, [lambda name, _: "bias" in name])
    for optimizer in (initialized, multi_optimizer):
        before, gradients = model.features[3].bias, compute_gradients(model)
        optimizer.update(model, tree_unflatten(tree_flatten(gradients)))
        oracle.assert_close(model.features[3].bias, before - 0.1 * gradients["features"][3]["bias"])


def test_mlx_utilities_traverse_every_child(model_pair):
    model, reference = model_pair
    assert {*dict(model.named_modules())} == {*dict(reference.named_modules())}
    assert not any(each.training for each in model.eval().modules())
    assert "(10): Conv1d(2, 2," in repr(model)

    expected = model(mx.array(INPUT))
    compiled = mx.compile(lambda x: model(x), inputs=model.state, outputs=model.state)
    for each in (compiled, copy.deepcopy(model), mlx.nn.utils.checkpoint(model)):
        oracle.assert_close(each(mx.array(INPUT)), expected)

    model.set_dtype(mx.float16)
    assert {v.dtype for _, v in tree_flatten(model.trainable_parameters())} == {mx.float16}


def test_children_can_be_pickled_and_replaced():
    model = nn.Sequential(nn.ReLU(), mlx.nn.Linear(64, 2), mx.tanh)
    mlx.nn.quantize(model)
    assert [*map(type, pickle.loads(pickle.dumps(model[:2])))] == [nn.ReLU, mlx.nn.QuantizedLinear]
    assert mx.abs(model(mx.full((1, 64), 99.0))).max().item() <= 1


EDITS = st.one_of(
    st.tuples(st.sampled_from(["append", "extend"]), st.none()),
    st.tuples(st.sampled_from(["insert", "set", "delete", "pop"]), st.integers(-2, 1)),
    st.tuples(st.just("delete"), st.builds(slice, st.integers(-1, 2), st.integers(0, 2))),
)


@settings(max_examples=40)
@given(st.sampled_from(["Sequential", "ModuleList"]), st.lists(EDITS, max_size=4))
def test_container_edits_match_list_semantics(class_name, edits):
    layers = [nn.Linear(1, width) for width in range(1, 20)]
    expected = [layers.pop() for _ in range(11)]
    container = nn.Sequential(*expected) if class_name == "Sequential" else nn.ModuleList(expected)
    for edit, index in edits:
        new = layers.pop()
        for each in (container, expected):
            if edit == "append":
                each.append(new)
            elif edit == "extend":
                each += [new]
            elif edit == "insert":
                each.insert(index, new)
            elif edit == "set":
                each[index] = new
            elif edit == "pop":
                each.pop(index)
            else:
                del each[index]
    for actual, expected_children in [
        (container, expected),
        (container[1::2], expected[1::2]),
        (container + container[:1], expected + expected[:1]),
    ]:
        assert type(actual).__name__ == class_name
        assert [*actual.keys()] == [*map(str, range(len(expected_children)))]
        assert [*map(id, reversed(actual))] == [*map(id, expected_children[::-1])]
        assert actual[-1] is expected_children[-1]
        assert expected_children[0] in actual


@pytest.mark.parametrize("names", ["4 6", "1 0", "-1 0 1"])
def test_non_sequential_numeric_names_load(names):
    """Perceptual losses slice a network into non-contiguous names. CLIP names a pool "-1"."""
    model, reference = nn.Sequential(), torch.nn.Sequential()
    for each, layers in ((model, nn), (reference, torch.nn)):
        for name in names.split():
            each.add_module(name, layers.Tanh() if name == "-1" else layers.Linear(6, 6))
    model.load_weights([(k, mx.array(v.numpy())) for k, v in reference.state_dict().items()])
    oracle.assert_close(model(mx.array(INPUT)), reference(torch.tensor(INPUT)))
    assert len(model) == len(reference)
    assert all(model[index] is model[name] for index, name in enumerate(names.split()))


@pytest.mark.parametrize("base", [nn.Module, mlx.nn.Module])
def test_non_contiguous_numeric_names_are_preserved_in_training(base):
    model, layers = base(), [nn.Linear(2, 2) for _ in range(3)]
    model.part = nn.Sequential()
    model.part.add_module("4", layers[0])
    model.part.add_module("5", layers[1])
    model.part.append(layers[2])
    before, optimizer = tree_map(mx.array, model.parameters()), mlx.optimizers.SGD(1)
    _, gradients = mlx.nn.value_and_grad(model, lambda: model.part(mx.ones(2)).sum())()
    optimizer.update(model, tree_unflatten(tree_flatten(gradients)))
    tree_map(lambda a, b, c: oracle.assert_close(a, b - c), model.parameters(), before, gradients)
    assert [*model.part.state_dict()][::2] == ["4.weight", "5.weight", "6.weight"]
    assert (len(model.part), model.part[0] is layers[0]) == (3, True)


def test_child_replaced_by_name_keeps_its_index():
    model = nn.Sequential({"0": nn.ReLU(), "act": nn.ReLU(), "2": nn.Tanh()})
    setattr(model, "0", mx.abs)
    model.act = mx.negative
    assert [*model][:2] == [mx.abs, mx.negative]
    assert len(model) == 3


def test_pytorch_style_subclass_has_parameters_and_buffers():
    class Scaled(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(2, 2))
            self.sizes, self.gain = (2, 2), mx.array(3.0)
            self.register_buffer("offset", mx.array(1.0))

        def forward(self, input):
            return self.gain * super().forward(input) + self.offset

    model, input = Scaled().unfreeze(), mx.ones(2)
    oracle.assert_close(model(input), 3 * model[0](input) + 1)
    assert len(model) == 1
    assert model.trainable_parameters().keys() == {"0", "gain"}
    assert model.parameters().keys() == {"0", "gain", "offset"}
    assert nn.ReLU()
    assert not nn.Sequential()


@pytest.mark.parametrize(
    ("call", "exception", "pattern"),
    [
        (lambda: nn.Sequential([nn.ReLU()]), TypeError, "Sequential: a child must be a module"),
        (lambda: nn.Sequential({"a.b": nn.ReLU()}), ValueError, "without dots"),
        (lambda: nn.Module().register_buffer("a.b", mx.ones(1)), ValueError, "without dots"),
        (lambda: nn.Module().register_buffer("a", [1]), TypeError, "a must be an mx.array"),
        (lambda: nn.ModuleList([nn.ReLU()])[1], IndexError, "no index 1 in 1 children"),
    ],
)
def test_invalid_arguments_are_rejected(call, exception, pattern):
    with pytest.raises(exception, match=pattern):
        call()


@pytest.mark.parametrize(
    ("norm", "activation", "training", "size", "dtype"),
    [
        *(("BatchNorm2d", name, True, 5, "float32") for name in ("ReLU", "ReLU6", "LeakyReLU")),
        ("BatchNorm2d", "ReLU", True, 70, "float32"),
        ("BatchNorm2d", "ReLU6", False, 5, "float32"),
        ("GroupNorm", "SiLU", True, 5, "float32"),
        ("GroupNorm", "SiLU", True, 70, "bfloat16"),
        ("InstanceNorm2d", "ReLU", True, 5, "float16"),
    ],
)
def test_norm_and_activation_are_fused(
    norm, activation, training, size, dtype, kernel_path, monkeypatch
):
    def build_model(layers):
        arguments = (2, 4) if norm == "GroupNorm" else (4,)
        modules = getattr(layers, norm)(*arguments), getattr(layers, activation)()
        return layers.Sequential(*modules).train(training)

    model, reference = build_model(nn), build_model(torch.nn)
    for parameter in reference.parameters():
        parameter.data = torch.tensor([4.0, -3, 0.5, 2])
    model.load_weights([(k, mx.array(v.numpy())) for k, v in reference.state_dict().items()])
    monkeypatch.delattr(getattr(nn, activation), "forward")

    images = mx.array(normal(2, 4, size, size)).astype(oracle.DTYPES[dtype])
    cotangent, leaf = oracle.normal_like(images), oracle.to_torch(images).requires_grad_()
    expected = reference(leaf)
    expected.backward(oracle.to_torch(cotangent))

    def compute_loss(parameters, images):
        output = model.update(parameters)(images)
        return (output.astype(mx.float32) * cotangent).sum(), output

    (_, output), (parameter_gradients, gradient) = mx.value_and_grad(compute_loss, (0, 1))(
        model.trainable_parameters(), images
    )
    tolerance = oracle.TOLERANCES[images.dtype]
    oracle.assert_close(output, expected, tolerance)
    oracle.assert_close(gradient, leaf.grad, tolerance)
    for name, value in tree_flatten(parameter_gradients):
        oracle.assert_close(value, reference.get_parameter(name).grad, tolerance, name)
    assert_same_weights(model, reference)


def test_subclassed_or_patched_layers_are_not_fused(kernel_path):
    class Doubled(nn.BatchNorm1d):
        def forward(self, input):
            return 2 * super().forward(input) - 1

    patched, input = nn.ReLU(), mx.array(INPUT)
    patched.forward = mx.abs
    for norm, activation in (Doubled(2), nn.ReLU()), (nn.BatchNorm1d(2), patched):
        oracle.assert_close(nn.Sequential(norm, activation)(input), activation(norm(input)))


@pytest.mark.parametrize("affine", [True, False])
def test_nhwc_group_norm_is_fused_with_stock_activation(affine, kernel_path):
    norm, input = mlx.nn.GroupNorm(2, 6, affine=affine).apply(oracle.normal_like), mx.array(INPUT)
    model = nhwc.nn.Sequential(nhwc.nn.GroupNorm(2, 6, affine=affine), mlx.nn.SiLU())
    model.layers[0].update(norm.parameters())
    oracle.assert_close(model(input), mlx.nn.silu(norm(input)))
