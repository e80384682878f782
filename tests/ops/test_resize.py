"""Resizing at every size, and properties of all ops that use resampling matrices."""

import itertools
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from mlx_modops import functional, nhwc, nn
from mlx_modops._ops._shared.records import add_nonfinite, make_ties, normal
from mlx_modops._ops.resize.functional import (
    ResizeOptions,
    _build_axis_matrix,
    _build_inter_area_matrices,
)
from tests import oracle
from tests.oracle import assert_close
from tests.properties import SHARDS, axis_tuples, check_parity, check_property
from tests.registry import OPS, backports

LENGTH_PAIRS = list(itertools.product(range(1, 101), repeat=2))
LANCZOS = dict(mode="lanczos", antialias=True)
INTER_AREA = dict(mode="inter-area")
FILTER_OPTIONS = [
    dict(mode="bilinear"),
    dict(mode="bilinear", align_corners=True),
    dict(mode="bicubic"),
    dict(mode="bicubic", align_corners=True),
    dict(mode="bilinear", antialias=True),
    dict(mode="bicubic", antialias=True),
    dict(mode="bicubic", antialias=True, align_corners=True),
    LANCZOS,
    dict(mode="area"),
]
SCALE_FACTORS = [0.1, 1 / 3, 0.5, 0.7, 1, 1.01, 1.1, 1.5, 2, 2.01, 2.3, 3.7]
# (input length, output length) with overlaps at and below the threshold of mode "inter-area".
SMALL_OVERLAP_PAIRS = [(1001, 1000), (1501, 1500), (2001, 1000)]


def format_test_id(options):
    return "-".join(key if value is True else value for key, value in options.items())


def assert_row_matches_pytorch(length, rank, tolerance, channel_count=1, **arguments):
    """Resize one row on the CPU, where planning a new shape is fastest."""
    shape = (1, channel_count, *[1] * (rank - 1), length)
    row = np.random.default_rng(length).standard_normal(shape, "f4")
    expected = backports.interpolate(torch.tensor(row), **arguments).numpy()
    with mx.stream(mx.cpu):
        actual = np.array(functional.interpolate(mx.array(row), **arguments))
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(row).max(), (length, arguments)


@pytest.mark.parametrize("path", ["reference"], indirect=True)
class TestEverySize:
    """The kernels and the reference implementation read the same tables."""

    @pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
    @pytest.mark.parametrize(("rank", "leading_sizes"), [(1, ()), (2, (1,)), (2, (60,))])
    def test_nearest_selects_the_same_pixels_as_pytorch(self, mode, rank, leading_sizes, path):
        for length, size in LENGTH_PAIRS:
            assert_row_matches_pytorch(length, rank, 0, size=(*leading_sizes, size), mode=mode)

    @pytest.mark.parametrize(
        "options",
        [dict(mode="nearest"), dict(mode="nearest-exact"), INTER_AREA, *FILTER_OPTIONS],
        ids=format_test_id,
    )
    def test_scale_factors_match_pytorch(self, options, path):
        # PyTorch's CPU rounds a bilinear position once or twice, depending on its version and the
        # channel count. For three channels every version rounds once, as this library does.
        channel_count = 3 if options["mode"] == "bilinear" else 1
        for length, scale in itertools.product([*range(1, 13), 37, 100, 1999], SCALE_FACTORS):
            if length * scale >= 1:
                assert_row_matches_pytorch(
                    length, 2, 1e-5, channel_count, scale_factor=(1, scale), **options
                )

    def test_inter_area_selects_its_filter_from_both_scale_factors(self, path):
        input = normal(1, 2, 7, 12)
        for scales in itertools.product(SCALE_FACTORS[1:], repeat=2):
            arguments = dict(scale_factor=scales, **INTER_AREA)
            expected = backports.interpolate(torch.tensor(input), **arguments)
            assert_close(functional.interpolate(mx.array(input), **arguments), expected)


def apply_row_ranges(ranges, row):
    taps = np.arange(ranges.max_length)
    weights = 1 / ranges.divisors[:, None] if ranges.weights is None else ranges.weights
    products = weights * row.take(ranges.starts[:, None] + taps, mode="clip")
    return (products * (taps < ranges.lengths[:, None])).sum(axis=1)


