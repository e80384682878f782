"""The channels-last interface: against the channels-first one, and against `mlx.nn`."""

import inspect
import re

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
import torch
from mlx.utils import tree_flatten, tree_map

import mlx_modops
from mlx_modops import functional, nhwc, nn
from mlx_modops._ops._shared.records import normal
from tests import oracle, stock_layers
from tests.ops.test_layers import LAYERS
from tests.registry import CASES, FIRST_CASES, OPS
from tests.registry.oracles import get_oracle_class

# Ops whose spatial rank follows from neither their name nor their input.
SPATIAL_RANKS = dict(fold=1, unfold=2, pixel_shuffle=2, pixel_unshuffle=2)


def get_spatial_rank(name, arguments):
    """Of the input, or None if the op treats every axis alike."""
    if match := re.search(r"(\d)d$", name):
        # PyTorch's `dropout2d` reads three axes as (N, C, L), which `p` of 0 or 1 cannot show.
        return int(match[1])
    if name == "pad":
        return len(arguments["pad"]) // 2
    if not OPS[name].has_channel_axis:
        return None
    return SPATIAL_RANKS.get(name, max(arguments["input"].ndim - 2, 0))


def to_last(array, rank):
    if rank is None or not isinstance(array, mx.array) or array.ndim <= rank:
        return array
    return mx.moveaxis(array, -rank - 1, -1)


def shape_to_last(shape, rank):
    return shape if len(shape) <= rank else (*shape[: -rank - 1], *shape[-rank:], shape[-rank - 1])


def convert_call(name, arguments):
    """The same call's arguments, and a function that moves its result to channels last."""
    if name == "affine_grid":
        size = arguments["size"]
        return arguments | dict(size=shape_to_last(size, len(size) - 2)), lambda result: result
    rank = get_spatial_rank(name, arguments)
    images = {"input", "indices", "offset", "mask"} | ({"weight"} if "conv" in name else set())
    if name == "cross_entropy" and mx.issubdtype(arguments["target"].dtype, mx.floating):
        images.add("target")
    new = {
        key: to_last(value, rank) if key in images else value for key, value in arguments.items()
    }
    if "transpose" in name:
        groups, weight = arguments.get("groups", 1), arguments["weight"]
        by_group = [mx.moveaxis(each, 0, -1) for each in mx.split(weight, groups)]
        new["weight"] = mx.concatenate(by_group)
    if "unpool" in name and arguments.get("output_size"):
        new["output_size"] = shape_to_last(arguments["output_size"], rank)
    ranks = {"fold": 2, "unfold": 1, "cross_entropy": None, "nll_loss": None}
    return new, lambda result: to_last(result, ranks.get(name, rank))


def depends_on_layout(case):
    name, arguments = case.op.name, case.arguments
    pads_every_axis = name == "pad" and len(arguments["pad"]) // 2 >= arguments["input"].ndim
    return getattr(nhwc.functional, name) is not case.op.function and not pads_every_axis


def test_it_has_every_function_and_layer():
    assert nhwc.functional.__all__ == functional.__all__
    assert {*nhwc.nn.__all__} == {*nn.__all__, "BatchNorm", "InstanceNorm"}
    for name in functional.__all__:
        first, last = getattr(functional, name), getattr(nhwc.functional, name)
        assert inspect.signature(first) == inspect.signature(last)
        assert last.__name__ == name
        assert not re.search(r"[|{]", last.__doc__ + first.__doc__)
    assert "`(N, H, W, C_in)` or `(H, W, C_in)`" in nhwc.functional.conv2d.__doc__


@pytest.mark.parametrize("sample", [*filter(depends_on_layout, CASES)], ids=str)
def test_a_function_matches_channels_first(sample):
    op, arguments = sample.op, oracle.to_mlx(sample.arguments)
    names = oracle.get_gradient_names(op, arguments)

    def run_last(**arguments):
        new, _ = convert_call(op.name, arguments)
        return getattr(nhwc.functional, op.name)(**new)

    def run_first(**arguments):
        _, move = convert_call(op.name, arguments)
        return [*map(move, oracle.as_tuple(op.function(**arguments)))]

    def run_vjp(function):
        arguments = oracle.to_mlx(sample.arguments)
        outputs = oracle.as_tuple(function(**arguments))
        updated = [value for name, value in arguments.items() if name.startswith("running")]
        call = oracle.bind_others(function, oracle.to_mlx(sample.arguments), names)
        cotangent = oracle.normal_like(outputs[0])
        gradients = mx.vjp(call, [arguments[name] for name in names], [cotangent])[1]
        return [each for each in (*outputs, *updated, *gradients) if each is not None]

    for actual, expected in zip(run_vjp(run_last), run_vjp(run_first), strict=True):
        oracle.assert_close(actual, expected)


