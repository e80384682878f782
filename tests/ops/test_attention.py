"""Attention: golden cases, each route, dropout, memory, and the multi-head layer."""

import math
from functools import partial
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from mlx.utils import tree_flatten

import mlx_modops
from mlx_modops import nn
from mlx_modops._gpu import dialects
from mlx_modops._ops._shared.records import normal
from mlx_modops._ops.attention import mlx_fast
from mlx_modops._ops.attention import op as attention_op
from mlx_modops._ops.attention import reference as attention_reference
from mlx_modops._ops.attention.samples import SMALL, make_qkv
from tests import oracle
from tests.oracle import assert_close
from tests.properties import SHARDS, check_property
from tests.registry import OPS

ATTENTION = OPS["scaled_dot_product_attention"]

attend = ATTENTION.function
# Up to 8 queries run the reference implementation, and more run the kernels.
REPEATS = pytest.mark.parametrize("repeats", [1, 64])


@REPEATS
def test_causal_mask_is_top_left_aligned(repeats, path):
    values = mx.array([[1.0], [2], [6]])
    output = attend(mx.zeros((2 * repeats, 1)), mx.zeros((3, 1)), values, is_causal=True)
    assert output[:2, 0].tolist() == [1, 1.5]


@REPEATS
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("is_additive", [False, True])
def test_fully_masked_query_gives_zeros(is_additive, dtype, repeats, path):
    dtype = oracle.DTYPES[dtype]
    is_visible = mx.tile(mx.array([[1, 1, 0], [0, 0, 0]]) > 0, (repeats, 1))
    mask = mx.where(is_visible, 0, -math.inf).astype(dtype) if is_additive else is_visible
    values = mx.tile(mx.array([[1], [2], [6]], dtype), (1, 64))
    arrays = [mx.zeros((2 * repeats, 64), dtype), mx.zeros((3, 64), dtype), values]
    (output,), gradients = mx.vjp(partial(attend, attn_mask=mask), arrays, [arrays[0] + 1])
    assert output[:2, 0].tolist() == [1.5, 0]
    assert [each[:, 0].tolist()[:3] for each in gradients[1:]] == [[0] * 3, [repeats / 2] * 2 + [0]]
    assert not gradients[0].any()


@REPEATS
def test_half_precision_scores_do_not_overflow(repeats, path):
    large_values = mx.full((1, 1, 2 * repeats, 64), 100, mx.float16)
    (output,), gradients = mx.vjp(attend, [large_values] * 3, [mx.ones_like(large_values)])
    assert (output == 100).all()
    assert all(mx.isfinite(each).all() for each in gradients)


def test_mask_row_of_lowest_float_gives_uniform_weights(path):
    mask = np.where(normal(10, 13) > 0, 0, np.finfo("f4").min).astype("f4")
    mask[2] = np.finfo("f4").min
    oracle.check_against_pytorch(ATTENTION, oracle.to_mlx(SMALL | dict(attn_mask=mask)))


def test_float32_mask_with_half_precision_input(path):
    arguments = oracle.to_mlx(SMALL, mx.float16) | dict(attn_mask=mx.array(normal(10, 13)) + 3000)
    oracle.check_against_pytorch(ATTENTION, arguments, tolerance=oracle.TOLERANCES[mx.float16])


@st.composite
def generate_samples(draw):
    queries, keys = draw(st.integers(2, 140)), draw(st.integers(2, 90))
    sample = make_qkv(
        (2, 2, queries, 8), (draw(st.integers(1, 2)), draw(st.integers(1, 2)), keys, 8)
    )
    mask_type = draw(st.sampled_from(["causal", "additive", "boolean"]))
    if mask_type == "causal":
        return sample | dict(is_causal=True)
    mask = normal(*(draw(st.sampled_from([1, length])) for length in (2, 2, queries)), keys)
    return sample | dict(attn_mask=mask if mask_type == "additive" else mask > -0.5)


def check_sample(sample, dtype=mx.float32):
    oracle.check_against_pytorch(ATTENTION, oracle.to_mlx(sample, dtype))


