import os
import sys

# Parity with PyTorch is tested in true float32. One test turns TF32 back on.
os.environ["MLX_ENABLE_TF32"] = "0"
# On CUDA, MLX raises once a process has seen more shapes than twice its caches hold.
os.environ["MLX_ENABLE_CACHE_THRASHING_CHECK"] = "0"

import hypothesis
import mlx.core as mx
import pytest
import torch

import mlx_modops
from mlx_modops._core.plans import clear_plan_cache
from mlx_modops._gpu import dialects
from tests import metal_host
from tests.registry import FIRST_CASES

torch.set_num_threads(1)
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

if mx.default_device().type == mx.gpu:
    KERNEL_PATHS = ["gpu"]
else:
    KERNEL_PATHS = ["metal_on_host"] if sys.platform == "linux" else []


class PlanClearingMonkeyPatch(pytest.MonkeyPatch):
    """Clears the plan cache, whose entries would outlive a patch or bypass it."""

    def setattr(self, *arguments, **keywords):
        super().setattr(*arguments, **keywords)
        clear_plan_cache()


@pytest.fixture
def monkeypatch():
    with PlanClearingMonkeyPatch.context() as patches:
        yield patches
    clear_plan_cache()


def use_path(name, monkeypatch):
    if name == "metal_on_host":
        monkeypatch.setattr(dialects, "has_gpu", lambda: True)
        monkeypatch.setattr(dialects, "get_dialect", lambda: metal_host.DIALECT)
    with mlx_modops.use_kernels("off" if name == "reference" else "require"):
        yield name


@pytest.fixture(params=["reference", *KERNEL_PATHS])
def path(request, monkeypatch):
    """Runs the test on every path that this machine has."""
    yield from use_path(request.param, monkeypatch)


@pytest.fixture(params=KERNEL_PATHS)
def kernel_path(request, monkeypatch):
    """Runs the test on kernels: the GPU's, or else the Metal text on the host."""
    yield from use_path(request.param, monkeypatch)


def pytest_collection_modifyitems(config, items):
    """Drops combinations of the generic suites that would only repeat another."""

    def is_selected(item):
        parameters = getattr(item, "callspec", None) and item.callspec.params
        if not parameters or parameters.get("path", "reference") == "reference":
            return True
        if "case" not in parameters:
            return True
        # A build takes the host 0.04 s, and the two half types share their text and their plans.
        is_duplicate = (parameters["path"], parameters.get("dtype")) == ("metal_on_host", "float16")
        return parameters["case"].op.has_kernels and (
            parameters["case"] in FIRST_CASES or not is_duplicate
        )

    items[:] = filter(is_selected, items)
