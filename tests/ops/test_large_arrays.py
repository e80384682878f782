"""Arrays on either side of 2**31 elements. `pytest -m large` checks results, on a large GPU."""

import math

import mlx.core as mx
import pytest

import mlx_modops
from mlx_modops._ops._shared.records import normal
from tests.image_calls import CALLS
from tests.oracle import TOLERANCES, assert_close, normal_like

LIMIT = 2**31
# A large batch repeats these samples. With odd sizes, a wrapped index reads another value.
SAMPLES = (3, 21, 23, 24)


def make_arrays(call):
    return [mx.array(normal(*shape), mx.bfloat16) for shape in (SAMPLES, *call.parameters)]


def count_max_repeats(call):
    """How often the samples fit under the limit, in the input and in the result."""
    with mlx_modops.use_kernels("off"):
        return (LIMIT - 1) // max(math.prod(SAMPLES), call.function(*make_arrays(call)).size)


def repeat_batch(samples, repeats):
    return mx.broadcast_to(samples, (repeats, *samples.shape)).flatten(0, 1)


@pytest.mark.parametrize("name", [name for name, call in CALLS.items() if not call.allows_large])
def test_a_batch_over_the_limit_is_rejected_at_the_call(name):
    call = CALLS[name]
    samples, *parameters = make_arrays(call)
    with pytest.raises(ValueError, match=r"under 2\*\*31 elements.*split the batch"):
        call.function(repeat_batch(samples, count_max_repeats(call) + 1), *parameters)


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "fraction"),
    [(name, 1) for name in CALLS] + [(name, 1.1) for name in CALLS if CALLS[name].allows_large],
)
def test_results_are_correct_up_to_the_limit_and_beyond_where_supported(name, fraction):
    mx.clear_cache()
    call = CALLS[name]
    samples, *parameters = make_arrays(call)
    repeats, tolerance = int(count_max_repeats(call) * fraction), TOLERANCES[mx.bfloat16]
    cotangent = normal_like(call.function(samples, *parameters))
    (output,), gradients = mx.vjp(call.function, [samples, *parameters], [cotangent])
    (large_output,), large_gradients = mx.vjp(
        call.function,
        [repeat_batch(samples, repeats), *parameters],
        [repeat_batch(cotangent, repeats)],
    )
    pairs = [(large_output, output), (large_gradients[0], gradients[0])]
    # The table is part of the first sample, which therefore accumulates every gradient.
    for large, small in pairs[: 1 if name == "embedding" else 2]:
        for start in (0, repeats // 2 * len(small), (repeats - 1) * len(small)):
            assert_close(large[start : start + len(small)], small, tolerance)
    for large, small in zip(large_gradients[1:], gradients[1:], strict=True):
        assert_close(large.astype(mx.float32) / repeats, small, tolerance)


@pytest.mark.large
@pytest.mark.parametrize(
    "name", ["global maximum", "global mean", "frozen norm", "gelu", "dropout2d"]
)
def test_strides_may_reach_past_the_limit(name):
    mx.clear_cache()
    call = CALLS[name]
    _, *parameters = make_arrays(call)
    # Two samples, channels first, with over 2**32 elements between them.
    samples = mx.array(normal(2, 24, 21, 23), mx.bfloat16)
    gap = mx.broadcast_to(samples[0], (2 * LIMIT // samples[0].size + 1, *samples.shape[1:]))
    strided = mx.concatenate([samples[:1], gap, samples[1:]])[:: len(gap) + 1]
    results = []
    for images in (strided, samples):
        mx.random.seed(0)
        results.append(call.function(mx.moveaxis(images, 1, -1), *parameters))
    assert mx.array_equal(*results)
