"""Fuzzed calls: each matches PyTorch or raises our own error, and none crashes.

For a longer campaign, set FUZZ_EXAMPLES (for each op and layer) and FUZZ_SEED.
"""

import inspect
import os
import re
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import torch
from hypothesis import Phase, given, note, seed, settings
from hypothesis import strategies as st
from mlx.utils import tree_flatten

from mlx_modops import functional as F
from mlx_modops import nhwc, nn
from mlx_modops._cli.discovery import LAYERS, RECORDS
from tests import mutation, oracle
from tests.mutation import get_leaves, to_mlx
from tests.ops.test_nhwc import convert_call, depends_on_layout
from tests.registry import OPS, Case
from tests.registry.differences import ONLY_HERE, ONLY_IN_PYTORCH, is_oracle_unreliable
from tests.registry.oracles import get_oracle_class

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "0"))
SEED = int(os.environ.get("FUZZ_SEED", "0"))

SAMPLES = {
    name: [s for s in op.samples.values() if sum(a.size for a in get_leaves(np.ndarray, s)) < 8000]
    for name, op in RECORDS.items()
}
LAYER_SAMPLES = LAYERS | {"Identity": LAYERS["ReLU"]}
LAYER_NAMES = sorted({*nhwc.nn.__all__} - {"Module", "Sequential", "ModuleList"})
# What `mlx.nn` calls the arguments that it requires.
MLX_NAMES = dict(in_features="input_dims", out_features="output_dims") | dict.fromkeys(
    ["embedding_dim", "num_channels", "num_features", "normalized_shape"], "dims"
)


def try_call(name, call):
    """The call's result, or the message of our own error. Any other error propagates."""
    try:
        return call()
    except (ValueError, TypeError) as error:
        if not re.match(f"({name}): ", str(error)):
            raise
        return str(error)


def try_evaluate(arrays):
    """Evaluates the arrays and checks their peak memory. Returns False if they are too large."""
    if any(each.size > mutation.MAX_SIZE for each in get_leaves(mx.array, arrays)):
        return False
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(arrays)
    assert mx.get_peak_memory() - before < 2**29, "a huge allocation"
    return True


def check_listed(table, text):
    assert any(re.search(each, text, re.DOTALL) for each in table.values()), f"unlisted: {text}"


def check_outcome(name, actual, query, is_random):
    """Each outcome is an error's text, or arrays by name."""
    expected = query()
    if isinstance(actual, str):
        if isinstance(expected, dict):
            check_listed(ONLY_IN_PYTORCH, actual + " [empty]" * (not expected["result 0"].size))
    elif isinstance(expected, str):
        has_nan = mx.isnan(actual["result 0"]).any().item()
        check_listed(ONLY_HERE, f"{name}: {expected}" + " [NaN]" * has_nan)
    elif expected is not None:
        dtypes = [each.dtype for each in actual.values()]
        tolerance = max(oracle.TOLERANCES.get(dtype, 0) for dtype in dtypes)
        for key, target in expected.items():
            assert actual[key].shape == target.shape, f"shape of {key}"
            if is_random or (key.startswith("gradient") and not is_finite(expected)):
                continue
            if key.startswith("gradient") and not target.any():
                # Terms that cancel, as for attention to one key, have no scale of their own.
                scale = max(np.abs(each).max(initial=0) for each in expected.values())
                assert (mx.abs(actual[key]) <= tolerance * scale).all(), key
                continue
            try:
                assert_matches(actual[key], target, tolerance, key)
            except AssertionError:
                # Retry in float64. The case is skipped if PyTorch's own rounding error dominates.
                exact = query(dtype=torch.float64)
                if not isinstance(exact, dict):
                    raise
                if is_close(target, exact[key], oracle.TOLERANCES[mx.float32] / 2):
                    assert_matches(actual[key], exact[key], tolerance, key)


def is_finite(results):
    return all(np.isfinite(each).all() for each in results.values())