@pytest.mark.parametrize("options", FILTER_OPTIONS, ids=format_test_id)
def test_matrix_weights_match_pytorch_at_every_size(options):
    defaults = dict(align_corners=None, recompute_scale_factor=None, antialias=False)
    resize_options = ResizeOptions.parse("interpolate", 1, None, **defaults | options)
    row = normal(100)
    for length, size in LENGTH_PAIRS:
        actual = apply_row_ranges(
            _build_axis_matrix(resize_options, True, length, size, None).build_row_ranges(), row
        )
        image = torch.from_numpy(row[None, None, None, :length])
        expected = backports.interpolate(image, (1, size), **options).numpy()
        assert np.abs(actual - expected).max() < 1e-5, (length, size)


@pytest.mark.parametrize("height", [1, 2], ids=["same height", "larger height"])
def test_inter_area_weights_match_pytorch_at_every_size(height):
    row = normal(2001)
    resize = torch.nn.functional.interpolate if backports.HAS_INTER_AREA else backports.interpolate
    for length, size in [*LENGTH_PAIRS, *SMALL_OVERLAP_PAIRS]:
        _, x_matrix = _build_inter_area_matrices((1, length), (height, size), [None, None])
        ranges = x_matrix.build_row_ranges()
        image = torch.from_numpy(row[None, None, None, :length])
        expected = resize(image, (height, size), **INTER_AREA).numpy()
        assert np.abs(apply_row_ranges(ranges, row) - expected).max() < 1e-5, (length, size)
        # The transposed row ranges are valid only if both bounds are nondecreasing.
        assert np.diff([ranges.starts, ranges.stops]).min(initial=0) >= 0, (length, size)


@pytest.mark.parametrize(
    ("backport", "options", "is_available"),
    [
        (backports.resize_inter_area, INTER_AREA, backports.HAS_INTER_AREA),
        (backports.resize_lanczos, LANCZOS, backports.HAS_LANCZOS),
    ],
    ids=["inter-area", "lanczos"],
)
def test_backport_matches_pytorch(backport, options, is_available):
    if not is_available:
        pytest.skip("PyTorch lacks the mode")
    pairs = [*LENGTH_PAIRS[::13], *SMALL_OVERLAP_PAIRS]
    calls = [((3, n), dict(size=(height, m))) for n, m in pairs if m > 1 for height in (2, 4)]
    calls += [
        ((7, 25), dict(scale_factor=scales, recompute_scale_factor=recomputes_scale))
        for scales in itertools.product(SCALE_FACTORS[1:], repeat=2)
        for recomputes_scale in (False, True)
    ]
    flags = {name: value for name, value in options.items() if name != "mode"}
    for shape, arguments in calls:
        input = torch.tensor(normal(1, 2, *shape)).double()
        expected = torch.nn.functional.interpolate(input, **arguments, **options)
        assert (backport(input, **arguments, **flags) - expected).abs().max() < 1e-6, arguments


def test_upsample_layers_accept_inter_area(path):
    input, options = normal(2, 8, 7, 10), dict(scale_factor=0.45, **INTER_AREA)
    expected = backports.interpolate(torch.tensor(input), **options)
    assert_close(nn.Upsample(**options)(mx.array(input)), expected)
    channels_last = nhwc.nn.Upsample(**options)(mx.array(input).transpose(0, 2, 3, 1))
    assert_close(channels_last, expected.permute(0, 2, 3, 1))


@st.composite
def generate_resize_call(draw):
    rank = draw(st.integers(1, 3))
    linear = dict(mode=["linear", "bilinear", "trilinear"][rank - 1])
    basic_options = [
        linear,
        linear | dict(align_corners=True),
        dict(mode="nearest"),
        dict(mode="area"),
    ]
    options = draw(
        st.sampled_from(
            [*FILTER_OPTIONS, INTER_AREA, basic_options[2]] if rank == 2 else basic_options
        )
    )
    max_length = (300, 30, 9)[rank - 1]
    shape = (
        draw(st.integers(1, 2)),
        draw(st.sampled_from([1, 4])),
        *draw(axis_tuples(rank, 2, max_length)),
    )
    return OPS["interpolate"], dict(
        input=normal(*shape), size=draw(axis_tuples(rank, 2, max_length)), **options
    )


