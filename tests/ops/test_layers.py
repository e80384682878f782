"""Layers against PyTorch's: constructors, parameters, initialization, results and saved weights."""

import inspect
import math

import mlx.core as mx
import mlx.nn
import mlx.optimizers
import numpy as np
import pytest
import torch
import torchvision
from mlx.utils import tree_flatten

from mlx_modops import functional, nhwc, nn
from mlx_modops._cli import discovery
from mlx_modops._ops._shared.records import LAYER_INPUTS, normal
from tests import oracle
from tests.registry.oracles import get_oracle_class

IMAGES, CONV = LAYER_INPUTS[2], discovery.LAYERS["Conv2d"][0]
LAYERS = {name: sample for name, sample in discovery.LAYERS.items() if get_oracle_class(name)}


def build_pair(name, **options):
    """Our layer and PyTorch's, with the same weights."""
    layer = getattr(nn, name)(**options)
    torch_layer = get_oracle_class(name)(**{k: oracle.to_torch(v) for k, v in options.items()})
    layer.load_weights([(k, mx.array(v.numpy())) for k, v in torch_layer.state_dict().items()])
    return layer, torch_layer


def get_shapes(layer):
    return {key: value.shape for key, value in tree_flatten(layer.parameters())}


def test_every_layer_is_tested():
    containers = {"Module", "Identity", "Sequential", "ModuleList"}
    assert {*discovery.LAYERS, *containers} == {*nn.__all__, *nhwc.nn.__all__}


@pytest.mark.parametrize("name", LAYERS)
def test_constructor_signature_matches_pytorch(name):
    def get_parameters(layer):
        every = inspect.signature(layer).parameters.values()
        return [(p.name, p.default) for p in every if p.name not in ("args", "kwargs")]

    expected = get_parameters(get_oracle_class(name))
    assert get_parameters(getattr(nn, name))[: len(expected)] == expected


@pytest.mark.parametrize("name", LAYERS)
def test_loads_pytorchs_weights_and_gives_its_result(name, path):
    options, inputs = LAYERS[name]
    inputs = list(map(mx.array, inputs))
    layer, torch_layer = build_pair(name, **oracle.to_mlx(options))
    trainable = {key for key, _ in tree_flatten(layer.trainable_parameters())}
    assert trainable == dict(torch_layer.named_parameters()).keys()
    assert repr(layer).startswith(f"{name}(")
    expected = oracle.as_tuple(torch_layer(*map(oracle.to_torch, inputs)))
    for result, expected_result in zip(oracle.as_tuple(layer(*inputs)), expected, strict=True):
        oracle.assert_close(result, expected_result)


@pytest.mark.parametrize(
    ("layer", "fan_in"),
    [
        (lambda: nn.Conv2d(8, 400, 3, groups=2), 36),
        (lambda: nn.DeformConv2d(8, 400, (1, 3)), 24),
        (lambda: nn.ConvTranspose1d(8, 400, 3, groups=2), 600),
        (lambda: nn.Linear(50, 400), 50),
    ],
)
def test_initialization_is_uniform_within_the_fan_in_bound(layer, fan_in):
    mx.random.seed(0)
    for _, values in tree_flatten(layer().parameters()):
        scaled = np.array(values) * math.sqrt(fan_in)
        assert 0.95 < np.abs(scaled).max() <= 1.000001
        assert scaled.std() == pytest.approx(1 / math.sqrt(3), rel=0.1)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("rank", LAYER_INPUTS)
def test_padding_modes(rank, mode, path):
    for padding, input in [("same", LAYER_INPUTS[rank]), ((2, 0, 1)[:rank], LAYER_INPUTS[rank][0])]:
        options = dict(kernel_size=(4, 3, 2)[:rank], padding=padding, padding_mode=mode)
        layer, torch_layer = build_pair(f"Conv{rank}d", in_channels=4, out_channels=2, **options)
        leaf = torch.tensor(input, requires_grad=True)
        expected = torch_layer(leaf)
        cotangent = oracle.normal_like(layer(mx.array(input)))
        (output,), (gradient,) = mx.vjp(layer, [mx.array(input)], [cotangent])
        oracle.assert_close(output, expected)
        expected.backward(oracle.to_torch(cotangent))
        oracle.assert_close(gradient, leaf.grad)