@pytest.mark.parametrize("sample", [*filter(depends_on_layout, FIRST_CASES)], ids=str)
def test_a_function_rejects_float64_and_names_itself(sample):
    with mx.stream(mx.cpu):
        arguments, _ = convert_call(sample.op.name, oracle.to_mlx(sample.arguments, mx.float64))
        with pytest.raises(TypeError, match=f"^{sample.op.name}: .*float64"):
            getattr(nhwc.functional, sample.op.name)(**arguments)


F, zeros = nhwc.functional, lambda *shape: mx.zeros(shape)
INVALID_CALLS = {
    r"\(1, 3, 8, 8\) has 8.*input looks channels-first": lambda: F.conv2d(
        zeros(1, 3, 8, 8), zeros(4, 2, 2, 3)
    ),
    "weight looks channels-first": lambda: F.conv2d(zeros(1, 8, 8, 3), zeros(4, 3, 2, 2)),
    "weight looks like PyTorch's": lambda: F.conv_transpose1d(zeros(1, 8, 3), zeros(3, 4, 2)),
    "divide output's 3": lambda: F.conv_transpose1d(zeros(1, 8, 4), zeros(3, 1, 2), groups=2),
    r"\(N, H, W, C\) or \(H, W, C\), got \(8, 8\)": lambda: F.max_pool2d(zeros(8, 8), 2),
    r"\(N, H, W, C\), got": lambda: F.interpolate(zeros(1, 8, 3), 4, mode="bilinear"),
    "3 channels.*looks channels-first": lambda: F.group_norm(zeros(1, 4, 3, 3), 2),
    "looks channels-first": lambda: F.pixel_shuffle(zeros(1, 4, 3, 3), 2),
    r"\(N, 9, C \* 4\).*looks channels-first": lambda: F.fold(zeros(1, 8, 9), 4, 2),
    "at most 1 axes": lambda: F.pad(zeros(3, 2), (1, 1, 1, 1)),
    "^cross_entropy: .*looks channels-first": lambda: F.cross_entropy(
        zeros(2, 3, 5), mx.zeros((2, 5), mx.int32)
    ),
    r"\(1, 3, 3, 2 \* offset_groups\).*offset looks channels-first": lambda: F.deform_conv2d(
        zeros(1, 3, 3, 4), zeros(1, 2, 3, 3), zeros(4, 1, 1, 4)
    ),
    r"BatchNorm: .*\(N, \.\.\., C\) with C = 3.*-first": lambda: nhwc.nn.BatchNorm(3)(
        zeros(2, 3, 5, 5)
    ),
    "InstanceNorm: input must have shape": lambda: nhwc.nn.InstanceNorm(3)(zeros(2, 3)),
    "GroupNorm: .*channels": lambda: nhwc.nn.GroupNorm(2, 4)(zeros(2, 5, 6)),
    "antialias needs align_corners=False": lambda: nhwc.nn.Upsample(2, "linear", True, True),
    "align_corners must be None": lambda: nhwc.nn.Upsample(2, "nearest", True),
    "approx must be one of": lambda: nhwc.nn.GELU("quick"),
}


@pytest.mark.parametrize("pattern", INVALID_CALLS)
def test_error_messages_use_channels_last_shapes(pattern):
    with pytest.raises(ValueError, match=pattern):
        INVALID_CALLS[pattern]()


def test_channel_dropout_takes_three_axes_for_one_image():
    kept = np.array(F.dropout2d(mx.ones((3, 4, 200)))) > 0
    assert (kept == kept[0, 0]).all()
    assert 50 < kept[0, 0].sum() < 150


RENAMED = dict(in_features="input_dims", out_features="output_dims", approximate="approx")
RENAMED |= dict(num_channels="dims", embedding_dim="dims")
WITH_CHANNELS = sorted({*LAYERS} - {"Linear", "LayerNorm", "Embedding", "MultiheadAttention"})


