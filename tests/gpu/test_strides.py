"""Kernels that read strided arrays in place give the same results for any strides."""

import mlx.core as mx
import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from mlx_modops import functional
from mlx_modops._ops._shared.records import normal
from tests import oracle
from tests.properties import check_property


def randomize_strides(draw, array):
    """`array` with random strides: any axis order, each axis contiguous, reversed or sliced."""
    order = draw(st.permutations(range(array.ndim)))
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2])) for _ in order]
    view = tuple(slice(None, None, step) for step in steps)
    transposed = array.transpose(order)
    buffer = mx.full(
        [abs(s) * n for s, n in zip(steps, transposed.shape, strict=True)], np.nan, array.dtype
    )
    buffer[view] = transposed
    return mx.contiguous(buffer)[view].transpose(np.argsort(order).tolist())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["gelu", "dropout", "dropout2d", "global mean"])
def test_kernels_read_inputs_with_any_strides(name, dtype, kernel_path):
    def run_both_passes(input, cotangent):
        mx.random.seed(0)
        if name == "global mean":
            return [functional.adaptive_avg_pool2d(each, 1) for each in (input, cotangent)]
        (output,), (gradient,) = mx.vjp(getattr(functional, name), [input], [cotangent])
        return output, gradient

    def check(data):
        lengths = st.sampled_from([1, 2, 3, 8, 12, 19])
        shape = data.draw(
            st.lists(lengths, min_size=1 if name in ("gelu", "dropout") else 4, max_size=4)
        )
        input = mx.array(normal(*shape), oracle.DTYPES[dtype])
        broadcast_shape = [data.draw(st.sampled_from([length, length, 1])) for length in shape]
        cotangent = mx.array(normal(*broadcast_shape, seed=1), input.dtype)
        strided = [
            mx.broadcast_to(randomize_strides(data.draw, a), shape) for a in (input, cotangent)
        ]
        dense = oracle.to_channels_last_memory if len(shape) == 4 else mx.contiguous
        for actual, expected in zip(
            run_both_passes(*strided), run_both_passes(*map(dense, strided)), strict=True
        ):
            assert mx.array_equal(actual, expected)

    check_property(check, st.data(), 0, 40)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_inference_batch_norm_reads_every_input_with_any_strides(dtype, kernel_path):
    def run_both_passes(cotangent, mean, variance, *arrays):
        def normalize(input, weight, bias):
            return functional.batch_norm(input, mean, variance, weight, bias)

        (output,), gradients = mx.vjp(normalize, [*arrays], [cotangent])
        return output, *gradients

    def check(data):
        channels = data.draw(st.sampled_from([1, 3, 7, 20, 132]))
        batch, *spatial = data.draw(st.lists(st.sampled_from([1, 2, 19]), min_size=1, max_size=3))
        shape, vector = (batch, channels, *spatial), (channels,)
        dense, strided = [], []
        for seed, lengths in enumerate([shape, vector, vector, shape, vector, vector]):
            broadcast_shape = [
                data.draw(st.sampled_from([length, length, 1])) for length in lengths
            ]
            array = mx.array(np.abs(normal(*broadcast_shape, seed=seed)), oracle.DTYPES[dtype])
            dense.append(oracle.to_channels_last_memory(mx.broadcast_to(array, lengths)[..., None]))
            strided.append(mx.broadcast_to(randomize_strides(data.draw, array), lengths))
        dense = [each.squeeze(-1) for each in dense]
        for actual, expected in zip(
            run_both_passes(*strided), run_both_passes(*dense), strict=True
        ):
            assert mx.array_equal(actual, expected)

    check_property(check, st.data(), 0, 40)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_parallel_argmax_matches_pytorch_on_ties_and_nan_with_any_strides(dtype, kernel_path):
    def check(data):
        lengths = st.lists(st.sampled_from([1, 13, 37]), min_size=3, max_size=3)
        shape = (2, data.draw(st.sampled_from([1, 3, 8, 18])), *data.draw(lengths))
        size = data.draw(st.sampled_from([1, 1, (1, 2, 1), (2, 1, 2)]))
        choices = data.draw(st.sampled_from([[-np.inf], [-1, -0.0, 0], [0, 1, np.inf, np.nan]]))
        frequencies = 0.05 ** np.arange(len(choices))
        values = np.random.default_rng(0).choice(
            np.float32(choices), shape, p=frequencies / frequencies.sum()
        )
        input = randomize_strides(data.draw, mx.array(values, oracle.DTYPES[dtype]))
        actual = functional.adaptive_max_pool3d(input, size, True)
        expected = torch.nn.functional.adaptive_max_pool3d(torch.tensor(values), size, True)
        for actual_array, expected_array in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(oracle.to_numpy(actual_array), expected_array)

    check_property(check, st.data(), 0, 40)


@pytest.mark.parametrize("shape", [(2, 3, 20011), (3, 20, 5500), (301, 4, 3), (70, 5, 33)], ids=str)
def test_global_pooling_reduces_split_and_small_images(shape, path):
    values = normal(*shape)
    for input in (mx.array(values), oracle.to_channels_last_memory(mx.array(values))):
        maxima, indices = functional.adaptive_max_pool1d(input, 1, True)
        np.testing.assert_array_equal(maxima[..., 0], values.max(-1))
        np.testing.assert_array_equal(indices[..., 0], values.argmax(-1))
        oracle.assert_close(functional.adaptive_avg_pool1d(input, 1)[..., 0], values.mean(-1))
