"""Resources stay bounded in a long run: kernel builds, cache entries and arrays."""

import functools
import gc
import random

import mlx.core as mx
import numpy as np
import pytest

import mlx_modops
from bench import soak
from mlx_modops._core.limits import CACHE_SIZE
from mlx_modops._gpu import dialects
from tests.image_calls import CALLS
from tests.stub_kernels import install_stub_dialect, skip_self_tests


@pytest.fixture(params=[dialects.METAL, dialects.CUDA], ids=lambda dialect: dialect.name)
def built_names(request, monkeypatch):
    """The names of the kernels that a dialect's plans build. Stubs replace the compilation."""
    names = []
    install_stub_dialect(monkeypatch, request.param, on_build=names.append)
    with skip_self_tests(monkeypatch), mlx_modops.use_kernels("require"):
        yield names


def test_a_new_batch_or_image_size_builds_no_kernel(built_names):
    def train_on(*sizes):
        for call in CALLS.values():
            arrays = [mx.zeros(shape) for shape in ((*sizes, 24), *call.parameters)]
            mx.grad(lambda arrays, call=call: call.function(*arrays).sum())(arrays)

    # Adaptive max pooling has one kernel for small windows, and one for large ones.
    train_on(2, 16, 16)
    train_on(2, 300, 300)
    count, rng = len(built_names), random.Random(0)
    for _ in range(25):
        train_on(rng.randint(1, 32), rng.randint(16, 300), rng.randint(16, 300))
    assert built_names[count:] == []
    assert count > len(CALLS)


def test_every_cache_is_bounded():
    caches = [each for each in gc.get_objects() if type(each) is functools._lru_cache_wrapper]
    sizes = {
        f"{each.__module__.rpartition('.')[2]}.{each.__name__}": each.cache_info().maxsize
        for each in caches
        if each.__module__.startswith("mlx_modops.")
    }
    assert max(filter(None, sizes.values())) == CACHE_SIZE
    # These hold one entry, one for each source file, and one for each dtype.
    unbounded = {name for name, size in sizes.items() if size is None}
    assert unbounded == {
        "dialects.get_dialect",
        "dialects._expand_source",
        "launcher.get_dummy_array",
    }


@pytest.mark.parametrize("has_leak", [False, True])
def test_the_soak_test_detects_a_planted_leak_and_no_other(has_leak, monkeypatch):
    leaked, forward = [], soak.Segmenter.forward

    def forward_with_leak(model, images):
        leaked.append(mx.array(np.zeros(2**14, np.float32)))
        return forward(model, images)

    if has_leak:
        monkeypatch.setattr(soak.Segmenter, "forward", forward_with_leak)
    results = list(soak.measure_soak(10, range(12, 13)))
    assert [each.workload for each in results] == [f"step {step}" for step in (2, 4, 6, 8, 10)]
    assert all(0 < each.metrics["loss"] < 3 for each in results)
    assert (results[-1].metrics["memory_mb"] - results[1].metrics["memory_mb"] > 0.25) == has_leak
