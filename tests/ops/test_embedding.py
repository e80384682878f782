"""Embedding: golden cases, out-of-range ids, random id sequences, and renormalization."""

from functools import partial

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import mlx_modops
from mlx_modops import functional, nn
from mlx_modops._ops._shared.records import normal
from mlx_modops._ops.embedding.samples import IDS
from tests import oracle
from tests.oracle import assert_close
from tests.properties import check_property
from tests.registry import OPS

EMBEDDING = OPS["embedding"]


def compute_table_gradient(ids, table, **options):
    return mx.grad(lambda t: functional.embedding(ids, t, **options).astype(mx.float32).sum())(
        table
    )


def test_the_padding_row_gets_no_gradient(path):
    gradient = compute_table_gradient(mx.array([0, 1, 1, 2]), mx.ones((5, 3)), padding_idx=0)
    assert gradient[:, 0].tolist() == [0, 2, 1, 0, 0]


def test_half_precision_gradient_is_accumulated_in_float32(path):
    gradient = compute_table_gradient(mx.zeros(4096, mx.int32), mx.ones((2, 8), mx.bfloat16))
    assert gradient[:, 0].tolist() == [4096, 0]


@pytest.mark.parametrize(
    ("invalid_id", "dtype"),
    [(2**30, "i4"), (-1, "i4"), (5, "u1"), (-(2**31), "i4"), (2**32 + 1, "i8"), (2**64 - 1, "u8")],
)
def test_an_id_out_of_range_gives_nan_and_no_gradient(invalid_id, dtype, path):
    ids, table = mx.array(np.array([4, *[invalid_id] * 70, 0], dtype)), mx.ones((5, 3))
    rows = functional.embedding(ids, table, max_norm=9)
    assert mx.isnan(rows[1:-1]).all()
    assert rows[::71].tolist() == [[1] * 3] * 2
    assert compute_table_gradient(ids, table, scale_grad_by_freq=True)[:, 0].tolist() == [
        1,
        0,
        0,
        0,
        1,
    ]


@st.composite
def generate_samples(draw):
    row_count, seed = draw(st.integers(1, 60)), draw(st.integers(0, 99))
    ids = np.random.default_rng(seed).zipf(draw(st.floats(1.1, 3)), draw(st.integers(1, 900)))
    return dict(
        input=(ids + seed) % row_count,
        weight=normal(row_count, draw(st.sampled_from([1, 7, 33]))),
        padding_idx=draw(st.none() | st.integers(-row_count, row_count - 1)),
        scale_grad_by_freq=draw(st.booleans()),
    )


def test_random_id_sequences_match_pytorch(path):
    check_property(
        lambda sample: oracle.check_against_pytorch(EMBEDDING, oracle.to_mlx(sample)),
        generate_samples(),
        0,
        25,
    )


def test_vmap_gives_per_sample_gradients(path):
    ids, table = mx.array(IDS), mx.array(normal(7, 8))
    options = dict(padding_idx=5, scale_grad_by_freq=True, max_norm=2)
    mapped = mx.vmap(lambda ids: compute_table_gradient(ids, table, **options))(ids)
    assert_close(mapped, mx.stack([compute_table_gradient(each, table, **options) for each in ids]))


def test_the_layer_renormalizes_the_rows_that_it_uses(path):
    table = normal(7, 8)
    pretrained = mx.array(table)
    layer = nn.Embedding.from_pretrained(pretrained, freeze=False, max_norm=1)
    reference = torch.nn.Embedding.from_pretrained(torch.tensor(table), freeze=False, max_norm=1)

    def compute_loss(layer, ids):
        return (layer(ids[0]) ** 2).sum() + layer(ids[1]).sum()

    _, gradients = mlx.nn.value_and_grad(layer, compute_loss)(layer, mx.array(IDS))
    compute_loss(reference, torch.tensor(IDS)).backward()
    assert_close(gradients["weight"], reference.weight.grad)
    assert_close(layer.weight, reference.weight)
    layer(mx.array([7]))
    assert_close(layer.weight, reference.weight)
    assert (pretrained == mx.array(table)).all()


@pytest.mark.parametrize("wrap", [lambda function: function, mlx_modops.checkpoint])
def test_the_function_renormalizes_the_table_for_its_later_uses(wrap, path):
    def compute_loss(look_up, table):
        return (look_up(table) @ table.T).square().sum()

    tensor = torch.tensor(normal(7, 8), requires_grad=True)
    look_up = partial(torch.nn.functional.embedding, torch.tensor(IDS), max_norm=1)
    compute_loss(look_up, tensor).backward()

    table = mx.array(normal(7, 8))
    look_up = partial(functional.embedding, mx.array(IDS), max_norm=1)
    assert_close(mx.grad(partial(compute_loss, wrap(look_up)))(table), tensor.grad)
    look_up(table)
    assert_close(table, tensor)


def test_compiled_inference_does_not_modify_the_table():
    layer, ids = nn.Embedding(7, 8, max_norm=1).eval(), mx.array(IDS)
    table = np.array(layer.weight)
    with mlx_modops.use_kernels("auto"):
        assert_close(mx.linalg.norm(mx.compile(layer)(ids), axis=-1), np.ones((2, 3), "f4"))
    np.testing.assert_array_equal(layer.weight, table)


def test_layer_initialization_matches_pytorch():
    mx.random.seed(0)
    layer = nn.Embedding(100, 50, padding_idx=-1)
    assert (layer.padding_idx, layer.weight[99].any().item()) == (99, False)
    assert layer.weight[:99].std().item() == pytest.approx(1, rel=0.05)
    assert not nn.Embedding.from_pretrained(layer.weight).trainable_parameters()
