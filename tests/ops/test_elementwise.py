"""Activations, dropout, Flatten, add, mul and cat: random masks, accuracy and memory order."""

from copy import copy
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
import torch

import mlx_modops
from mlx_modops import functional, nn
from mlx_modops._core.layout import apply_elementwise
from mlx_modops._ops._shared.records import normal
from tests import oracle

KEY = mx.random.key(1)

LAYER_NAMES = "ReLU ReLU6 LeakyReLU GELU SiLU Sigmoid Tanh Dropout Dropout2d Flatten"


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", LAYER_NAMES.split())
def test_channels_last_memory_is_preserved_in_forward_and_backward(name, dtype, path):
    layer = getattr(nn, name)()
    input = oracle.to_channels_last_memory(mx.array(normal(2, 3, 4, 5), oracle.DTYPES[dtype]))
    cotangent = oracle.to_channels_last_memory(oracle.normal_like(layer(input)))
    (output,), (gradient,) = mx.vjp(layer, [input], [cotangent])
    for array in (output, gradient):
        assert memoryview(array).strides[1] == array.itemsize


@pytest.mark.parametrize("name", ["ReLU", "LeakyReLU", "GELU", "Tanh", "Dropout"])
@pytest.mark.parametrize(
    ("create_producer", "shape", "contiguous_axis"),
    [
        (lambda: nn.Conv1d(4, 4, 1), (2, 4, 4), 1),
        (lambda: nn.Linear(4, 4), (2, 4, 4), 2),
        (lambda: nn.Linear(4, 4), (2, 4, 4, 4), 3),
    ],
    ids=["signals", "tokens", "permuted images"],
)
def test_memory_order_of_the_previous_layer_is_preserved(
    create_producer, shape, contiguous_axis, name
):
    layer, gradients = getattr(nn, name)(), []

    @mx.custom_function
    def record_cotangent(array):
        return array

    record_cotangent.vjp(lambda array, cotangent, _: gradients.append(cotangent) or cotangent)

    def run_layers(input):
        features = create_producer()(input)
        features[...] = record_cotangent(copy(features))
        return layer(layer(features))

    with mlx_modops.use_kernels("auto"):
        input = mx.array(normal(*shape))
        (output,), _ = mx.vjp(run_layers, [input], [create_producer()(input)])
    for array in (output, *gradients):
        assert memoryview(array).strides[contiguous_axis] == array.itemsize
    assert gradients


@pytest.mark.parametrize("name", ["relu", "leaky_relu", "silu", "dropout", "dropout1d"])
def test_inplace_writes_the_result_to_the_input(name, path):
    function, input = getattr(functional, name), mx.array(normal(6, 5))
    mx.random.seed(0)
    expected = function(input)
    mx.random.seed(0)
    assert function(input, inplace=True) is input
    assert (input == expected).all()


@pytest.mark.filterwarnings("ignore:dropout2d")
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("dropout", (10, 10, 8, 5)),
        ("dropout1d", (4000, 3)),
        ("dropout2d", (80, 50, 3)),
        ("dropout2d", (80, 50, 3, 2)),
        ("dropout3d", (4000, 2, 2, 2)),
    ],
)
def test_dropout_zeroes_fraction_p_and_its_gradient_uses_the_same_mask(name, shape, path):
    """Each shape needs 4000 independent random samples."""
    torch.manual_seed(0)
    mx.random.seed(0)
    ones = mx.ones(shape)
    (output,), (gradient,) = mx.vjp(lambda x: getattr(functional, name)(x, 0.2), [ones], [ones])
    assert (output == gradient).all()
    for factors in (
        np.array(output),
        getattr(torch.nn.functional, name)(torch.ones(shape), 0.2).numpy(),
    ):
        factors_per_sample = factors.reshape(4000, -1)
        assert (factors_per_sample == factors_per_sample[:, :1]).all()
        assert set(np.unique(factors_per_sample)) == {0, 1.25}
        assert (factors_per_sample == 0).mean() == pytest.approx(0.2, abs=0.03)


def test_dropout_mask_is_identical_under_every_transform(path):
    def apply_dropout(input, key=KEY):
        mx.random.state[0][...] = key
        return functional.dropout(input, 0.3)

    ones = mx.ones((3, 700))
    with mlx_modops.use_kernels("off"):
        factors = apply_dropout(ones)
    compute_gradient = mx.grad(lambda *arguments: mx.square(apply_dropout(*arguments)).sum() / 2)
    oracle.assert_close(mx.vmap(compute_gradient)(ones[None], KEY[None])[0], factors**2)
    oracle.assert_close(apply_dropout(ones), factors)
    oracle.assert_close(mx.jvp(apply_dropout, [ones], [ones])[1][0], factors)
    oracle.assert_close(mx.grad(lambda input: compute_gradient(input).sum())(ones), factors**2)