@st.composite
def generate_avg_pool_call(draw):
    rank = draw(st.integers(1, 3))
    kernel_size = draw(axis_tuples(rank, 1, 11 - 2 * rank))
    return OPS[f"avg_pool{rank}d"], dict(
        input=normal(
            draw(st.integers(1, 2)), draw(st.sampled_from([1, 4])), *draw(axis_tuples(rank, 2, 14))
        ),
        kernel_size=kernel_size,
        stride=draw(axis_tuples(rank, 1, 5)),
        padding=tuple(draw(st.integers(0, size // 2)) for size in kernel_size),
        ceil_mode=draw(st.booleans()),
        count_include_pad=draw(st.booleans()),
        divisor_override=draw(st.sampled_from([None, None, 3])),
    )


@st.composite
def generate_adaptive_pool_call(draw):
    rank, kind = draw(st.integers(1, 3)), draw(st.sampled_from(["avg", "max"]))
    values = make_ties(
        2, draw(st.sampled_from([1, 4])), *draw(axis_tuples(rank, 1, (400, 40, 12)[rank - 1]))
    )
    arguments = dict(input=values, output_size=draw(axis_tuples(rank, 1, 9)))
    if kind == "max":
        arguments |= dict(
            return_indices=True, input=add_nonfinite(values) if draw(st.booleans()) else values
        )
    return OPS[f"adaptive_{kind}_pool{rank}d"], arguments


@pytest.mark.parametrize("shard", SHARDS[:2])
@pytest.mark.parametrize(
    "strategy", [generate_resize_call, generate_avg_pool_call, generate_adaptive_pool_call]
)
def test_random_calls_match_pytorch(strategy, shard, path):
    def check_call(call):
        check_parity(call[0], "does not fit", call[1])

    check_property(check_call, strategy(), shard, 150 if path == "reference" else 20)


@pytest.mark.parametrize("dtype", [mx.bool_, mx.uint8, mx.int32, mx.int64], ids=str)
def test_nearest_copies_integers_exactly(dtype):
    labels = (mx.array(normal(2, 1, 5, 7) * 2**40).astype(mx.int64) | 1) * (mx.arange(7) % 3)
    labels = labels.astype(dtype)
    resized = functional.interpolate(labels, scale_factor=(2, 3))
    assert resized.dtype == dtype
    assert mx.array_equal(resized, mx.repeat(mx.repeat(labels, 2, 2), 3, 3))


@pytest.mark.parametrize("kind", ["avg", "max"])
def test_adaptive_pools_accept_output_size_zero(kind, path):
    pool = partial(getattr(functional, f"adaptive_{kind}_pool2d"), output_size=(0, 2))
    input = mx.ones((2, 3, 4, 4))
    assert pool(input).shape == (2, 3, 0, 2)
    assert_close(mx.grad(lambda input: pool(input).sum())(input), np.zeros(input.shape))


def test_the_mean_of_ones_is_exactly_one(path):
    """Mask erosion compares the mean with 1."""
    for size in [*range(2, 8), 41, 47]:
        ones = mx.ones((1, 4, size + 3, size + 3))
        assert (functional.avg_pool2d(ones, size, 1, size // 2, count_include_pad=False) == 1).all()


DETERMINISTIC_OPS = {
    "average": partial(functional.avg_pool2d, kernel_size=3, stride=1),
    "adaptive average": partial(functional.adaptive_avg_pool2d, output_size=13),
    "adaptive max": partial(functional.adaptive_max_pool2d, output_size=90),
    "max": partial(functional.max_pool2d, kernel_size=5, stride=1),
    "nearest": partial(functional.interpolate, scale_factor=3),
    "bicubic": partial(functional.interpolate, size=50, mode="bicubic"),
}


@pytest.mark.parametrize("name", DETERMINISTIC_OPS)
def test_gradients_are_bitwise_deterministic(name, kernel_path):
    input, op = mx.array(normal(2, 8, 30, 30)), DETERMINISTIC_OPS[name]
    cotangent = oracle.normal_like(op(input))
    first, *repeats = (np.array(mx.vjp(op, [input], [cotangent])[1][0]) for _ in range(3))
    assert all(np.array_equal(first, gradient) for gradient in repeats)
