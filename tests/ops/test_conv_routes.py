"""Convolution on every route and with every backend's route selection, on the available device."""

import mlx.core as mx
import pytest
from hypothesis import strategies as st

from mlx_modops._core.window import Window
from mlx_modops._gpu import dialects
from mlx_modops._ops.conv.geometry import Convolution, Filter, Role
from mlx_modops._ops.conv.routes import im2col, selection
from mlx_modops._ops.conv.samples import make_conv, make_transposed
from tests import oracle
from tests.properties import SHARDS, axis_tuples, check_parity, check_property
from tests.registry import OPS

SMALL_CHANNEL_COUNTS = st.sampled_from([1, 1, 1, 2, 3, 4, 8])
CHANNEL_COUNTS = st.sampled_from([1, 2, 3, 4, 8, 12, 16, 33])


@st.composite
def generate_calls(draw, groups=(1, 1, 2, 3), channel_counts=CHANNEL_COUNTS):
    """Generate an op name and arguments, of which only the sizes may be invalid."""
    rank, group_count = draw(st.integers(1, 3)), draw(st.sampled_from(groups))
    batch, in_channels = draw(st.integers(1, 2)), group_count * draw(channel_counts)
    shape = (batch, in_channels, *draw(axis_tuples(rank, 1, 24 // rank)))
    options = dict(
        out_channels=group_count * draw(channel_counts),
        kernel=draw(axis_tuples(rank, 1, (11, 5, 3)[rank - 1])),
        groups=group_count,
        bias=draw(st.booleans()),
        stride=draw(axis_tuples(rank, 1, 5 - rank) | st.just(1)),
        padding=draw(axis_tuples(rank, 0, 3)),
        dilation=draw(axis_tuples(rank, 1, 5 - rank) | st.just(1)),
    )
    if draw(st.booleans()):
        output_padding = draw(axis_tuples(rank, 0, 2) | st.just(0))
        shape = (*shape[:2], *(-(-length // 2) for length in shape[2:]))
        return f"conv_transpose{rank}d", make_transposed(
            shape, output_padding=output_padding, **options
        )
    if options["stride"] == 1 and draw(st.booleans()):
        options["padding"] = "same"
    return f"conv{rank}d", make_conv(shape, **options)


def check_call(call):
    check_parity(OPS[call[0]], "does not fit|output_padding must|less padding", call[1])


@pytest.fixture
def force_route(monkeypatch):
    return lambda route: monkeypatch.setattr(selection, "list_routes", lambda *_: (route,))


@pytest.mark.parametrize("shard", SHARDS)
@pytest.mark.parametrize("backend", ["cpu", "cuda", "metal"])
def test_route_selection_of_each_backend_matches_pytorch(backend, shard, path, monkeypatch):
    monkeypatch.setattr(selection, "get_backend", lambda: backend)
    is_cpu_reference = path == "reference" and not dialects.has_gpu()
    check_property(check_call, generate_calls(), shard, 25 if is_cpu_reference else 4)


@pytest.mark.parametrize("shard", SHARDS)
def test_the_direct_route_matches_pytorch(shard, kernel_path, force_route):
    force_route(selection.DIRECT)
    check_property(check_call, generate_calls((2, 3, 4, 8, 18), SMALL_CHANNEL_COUNTS), shard, 8)


@pytest.mark.parametrize("shard", SHARDS)
def test_the_implicit_gemm_route_matches_pytorch(shard, kernel_path, force_route):
    force_route(selection.IMPLICIT_GEMM)
    check_property(check_call, generate_calls(), shard, 5)


@pytest.mark.parametrize("shard", SHARDS)
def test_the_matmul_route_matches_pytorch(shard, path, force_route):
    force_route(selection.MATMUL)
    check_property(check_call, generate_calls(groups=(1,)), shard, 10 if path == "reference" else 2)


def test_the_per_tap_route_matches_pytorch(force_route):
    force_route(selection.PER_TAP)
    check_property(check_call, generate_calls((1, 2, 8), SMALL_CHANNEL_COUNTS), 0, 30)


@pytest.mark.parametrize("block_size", [100, 700, 5000])
def test_im2col_in_small_blocks_matches_pytorch(block_size, force_route, monkeypatch):
    force_route(selection.IM2COL)
    monkeypatch.setattr(im2col, "BLOCK_SIZES", dict(cpu=block_size, gpu=block_size))
    check_property(check_call, generate_calls((1, 2, 8), SMALL_CHANNEL_COUNTS), block_size, 15)


@pytest.mark.parametrize(
    ("name", "sample"),
    [
        ("conv2d", make_conv((1, 64, 12, 13), 64, (13, 13), groups=64, padding=6)),
        ("conv1d", make_conv((1, 8, 1100), 8, (1030,), groups=8)),
        ("conv_transpose2d", make_transposed((1, 64, 3, 4), 64, (16, 16), groups=64, stride=8)),
        ("conv2d", make_conv((1, 4, 40, 40), 4, groups=4, dilation=18, padding=18)),
    ],
    ids=["several weight stages", "one pack per channel block", "many stride phases", "atrous"],
)
def test_large_depthwise_windows(name, sample, kernel_path):
    oracle.check_against_pytorch(OPS[name], oracle.to_mlx(sample))


@pytest.mark.parametrize("sample", ["depthwise", "depthwise 7x7", "16 channels a group"])
def test_threadgroups_that_iterate_over_many_tiles(sample, kernel_path, monkeypatch):
    """`core_count=1` reproduces an input that is large relative to the GPU."""
    dialect = dialects.get_dialect()._replace(core_count=1)
    monkeypatch.setattr(dialects, "get_dialect", lambda: dialect)
    arguments = oracle.to_mlx(OPS["conv2d"].samples[sample])
    arguments["input"] = oracle.normal_like(mx.tile(arguments["input"], (3, 1, 2, 3)))
    oracle.check_against_pytorch(OPS["conv2d"], arguments)


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "groups", "channels", "role"),
    [
        ((3, 3), 2, 1, 2, 32, Role.INPUT),
        ((3, 3, 3), 2, 1, 1, 16, Role.INPUT),
        ((3, 3), 1, 1, 2, 48, Role.OUTPUT),
        ((3,), 1, 1, 2, 16, Role.OUTPUT),
        ((3, 3), 1, 1, 1, 16, Role.WEIGHT),
        ((2, 2, 2), 1, "same", 1, 16, Role.OUTPUT),
    ],
)
def test_metal_avoids_explicit_im2col_and_bugs_in_mlx(
    kernel, stride, padding, groups, channels, role
):
    window = Window.parse("conv", len(kernel), kernel, stride, padding, 1)
    filter = Filter(window, groups, channels // groups, channels // groups, mx.float32)
    conv = Convolution(filter, 1, (20,) * len(kernel))
    assert selection.LIBRARY not in selection.list_routes(conv, role, "metal")


@pytest.mark.parametrize("stride", [2, 3])
def test_transposed_convolutions_that_differ_only_in_stride(stride):
    """MLX's cuDNN plan cache must distinguish them."""
    for call_stride in (stride, 1, 5 - stride):
        sample = make_transposed((2, 16, 5, 5 + stride), 16, stride=call_stride, padding=1)
        oracle.check_against_pytorch(OPS["conv_transpose2d"], oracle.to_mlx(sample))
