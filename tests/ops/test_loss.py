"""Losses: golden cases, out-of-range targets, random samples, and chunked large batches."""

import math
from dataclasses import replace
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from mlx_modops import functional
from mlx_modops._ops._shared.records import normal
from mlx_modops._ops.loss import op as loss_op
from tests import oracle
from tests.properties import check_property
from tests.registry import OPS

CROSS_ENTROPY = OPS["cross_entropy"]


@pytest.mark.parametrize(
    ("logits", "target", "weight", "expected"),
    [
        ([[1e8, 1e8]], [0], None, 0.6931),
        ([1, 2, 3], [0], None, 2.4076),
        ([[1, 2, 3], [4, 6, 9]], [0, -100], None, 2.4076),
        ([[1, 2, 3], [4, 6, 9]], [0, 1], [1, 3, 1], 2.8931),
    ],
)
def test_cross_entropy_matches_golden_cases(logits, target, weight, expected, path):
    weight = weight and mx.array(weight, mx.float32)
    actual = functional.cross_entropy(mx.array(logits, mx.float32), mx.array(target), weight)
    assert actual.item() == pytest.approx(expected, abs=1e-4)


def test_mean_over_millions_of_pixels_is_accurate():
    logits, target = mx.zeros((8, 2, 512, 513)), mx.zeros((8, 512, 513), mx.int32)
    assert functional.cross_entropy(logits, target).item() == pytest.approx(math.log(2), rel=1e-5)


@pytest.mark.parametrize("path", ["reference"], indirect=True)
def test_shapeless_compile_supports_varying_batch_size(path):
    loss = mx.compile(functional.cross_entropy, shapeless=True)
    for batch in (2, 4):
        actual = loss(mx.zeros((batch, 2)), mx.full((batch, 2), 0.5))
        assert actual.item() == pytest.approx(math.log(2))


@pytest.mark.parametrize("path", ["reference"], indirect=True)
def test_cross_entropy_exports(path, tmp_path):
    export_path = str(tmp_path / "loss.mlxfn")
    arrays = (mx.zeros((3, 2, 4)), mx.ones((3, 4), mx.int32))
    mx.export_function(export_path, partial(functional.cross_entropy, weight=mx.ones(2)), *arrays)
    assert mx.import_function(export_path)(*arrays)[0].item() == pytest.approx(math.log(2))


@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss"])
@pytest.mark.parametrize(
    ("invalid_class", "dtype"), [(3, "i4"), (-1, "i4"), (2**32, "i8"), (2**31, "u4")]
)
def test_out_of_range_class_gives_nan_only_in_its_row(name, invalid_class, dtype, path):
    loss = partial(
        getattr(functional, name), target=mx.array(np.array([1, invalid_class, 0], dtype))
    )
    logits = mx.zeros((3, 3))
    assert mx.isnan(loss(logits, reduction="none")).tolist() == [False, True, False]
    value, gradient = mx.value_and_grad(loss)(logits)
    assert mx.isnan(value)
    assert mx.isnan(gradient).any(axis=1).tolist() == [False, True, False]


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_large_common_offset_loses_no_accuracy(smoothing, path):
    logits, target = mx.array(np.round(normal(3, 300, scale=3))), mx.array([0, 7, 299])
    loss = mx.value_and_grad(partial(functional.cross_entropy, label_smoothing=smoothing))
    for shifted, unshifted in zip(loss(logits + 1e7, target), loss(logits, target), strict=True):
        oracle.assert_close(shifted, unshifted)


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_non_finite_logits_match_pytorch(smoothing, path):
    logits = normal(5, 70)
    logits[0, 3], logits[1, 3], logits[2, :65], logits[3] = math.nan, math.inf, -math.inf, -math.inf
    sample = dict(input=logits, target=np.full(5, 66), reduction="none", label_smoothing=smoothing)
    oracle.check_against_pytorch(CROSS_ENTROPY, oracle.to_mlx(sample))


@st.composite
def generate_samples(draw):
    row_count = draw(st.integers(1, 70))
    class_count = draw(st.integers(2, 12) | st.integers(60, 130))
    target = np.random.default_rng(row_count).integers(0, class_count, row_count)
    return dict(
        input=normal(row_count, class_count, scale=3),
        target=target,
        ignore_index=1,
        reduction="sum",
    )


def test_random_samples_match_pytorch(path):
    check_property(
        lambda sample: oracle.check_against_pytorch(CROSS_ENTROPY, oracle.to_mlx(sample)),
        generate_samples(),
        0,
        10,
    )


def test_class_weights_have_a_gradient_with_probability_targets(path):
    sample = oracle.to_mlx(CROSS_ENTROPY.samples["probabilities"])
    oracle.check_against_pytorch(replace(CROSS_ENTROPY, without_gradient=()), sample)


def test_float32_probabilities_promote_the_loss_dtype(path):
    logits = mx.array(normal(3, 80), mx.bfloat16)
    target = mx.softmax(mx.array(normal(3, 80, seed=1)), -1)
    loss = functional.cross_entropy(logits, target)
    assert loss.dtype == mx.float32
    oracle.assert_close(loss, torch.nn.functional.cross_entropy(*oracle.to_torch([logits, target])))


@pytest.mark.parametrize("sample", ["weighted", "maps", "probabilities"])
def test_batch_over_the_index_limit_is_chunked(sample, path, monkeypatch):
    monkeypatch.setattr(loss_op, "INDEX_LIMIT", 9)
    oracle.check_against_pytorch(CROSS_ENTROPY, oracle.to_mlx(CROSS_ENTROPY.samples[sample]))