@pytest.mark.parametrize("shape", [(3, 8, 70), (3, 5, 9, 11), (2, 3, 4, 5, 6)])
def test_the_mask_does_not_depend_on_the_memory_order(shape, path):
    """A pool's result is known to be channels last, and a layer norm's to be row-major."""
    ones = mx.ones(shape)
    pooled = getattr(functional, f"max_pool{len(shape) - 2}d")(ones, 1)
    normalized = functional.layer_norm(ones, shape[-1], bias=mx.ones(shape[-1]))
    masks = []
    for input in (ones, pooled, normalized):
        mx.random.seed(0)
        masks.append(functional.dropout(input))
    assert all(mx.array_equal(mask, masks[0]) for mask in masks)
    assert 0.4 < (masks[0] == 0).mean().item() < 0.6

    for is_channels_last in (False, True):
        mx.random.seed(0)
        view = partial(apply_elementwise, lambda x: x, is_channels_last=is_channels_last)
        (gradient,) = mx.vjp(lambda x, f=view: functional.dropout(f(x)), [ones], [ones])[1]
        assert mx.array_equal(gradient, masks[0])


@pytest.mark.parametrize(
    ("name", "options"), [("gelu", {}), ("gelu", dict(approximate="tanh")), ("silu", {})]
)
def test_an_activation_is_accurate_at_every_value(name, options, path):
    exact = torch.linspace(-12, 12, 2001).double().requires_grad_()
    expected = getattr(torch.nn.functional, name)(exact, **options)
    input = mx.array(exact.detach().float().numpy())
    function = partial(getattr(functional, name), **options)
    (output,), (gradient,) = mx.vjp(function, [input], [mx.ones_like(input)])
    (expected_gradient,) = torch.autograd.grad(expected.sum(), exact)
    for actual, reference in ((output, expected.detach()), (gradient, expected_gradient)):
        np.testing.assert_allclose(np.array(actual), reference, rtol=4e-6, atol=1e-6)


@pytest.mark.parametrize(
    "apply_dropout",
    [
        functional.dropout,
        lambda x: functional.scaled_dot_product_attention(*[mx.ones((12, 8))] * 2, x, None, 0.5),
    ],
    ids=["dropout", "attention"],
)
def test_explicit_key_makes_checkpoint_replay_the_mask(apply_dropout, path):
    """Both ops are linear, so the loss is the dot product of the input and its gradient."""

    def compute_loss(key, input):
        mx.random.state[0][...] = key
        return apply_dropout(input).sum()

    loss = partial(mx.checkpoint(compute_loss), mx.array([1, 2], mx.uint32))
    input = mx.array(np.abs(normal(12, 8)))
    total, gradient = mx.value_and_grad(loss)(input)
    oracle.assert_close((gradient * input).sum(), total)


def test_dropout_preserves_the_mean_in_bfloat16(path):
    input = mx.array(np.abs(normal(20000)), mx.bfloat16)
    output = functional.dropout(input, 0.1).astype(mx.float32)
    assert (
        output.sum() / (input * (output != 0)).astype(mx.float32).sum()
    ).item() == pytest.approx(1 / 0.9, rel=3e-4)


def test_dropout_layer_resamples_when_compiled_and_is_identity_in_eval_mode():
    layer, ones = nn.Dropout(), mx.ones(64)
    step = mx.compile(layer, inputs=mx.random.state, outputs=mx.random.state)
    assert (step(ones) != step(ones)).any()
    assert layer.eval()(ones) is ones


@pytest.mark.parametrize("axes", [(1, -1), (2, 3), (0, 1), (-1, -1)])
@pytest.mark.parametrize("batch", [0, 2])
def test_flatten_matches_pytorch(axes, batch):
    input = normal(batch, 3, 4, 5)
    oracle.assert_close(nn.Flatten(*axes)(mx.array(input)), torch.tensor(input).flatten(*axes))
    with pytest.raises(ValueError, match="Flatten: start_dim and end_dim must be axes"):
        nn.Flatten(axes[0], 4)(mx.array(input))


@pytest.mark.parametrize("name", ["add", "mul", "cat"])
@pytest.mark.parametrize("shape", [(2, 3, 5), (2, 3, 4, 5)])
def test_add_mul_and_cat_preserve_channels_last_memory(name, shape):
    def combine_inputs(*arrays):
        # A pool's result is known to be channels last, whatever its rank.
        pool = getattr(functional, f"max_pool{len(shape) - 2}d")
        first, second = (pool(each, 1) for each in arrays)
        return (
            functional.cat([first, second], 1)
            if name == "cat"
            else getattr(functional, name)(first, second)
        )

    inputs = [oracle.to_channels_last_memory(mx.array(normal(*shape, seed=i))) for i in (0, 1)]
    cotangent = oracle.to_channels_last_memory(oracle.normal_like(combine_inputs(*inputs)))
    (output,), gradients = mx.vjp(combine_inputs, inputs, [cotangent])
    for array in (output, *gradients):
        assert memoryview(array).strides[1] == array.itemsize


@pytest.mark.parametrize("interface", [functional, mlx_modops.nhwc.functional])
@pytest.mark.parametrize("rank", [1, 3, 5])
def test_cat_concatenates_along_any_axis(interface, rank):
    expected = mx.array(normal(*(3, 4, 5, 2, 3)[:rank]))
    for dim in range(-rank, rank):
        oracle.assert_close(interface.cat(mx.split(expected, [1], dim), dim), expected)
    with pytest.raises(ValueError, match="cat: dim must be an axis"):
        interface.cat([expected], rank)
    with pytest.raises(ValueError, match="cat: tensors must differ only along axis 0"):
        interface.cat([expected, expected[None]])
    with pytest.raises(TypeError, match="cat: tensors must be a list"):
        interface.cat(expected)
