"""When a swapped layer runs stock code, and its accuracy in half precision on either route.

For a longer comparison with the stock layers, set FUZZ_EXAMPLES.
"""

import os

import mlx.core as mx
import mlx.nn as nn
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from mlx.utils import tree_flatten

import mlx_modops
from mlx_modops._core import plans
from mlx_modops._gpu import dialects
from mlx_modops._interop.accelerate.dispatch import SwappedLayer
from mlx_modops._interop.accelerate.layers import REPLACEMENTS
from mlx_modops._ops._shared.records import normal
from tests import oracle
from tests.stock_layers import SAMPLES, copy_layer, create_swapped_copy
from tests.stub_kernels import install_stub_dialect, skip_self_tests

EXAMPLE_COUNT = int(os.environ.get("FUZZ_EXAMPLES", "0")) or 25
ONE_SAMPLE_PER_CLASS = list({each.name: each for each in SAMPLES}.values())
HALF_DTYPES = (mx.float16, mx.bfloat16)


@pytest.fixture
def prefer_own_ops(monkeypatch):
    for layer_class in REPLACEMENTS.values():
        monkeypatch.setattr(layer_class, "_is_faster", SwappedLayer._is_faster)


def test_group_norm_of_large_float16_values(path):
    layer = create_swapped_copy(nn.GroupNorm(2, 2))
    output = layer(mx.array([[[400, -400], [-400, 400]]], mx.float16))
    oracle.assert_close(output, mx.array([[[1.0, -1], [-1, 1]]]))


def make_large_values(*shape):
    """Exact in both half types. Their squares overflow float16."""
    return 64 * mx.round(mx.array(normal(*shape, scale=6)))


def set_attributes(layer, **attributes):
    for name, value in attributes.items():
        setattr(layer, name, value)
    return layer


HALF_CASES = {
    "interleaved group norm": lambda: (nn.GroupNorm(2, 4), make_large_values(2, 9, 4)),
    "groups across pixels": lambda: (nn.GroupNorm(2, 2, affine=False), make_large_values(2, 8, 3)),
    "layer norm": lambda: (nn.LayerNorm(8), make_large_values(600, 8)),
    "batch norm": lambda: (nn.BatchNorm(2), make_large_values(600, 2) / 8),
    "batch norm without statistics": lambda: (
        nn.BatchNorm(2, track_running_stats=False),
        make_large_values(600, 2),
    ),
    "batch norm by broadcasting": lambda: (nn.BatchNorm(2), make_large_values(6000, 1) / 8),
    "batch norm with a tiny eps": lambda: (
        set_attributes(nn.BatchNorm(2, 1e-8, 0.0), running_var=mx.zeros(2)),
        mx.array([[1.0, -1], [2, 3], [0, 1]]) / 8,
    ),
    "average pool": lambda: (nn.AvgPool2d(16), mx.full((1, 16, 16, 1), 512.0)),
    "window over the volume": lambda: (nn.AvgPool3d(7, 7, 1), mx.full((1, 6, 6, 6, 1), 512.0)),
    "nearest": lambda: (nn.Upsample(70), mx.ones((1, 1, 1, 2))),
    "four axes": lambda: (nn.Upsample((5000, 1, 1, 1), "linear"), mx.ones((1, 1, 1, 1, 1, 1))),
    "embedding": lambda: (nn.Embedding(2, 2), mx.zeros(5000, mx.int32)),
    "embedding of a list": lambda: (nn.Embedding(2, 2), [0] * 5000),
}


def compute_results(layer, input):
    """Outputs and gradients in training and in evaluation, then the running statistics."""
    results = {}
    for is_training in (True, False):
        layer.train(is_training)

        def compute_loss(arrays):
            output = layer.update(arrays["parameters"])(arrays.get("input", input))
            # Positive, so that long sums grow.
            cotangent = 1 + mx.arange(output.size).reshape(output.shape) % 3
            return (output.astype(mx.float32) * cotangent).sum(), output

        arrays = {"parameters": layer.trainable_parameters()}
        arrays |= {} if isinstance(layer, nn.Embedding) else {"input": input}
        (_, output), gradients = mx.value_and_grad(compute_loss)(arrays)
        results[f"training={is_training}"] = [output, gradients, layer(input)]
    return dict(tree_flatten([results, layer.parameters()]))


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("name", HALF_CASES)
def test_half_precision_is_as_accurate_as_rounded_float32(name, dtype, path):
    stock, input = HALF_CASES[name]()
    stock.apply(lambda array: array.astype(dtype).astype(mx.float32))
    half_stock = copy_layer(stock)
    half_stock.set_dtype(dtype)
    half_input = input if isinstance(stock, nn.Embedding) else input.astype(dtype)
    actual = compute_results(create_swapped_copy(half_stock), half_input)
    with mx.stream(mx.cpu):
        expected = compute_results(stock, input)
        stock_results = compute_results(half_stock, half_input)
    for key, array in expected.items():
        assert actual[key].dtype == stock_results[key].dtype, key
        oracle.assert_close(
            actual[key], array.astype(actual[key].dtype), oracle.TOLERANCES[dtype], key
        )