def assert_matches(actual, expected, tolerance, what):
    """`expected` is rounded first, as it may lie outside the range of a half type."""
    oracle.assert_close(actual, mx.array(expected).astype(actual.dtype), tolerance, what)


def is_close(actual, expected, tolerance):
    try:
        oracle.assert_close(actual, expected, tolerance)
    except AssertionError:
        return False
    return True


def drops_at_random(arguments):
    p = next((arguments[key] for key in ("p", "dropout_p", "dropout") if key in arguments), 0)
    return np.isscalar(p) and p not in (0, 1) and bool(np.all(arguments.get("training", True)))


def check_function(pytorch, name, sample):
    function, arguments = getattr(F, name), to_mlx(sample)
    actual = try_call(name, lambda: mutation.name_results(function(**arguments), arguments))
    names, cotangent, is_random = [], None, False
    if not isinstance(actual, str):
        if not try_evaluate(actual):
            return
        is_random = drops_at_random(sample)
        names = oracle.get_gradient_names(OPS[name], arguments) if name in OPS else []
    if names and not np.any(sample.get("inplace")):
        cotangent, fresh = oracle.normal_like(actual["result 0"]), to_mlx(sample)
        call = oracle.bind_others(function, fresh, names)
        gradients = mx.vjp(call, [fresh[each] for each in names], [cotangent])[1]
        try_evaluate(gradients)
        actual |= {f"gradient of {n}": each for n, each in zip(names, gradients, strict=True)}
    query = partial(pytorch.query, mutation.run_function, name, to_mlx(sample), names, cotangent)
    if isinstance(actual, str) or not is_oracle_unreliable(name, arguments, actual["result 0"]):
        check_outcome(name, actual, query, is_random)
    check_channels_last(name, sample, None if is_random else actual)


def check_channels_last(name, sample, first):
    """A valid call gives the same in the other layout. Any other gets our error or some result."""
    function, arguments, move = getattr(nhwc.functional, name), to_mlx(sample), None
    is_comparable = isinstance(first, dict) and name in OPS and name not in ("add", "mul")
    if is_comparable and depends_on_layout(Case(OPS[name], "", arguments)):
        arguments, move = convert_call(name, arguments)
    last = try_call(name, lambda: oracle.as_tuple(function(**arguments)))
    if try_evaluate(last) and move:
        assert not isinstance(last, str), f"channels last: {last}"
        for i, result in enumerate(last):
            tolerance = oracle.TOLERANCES.get(result.dtype, 0)
            oracle.assert_close(result, move(first[f"result {i}"]), tolerance, "channels last")


def check_layer(pytorch, interface, name, options, inputs, training):
    actual = layer = try_call(name, lambda: getattr(interface, name)(**to_mlx(options)))
    weights = None
    if not isinstance(layer, str):
        weights = dict(tree_flatten(layer.train(training).parameters()))
        assert repr(layer).startswith(name)
        if not try_evaluate(weights):
            return
        # Some layers leave the checks of their input to their function, or to a child.
        actual = try_call(
            f"{name}|[a-z_]+|Conv2d", lambda: mutation.name_results(layer(**to_mlx(inputs)), {})
        )
    if try_evaluate(actual) and interface is nn and name in LAYERS and get_oracle_class(name):
        request = get_oracle_class(name), to_mlx(options), weights, to_mlx(inputs), training
        query = partial(pytorch.query, mutation.run_layer, *request)
        arguments = to_mlx(options | inputs)
        if isinstance(actual, str) or not is_oracle_unreliable(name, arguments, actual["result 0"]):
            check_outcome(name, actual, query, training and drops_at_random(options))