@pytest.mark.parametrize("shard", SHARDS[:2])
def test_random_samples_match_pytorch(shard, path, monkeypatch):
    monkeypatch.setattr(attention_reference, "_MIN_BLOCK_SCORES", 1)
    monkeypatch.setattr(attention_reference, "_MIN_SCORES_PER_KEY_ELEMENT", 3)
    check_property(check_sample, generate_samples(), shard, 20 if path == "reference" else 4)


@pytest.fixture
def mlx_fast_dtype(monkeypatch):
    """On the CPU, stubs MLX's fused attention, with fused gradients for whole query tiles."""
    if mx.default_device().type == mx.gpu:
        return mx.float16
    unfused, lengths = mx.fast.scaled_dot_product_attention, []

    def stub_attention(query, *arrays, force_fused, **options):
        lengths.append(query.shape[2])
        return unfused(query, *arrays, **options)

    monkeypatch.setattr(dialects, "has_gpu", lambda: True)
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", stub_attention)
    monkeypatch.setattr(mlx_fast, "_are_fused", lambda _: lengths[-1] % 128 == 0)
    return mx.float32


@pytest.mark.parametrize("queries", [3, 40, 100, 128])
@pytest.mark.parametrize(
    "mask_type", ["causal, more keys", "causal, fewer keys", "boolean", "additive"]
)
def test_mlx_fast_route_matches_pytorch(mask_type, queries, mlx_fast_dtype):
    keys = queries - 1 if "fewer" in mask_type else queries + 12
    mask = normal(2, 1, queries, keys)
    mask[1, 0, 2] = -np.inf
    options = {"boolean": dict(attn_mask=mask > 0), "additive": dict(attn_mask=mask)}
    sample = make_qkv((2, 4, queries, 16), (2, 2, keys, 16)) | dict(enable_gqa=True)
    with mlx_modops.use_kernels("off"):
        check_sample(sample | options.get(mask_type, dict(is_causal=True)), mlx_fast_dtype)


@pytest.mark.parametrize("order", [(True, False), (False, True)], ids=["train", "infer"])
def test_masked_route_is_selected_per_call(order, monkeypatch):
    """MLX's Metal backend fuses a mask in inference, and refuses it under a gradient."""
    unfused, vjp, traces, routes = mx.fast.scaled_dot_product_attention, mx.vjp, [], []

    def stub_attention(*arrays, force_fused, **options):
        if traces:
            raise ValueError("the backward pass does not support an array mask")
        return unfused(*arrays, **options)

    def traced_vjp(*arguments):
        traces.append(arguments)
        results = vjp(*arguments)
        traces.pop()
        return results

    def record_route(_, route, *others):
        def execute_stub(query, *_):
            routes.append(route)
            return query

        return SimpleNamespace(plan=lambda *_: execute_stub)

    monkeypatch.setattr(dialects, "get_dialect", lambda: dialects.METAL)
    monkeypatch.setattr(dialects, "has_gpu", lambda: True)
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", stub_attention)
    monkeypatch.setattr(mx, "vjp", traced_vjp)
    monkeypatch.setattr(attention_op, "_create_op", record_route)
    monkeypatch.setattr(attention_reference, "get_block_length", lambda *_: 8)
    query = mx.ones((1, 1, 40, 16))
    masked = partial(attend, key=query, value=query, attn_mask=mx.eye(40) > 0)
    with mlx_modops.use_kernels("off"):
        for is_training in order:
            mx.vjp(masked, [query], [query]) if is_training else masked(query)
            assert routes.pop().fuses_forward != is_training