@pytest.mark.parametrize("name", ["LayerNorm", "Embedding"])
def test_small_half_precision_inference_keeps_the_stock_op(name, path, monkeypatch):
    sample = next(each for each in SAMPLES if each.name == name)
    stock, input = sample.build_layer(nn), sample.create_input()
    stock.set_dtype(mx.bfloat16)
    layer = create_swapped_copy(stock)
    monkeypatch.delattr(type(layer), "_call_own_op")
    assert mx.array_equal(layer(input), stock(input))


@pytest.mark.parametrize("stock", [nn.LayerNorm(4), nn.Upsample(2)], ids=["LayerNorm", "Upsample"])
def test_half_precision_gradients_avoid_the_stock_op(stock, path, monkeypatch):
    """Metal sums these gradients in half precision. The CPU does not, so values cannot show it."""
    layer, input = create_swapped_copy(stock), mx.array(normal(2, 3, 4))
    with mx.stream(mx.cpu):
        expected = mx.grad(lambda x: stock(x)[..., 0].sum())(input)
    monkeypatch.delattr(SwappedLayer, "_call_stock")
    actual = mx.grad(lambda x: layer(x)[..., 0].sum())(input.astype(mx.float16))
    oracle.assert_close(actual, expected, oracle.TOLERANCES[mx.float16])


@pytest.mark.parametrize("error", [TypeError, ValueError])
@pytest.mark.parametrize("sample", ONE_SAMPLE_PER_CLASS, ids=str)
def test_a_fault_in_our_op_propagates(sample, error, path, prefer_own_ops, monkeypatch):
    def raise_fault(*arguments):
        raise error("injected fault")

    layer = create_swapped_copy(sample.build_layer(nn))
    model = nn.Sequential(layer, nn.ReLU())
    mlx_modops.accelerate(model)
    monkeypatch.setattr(plans, "get_context_key", raise_fault)
    for function in (layer, model):
        with pytest.raises(error, match="injected fault"):
            function(sample.create_input())


