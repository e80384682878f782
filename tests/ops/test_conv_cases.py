"""Edge cases of convolution and padding: memory, precision, non-finite values and other dtypes."""

import math
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
import torch

from mlx_modops import functional
from mlx_modops._gpu import dialects
from mlx_modops._ops._shared.records import normal
from mlx_modops._ops.conv.samples import make_conv, make_transposed
from tests import oracle
from tests.registry import OPS


def measure_peak_bytes(compute):
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(compute())
    return mx.get_peak_memory() - before


def skip_on_host(path):
    if path == "metal_on_host":
        pytest.skip("too many threads for the sequential host emulator")


def test_an_inverse_stft_inserts_no_zeros(path):
    skip_on_host(path)
    arguments = oracle.to_mlx(make_transposed((1, 1, 5158), 1, (4096,), stride=1024, bias=False))
    oracle.check_against_pytorch(OPS["conv_transpose1d"], arguments)
    assert measure_peak_bytes(lambda: functional.conv_transpose1d(**arguments)) < 300e6


@pytest.mark.parametrize("stride", [1, 2])
def test_gradients_never_materialize_the_im2col_matrix(stride, path):
    skip_on_host(path)
    if path == "reference" and dialects.has_gpu():
        pytest.skip("a GPU frees no im2col block until its command buffer completes")
    arguments = oracle.to_mlx(
        make_conv((4, 16, 64 * stride, 64 * stride), 16, (15, 15), 16, stride=stride, padding=7)
    )
    function = oracle.bind_others(functional.conv2d, arguments, ["input", "weight"])
    arrays = [arguments["input"], arguments["weight"]]
    cotangent = mx.ones_like(function(*arrays))
    mx.eval(arrays, cotangent, mx.vjp(function, arrays, [cotangent]))
    peak_bytes = measure_peak_bytes(lambda: mx.vjp(function, arrays, [cotangent]))
    assert peak_bytes < 225 * cotangent.nbytes / 2


