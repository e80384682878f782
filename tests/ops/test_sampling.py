"""Point sampling ops: random calls, rounding ties and the deformable attention layer."""

import math

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from mlx.utils import tree_flatten

from bench.definitions import deformable_attention
from mlx_modops import functional, nn
from mlx_modops._ops._shared.records import normal
from mlx_modops._ops.sampling import chunks
from mlx_modops._ops.sampling.samples import PADDINGS, make_attention
from tests import oracle
from tests.oracle import assert_close
from tests.properties import SHARDS, axis_tuples, check_property
from tests.registry import OPS, backports


@st.composite
def generate_grid_sample_call(draw):
    rank = draw(st.integers(2, 3))
    input = normal(2, draw(st.sampled_from([1, 3, 12])), *draw(axis_tuples(rank, 2, 6)))
    return OPS["grid_sample"], dict(
        input=input,
        grid=normal(2, *[4] * rank, rank, scale=draw(st.sampled_from([0.6, 1.5]))),
        mode=draw(st.sampled_from(["bilinear", "nearest", "bicubic"])),
        padding_mode=draw(st.sampled_from(PADDINGS)),
        align_corners=draw(st.booleans()),
    )


@st.composite
def generate_roi_align_call(draw):
    input = normal(3, draw(st.sampled_from([1, 4])), *draw(axis_tuples(2, 1, 20)))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    # Quarters of pixels put samples exactly on the borders.
    corners = np.sort(rng.integers(-30, 110, (12, 2, 2)), axis=1).reshape(-1, 4) / 4
    return OPS["roi_align"], dict(
        input=input,
        boxes=np.c_[rng.integers(0, 3, 12), corners].astype("f4"),
        output_size=draw(axis_tuples(2, 1, 4)),
        spatial_scale=draw(st.sampled_from([1.0, 0.25, 0.7])),
        sampling_ratio=draw(st.sampled_from([-1, 2, 0, 1])),
        aligned=draw(st.booleans()),
    )


@st.composite
def generate_attention_call(draw):
    levels = draw(st.lists(axis_tuples(2, 1, 7), min_size=1, max_size=3))
    sizes = [draw(st.integers(1, 3)) for _ in range(3)]
    sample = make_attention(
        levels, *sizes, draw(st.sampled_from([1, 6, 24])), draw(st.integers(1, 5))
    )
    return OPS["multi_scale_deformable_attention"], sample


@pytest.mark.parametrize("shard", SHARDS[:2])
@pytest.mark.parametrize(
    "strategy", [generate_grid_sample_call, generate_roi_align_call, generate_attention_call]
)
def test_random_calls_match_pytorch(strategy, shard, path, monkeypatch):
    def check_call(call):
        # Small chunks, in proportion to the taps of a point.
        is_bicubic = call[1].get("mode") == "bicubic"
        monkeypatch.setattr(chunks, "_MIN_CHUNK_SIZE", 2**13 if is_bicubic else 2**10)
        oracle.check_against_pytorch(call[0], oracle.to_mlx(call[1]))

    check_property(check_call, strategy(), shard, 40 if path == "reference" else 8)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("rank", [2, 3])
def test_pixel_centers_and_midpoints_round_as_in_pytorch(rank, mode, align_corners, path):
    """An identity grid, the usual initialization, consists of such points."""
    for width in (5, 12, 27, 83, 190):
        step_count = 2 * (width - align_corners)
        grid = np.zeros((1, *[1] * (rank - 1), step_count + 1, rank), "f4")
        grid[..., 0] = np.linspace(-1, 1, step_count + 1)
        sample = dict(
            input=normal(1, 3, *[3] * (rank - 1), width),
            grid=grid,
            mode=mode,
            align_corners=align_corners,
        )
        oracle.check_against_pytorch(OPS["grid_sample"], oracle.to_mlx(sample))


def make_bicubic_volume_sample(padding_mode, align_corners):
    """The points lie inside, near the borders and several periods outside."""
    grid = np.concatenate([normal(2, 3, 2, 4, 3, scale=scale) for scale in (0.6, 3)], axis=1)
    options = dict(padding_mode=padding_mode, align_corners=align_corners)
    return dict(input=normal(2, 3, 4, 5, 6), grid=grid, **options)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding_mode", PADDINGS)