@pytest.mark.parametrize(
    ("stock", "shape", "message"),
    [
        (nn.Conv2d(4, 4, 3), (1, 5, 5, 3), "conv2d: input .* has 3 channels"),
        (nn.Conv1d(2, 2, 3, stride=3), (1, 2, 2), "conv1d: a window spanning .* does not fit"),
        (nn.ConvTranspose1d(2, 2, 2, padding=1), (1, 1, 2), "use less padding"),
        (nn.BatchNorm(4), (2, 3), "BatchNorm: weight must have shape"),
        (nn.BatchNorm(4), (1, 4), "BatchNorm: statistics need more than one value"),
        (nn.GroupNorm(2, 4), (2, 5, 6), "GroupNorm: weight must have shape"),
        (nn.LayerNorm(4), (2, 3), "layer_norm: weight must have normalized_shape"),
        (nn.Upsample((2, 2)), (1, 3, 2), "Upsample: scale_factor must be one number"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_invalid_input_raises_our_error_and_preserves_state(stock, shape, message, prefer_own_ops):
    layer = create_swapped_copy(stock)
    layer.set_dtype(mx.float16)
    before = tree_flatten(layer.parameters())
    with pytest.raises(ValueError, match=message):
        layer(mx.ones(shape))
    assert all(layer[name] is array and array.dtype == mx.float16 for name, array in before)


@pytest.mark.parametrize("transform", [mx.compile, mx.vmap])
@pytest.mark.parametrize("input", [mx.ones((2, 3, 4)), mx.ones((2, 3, 4), mx.int32)], ids=repr)
def test_batch_norm_refuses_to_lose_its_update_on_either_route(input, transform):
    layer = create_swapped_copy(nn.BatchNorm(4))
    layer.set_dtype(mx.float16)
    with pytest.raises(ValueError, match="update of the running statistics would be lost"):
        transform(lambda x: layer(x))(input)
    assert (layer.running_mean.dtype, layer.running_mean.tolist()) == (mx.float16, [0] * 4)
    layer(input)
    oracle.assert_close(layer.running_mean, mx.full(4, 0.1))


@pytest.mark.parametrize(
    ("stock", "shape"),
    [
        (nn.Conv2d(1, 64, 1), (64, 1024, 1024, 1)),
        (nn.ConvTranspose2d(1, 1, 8, 8), (64, 1024, 1024, 1)),
        (nn.MaxPool2d(2), (64, 1024, 1024, 64)),
        (nn.AvgPool1d(2), (1, 2**27, 1)),
        (nn.BatchNorm(64), (64, 1024, 1024, 64)),
        (nn.LayerNorm(64), (64, 1024, 1024, 64)),
        (nn.Upsample(8), (64, 1024, 1024, 1)),
        (nn.Embedding(2, 64), (64, 1024, 1024)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_sizes_over_the_index_limits_run_the_stock_layer(stock, shape, monkeypatch):
    """Nothing is evaluated."""
    layer = create_swapped_copy(stock).eval()
    input = mx.zeros(shape, mx.int32 if isinstance(stock, nn.Embedding) else mx.float32)
    install_stub_dialect(monkeypatch, dialects.CUDA)
    with skip_self_tests(monkeypatch):
        assert layer(input).shape == stock(input).shape


@st.composite
def generate_edge_case(draw, sample):
    """A stock layer whose settings may have changed since the swap, its swapped copy, and input."""
    stock = sample.build_layer(nn).train(draw(st.booleans()))
    layers = stock, create_swapped_copy(stock)
    changes = [{}] * 4
    if "bias" in stock:
        changes += [{"bias": mx.full(shape, 1.5)} for shape in ((), (1,), (1, len(stock.bias)))]
    changes += [{"eps": mx.array(0.5)}] * hasattr(stock, "eps")
    changes += [{"momentum": mx.array(0.5)}] * hasattr(stock, "momentum")
    changes += [{"output_padding": 3}] * hasattr(stock, "output_padding")
    changes += [{"scale_factor": each} for each in (0.4, 1.5) if hasattr(stock, "scale_factor")]
    change = draw(st.sampled_from(changes))
    parameter_dtype = draw(st.sampled_from([mx.float32] * 5 + [mx.float16]))
    for layer in layers:
        set_attributes(layer, **change).set_dtype(parameter_dtype)
    rank = sample.rank + 2
    rank = draw(st.sampled_from([rank] * 8 + [*range(7)]))
    shape = [draw(st.sampled_from([3, 1, 2, 4] * 3 + [0])) for _ in range(rank)]
    shape[-1:] = [draw(st.sampled_from([4] * 6 + [0, 1, 2, 3]))][:rank]
    dtypes = [mx.float32] * 5 + [mx.float16, mx.int32, mx.uint8, mx.bool_]
    dtypes += [] if "Conv" in sample.name else [mx.float64]  # which fails only when evaluated
    values = mx.array(normal(*shape, scale=2))
    if sample.name == "Embedding":
        dtypes, values = [mx.int32, mx.int8, mx.int64, *dtypes[4:]], mx.clip(values, -4, 4)
    dtype = draw(st.sampled_from(dtypes))
    return *layers, (mx.abs(values) if dtype == mx.uint8 else values).astype(dtype)


STOCK_ERRORS = (ValueError, TypeError, RuntimeError, IndexError, ZeroDivisionError)


def compute_output_and_state(layer, input):
    return [layer(input), *(array for _, array in tree_flatten(layer.parameters()))]


def has_window_larger_than_input(layer, input):
    """MLX rounds a convolution's negative output length up to 1 if the stride is large enough."""
    if not isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return False
    rank = input.ndim - 2
    padding, dilation = (
        mx.broadcast_to(mx.array(x), (rank,)) for x in (layer.padding, layer.dilation)
    )
    extent = dilation * (mx.array(layer.weight.shape[1:-1]) - 1) + 1
    return (extent > mx.array(input.shape[1:-1]) + 2 * padding).any().item()


@pytest.mark.usefixtures("prefer_own_ops")
@pytest.mark.parametrize("name", [each.name for each in ONE_SAMPLE_PER_CLASS])
@settings(max_examples=EXAMPLE_COUNT)
@given(data=st.data())
def test_swapped_layer_accepts_the_same_input_as_stock_layer(name, data):
    sample = data.draw(st.sampled_from([each for each in SAMPLES if each.name == name]))
    with mx.stream(mx.cpu), mlx_modops.use_kernels("auto"):
        stock, layer, input = data.draw(generate_edge_case(sample))
        float32_stock = copy_layer(stock)
        float32_stock.set_dtype(mx.float32)
        try:
            expected = compute_output_and_state(stock, input)
        except STOCK_ERRORS:
            assume(input.size)  # as in PyTorch, our norms and convolutions take an empty batch
            with pytest.raises(STOCK_ERRORS):
                layer(input)
            return
        assume(not has_window_larger_than_input(stock, input))
        actual = compute_output_and_state(layer, input)
        assert (actual[0].shape, actual[0].dtype) == (expected[0].shape, expected[0].dtype)
        if input.size:  # otherwise, MLX's running statistics are NaN, and ours are unchanged
            assert [each.dtype for each in actual] == [each.dtype for each in expected]
            dtypes = {input.dtype, *(each.dtype for each in expected)}
            tolerance = oracle.TOLERANCES[mx.float16 if mx.float16 in dtypes else mx.float32]
            float32_input = input.astype(mx.float32) if input.dtype == mx.float16 else input
            accurate = compute_output_and_state(float32_stock, float32_input)
            for actual_array, accurate_array in zip(actual, accurate, strict=True):
                oracle.assert_close(
                    actual_array.astype(mx.float32), accurate_array.astype(mx.float32), tolerance
                )