def test_mlx_fast_route_handles_mask_row_of_lowest_float(mlx_fast_dtype):
    """Left padding produces such rows. Their outputs and gradients equal the unmasked ones."""
    dtype = mx.float32 if mlx_fast_dtype == mx.float32 else mx.bfloat16
    arrays = [*oracle.to_mlx(make_qkv((1, 1, 128, 64), (1, 1, 128, 64)), dtype).values()]
    mask = mx.where(mx.arange(128)[:, None] < 5, mx.finfo(dtype).min, mx.zeros(128)).astype(dtype)
    with mlx_modops.use_kernels("off"):
        masked, unmasked = (
            mx.vjp(partial(attend, attn_mask=each), arrays, arrays[:1]) for each in (mask, None)
        )
    for actual, expected in zip(masked[0] + masked[1], unmasked[0] + unmasked[1], strict=True):
        assert_close(actual, expected, oracle.TOLERANCES[dtype])


@pytest.mark.parametrize("is_blocked", [False, True], ids=["unblocked", "blocked"])
def test_dropout_drops_the_same_weights_in_every_pass(is_blocked, path, monkeypatch):
    """With the identity matrix as the values, the output equals the attention weights."""
    if is_blocked:
        monkeypatch.setattr(attention_reference, "get_block_length", lambda *_: 32)
    arrays = oracle.to_mlx(make_qkv((2, 2, 70, 8), (2, 2, 40, 8)))
    query, key, values = arrays["query"], arrays["key"], mx.tile(mx.eye(40), (2, 2, 1, 1))

    def attend_with_dropout(*arrays):
        mx.random.seed(5)
        return attend(*arrays, dropout_p=0.25)

    cotangent = mx.array(normal(2, 2, 70, 40))
    (weights,), gradients = mx.vjp(attend_with_dropout, [query, key, values], [cotangent])
    is_kept = np.array(weights != 0)
    assert is_kept.mean() == pytest.approx(0.75, abs=0.015)
    for axis in range(4):
        assert (np.diff(is_kept, axis=axis) == 0).mean() == pytest.approx(0.625, abs=0.025)
    assert ((attend(query, key, values, dropout_p=0.25) != 0) != weights.astype(mx.bool_)).any()

    leaves = [oracle.to_torch(each).requires_grad_() for each in (query, key, values)]
    scores = leaves[0] @ leaves[1].mT / math.sqrt(8)
    expected = (scores.softmax(-1) * torch.tensor(is_kept) / 0.75) @ leaves[2]
    assert_close(weights, expected)
    expected_gradients = torch.autograd.grad(expected, leaves, oracle.to_torch(cotangent))
    for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
        assert_close(gradient, expected_gradient)
    assert not attend(query, key, values, dropout_p=1).any()


def test_training_memory_is_linear_in_the_length():
    def measure_peak_memory(length):
        tokens = mx.random.normal((1, 1, length, 4))
        mx.eval(tokens)
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        with mlx_modops.use_kernels("auto"):
            mx.eval(mx.grad(lambda x: attend(x, x, x, is_causal=True).sum())(tokens))
        return mx.get_peak_memory() - before

    measure_peak_memory(64)
    assert measure_peak_memory(8192) < 4.5 * measure_peak_memory(2048)