@pytest.mark.parametrize("output_size", [(15, 22), [16, 24], (2, 6, 16, 23)])
def test_output_size_replaces_output_padding(output_size):
    layer, torch_layer = build_pair(
        "ConvTranspose2d", **CONV | dict(stride=(2, 3), output_padding=1)
    )
    expected = torch_layer(torch.tensor(IMAGES), output_size)
    oracle.assert_close(layer(mx.array(IMAGES), output_size), expected)


def test_no_bias_and_half_precision():
    layer = nn.LearnedDeformConv2d(2, 3, 1, bias=False, dtype=mx.bfloat16)
    assert layer.bias is None
    assert {value.dtype for _, value in tree_flatten(layer.parameters())} == {mx.bfloat16}


@pytest.mark.parametrize(
    "options",
    [
        CONV | dict(offset_groups=2),
        CONV | dict(padding_mode="reflect"),
        dict(in_channels=4, out_channels=2, kernel_size=2, padding="same", modulated=False),
    ],
)
def test_a_new_learned_layer_equals_conv2d(options, path):
    layer = nn.LearnedDeformConv2d(**options)
    shared = {k: v for k, v in options.items() if k not in ("offset_groups", "modulated")}
    plain = nn.Conv2d(**shared)
    layer.load_weights(tree_flatten(plain.parameters()), strict=False)
    for input in (mx.array(IMAGES), mx.array(IMAGES[0])):
        oracle.assert_close(layer(input), plain(input))


def test_a_learned_layer_trains_as_its_definition_in_pytorch(path):
    mx.random.seed(0)
    layer = nn.LearnedDeformConv2d(**CONV, offset_groups=2)
    tensors = {k: oracle.to_torch(v).requires_grad_() for k, v in tree_flatten(layer.parameters())}
    images, window = torch.tensor(IMAGES), (CONV["stride"], CONV["padding"], CONV["dilation"])
    ours, theirs = mlx.optimizers.SGD(0.5), torch.optim.SGD(tensors.values(), 0.5)
    step = mlx.nn.value_and_grad(layer, lambda: mx.square(layer(mx.array(IMAGES))).mean())
    for _ in range(3):
        ours.update(layer, step()[1])
        predicted = torch.conv2d(
            images, tensors["predictor.weight"], tensors["predictor.bias"], *window
        )
        offset, mask = predicted[:, :24], 2 * predicted[:, 24:].sigmoid()
        output = torchvision.ops.deform_conv2d(
            images, offset, tensors["weight"], tensors["bias"], *window, mask
        )
        theirs.zero_grad()
        output.square().mean().backward()
        theirs.step()
    for key, value in tree_flatten(layer.parameters()):
        assert mx.abs(value).max().item() > 0
        oracle.assert_close(value, tensors[key], what=key)


def test_saved_weights_keep_their_names_shapes_and_meaning(tmp_path):
    """Files saved by any release must load: change this only together with a migration."""
    layer = nn.LearnedDeformConv2d(4, 6, (3, 2), groups=2, offset_groups=2)
    expected = {
        "weight": (6, 2, 3, 2),
        "bias": (6,),
        "predictor.weight": (36, 4, 3, 2),
        "predictor.bias": (36,),
    }
    assert get_shapes(layer) == expected
    saved = {key: mx.array(normal(*shape, scale=0.3)) for key, shape in expected.items()}
    mx.save_safetensors(tmp_path / "layer.safetensors", saved)
    layer.load_weights(str(tmp_path / "layer.safetensors"))

    input = mx.array(IMAGES)
    predicted = functional.conv2d(input, saved["predictor.weight"], saved["predictor.bias"])
    offset, mask = layer.offset_and_mask(input)
    oracle.assert_close(offset, predicted[:, :24])
    oracle.assert_close(mask, 2 * mx.sigmoid(predicted[:, 24:]))


def test_class_weights_are_not_trained_after_unfreeze():
    layer = nn.CrossEntropyLoss(mx.array([1.0, 2.0]))
    layer.unfreeze()
    assert not layer.trainable_parameters()
    assert get_shapes(layer) == {"weight": (2,)}


