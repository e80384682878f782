"""Values that could send a kernel out of bounds. Run this file under compute-sanitizer too."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest

from mlx_modops import functional
from mlx_modops._ops._shared.records import add_nonfinite
from mlx_modops._ops.sampling.samples import BOXES
from tests import oracle
from tests.registry import OPS

OP = OPS["deform_conv2d"]
HUGE = [1e4, 2.0**24, 2.0**31, 2.0**32, 3e38, np.inf]


def inject_values(offset, values):
    """Every fifth offset replaced by one of `values`."""
    offset = offset.copy()
    offset.reshape(-1)[::5] = np.resize(np.float32(values), offset.reshape(-1)[::5].shape)
    return offset


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("sample", ["grouped", "depthwise", "wide"])
def test_huge_and_infinite_offsets_sample_zero(sample, dtype, path):
    sample = OP.samples[sample]
    offset = inject_values(sample["offset"], HUGE + [-value for value in HUGE])
    extreme = oracle.to_mlx(sample | {"offset": offset}, oracle.DTYPES[dtype])
    clipped = extreme | {"offset": mx.clip(extreme["offset"], -100, 100)}

    results = partial(run_vjp, OP, names=["input", "weight", "mask"])
    oracle.check_against_pytorch(OP, clipped)
    for actual, expected in zip(results(extreme), results(clipped), strict=True):
        oracle.assert_close(actual, expected, oracle.TOLERANCES[actual.dtype])


def test_infinite_offsets_have_torchvisions_gradients(path):
    sample = OP.samples["grouped"]
    offset = inject_values(sample["offset"], [np.inf, -np.inf])
    oracle.check_against_pytorch(OP, oracle.to_mlx(sample | {"offset": offset}))


@pytest.mark.parametrize("sample", ["v1", "wide"])
@pytest.mark.parametrize("other", [np.nan, 0.5, -50])
def test_a_nan_offset_gives_nan_only_at_its_own_pixel(sample, other, path):
    """torchvision is no oracle here: it reads out of bounds."""
    sample = OP.samples[sample]
    offset = sample["offset"].copy()
    offset[0, :, 1, 2] = np.resize([np.nan, other], offset.shape[1])
    names = ["input", "offset"]
    arguments = oracle.to_mlx(sample)
    function = oracle.bind_others(functional.deform_conv2d, arguments, names)
    expected = np.array(function(arguments["input"], arguments["offset"]))
    expected[0, :, 1, 2] = np.nan

    arrays = [arguments["input"], mx.array(offset)]
    (output,), (input_grad, offset_grad) = mx.vjp(function, arrays, [mx.ones(expected.shape)])
    oracle.assert_close(output, expected)
    assert mx.isfinite(input_grad).all()
    np.testing.assert_array_equal(mx.isnan(offset_grad).any(axis=1), np.isnan(offset).any(axis=1))


@pytest.mark.parametrize("sample", ["grouped", "zero offsets"])
def test_an_infinite_pixel_affects_only_outputs_that_sample_it(sample, path):
    sample = OP.samples[sample]
    input = sample["input"].copy()
    input[0, 0, 0, 0], input[1, 5, -1, -1] = np.inf, -np.inf
    arguments = oracle.to_mlx(sample | {"input": input})
    expected = oracle.run_oracle(OP, arguments)
    assert 0.5 < expected.isfinite().float().mean() < 1
    oracle.assert_close(OP.function(**arguments), expected)


@pytest.mark.parametrize("sample", ["overlapping", "ceil mode", "large window"])
def test_max_pool_of_nonfinite_values(sample, path):
    op = OPS["max_pool2d"]
    sample = op.samples[sample]
    for input in (add_nonfinite(sample["input"]), np.full_like(sample["input"], -np.inf)):
        oracle.check_against_pytorch(op, oracle.to_mlx(sample | {"input": input}))


def run_vjp(op, arguments, names=None):
    names = names or oracle.get_gradient_names(op, arguments)
    function = oracle.bind_others(op.function, arguments, names)
    arrays = [arguments[name] for name in names]
    outputs, gradients = mx.vjp(function, arrays, [oracle.normal_like(function(*arrays))])
    return [*outputs, *gradients]


GRID_SAMPLES = [name for name, sample in OPS["grid_sample"].samples.items() if "mode" in sample]
COORDINATE_SAMPLES = [
    *(("grid_sample", name, "grid") for name in GRID_SAMPLES),
    ("multi_scale_deformable_attention", "two levels", "sampling_locations"),
]


@pytest.mark.parametrize(("name", "sample", "key"), COORDINATE_SAMPLES)
def test_huge_and_infinite_coordinates_act_as_out_of_range(name, sample, key, path):
    op, sample = OPS[name], OPS[name].samples[sample]
    reflects = sample.get("padding_mode") == "reflection"
    huge = [*HUGE[:-2], 1e36] if reflects else HUGE
    extreme = oracle.to_mlx(sample | {key: inject_values(sample[key], huge + [-v for v in huge])})
    results = run_vjp(op, extreme)
    assert all(mx.isfinite(result).all() for result in results)
    if not reflects:
        clipped = extreme | {key: mx.clip(extreme[key], -101, 101)}
        oracle.check_against_pytorch(op, clipped)
        for actual, expected in zip(results, run_vjp(op, clipped), strict=True):
            oracle.assert_close(actual, expected)


@pytest.mark.parametrize("sample", GRID_SAMPLES)
def test_a_nonfinite_grid_point_gives_nan_only_at_its_output(sample, path):
    op = OPS["grid_sample"]
    sample = op.samples[sample]
    reflects = sample["padding_mode"] == "reflection"
    grid = inject_values(sample["grid"], [np.nan, np.inf, -np.inf] if reflects else [np.nan])
    is_invalid = ~np.isfinite(grid).all(axis=-1)
    output, input_grad, grid_grad = run_vjp(op, oracle.to_mlx(sample | {"grid": grid}))
    expected = np.array(op.function(**oracle.to_mlx(sample)))
    oracle.assert_close(output, np.where(is_invalid[:, None], np.nan, expected))
    assert mx.isfinite(input_grad).all()
    assert np.isfinite(np.array(grid_grad)[~is_invalid]).all()


@pytest.mark.parametrize("sample", ["fixed", "adaptive"])
def test_an_invalid_box_gives_nan_and_no_gradient(sample, path):
    op = OPS["roi_align"]
    sample = op.samples[sample]
    invalid = [[image, 1, 1, 4, 4] for image in (-1, 2, 2.0**31, -3e38, np.inf, np.nan)]
    invalid += [[0, np.nan, 1, 4, 4], [1, 1, 1, 4, np.inf], [1, 1, 1, -np.inf, 4]]
    boxes = np.r_[sample["boxes"], np.float32(invalid)]
    output, gradient = run_vjp(op, oracle.to_mlx(sample | {"boxes": boxes}))
    expected, expected_gradient = run_vjp(op, oracle.to_mlx(sample))
    assert mx.isnan(output[len(expected) :]).all()
    oracle.assert_close(output[: len(expected)], expected)
    oracle.assert_close(gradient, expected_gradient)


@pytest.mark.parametrize("sample", ["fixed", "adaptive"])
def test_a_huge_box_is_nearly_empty(sample, path):
    op = OPS["roi_align"]
    sizes = [*HUGE[:4], 1e38]
    boxes = np.float32([[1, low, low, size, size] for size in sizes for low in (-size, 0.5)])
    for result in run_vjp(op, oracle.to_mlx(op.samples[sample] | {"boxes": boxes})):
        assert mx.abs(result).max() < 1e-5


@pytest.mark.parametrize("sample", ["fixed", "adaptive"])
def test_an_infinite_pixel_affects_only_the_bins_that_sample_it(sample, path):
    op = OPS["roi_align"]
    input = op.samples[sample]["input"].copy()
    input[1, 2, 2, 3] = np.inf
    arguments = oracle.to_mlx(op.samples[sample] | {"input": input, "boxes": BOXES[:3]})
    expected = oracle.run_oracle(op, arguments)
    assert not expected.isfinite().all()
    np.testing.assert_array_equal(mx.isfinite(op.function(**arguments)), expected.isfinite())


@pytest.mark.parametrize("index", [-1, 24, 2**31 - 1, -(2**31), 2**32, -(2**40)])
def test_an_invalid_unpool_index_gives_nan_in_its_channel(index, path):
    op = OPS["max_unpool2d"]
    sample = op.samples["tiled"]
    indices = sample["indices"].copy()
    indices[1, 5, 2, 1] = index
    extreme = oracle.to_mlx(sample) | {"indices": mx.array(indices, mx.int64)}
    output, gradient = map(np.array, run_vjp(op, oracle.to_mlx(sample)))
    output[1, 5], gradient[1, 5, 2, 1] = np.nan, np.nan
    for actual, expected in zip(run_vjp(op, extreme), (output, gradient), strict=True):
        np.testing.assert_array_equal(actual, expected)