@pytest.mark.parametrize("name", WITH_CHANNELS)
def test_a_layer_loads_pytorchs_weights_and_gives_its_result(name):
    options, inputs = LAYERS[name]
    options, inputs = oracle.to_mlx(options), [*map(mx.array, inputs)]
    torch_layer = get_oracle_class(name)(**{k: oracle.to_torch(v) for k, v in options.items()})
    expected = oracle.as_tuple(torch_layer(*map(oracle.to_torch, inputs)))

    options = {RENAMED.get(key, key): value for key, value in options.items()}
    options |= dict(pytorch_compatible=True) if name == "GroupNorm" else {}
    layer = mlx_modops.load_torch(getattr(nhwc.nn, name)(**options), torch_layer.state_dict())
    rank = int(match[1]) if (match := re.search(r"(\d)d$", name)) else 2
    before, after = {"Fold": (1, 2), "Unfold": (2, 1)}.get(name, (rank, rank))
    results = oracle.as_tuple(layer(*(to_last(each, before) for each in inputs)))
    assert repr(layer).startswith(f"{name}(")
    for result, expected_result in zip(results, expected, strict=True):
        oracle.assert_close(result, to_last(mx.array(oracle.to_numpy(expected_result)), after))


def test_layers_without_a_counterpart_in_pytorch():
    first, images = nn.LearnedDeformConv2d(4, 6, 3, offset_groups=2), mx.array(normal(2, 4, 5, 6))
    first.apply(oracle.normal_like)
    last = nhwc.nn.LearnedDeformConv2d(4, 6, 3, offset_groups=2)
    mlx_modops.load_torch(last, dict(tree_flatten(first.parameters())))
    oracle.assert_close(last(to_last(images, 2)), to_last(first(images), 2))


def test_padding_mode_and_output_size():
    images = normal(2, 4, 5, 6)
    for name, options, size in [
        ("Conv2d", dict(padding="same", padding_mode="reflect"), ()),
        ("ConvTranspose2d", dict(stride=2, groups=2), [(2, 6, 12, 13)]),
    ]:
        torch_layer = getattr(torch.nn, name)(4, 6, 3, **options)
        layer = getattr(nhwc.nn, name)(4, 6, 3, **options)
        mlx_modops.load_torch(layer, torch_layer.state_dict())
        result = layer(to_last(mx.array(images), 2), *(shape_to_last(each, 2) for each in size))
        oracle.assert_close(mx.moveaxis(result, -1, 1), torch_layer(torch.tensor(images), *size))


SHARED_NAMES = sorted({*nhwc.nn.__all__} & {*dir(mlx.nn)} - {"Module", "Identity"})


@pytest.mark.parametrize("name", SHARED_NAMES)
def test_a_constructor_signature_extends_mlxs(name):
    def get_parameters(layer):
        every = inspect.signature(layer.__init__).parameters.values()
        return [(p.name, p.default) for p in every if p.name != "self"]

    expected, ours = get_parameters(getattr(mlx.nn, name)), get_parameters(getattr(nhwc.nn, name))
    # `Upsample` may take a size instead.
    required = ("scale_factor", inspect.Parameter.empty)
    ours = [required if each == ("scale_factor", None) else each for each in ours]
    assert ours[: len(expected)] == expected


@pytest.mark.parametrize("sample", stock_layers.SAMPLES + stock_layers.UNSWAPPED_SAMPLES, ids=str)
def test_a_layer_takes_mlxs_weights_and_gives_its_results(sample):
    stock, ours = sample.build_layer(mlx.nn), sample.build_layer(nhwc.nn)
    ours.load_weights(tree_flatten(stock.parameters()))
    stock_layers.assert_equivalent(ours, stock, sample.create_input())


@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose1d", "Embedding", "Linear"])
def test_initialization_matches_mlx(name):
    arguments = (40, 300) if name in ("Embedding", "Linear") else (8, 300, 3)
    mx.random.seed(0)
    ours, stock = (getattr(each, name)(*arguments).parameters() for each in (nhwc.nn, mlx.nn))
    for key, expected in stock.items():
        assert mx.std(ours[key]).item() == pytest.approx(mx.std(expected).item(), rel=0.15)


def test_embeddings_tie_and_quantize():
    def build_model(layers):
        return layers.Sequential(layers.Embedding(8, 64), layers.Linear(64, 32))

    ours, stock = build_model(nhwc.nn), build_model(mlx.nn)
    ours.update(stock.parameters())
    rows = mx.array(normal(2, 64))
    oracle.assert_close(ours.layers[0].as_linear(rows), stock.layers[0].as_linear(rows))
    for model in (ours, stock):
        mlx.nn.quantize(model)
    assert [*map(type, ours.layers)] == [mlx.nn.QuantizedEmbedding, mlx.nn.QuantizedLinear]
    tree_map(oracle.assert_close, ours.parameters(), stock.parameters())