PADDING_MASK = np.arange(11) >= np.array([[11], [7]])
CAUSAL_MASK = np.triu(np.ones((9, 11), bool), 1)
LAYER_CASES = {
    "default": ({}, {}),
    "no weights": (dict(batch_first=True, bias=False), dict(need_weights=False)),
    "kdim and vdim": (
        dict(kdim=5, vdim=3),
        dict(average_attn_weights=False, attn_mask=CAUSAL_MASK),
    ),
    "extra keys": (
        dict(add_bias_kv=True, add_zero_attn=True),
        dict(key_padding_mask=PADDING_MASK, attn_mask=CAUSAL_MASK, is_causal=True),
    ),
    "causal": (dict(batch_first=True), dict(attn_mask=CAUSAL_MASK, is_causal=True)),
    "cached keys": ({}, dict(attn_mask=np.triu(CAUSAL_MASK, 3), is_causal=True)),
    "mixed masks": (
        dict(add_zero_attn=True),
        dict(key_padding_mask=PADDING_MASK, attn_mask=normal(4, 9, 11)),
    ),
    "additive masks": ({}, dict(key_padding_mask=normal(2, 11), attn_mask=normal(9, 11))),
    "unbatched": ({}, dict(key_padding_mask=PADDING_MASK[1], attn_mask=normal(2, 9, 11) > 1)),
}


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("name", LAYER_CASES)
def test_layer_outputs_and_gradients_match_pytorch(name, path):
    options, call_options = LAYER_CASES[name]
    layer = nn.MultiheadAttention(16, 2, **options)
    reference = torch.nn.MultiheadAttention(16, 2, **options)
    state = {k: normal(*v.shape, scale=0.3, seed=k) for k, v in reference.state_dict().items()}
    layer.load_weights([*oracle.to_mlx(state).items()])
    reference.load_state_dict({key: torch.tensor(value) for key, value in state.items()})
    sizes = [(9, 16), (11, layer.kdim), (11, layer.vdim)]
    inputs = [normal(2, *size, seed=seed) for seed, size in enumerate(sizes)]
    inputs = [
        x[0] if name == "unbatched" else x if layer.batch_first else x.swapaxes(0, 1)
        for x in inputs
    ]
    call_options = oracle.to_mlx(call_options)

    def compute_loss(results):
        return sum((each**2).sum() for each in results if each is not None)

    expected = reference(
        *map(torch.tensor, inputs), **{k: oracle.to_torch(v) for k, v in call_options.items()}
    )
    forward = partial(layer, *map(mx.array, inputs), **call_options)
    for result, expected_result in zip(forward(), expected, strict=True):
        assert (result is None) == (expected_result is None)
        if expected_result is not None:
            assert_close(result, expected_result)
    compute_loss(expected).backward()
    _, gradient_tree = mlx.nn.value_and_grad(layer, lambda: compute_loss(forward()))()
    gradients = dict(tree_flatten(gradient_tree))
    for key, parameter in reference.named_parameters():
        assert_close(gradients[key], parameter.grad, what=key)


def test_layer_returns_weights_after_dropout_which_is_active_only_in_training(path):
    layer = nn.MultiheadAttention(12, 1, dropout=0.5, bias=False)
    layer.in_proj_weight, layer.out_proj.weight = mx.tile(mx.eye(12), (3, 1)), mx.eye(12)
    tokens = mx.array(normal(12, 12))
    output, weights = layer(tokens, tokens, mx.eye(12), is_causal=True)
    assert_close(output, weights)
    assert (weights != 0).sum() < 60
    assert (layer.eval()(tokens, tokens, tokens, is_causal=True)[1] != 0).sum() == 78


def test_layer_accepts_empty_batch():
    output, weights = nn.MultiheadAttention(8, 2)(*[mx.zeros((3, 0, 8))] * 3)
    assert (output.shape, weights.shape) == ((3, 0, 8), (0, 3, 3))


def test_layer_initialization_matches_pytorch():
    mx.random.seed(0)
    torch.manual_seed(0)
    for options in (dict(add_bias_kv=True), dict(kdim=100, vdim=300)):
        expected = torch.nn.MultiheadAttention(512, 2, **options).state_dict()
        for key, value in tree_flatten(nn.MultiheadAttention(512, 2, **options).parameters()):
            assert value.std().item() == pytest.approx(expected[key].std().item(), rel=0.12), key


@pytest.mark.parametrize(
    ("changes", "exception", "pattern"),
    [
        (dict(key=normal(5, 3, 8)), ValueError, r"batch_first=False, .*\(L, N, 8\)"),
        (dict(value=normal(5, 2, 7)), ValueError, "must have shapes"),
        (dict(attn_mask=normal(2, 5, 5)), ValueError, r"\(5, 5\) or \(4, 5, 5\), got"),
        (dict(key_padding_mask=np.ones((2, 5), "i4")), TypeError, "key_padding_mask must be bool"),
    ],
)
def test_layer_rejects_invalid_arguments(changes, exception, pattern):
    tokens = normal(5, 2, 8)
    with pytest.raises(exception, match=f"^MultiheadAttention: .*{pattern}"):
        nn.MultiheadAttention(8, 2)(
            **oracle.to_mlx(dict(query=tokens, key=tokens, value=tokens) | changes)
        )
