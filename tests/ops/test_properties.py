"""Property-based tests of geometry: each call matches PyTorch, or both reject it."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from mlx_modops import functional
from mlx_modops._gpu.launcher import _compute_fast_divisor
from mlx_modops._ops._shared.records import add_nonfinite, make_ties, normal
from mlx_modops._ops.deform_conv.samples import make_deform
from tests import oracle
from tests.properties import SHARDS, axis_tuples, check_parity, check_property
from tests.registry import OPS


@st.composite
def max_pool_calls(draw):
    rank = draw(st.integers(1, 3))
    shape = (draw(st.integers(1, 2)), draw(st.sampled_from([1, 2, 3, 4, 8])))
    values = make_ties(*shape, *draw(axis_tuples(rank, 3, 11)))
    kernel_size = draw(axis_tuples(rank, 1, 7 - rank))
    return OPS[f"max_pool{rank}d"], dict(
        input=add_nonfinite(values) if draw(st.booleans()) else values,
        kernel_size=kernel_size,
        stride=draw(axis_tuples(rank, 1, 5)),
        padding=tuple(draw(st.integers(0, size // 2)) for size in kernel_size),
        dilation=draw(axis_tuples(rank, 1, 3)),
        ceil_mode=draw(st.booleans()),
        return_indices=draw(st.booleans()),
    )


@st.composite
def deform_conv_calls(draw):
    groups, offset_groups = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    channels = int(np.lcm(groups, offset_groups)) * draw(st.sampled_from([1, 2, 3, 4, 8, 10, 16]))
    kernel, dilation = draw(axis_tuples(2, 1, 3)), draw(axis_tuples(2, 1, 2))
    size = [d * (k - 1) + draw(st.integers(1, 6)) for k, d in zip(kernel, dilation, strict=True)]
    return make_deform(
        (draw(st.integers(1, 2)), channels, *size),
        out_channels=groups * draw(st.sampled_from([1, 2, 3, 8, 20, 33])),
        kernel=kernel,
        groups=groups,
        bias=draw(st.booleans()),
        stride=draw(axis_tuples(2, 1, 3)),
        padding=draw(axis_tuples(2, 0, 3)),
        dilation=dilation,
        offset_groups=offset_groups,
        mask=draw(st.booleans()),
    )


@pytest.mark.parametrize("shard", SHARDS)
def test_max_pool_matches_pytorch(shard, path):
    def check(call):
        check_parity(call[0], "does not fit", call[1])

    check_property(check, max_pool_calls(), shard, 50 if path == "reference" else 12)


@pytest.mark.parametrize("shard", SHARDS)
def test_deform_conv2d_matches_torchvision(shard, path):
    def check(arguments):
        oracle.check_against_pytorch(OPS["deform_conv2d"], oracle.to_mlx(arguments))

    check_property(check, deform_conv_calls(), shard, 12 if path == "reference" else 6)


@st.composite
def pad_calls(draw):
    mode = draw(st.sampled_from(["constant", "reflect", "replicate", "circular"]))
    rank = draw(st.integers(1, 5 if mode == "constant" else 3))
    leading = draw(st.lists(st.sampled_from([1, 3, 4]), min_size=mode != "constant", max_size=2))
    spatial = draw(axis_tuples(rank, 1, 7 - rank))
    widths = draw(st.tuples(*[st.sampled_from([0, 1, 2, 1, 0, -1, 3, -2, 6, -4])] * (2 * rank)))
    if mode == "circular":
        # PyTorch returns unwritten memory when a crop leaves too little to wrap around.
        for length, *ends in zip(spatial[::-1], widths[::2], widths[1::2], strict=True):
            assume(min(ends) >= 0 or length + min(ends) >= max(1, *ends))
    return dict(
        input=normal(*leading, *spatial),
        pad=widths,
        mode=mode,
        value=draw(st.sampled_from([None, -1.5])) if mode == "constant" else None,
    )


@pytest.mark.parametrize("shard", SHARDS)
def test_pad_matches_pytorch(shard, path):
    check_property(partial(check_parity, OPS["pad"], "^pad: "), pad_calls(), shard, 60)


@st.composite
def unfold_calls(draw):
    shape = (draw(st.integers(1, 2)), draw(st.sampled_from([1, 2, 3, 8])))
    return dict(
        input=normal(*shape, *draw(axis_tuples(2, 2, 14))),
        kernel_size=draw(axis_tuples(2, 1, 6)),
        dilation=draw(axis_tuples(2, 1, 3)),
        padding=draw(axis_tuples(2, 0, 4)),
        stride=draw(axis_tuples(2, 1, 6)),
    )


@pytest.mark.parametrize("shard", SHARDS)
def test_unfold_and_its_gradient_fold_match_pytorch(shard, path):
    check = partial(check_parity, OPS["unfold"], "does not fit")
    check_property(check, unfold_calls(), shard, 40 if path == "reference" else 6)


@settings(max_examples=15)
@given(batch=st.integers(1, 3), height=st.integers(1, 12), width=st.integers(1, 12))
def test_deform_conv2d_gradients_are_its_adjoints(batch, height, width, path):
    """<Ax, y> = <x, A^T y> for each argument that the op is linear in."""
    sample = make_deform((batch, 8, height, width), 4, padding=1, bias=False)
    arguments, names = oracle.to_mlx(sample), ["input", "weight", "mask"]
    function = oracle.bind_others(functional.deform_conv2d, arguments, names)
    arrays, y = [arguments[name] for name in names], mx.array(normal(batch, 4, height, width))
    (output,), gradients = mx.vjp(function, arrays, [y])
    expected = pytest.approx((output * y).sum().item(), abs=1e-5 * mx.abs(output * y).sum().item())
    for array, gradient in zip(arrays, gradients, strict=True):
        assert (array * gradient).sum().item() == expected


@given(dividend=st.integers(0, 2**31 - 1), size=st.integers(1, 2**31 - 1))
def test_run_time_sizes_divide_exactly(dividend, size):
    _, multiplier, shift = _compute_fast_divisor(size)
    assert multiplier < 2**32
    for n in (dividend, dividend // size * size, max(0, dividend // size * size - 1)):
        assert ((n * multiplier >> 32) + n) % 2**32 >> shift == n // size
