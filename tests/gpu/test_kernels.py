"""The launcher and dispatch: self-tests, fallbacks, kernel modes and when kernels compile."""

import os
import subprocess
import sys

import mlx.core as mx
import pytest

import mlx_modops
from mlx_modops import functional
from mlx_modops._gpu import dialects, launcher
from mlx_modops._ops._shared.records import normal
from mlx_modops._ops.deform_conv.samples import make_deform
from tests import oracle
from tests.registry import OPS

# Each is an op, a substring of its kernel source, the replacement, and the expected failure.
BREAKAGES = {
    "does not compile": (
        "max_pool2d",
        "bool is_better =",
        "bool is_better = = ",
        "failed to build",
    ),
    "wrong result": ("max_pool2d", "candidate > value", "candidate < value", "wrong results"),
    "wrong gradient": ("max_pool2d", "sums[i].at[c] +=", "sums[i].at[c] -=", "wrong results"),
    "wrong unsplit store": (
        "deform_conv2d",
        "store(output + index,",
        "store(output,",
        "wrong results",
    ),
    "wrong convolution": ("conv2d", "* weights.at[i]", "* -weights.at[i]", "wrong results"),
    "wrong unfolding": ("unfold", "column % TAPS", "column % TAPS / 2", "wrong results"),
    "wrong padding": ("pad", "index < 0 ? -index", "index < 0 ? 0", "wrong results"),
    "wrong resizing": ("interpolate", "+= y_weights.at[i]", "-= y_weights.at[i]", "wrong results"),
    "wrong unpooling": ("max_unpool2d", "* channels + c] = ", "* channels] = ", "wrong results"),
    "wrong grid gradient": (
        "grid_sample",
        "tap_gradient.dy +=",
        "tap_gradient.dy -=",
        "wrong results",
    ),
    "wrong boxes": ("roi_align", "gradient + pack * WIDTH", "gradient", "wrong results"),
    "wrong merged moments": (
        "batch_norm",
        "partition), tile.read(partials, buffer_row),",
        "partition), Floats{},",
        "wrong results",
    ),
    "wrong layer norm": (
        "layer_norm",
        "- normalized * projection",
        "+ normalized * projection",
        "wrong results",
    ),
    "wrong carries": ("embedding", "carries, 1.0f", "carries, 2.0f", "wrong results"),
    "wrong loss": (
        "cross_entropy",
        "scaled_softmax - coefficient",
        "scaled_softmax + coefficient",
        "wrong results",
    ),
    "wrong lanes": (
        "scaled_dot_product_attention",
        "lane ^ ROW_SHUFFLE_MASK",
        "lane ^ 4",
        "wrong results",
    ),
    "wrong offset gradient": ("deform_conv2d", "x_term +=", "x_term -=", "wrong results"),
}


@pytest.fixture
def edit_kernels(kernel_path, monkeypatch):
    """`install(old, new)` rebuilds kernels with that replacement, and returns their names."""

    def install(old="", new=""):
        dialect, built_names = dialects.get_dialect(), []

        def build(header, **definition):
            built_names.append(definition["name"])
            return dialect.build(header=header.replace(old, new), **definition)

        edited = dialect._replace(build=build)
        monkeypatch.setattr(dialects, "get_dialect", lambda: edited)
        return built_names

    return install


def get_first_sample(name):
    return oracle.to_mlx(next(iter(OPS[name].samples.values())))


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_broken_kernel_warns_once_and_falls_back_to_the_reference(breakage, edit_kernels):
    name, old, new, reason = BREAKAGES[breakage]
    edit_kernels(old, new)
    with mlx_modops.use_kernels("auto"), pytest.warns(RuntimeWarning, match=reason) as warnings:
        oracle.check_against_pytorch(OPS[name], get_first_sample(name))  # calls the op twice
    # A convolution's output and input gradient are separate variants of one source.
    assert len(warnings) == (2 if name == "conv2d" else 1)
    with pytest.raises(RuntimeError, match=f"kernels are required, but .*{reason}"):
        OPS[name].function(**get_first_sample(name))


@pytest.mark.parametrize("breakage", ["does not compile", "wrong gradient"])
@pytest.mark.parametrize("transform", ["compile", "vmap"])
def test_a_self_test_runs_inside_transforms(transform, breakage, edit_kernels):
    input = mx.array(normal(2, 4, 6, 6))
    gradient = mx.grad(lambda input: mx.square(functional.max_pool2d(input, 2)).sum())
    with mlx_modops.use_kernels("off"):
        expected = gradient(input)
    edit_kernels(*BREAKAGES[breakage][1:3])
    with mlx_modops.use_kernels("auto"), pytest.warns(RuntimeWarning, match="slower MLX ops"):
        actual = getattr(mx, transform)(gradient)(input)
    oracle.assert_close(actual, expected)