class TestBicubicVolumes:
    def test_matches_pytorch(self, padding_mode, align_corners, path):
        sample = make_bicubic_volume_sample(padding_mode, align_corners) | dict(mode="bicubic")
        for input in (sample["input"], sample["input"][:, :, :1, :2]):
            arguments = oracle.to_mlx(sample | dict(input=input))
            oracle.check_against_pytorch(OPS["grid_sample"], arguments)

    @pytest.mark.skipif(not backports.HAS_BICUBIC_VOLUMES, reason="PyTorch lacks the op")
    def test_backport_matches_pytorch(self, padding_mode, align_corners):
        sample = make_bicubic_volume_sample(padding_mode, align_corners)
        input, grid = (torch.tensor(sample.pop(name)).double() for name in ("input", "grid"))
        for volume in (input, input[:, :, :1, :2]):
            leaves = [tensor.clone().requires_grad_() for tensor in (volume, grid)]
            actual, expected = (
                [output, *torch.autograd.grad(output.square().sum(), leaves)]
                for output in (
                    backports.sample_bicubic_volume(*leaves, **sample),
                    torch.nn.functional.grid_sample(*leaves, "bicubic", **sample),
                )
            )
            torch.testing.assert_close(actual, expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", ["grid_sample", "roi_align", "multi_scale_deformable_attention"])
def test_float32_coordinates_with_float16_input(name, path):
    arguments = oracle.to_mlx(next(iter(OPS[name].samples.values())))
    input_name = next(iter(arguments))
    oracle.check_against_pytorch(
        OPS[name], arguments | {input_name: arguments[input_name].astype(mx.float16)}
    )


def test_grid_coordinates_above_256_are_exact_with_bfloat16_input(path):
    input = (mx.arange(600) % 2).astype(mx.bfloat16).reshape(1, 1, 1, 600)
    x = (mx.arange(599) + 0.75) / 300 - 1
    output = functional.grid_sample(input, mx.stack([x, 0 * x], -1)[None, None])
    assert output.dtype == mx.bfloat16
    assert output.flatten().tolist() == ([0.25, 0.75] * 300)[:599]


@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_roi_align_vmap_over_boxes(sampling_ratio, path):
    sample = oracle.to_mlx(OPS["roi_align"].samples["adaptive"])
    boxes = mx.stack([sample["boxes"], sample["boxes"][::-1]])
    boxes[0, 0, 0] = 2  # out of range: must not alias the next mapped call's image 0

    def pool_boxes(boxes, input=sample["input"]):
        return functional.roi_align(input, boxes, 2, sampling_ratio=sampling_ratio)

    def compute_gradient(boxes):
        return mx.grad(lambda input: pool_boxes(boxes, input).sum())(sample["input"])

    for function in (pool_boxes, compute_gradient):
        assert_close(mx.vmap(function)(boxes), mx.stack([*map(function, boxes)]))


LEVELS = [(4, 5), (2, 3)]


def run_pytorch_attention_layer(weights, query, points, feature_maps, mask):
    def apply_linear(name, input):
        return torch.nn.functional.linear(input, weights[f"{name}.weight"], weights[f"{name}.bias"])

    value = (
        apply_linear("value_proj", feature_maps)
        .masked_fill(mask[..., None], 0)
        .unflatten(-1, (4, 4))
    )
    offsets = apply_linear("sampling_offsets", query).unflatten(-1, (4, 2, 3, 2))
    scores = apply_linear("attention_weights", query).unflatten(-1, (4, 6)).softmax(-1)
    points = points[:, :, None, :, None]
    offset_scale = (
        points[..., 2:] / 6 if points.shape[-1] == 4 else 1 / torch.tensor(LEVELS).flip(1)[:, None]
    )
    locations = points[..., :2] + offsets * offset_scale
    return apply_linear(
        "output_proj", deformable_attention(value, LEVELS, locations, scores.unflatten(-1, (2, 3)))
    )


@pytest.mark.parametrize("coordinate_count", [2, 4], ids=["points", "boxes"])
def test_attention_layer_matches_its_definition(coordinate_count, path):
    """Saved weights must load in every release: change these only together with a migration."""
    output_sizes = dict(sampling_offsets=48, attention_weights=24, value_proj=16, output_proj=16)
    saved_weights = {}
    for seed, (name, size) in enumerate(output_sizes.items()):
        saved_weights[f"{name}.weight"] = normal(size, 16, scale=0.3, seed=seed)
        saved_weights[f"{name}.bias"] = normal(size, seed=seed)
    layer = nn.MultiScaleDeformableAttention(16, n_levels=2, n_heads=4, n_points=3)
    layer.load_weights([*oracle.to_mlx(saved_weights).items()])
    inputs = [
        normal(2, 5, 16),
        abs(normal(2, 5, 2, coordinate_count, scale=0.5)),
        normal(2, 26, 16),
        normal(2, 26) > 1,
    ]
    *arrays, mask = map(mx.array, inputs)
    loss, gradients = mlx.nn.value_and_grad(
        layer, lambda: mx.square(layer(*arrays, LEVELS, mask)).sum()
    )()

    weights = {key: torch.tensor(value, requires_grad=True) for key, value in saved_weights.items()}
    expected = run_pytorch_attention_layer(weights, *map(torch.tensor, inputs)).square().sum()
    expected.backward()
    assert_close(loss, expected)
    for key, gradient in tree_flatten(gradients):
        assert_close(gradient, weights[key].grad, what=key)


def test_attention_layer_initializes_radial_offsets():
    mx.random.seed(0)
    layer = nn.MultiScaleDeformableAttention(dtype=mx.float16)
    parameters = {key: np.array(value) for key, value in tree_flatten(layer.parameters())}
    assert {value.dtype.name for value in parameters.values()} == {"float16"}
    directions = np.float32([[1, 0], [1, 1], [0, 1], [-1, 1], [-1, 0], [-1, -1], [0, -1], [1, -1]])
    offsets = np.broadcast_to(directions[:, None, None] * np.arange(1, 5)[:, None], (8, 4, 4, 2))
    assert_close(parameters.pop("sampling_offsets.bias"), offsets.ravel())
    for name in ("value_proj.weight", "output_proj.weight"):
        assert parameters.pop(name).astype("f4").std() == pytest.approx(
            math.sqrt(1 / 256), rel=0.02
        )
    assert not any(value.any() for value in parameters.values())


@pytest.mark.parametrize(
    ("overrides", "exception", "pattern"),
    [
        (dict(query=mx.zeros((2, 5, 8))), ValueError, r"query must have shape \(N, queries, 16\)"),
        (
            dict(reference_points=mx.zeros((2, 5, 2))),
            ValueError,
            "reference_points must have shape",
        ),
        (
            dict(input_flatten=mx.zeros((2, 25, 16))),
            ValueError,
            r"input_flatten must have shape \(2, 26",
        ),
        (
            dict(input_spatial_shapes=[(2, 13)]),
            ValueError,
            "input_spatial_shapes must hold 2 levels",
        ),
        (
            dict(input_padding_mask=mx.array([0, 20])),
            ValueError,
            "input_padding_mask must have shape",
        ),
        (dict(input_padding_mask=mx.zeros((2, 26))), TypeError, "input_padding_mask must be bool"),
    ],
)
def test_attention_layer_rejects_invalid_input(overrides, exception, pattern):
    arguments = dict(
        query=mx.zeros((2, 5, 16)),
        reference_points=mx.zeros((2, 5, 1, 2)),
        input_flatten=mx.zeros((2, 26, 16)),
        input_spatial_shapes=np.array(LEVELS),
    )
    layer = nn.MultiScaleDeformableAttention(16, 2)
    assert layer(**arguments).shape == (2, 5, 16)
    with pytest.raises(exception, match=f"^MultiScaleDeformableAttention: {pattern}"):
        layer(**arguments | overrides)
