"""Kernels that compile nothing and return zeros, to test either dialect's plans without a GPU."""

from contextlib import contextmanager
from functools import cache

import mlx.core as mx
import pytest

import mlx_modops
from mlx_modops._core.plans import clear_plan_cache
from mlx_modops._gpu import dialects, launcher, self_test
from tests import oracle


def install_stub_dialect(monkeypatch, dialect, on_build=None, on_launch=None):
    """Makes a new copy of `dialect` current, none of whose kernels is built or tested yet.

    Args:
        on_build: Called with the name of each kernel that is built.
        on_launch: Called with the kernel's definition, inputs and output dtypes at each launch.
    """

    def build(**definition):
        def launch(inputs, output_shapes, output_dtypes, **options):
            if on_launch is not None:
                on_launch(definition, inputs, output_dtypes)
            return [*map(mx.zeros, output_shapes, output_dtypes)]

        if on_build is not None:
            on_build(definition["name"])
        return launch

    stub = dialect._replace(build=build)
    monkeypatch.setattr(dialects, "has_gpu", lambda: True)
    monkeypatch.setattr(dialects, "get_dialect", lambda: stub)


@contextmanager
def skip_self_tests(monkeypatch):
    """Runs no self-test, and lets every kernel launch."""
    monkeypatch.setattr(self_test, "_find_failure", lambda *variant: None)
    with launcher.record_launches():
        yield


@cache
def has_kernels(op):
    """Whether any sample of a registry record launches a kernel for its result."""
    names = []
    with pytest.MonkeyPatch.context() as patch, mlx_modops.use_kernels("require"):
        install_stub_dialect(patch, dialects.get_dialect(), on_build=names.append)
        clear_plan_cache()
        with skip_self_tests(patch):
            for sample in op.samples.values():
                op.function(**oracle.to_mlx(sample))
    clear_plan_cache()
    return bool(names)
