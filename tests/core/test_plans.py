"""The plan cache: a repeated call skips validation, but must behave as the first call does."""

import gc

import mlx.core as mx
import numpy as np
import pytest

import mlx_modops
from mlx_modops import functional, nn
from mlx_modops._core import plans
from mlx_modops._core.kernel_mode import allows_tf32
from mlx_modops._ops.conv import op as conv
from tests import oracle
from tests.registry import FIRST_CASES

IMAGES = mx.arange(48.0).reshape(1, 3, 4, 4)
PADDING_SIZE = 2**22


@pytest.mark.parametrize("invalid", [2.0, (2, 2.0), (2, True), [2, 2.0]], ids=repr)
def test_an_equal_option_of_the_wrong_type_still_raises(invalid):
    for valid in (2, (2, 2), (2, 1), [2, 2]):
        functional.max_pool2d(IMAGES, valid)
    with pytest.raises(TypeError, match="kernel_size must be an int"):
        functional.max_pool2d(IMAGES, invalid)


@pytest.mark.parametrize("invalid", [np.array(IMAGES), None, [1.0], lambda: 0], ids=type)
def test_an_invalid_array_or_option_raises_the_ops_own_error(invalid):
    functional.avg_pool2d(IMAGES, 2)
    with pytest.raises(TypeError, match=r"avg_pool2d: input must be an mx\.array"):
        functional.avg_pool2d(invalid, 2)
    with pytest.raises(TypeError, match="avg_pool2d: kernel_size must be an int"):
        functional.avg_pool2d(IMAGES, invalid)


def test_a_changed_option_takes_effect():
    widths, layer = [1, 1], nn.LeakyReLU(0.5)
    functional.pad(IMAGES, widths)
    layer(-IMAGES)
    widths[0], layer.negative_slope = 3, 0.25
    assert functional.pad(IMAGES, widths).shape[-1] == 8
    assert mx.array_equal(layer(-IMAGES), -IMAGES / 4)
    signs = [np.signbit(np.array(functional.pad(IMAGES, widths, value=v))) for v in (0.0, -0.0)]
    assert [each.any() for each in signs] == [False, True]


def test_the_kernel_mode_is_part_of_the_cache_key():
    with mx.stream(mx.cpu):
        functional.gelu(IMAGES)
        with mlx_modops.use_kernels("require"), pytest.raises(RuntimeError, match="are required"):
            functional.gelu(IMAGES)


@pytest.mark.parametrize(
    "random_op",
    [functional.dropout, lambda x: functional.scaled_dot_product_attention(x, x, x, None, 0.5)],
    ids=["dropout", "attention"],
)
def test_planning_does_not_advance_the_rng(random_op, path):
    def run_seeded():
        mx.random.seed(0)
        return random_op(IMAGES / 48)

    plans.clear_plan_cache()
    assert mx.array_equal(run_seeded(), run_seeded())


@pytest.mark.parametrize("case", FIRST_CASES, ids=str)
def test_a_plan_retains_no_input_array(case, path):
    def pad_buffer(value):
        """A view of a buffer that is far larger than any table that a plan holds."""
        if not isinstance(value, mx.array):
            return value
        return mx.pad(value.flatten(), (0, PADDING_SIZE))[: value.size].reshape(value.shape)

    def train():
        arguments = {k: pad_buffer(v) for k, v in oracle.to_mlx(case.arguments).items()}
        mx.eval(arguments)
        names = oracle.get_gradient_names(case.op, arguments)
        function = oracle.bind_others(getattr(functional, case.op.name), arguments, names)
        primals = [arguments[name] for name in names]
        cotangent = pad_buffer(mx.ones_like(function(*primals)))
        mx.eval(cotangent, mx.vjp(function, primals, [cotangent]))
        mx.synchronize()

    plans.clear_plan_cache()
    before = mx.get_active_memory()
    train()
    if mx.get_active_memory() - before >= PADDING_SIZE:
        gc.collect()
    assert mx.get_active_memory() - before < PADDING_SIZE


def test_the_plan_cache_is_bounded_and_keeps_a_recurring_plan(monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLAN_COUNT", 6)
    lengths = []

    def plan(subject, array):
        lengths.append(len(array))
        return mx.negative

    for length in range(2, 20):
        for each in (1, length):
            plans.run_cached_plan(plan, None, [mx.ones(each)])
        assert len(plans._RECENT) + len(plans._OLDER) <= 6
    assert lengths == [*range(1, 20)]


def test_a_convolutions_gradients_follow_the_tf32_setting(monkeypatch):
    settings, plan_best_pass = [], conv.plan_best_pass
    monkeypatch.setattr(
        conv,
        "plan_best_pass",
        lambda *pass_: settings.append(allows_tf32()) or plan_best_pass(*pass_),
    )

    def loss(images):
        with mx.config.scoped_update(MLX_ENABLE_TF32=0):
            return functional.conv2d(images, IMAGES).sum()

    for setting in (1, 0):
        with mx.config.scoped_update(MLX_ENABLE_TF32=setting):
            mx.grad(loss)(IMAGES)
    assert settings == [False, True, True, False, False]


@pytest.mark.parametrize(
    "op",
    [
        lambda x: functional.batch_norm(x, mx.zeros(3), mx.ones(3)),
        lambda x: functional.conv2d(x, mx.ones((3, 1, 3, 3), x.dtype), groups=3),
    ],
    ids=["batch_norm", "conv2d"],
)
def test_a_custom_vjp_may_return_a_wider_cotangent(op, kernel_path):
    widen_cotangent = mx.custom_function(lambda x: x)
    widen_cotangent.vjp(lambda x, cotangent, output: cotangent.astype(mx.float32))
    images = IMAGES.astype(mx.float16)
    expected = mx.grad(lambda x: op(x).sum())(images)
    assert mx.array_equal(mx.grad(lambda x: widen_cotangent(op(x)).sum())(images), expected)
