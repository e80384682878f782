"""Small inputs that other implementations get wrong, with their expected results."""

import math
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

from mlx_modops import functional
from mlx_modops._ops._shared.records import normal
from mlx_modops._ops.deform_conv.samples import make_deform
from tests import oracle
from tests.oracle import assert_close
from tests.registry import OPS

NAN, INF = math.nan, math.inf


def compute_gradient(function, array):
    return mx.grad(lambda array: function(array).astype(mx.float32).sum())(array)


@pytest.mark.parametrize(
    ("values", "window", "maxima", "gradient"),
    [
        ([1, 1, 0, 0], (2,), [1, 0], [1, 0, 1, 0]),
        ([1, NAN, 2, 3], (2,), [NAN, 3], [0, 1, 0, 1]),
        ([-INF, -INF, 2, 3], (3, 2, 1), [-INF, 3], [1, 0, 0, 1]),
    ],
)
def test_max_pool_ties_nan_and_inf(values, window, maxima, gradient, path):
    def pool(input):
        return functional.max_pool1d(input[None], *window)[0]

    input = mx.array(values, mx.float32)
    np.testing.assert_array_equal(pool(input), maxima)
    np.testing.assert_array_equal(compute_gradient(pool, input), gradient)


def test_avg_pool_divides_a_partial_window_by_its_own_size(path):
    pool = partial(functional.avg_pool1d, kernel_size=2, ceil_mode=True)
    assert compute_gradient(pool, mx.array([[1.0, 2, 3, 4, 5]])).tolist() == [[0.5] * 4 + [1]]


@pytest.mark.parametrize("size", [300, 301])
@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_avg_pool_sums_in_float32(size, dtype, path):
    assert functional.avg_pool2d(mx.ones((1, size, size), dtype), 300).item() == 1


def test_adaptive_windows_overlap(path):
    assert functional.adaptive_avg_pool1d(mx.arange(5.0)[None], 3).tolist() == [[0.5, 2, 3.5]]
    maxima = functional.adaptive_max_pool2d(mx.arange(25.0).reshape(1, 5, 5), 3)
    assert maxima.flatten().tolist() == [6, 8, 9, 16, 18, 19, 21, 23, 24]


@pytest.mark.parametrize(
    ("length", "options", "expected"),
    [
        (7, dict(scale_factor=1.5), [0, 0, 1, 2, 2, 3, 4, 4, 5, 6]),
        (2, dict(size=82), [0] * 42 + [1] * 40),
        (5, dict(scale_factor=0.5, mode="linear"), [0.5, 2.5]),
    ],
)
def test_interpolate_at_fractional_scales(length, options, expected, path):
    input = mx.arange(length, dtype=mx.float32)[None, None]
    assert functional.interpolate(input, **options).flatten().tolist() == expected


def test_max_pool_sums_its_gradient_in_float32(path):
    input = mx.zeros((1, 41, 41), mx.bfloat16).at[0, 20, 20].add(1)
    gradient = compute_gradient(lambda input: functional.max_pool2d(input, 20, 1), input)
    assert gradient[0, 20, 20].item() == 400


@pytest.mark.parametrize(("kernel", "groups"), [((3, 3), 2), ((1, 1), 1)])
def test_zero_offsets_give_conv2d_and_an_offset_gradient(kernel, groups, path):
    sample = make_deform(
        (2, 4, 5, 6), 4, kernel, groups=groups, padding=1, mask=False, offset_scale=0
    )
    arguments = oracle.to_mlx(sample)
    arrays = (arguments[name] for name in ("input", "weight", "bias"))
    expected = functional.conv2d(*arrays, padding=1, groups=groups)
    function = oracle.bind_others(functional.deform_conv2d, arguments, ["offset"])
    assert_close(function(arguments["offset"]), expected)
    assert mx.abs(compute_gradient(function, arguments["offset"])).max().item() > 1
    oracle.check_against_pytorch(OPS["deform_conv2d"], arguments)


@pytest.mark.parametrize("offset_dtype", [mx.bfloat16, mx.float32], ids=str)
def test_coordinates_past_256_stay_exact_in_bfloat16(offset_dtype, path):
    input = (mx.arange(600) % 2).astype(mx.bfloat16).reshape(1, 1, 1, 600)
    offset = mx.broadcast_to(mx.array([0, 0.25], offset_dtype).reshape(1, 2, 1, 1), (1, 2, 1, 600))
    output = functional.deform_conv2d(input, offset, mx.ones((1, 1, 1, 1), mx.bfloat16))
    assert output.dtype == mx.bfloat16
    assert output.flatten().tolist() == [0.25, 0.75] * 300


def test_float32_offset_and_mask_beside_half_input(path):
    sample = OPS["deform_conv2d"].samples["grouped"]
    arguments = oracle.to_mlx(sample, mx.float16)
    arguments |= {name: mx.array(sample[name]) for name in ("offset", "mask")}
    oracle.check_against_pytorch(OPS["deform_conv2d"], arguments)


