"""No kernel variant launches before a self-test of it has passed.

For a longer sweep, set FUZZ_EXAMPLES (for each family and dialect) and FUZZ_SEED.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from functools import partial
from random import Random

import mlx.core as mx
import pytest

import mlx_modops
from mlx_modops import functional
from mlx_modops._gpu import column_reductions, dialects, launcher, self_test
from mlx_modops._ops._shared.records import normal
from tests import oracle
from tests.random_calls import DRAWS
from tests.registry import OPS
from tests.stub_kernels import install_stub_dialect

EXAMPLE_COUNT = int(os.environ.get("FUZZ_EXAMPLES", "0")) or 6
SEED = int(os.environ.get("FUZZ_SEED", "0"))


def apply_transform(name, function, arrays):
    def compute_gradients(*arrays):
        return mx.grad(lambda arrays: function(*arrays).sum())(arrays)

    def map_over(function, index):
        stacked = [mx.stack([each] * 2) if i == index else each for i, each in enumerate(arrays)]
        axes = tuple(0 if i == index else None for i in range(len(arrays)))
        return mx.vmap(function, axes)(*stacked)

    transforms = {
        "grad": lambda: compute_gradients(*arrays),
        "vmap of grad": lambda: map_over(compute_gradients, 0),
        "vmap of grad over the last array": lambda: map_over(compute_gradients, len(arrays) - 1),
        "jvp": lambda: mx.jvp(function, arrays, arrays),
        "grad of grad": lambda: mx.grad(lambda a: compute_gradients(*a)[0].sum())(arrays),
    }
    return transforms[name]()


TRANSFORMS = ["vmap of grad", "vmap of grad over the last array", "jvp", "grad of grad"]


@pytest.mark.parametrize("family", DRAWS)
@pytest.mark.parametrize("dialect", [dialects.METAL, dialects.CUDA], ids=lambda each: each.name)
def test_a_call_launches_only_variants_that_its_self_tests_cover(dialect, family, monkeypatch):
    """MLX also compiles a kernel for its input dtypes, which a signature does not list."""
    tested, launched, launch_count = set(), set(), 0

    def record_launch(definition, inputs, output_dtypes):
        name, header = definition["name"], definition["header"]
        is_self_test = launcher._RECORDED_KERNELS.get() is not None
        (tested if is_self_test else launched).add((name, header, *(x.dtype for x in inputs)))

    # Self-tests evaluate nothing, and so pass.
    monkeypatch.setattr(self_test, "_convert_to_numpy", lambda arrays: [])
    for index in range(EXAMPLE_COUNT):
        random = Random(f"{family} {dialect.name} {SEED} {index}")
        call = DRAWS[family](random)
        # A new dialect for each call, so that no earlier call's self-test covers this one.
        install_stub_dialect(monkeypatch, dialect, on_launch=record_launch)
        tested.clear()
        launched.clear()
        # Dropout's mask needs an explicit key under vmap.
        transforms = ["grad", random.choice(TRANSFORMS[2 * (family == "dropout") :])]
        tf32 = mx.config.scoped_update(MLX_ENABLE_TF32=random.randint(0, 1))
        with tf32, mlx_modops.use_kernels("require"):
            for transform in transforms:
                apply_transform(transform, *call)
        untested = [(name, dtypes) for name, _, *dtypes in launched - tested]
        assert untested == [], (index, call.function)
        launch_count += len(launched)
    assert launch_count > 0


@pytest.fixture
def fresh_dialect(kernel_path, monkeypatch):
    """A copy of the current dialect, none of whose kernels is tested yet."""
    original = dialects.get_dialect()
    dialect = original._replace(build=partial(original.build))
    monkeypatch.setattr(dialects, "get_dialect", lambda: dialect)


def sum_columns():
    return column_reductions.sum_columns(mx.ones((1, 5, 4)), mx.float32)


def make_self_test(expected):
    return lambda: (lambda: [sum_columns()], lambda: [mx.full((1, 1, 4), expected)])


def test_only_a_passing_self_test_lets_its_kernels_launch(fresh_dialect):
    with pytest.raises(launcher.UntestedKernelError, match="column_sums: no passing self-test"):
        sum_columns()
    with pytest.raises(self_test.FallbackError, match="wrong results"):
        self_test.is_kernel_usable("sum", make_self_test(6))
    with pytest.raises(launcher.UntestedKernelError):
        sum_columns()
    assert self_test.is_kernel_usable("sum", make_self_test(5))
    assert sum_columns().flatten().tolist() == [5] * 4
    with pytest.raises(launcher.UntestedKernelError):
        column_reductions.sum_columns(mx.ones((1, 5, 4)), mx.float16)


def test_a_self_test_authorizes_no_other_thread_before_it_passes(fresh_dialect):
    errors = []

    def launch_in_both_threads():
        sums = sum_columns()
        with ThreadPoolExecutor(1) as pool:
            errors.append(pool.submit(Context().run, sum_columns).exception())
        return [sums]

    reference = make_self_test(5)()[1]
    assert self_test.is_kernel_usable("sum", lambda: (launch_in_both_threads, reference))
    assert [type(error) for error in errors] == [launcher.UntestedKernelError]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: sum_columns().sum().item()).result() == 20


def test_a_self_test_with_other_threads_running_keeps_the_default_device(
    fresh_dialect, monkeypatch
):
    """All threads share it, and `mx.stream` sets it."""
    streams, enter_stream = [], mx.stream
    monkeypatch.setattr(mx, "stream", lambda stream: streams.append(stream) or enter_stream(stream))

    def compute_gradient():
        with mlx_modops.use_kernels("require"):
            pool_sum = mx.grad(lambda x: functional.max_pool1d(x, 2).sum())
            return pool_sum(mx.array([[1.0, 2, 4, 3]])).tolist()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(compute_gradient).result() == [[0, 1, 1, 0]]
    assert streams == []


def test_a_plan_outlives_the_eviction_of_its_self_test_and_kernel(fresh_dialect):
    input = mx.array([[1.0, 2, 4, 3]])
    functional.max_pool1d(input, 2)
    for cache in (self_test._find_failure, launcher._build_kernel, launcher._get_tested_kernel):
        cache.cache_clear()
    assert functional.max_pool1d(input, 2).tolist() == [[2, 4]]


def test_a_failure_under_require_still_warns_once_under_auto(fresh_dialect):
    create_test = make_self_test(6)
    with pytest.raises(self_test.FallbackError):
        self_test.is_kernel_usable("sum", create_test)
    with mlx_modops.use_kernels("auto"), pytest.warns(RuntimeWarning, match="slower") as warnings:
        assert [self_test.is_kernel_usable("sum", create_test) for _ in range(2)] == [False, False]
    assert len(warnings) == 1


def break_float32_column_sums(monkeypatch):
    dialect = dialects.get_dialect()

    def build(header, **definition):
        if definition["name"] == "modops_column_sums" and "using Output = float" in header:
            raise RuntimeError("Unable to build")
        return dialect.build(header=header, **definition)

    broken = dialect._replace(build=build)
    monkeypatch.setattr(dialects, "get_dialect", lambda: broken)


@pytest.mark.parametrize("length", [32, 96, 128])
def test_layer_norms_self_test_covers_its_column_sums(length, kernel_path, monkeypatch):
    break_float32_column_sums(monkeypatch)
    sample = dict(input=normal(300, length), normalized_shape=(length,), weight=normal(length))
    with mlx_modops.use_kernels("auto"), pytest.warns(RuntimeWarning, match="slower") as warnings:
        oracle.check_against_pytorch(OPS["layer_norm"], oracle.to_mlx(sample))
    assert str(warnings[0].message).startswith("layer_norm is using slower MLX ops")


@pytest.mark.parametrize("transform", [lambda function: function, mx.compile], ids=["eager", "jit"])
def test_a_variant_for_many_samples_is_tested_in_the_backward_pass(transform, monkeypatch):
    """The self-test of group norm passes, and that of the split reduction fails."""
    install_stub_dialect(monkeypatch, dialects.METAL)
    monkeypatch.setattr(self_test, "_convert_to_numpy", lambda arrays: [])
    break_float32_column_sums(monkeypatch)

    def compute_gradient(sample_count):
        input = mx.zeros((sample_count, 4, 2), mx.float16)
        gradient = mx.grad(lambda weight: functional.group_norm(input, 2, weight).sum())
        return transform(gradient)(mx.ones(4, mx.float16))

    with mlx_modops.use_kernels("require"):
        compute_gradient(100)
        with pytest.raises(self_test.FallbackError, match=r"row sum: .* Unable to build"):
            compute_gradient(20000)
    with mlx_modops.use_kernels("auto"), pytest.warns(RuntimeWarning, match="row sum"):
        assert compute_gradient(20000).dtype == mx.float16