@pytest.mark.parametrize("channels", [8, 12], ids=["depthwise", "wide groups"])
def test_half_precision_accumulates_in_float32(channels, path):
    """A bfloat16 accumulator would saturate at 256 when summing ones."""
    groups, group_channels = (channels, 1) if channels == 8 else (2, channels)
    input = mx.ones((2, groups * group_channels, 639), mx.bfloat16)
    weight = mx.ones((groups * group_channels, group_channels, 512 // group_channels), mx.bfloat16)
    (output,), (_, gradient) = mx.vjp(
        lambda input, weight: functional.conv1d(input, weight, groups=groups),
        [input, weight],
        [mx.ones((2, groups * group_channels, 640 - weight.shape[-1]), mx.bfloat16)],
    )
    oracle.assert_close(output, np.full(output.shape, weight[0].size, np.float32), 2**-8)
    oracle.assert_close(gradient, np.full(weight.shape, 2 * output.shape[-1], np.float32), 2**-8)


def test_fold_and_replicate_padding_accumulate_in_float32(path):
    assert functional.fold(mx.ones((400, 400), mx.bfloat16), 39, 20).max().item() == 400
    ones = mx.ones((1, 1), mx.bfloat16)
    gradient = mx.grad(
        lambda x: functional.pad(x, (511, 512), "replicate").astype(mx.float32).sum()
    )
    assert gradient(ones).item() == 1024


@pytest.mark.parametrize(
    ("name", "sample"),
    [
        ("conv2d", make_conv((1, 8, 7, 9), 8, groups=8, stride=2)),
        ("conv2d", make_conv((1, 24, 7, 9), 24, groups=2, stride=2)),
        ("conv_transpose2d", make_transposed((1, 8, 4, 5), 8, groups=8, stride=2)),
        ("conv_transpose2d", make_transposed((1, 24, 4, 5), 24, groups=2, stride=2)),
    ],
)
def test_nan_propagation_matches_pytorch(name, sample, path):
    """NaN must not reach other groups, other stride phases, or taps that do not read it."""
    input = sample["input"].copy()
    input[0, 1, -1, -1] = input[0, 5, 1, 2] = math.nan
    with torch.backends.mkldnn.flags(enabled=False):
        oracle.check_against_pytorch(OPS[name], oracle.to_mlx(sample | {"input": input}))


def test_vmap_over_an_empty_axis():
    convolve = mx.vmap(lambda weight: functional.conv1d(mx.ones((1, 2, 5)), weight))
    assert convolve(mx.ones((0, 3, 2, 2))).shape == (0, 1, 3, 4)


def test_nested_vmap_over_grouped_weights(path):
    inputs, weights = mx.array(normal(3, 1, 4, 6)), mx.array(normal(2, 6, 2, 3))

    def convolve(input, weight):
        return functional.conv1d(input, weight, groups=2)

    actual = mx.vmap(mx.vmap(convolve, (0, None)), (None, 0))(inputs, weights)
    expected = mx.stack([mx.stack([convolve(x, w) for x in inputs]) for w in weights])
    oracle.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("dtype", "value"), [("int64", -(2**60) - 1), ("uint8", 255), ("bool", True)]
)
def test_integers_and_booleans_are_copied_exactly(dtype, value, path):
    values = (np.arange(48).reshape(1, 4, 2, 6) % 7).astype(dtype)
    actual = functional.pad(mx.array(values), (1, 2), value=value)
    expected = np.pad(values, [(0, 0)] * 3 + [(1, 2)], constant_values=value)
    np.testing.assert_array_equal(np.array(actual), expected, strict=True)
    for name, argument in [
        ("pixel_shuffle", [2]),
        ("pixel_unshuffle", [2]),
        ("pad", [(1, 2, 1, 0), "circular"]),
    ]:
        expected = getattr(torch.nn.functional, name)(torch.tensor(values), *argument).numpy()
        actual = getattr(functional, name)(mx.array(values), *argument)
        np.testing.assert_array_equal(np.array(actual), expected, strict=True)


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("huge_stride", [10**7, 2**30 - 1, 2**31 - 1])
def test_a_huge_stride_gives_one_window(huge_stride, groups, path):
    arguments = oracle.to_mlx(make_conv((2, 3, 12), 3, (9,), groups))
    small, huge = (arguments | {"stride": stride} for stride in (12, huge_stride))
    assert_same_results_and_gradients(functional.conv1d, huge, small)


def test_huge_dilation_and_padding_read_only_the_center_tap(path):
    small, huge = (dict(dilation=n, padding=n) for n in (5, 30000))
    arguments = oracle.to_mlx(make_conv((1, 2, 5, 5), 2))
    assert_same_results_and_gradients(functional.conv2d, arguments | huge, arguments | small)
    arguments = dict(input=arguments["input"], kernel_size=3)
    assert_same_results_and_gradients(functional.unfold, arguments | huge, arguments | small)


@pytest.mark.parametrize("stride_factor", [1, 3], ids=["several windows", "one window"])
def test_huge_padding_with_a_huge_stride_is_not_allocated(stride_factor):
    """The output needs few multiply-adds, but the padded input would take 400 MB."""
    if dialects.has_gpu():
        pytest.skip("only the CPU's library route copies the padded input")
    arguments = oracle.to_mlx(make_conv((1, 4, 4, 4), 2, (1, 1)))
    small, huge = (arguments | dict(stride=stride_factor * n, padding=n) for n in (5, 2500))
    assert measure_peak_bytes(lambda: functional.conv2d(**huge)) < 1e6
    oracle.assert_close(functional.conv2d(**huge), functional.conv2d(**small))


def assert_same_results_and_gradients(op, actual, expected):
    def compute_results(arguments):
        names = [name for name in ("input", "weight") if name in arguments]
        function, arrays = oracle.bind_others(op, arguments, names), [*map(arguments.get, names)]
        outputs, gradients = mx.vjp(function, arrays, [oracle.normal_like(function(*arrays))])
        return [*outputs, *gradients]

    for pair in zip(compute_results(actual), compute_results(expected), strict=True):
        oracle.assert_close(*pair)


def test_nested_vmap_over_a_bias():
    def convolve(bias):
        return functional.conv1d(mx.zeros((1, 1, 3)), mx.zeros((3, 1, 1)), bias)[0, :, 0]

    biases = mx.array(normal(3, 3, 3))
    oracle.assert_close(mx.vmap(mx.vmap(convolve), 2)(biases), mx.moveaxis(biases, 2, 0))


def test_jvp_casts_a_tangent_of_another_dtype(path):
    weight = mx.ones((4, 1, 3), mx.bfloat16)
    convolve = partial(functional.conv1d, weight=weight, groups=4)
    _, (tangent,) = mx.jvp(convolve, [mx.ones((4, 3), mx.bfloat16)], [mx.ones((4, 3))])
    assert tangent.tolist() == [[3]] * 4


def test_constant_padding_preserves_negative_zero(path):
    fills = [functional.pad(mx.ones(1), (1, 0), value=value)[0].item() for value in (0.0, -0.0)]
    assert [math.copysign(1, fill) for fill in fills] == [1, -1]