@pytest.mark.parametrize("name", ["conv2d", "deform_conv2d", "linear"])
def test_two_float_dtypes_promote(name, path):
    sample = next(iter(OPS[name].samples.values()))
    arguments = oracle.to_mlx(sample) | {"input": mx.array(sample["input"]).astype(mx.float16)}
    widened = arguments | {"input": arguments["input"].astype(mx.float32)}
    output = OPS[name].function(**arguments)
    assert output.dtype == mx.float32
    assert_close(output, OPS[name].function(**widened))


@pytest.mark.parametrize("name", ["conv2d", "deform_conv2d"])
def test_half_precision_sums_do_not_saturate(name, path):
    """All 4096 samples read one pixel, or one weight; bfloat16 sums would stop at 256."""
    input, ones = mx.ones((1, 1, 1, 4096), mx.bfloat16), mx.ones((1, 1, 1, 1), mx.bfloat16)
    to_first = mx.stack([mx.zeros(4096), -mx.arange(4096.0)]).reshape(1, 2, 1, 4096)
    arguments = dict(input=input, weight=ones, bias=ones.flatten())
    summed = ["weight", "bias"]
    if name == "deform_conv2d":
        arguments["offset"], summed = to_first, [*summed, "input"]
    for argument in summed:
        function = oracle.bind_others(OPS[name].function, arguments, [argument])
        assert compute_gradient(function, arguments[argument]).max().item() == 4096, argument


def test_deform_conv2d_accepts_unbatched_input_and_same_padding(path):
    arguments = oracle.to_mlx(make_deform((1, 4, 5, 6), 3, (2, 3), padding="same"))
    unbatched = {name: arguments[name][0] for name in ("input", "offset", "mask")}
    actual = functional.deform_conv2d(**arguments | unbatched)
    padded = mx.pad(arguments["input"], [(0, 0), (0, 0), (0, 1), (1, 1)])
    expected = functional.deform_conv2d(**arguments | dict(input=padded, padding=0))
    assert_close(actual, expected[0])


def test_linear_adds_its_bias_before_rounding():
    half = mx.full((1, 1), 256, mx.float16)
    assert functional.linear(half, half, mx.array([-60000], mx.float16)).item() == 5536


def test_a_window_far_larger_than_its_input_has_one_tap(path):
    input = mx.arange(9.0).reshape(1, 3, 3) + 1
    assert functional.max_pool2d(input, 2, 30000, 0, 20000, ceil_mode=True).tolist() == [[[1]]]


@pytest.mark.parametrize("shape", [(), (3,), (1, 2, 3, 1)])
def test_relu_in_place_updates_its_input(shape):
    values = np.asarray(normal(*shape) - 0.5)
    input = mx.array(values)
    assert functional.relu(input, inplace=True) is input
    np.testing.assert_array_equal(input, np.maximum(values, 0))
    gradient = compute_gradient(lambda x: functional.relu(x * 1, True), mx.array(values))
    np.testing.assert_array_equal(gradient, values > 0)


def test_relu_masks_an_infinite_cotangent():
    gradient = compute_gradient(lambda x: mx.sqrt(functional.relu(x)), mx.array([-1.0, 0, 4]))
    assert gradient.tolist() == [0, 0, 0.25]


def test_a_chain_of_ops_keeps_channels_last_memory(path):
    arguments = oracle.to_mlx(OPS["deform_conv2d"].samples["v1"])

    def run_chain(input):
        features = functional.relu(functional.deform_conv2d(**arguments | {"input": input}))
        features = functional.conv_transpose2d(features, mx.ones((5, 8, 2, 2)), stride=2)
        features = functional.pixel_shuffle(functional.pad(features, (1, 1, 1, 1), "reflect"), 2)
        return functional.max_pool2d(functional.conv2d(features, mx.ones((3, 2, 1, 1))), 2)

    input = oracle.to_channels_last_memory(arguments["input"])
    for array in (run_chain(input), compute_gradient(run_chain, input)):
        assert memoryview(array).strides[1] == array.itemsize


@pytest.mark.parametrize("name", ["max_pool2d", "conv2d", "deform_conv2d"])
def test_arrays_past_32_bit_indices_are_rejected(name):
    def make_lazy(*shape):
        return mx.broadcast_to(mx.array(0.0), shape)

    arguments = {
        "max_pool2d": dict(kernel_size=2),
        "conv2d": dict(weight=make_lazy(1, 2, 1, 1)),
        "deform_conv2d": dict(offset=make_lazy(1024, 2, 1024, 1024), weight=make_lazy(1, 2, 1, 1)),
    }
    with pytest.raises(ValueError, match=r"input must have under 2\*\*31 elements"):
        OPS[name].function(make_lazy(1024, 2, 1024, 1024), **arguments[name])