def test_a_self_test_does_not_advance_the_rng(edit_kernels):
    edit_kernels()
    mx.random.seed(3)
    expected = mx.random.normal((4,))
    mx.random.seed(3)
    functional.max_pool2d(**get_first_sample("max_pool2d"))
    assert mx.array_equal(mx.random.normal((4,)), expected)


def test_gradients_keep_the_mode_of_their_forward_pass(edit_kernels):
    def loss(input, weight, bias):
        with mlx_modops.use_kernels("off"):
            return functional.conv1d(input, weight, bias, groups=4).sum()

    built_names = edit_kernels()
    mx.eval(mx.grad(loss, (0, 1, 2))(mx.ones((4, 9)), mx.ones((4, 1, 3)), mx.ones(4)))
    assert not built_names


def test_off_builds_nothing_and_a_block_restores_the_mode(edit_kernels):
    built_names = edit_kernels()
    with mlx_modops.use_kernels("off"):
        mx.eval(functional.max_pool2d(**get_first_sample("max_pool2d")))
    assert not built_names
    mx.eval(functional.max_pool2d(**get_first_sample("max_pool2d")))
    assert built_names


@pytest.mark.parametrize(
    "max_accumulators", [dialects.METAL.max_accumulators, dialects.CUDA.max_accumulators]
)
@pytest.mark.parametrize(
    ("dtype", "channels", "out_channels"),
    [("float32", 32, 193), ("float16", 4, 210), ("bfloat16", 64, 456)],
)
def test_the_widest_gemm_tiles_of_either_dialect_match_pytorch(
    max_accumulators, dtype, channels, out_channels, kernel_path, monkeypatch
):
    dialect = dialects.get_dialect()._replace(max_accumulators=max_accumulators)
    monkeypatch.setattr(dialects, "get_dialect", lambda: dialect)
    sample = make_deform((1, channels, 12, 13), out_channels, (2, 1))
    oracle.check_against_pytorch(OPS["deform_conv2d"], oracle.to_mlx(sample, oracle.DTYPES[dtype]))


@pytest.mark.parametrize("sample", ["grouped", "odd channels", "wide", "long sums"])
def test_tf32_is_as_accurate_as_float16(sample, kernel_path):
    op = OPS["deform_conv2d"]
    with mx.config.scoped_update(MLX_ENABLE_TF32=1):
        arguments = oracle.to_mlx(op.samples[sample])
        oracle.check_against_pytorch(op, arguments, tolerance=oracle.TOLERANCES[mx.float16])


def test_a_launch_grid_of_several_rows_matches_pytorch(kernel_path, monkeypatch):
    """Launches of over 2**20 groups have such a grid."""
    monkeypatch.setattr(launcher, "_GROUPS_PER_ROW", 3)
    pool = OPS["max_pool2d"].samples["overlapping"] | {"input": normal(5, 8, 31, 37)}
    oracle.check_against_pytorch(OPS["max_pool2d"], oracle.to_mlx(pool))
    sample = make_deform((2, 8, 13, 11), 6, groups=2, offset_groups=2, padding=1)
    oracle.check_against_pytorch(OPS["deform_conv2d"], oracle.to_mlx(sample))


@pytest.mark.parametrize("scale", [8, 1 / 8])
def test_vmap_raises_on_32_bit_index_overflow(scale, kernel_path):
    side = 128 if scale > 1 else 1024
    resize = mx.vmap(lambda input: functional.interpolate(input, scale_factor=scale))
    with pytest.raises(ValueError, match=r"under 2\*\*31 elements, any mapped axis included"):
        resize(mx.zeros((2048, 1, 1, side, side)))


def test_require_raises_on_the_cpu():
    with mx.stream(mx.cpu), mlx_modops.use_kernels("require"):  # noqa: SIM117
        with pytest.raises(RuntimeError, match=r"max_pool.*default device is the CPU"):
            functional.max_pool1d(mx.zeros((1, 4)), 2)


def test_a_cpu_stream_uses_the_reference_in_both_passes():
    def loss(input):
        with mx.stream(mx.cpu), mlx_modops.use_kernels("auto"):
            return functional.max_pool1d(input, 2).sum()

    assert mx.grad(loss)(mx.array([[1.0, 2, 4, 3]])).tolist() == [[0, 1, 1, 0]]


def test_an_unknown_mode_raises():
    with pytest.raises(ValueError, match="'auto', 'off' or 'require', got 'on'"):
        mlx_modops.use_kernels("on")


@pytest.mark.parametrize(
    ("mode", "message"), [("require", "kernels are required"), ("1", "MLX_MODOPS_KERNELS must be")]
)
def test_the_environment_sets_the_mode(mode, message):
    program = (
        "import mlx.core as mx, mlx_modops; mx.set_default_device(mx.cpu);"
        "mlx_modops.functional.max_pool1d(mx.zeros((1, 4)), 2)"
    )
    environment = os.environ | {"MLX_MODOPS_KERNELS": mode}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert message in result.stderr.decode()