def get_parameters(function):
    every = inspect.signature(function).parameters.items()
    return {name: p for name, p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def draw_call(random, name):
    sample, known = random.choice(SAMPLES[name]), get_parameters(getattr(F, name))
    return name, mutation.mutate_sample(random, sample, known, random.choice([1, 1, 2, 3]))


def draw_layer(random, name):
    """A layer with changes to its constructor's arguments, or to those of its call, or to both."""
    interface = random.choice([each for each in (nn, nhwc.nn) if hasattr(each, name)])
    layer, (options, inputs) = getattr(interface, name), LAYER_SAMPLES[name]
    if interface is nhwc.nn and name == "LayerNorm":
        options = dict(dims=4)
    if interface is nhwc.nn and "Attention" not in name:
        axis = 0 if re.match(r"InstanceNorm\dd", name) else 1
        inputs = [np.moveaxis(each, axis, -1) if each.ndim > axis + 1 else each for each in inputs]
    known, called = get_parameters(layer), get_parameters(partial(layer.forward, None))
    renamed = {key if key in known else MLX_NAMES.get(key): each for key, each in options.items()}
    options = {key: each for key, each in renamed.items() if key in known}
    inputs = dict(zip(called, inputs, strict=False))
    changes = random.choice([(1, 0), (2, 0), (3, 0), (0, 1), (0, 1), (0, 2), (1, 1)])
    options = mutation.mutate_sample(random, options, known, changes[0])
    inputs = mutation.mutate_sample(random, inputs, called, changes[1])
    return interface, name, options, inputs, random.choice([True, True, False])


@pytest.fixture
def pytorch():
    process = mutation.OracleProcess()
    yield process
    process.close()


def check_each(pytorch, check, draw, names, examples):
    for name in names:

        @seed(f"{name}-{SEED}")  # so that a new op does not change the others' examples
        @settings(max_examples=EXAMPLES or examples, phases=[Phase.generate])
        @given(st.randoms(note_method_calls=False).map(partial(draw, name=name)))
        def test(sample):
            note(repr(sample))
            check(pytorch, *sample)

        test()
    # Both valid and invalid calls must occur, which fails if the worker process cannot start.
    assert min(pytorch.response_counts[kind] for kind in (dict, str)) > len(names) * examples / 20


def test_a_fuzzed_call_matches_pytorch_or_raises_our_error(pytorch, path):
    # The host builds a kernel for nearly every valid call.
    examples = 4 if path == "metal_on_host" else 40
    check_each(pytorch, check_function, draw_call, SAMPLES, examples)


def test_a_fuzzed_layer_matches_pytorch_or_raises_our_error(pytorch):
    check_each(pytorch, check_layer, draw_layer, LAYER_NAMES, 30)


def test_every_accepted_difference_is_documented():
    page = (Path(__file__).parents[2] / "docs/differences.md").read_text()
    assert [row for row in ONLY_HERE | ONLY_IN_PYTORCH if f"\n| {row}" not in page] == []


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("linear", lambda huge: F.linear(huge, mx.ones((3, 4)))),
        ("linear", nn.Linear(4, 3)),
        ("cat", lambda huge: F.cat([huge, huge], 1)),
        ("scaled_dot_product_attention", lambda x: F.scaled_dot_product_attention(x, x, x)),
        ("Flatten", nn.Flatten()),
        ("embedding", lambda huge: nn.Embedding(2, 2, max_norm=1)(huge.astype(mx.int32))),
        ("GroupNorm", nhwc.nn.GroupNorm(2, 4)),
    ],
)
def test_an_axis_too_long_for_mlx_gets_our_error(name, call):
    with pytest.raises(ValueError, match=rf"^{name}: .* under 2\*\*31"):
        call(mx.broadcast_to(mx.array(0.0), (2, 2**30, 1, 1, 4)))


def test_a_constructor_accepts_non_bool_flags_and_numpy_ints():
    assert nn.Conv2d(2, 2, 1, bias=None).bias is nn.Linear(2, 2, bias=0).bias is None
    assert nn.BatchNorm2d(2, affine=1).affine is nn.ReLU(np.True_).inplace is True
    assert nn.MultiheadAttention(2, 1, dropout=False).dropout == 0
    layer = nn.MultiScaleDeformableAttention(8, np.uint8(200))
    assert len(layer.attention_weights.bias) == 8 * 200 * 4