def call_transposed(output_size):
    return nn.ConvTranspose1d(1, 1, 3, 2)(mx.zeros((1, 4)), output_size)


def call_deformable(layer, *shapes):
    return layer(2, 2, 1)(*map(mx.zeros, shapes))


VALUE_ERRORS = {
    "Conv2d: groups must divide": lambda: nn.Conv2d(4, 6, 3, groups=4),
    "padding_mode must be": lambda: nn.Conv2d(4, 6, 3, padding_mode="edge"),
    "^Conv1d: padding_mode must be": lambda: nn.Conv1d(2, 2, 1, padding_mode=np.ones(2)),
    "must be 'zeros', got": lambda: nn.ConvTranspose1d(4, 6, 3, padding_mode="reflect"),
    r"output_size must be from \(9,\) to \(10,\)": lambda: call_transposed([11]),
    "output_size must hold 1 or 2 ints": lambda: call_transposed([1, 1, 9]),
    "ZeroPad2d: padding must be one int or 4": lambda: nn.ZeroPad2d((1, 2, 3)),
    "PixelShuffle: upscale_factor must be at least": lambda: nn.PixelShuffle(0),
    "'same' needs stride 1": lambda: nn.Conv2d(4, 6, 3, 2, "same"),
    "DeformConv2d: in_channels must be at": lambda: nn.DeformConv2d(0, 6, 3),
    "offset_groups must": lambda: nn.LearnedDeformConv2d(4, 6, 3, offset_groups=3),
    "Linear: device must be None": lambda: nn.Linear(4, 6, device="mps"),
    "MaxPool2d: padding must be at most half": lambda: nn.MaxPool2d(2, padding=2),
    "AvgPool2d: divisor_override": lambda: nn.AvgPool2d(2, divisor_override=0),
    "AdaptiveAvgPool2d: output_size": lambda: nn.AdaptiveAvgPool2d((1, 2, 3)),
    "MaxUnpool1d: kernel_size must be at least 1": lambda: nn.MaxUnpool1d(0),
    "Upsample: give either size or scale_factor": nn.Upsample,
    "Upsample: mode must be one of": lambda: nn.Upsample(2, mode="cubic"),
    "RoIAlign: spatial_scale must be finite": lambda: nn.RoIAlign(7, 0, 2),
    "CrossEntropyLoss: reduction": lambda: nn.CrossEntropyLoss(reduction="all"),
    r"^MultiheadAttention: 3 \* embed_dim must": lambda: nn.MultiheadAttention(2**30, 1),
    r"^MultiScale\w+: 2 \* n_heads": lambda: nn.MultiScaleDeformableAttention(8, 2**30),
    "DeformConv2d: input must have 2 channels": lambda: call_deformable(
        nn.DeformConv2d, (1, 4, 3, 3), (1, 2, 3, 3)
    ),
    "LearnedDeformConv2d: input must have 2 channels.*channels-last": lambda: call_deformable(
        nn.LearnedDeformConv2d, (1, 3, 3, 2)
    ),
}
TYPE_ERRORS = {
    "padding must be an int": lambda: nn.ConvTranspose1d(4, 6, 3, padding="same"),
    "Linear: dtype must be": lambda: nn.Linear(4, 6, dtype=torch.half),
    "^Linear: bias must be True or False": lambda: nn.Linear(2, 2, bias=mx.ones(2)),
    "^Conv2d: bias must be True or False": lambda: nn.Conv2d(2, 2, 1, bias="no"),
    "^ConstantPad1d: value must be a number": lambda: nn.ConstantPad1d(1, [0]),
    r"^MultiScale\w+: dtype must be": lambda: nn.MultiScaleDeformableAttention(dtype=int),
    "^Upsample: mode must be a string": lambda: nhwc.nn.Upsample(2, ["linear"]),
}


@pytest.mark.parametrize("pattern", [*VALUE_ERRORS, *TYPE_ERRORS])
def test_invalid_layer_arguments_are_rejected(pattern):
    with pytest.raises(ValueError if pattern in VALUE_ERRORS else TypeError, match=pattern):
        (VALUE_ERRORS | TYPE_ERRORS)[pattern]()
