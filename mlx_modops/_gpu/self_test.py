"""Kernel self-tests, which select an op's kernels or its reference implementation."""

import threading
import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from contextvars import Context
from functools import lru_cache, partial

import mlx.core as mx
import numpy as np

from mlx_modops._core.autodiff import Arrays, Differentiable, Function, Inputs
from mlx_modops._core.kernel_mode import call_in_mode, get_kernel_mode
from mlx_modops._core.limits import CACHE_SIZE
from mlx_modops._gpu import dialects
from mlx_modops._gpu.launcher import mark_tested, record_launches

# A computation on kernels and its reference implementation, on small inputs that build the same
# kernel variants as the real call.
type SelfTest = tuple[Callable[[], Arrays], Callable[[], Arrays]]
type SelfTestFactory = Callable[..., SelfTest]

# Relative to the largest expected magnitude. Far above bfloat16 rounding error.
_TOLERANCE = 0.03


class FallbackError(RuntimeError):
    """The kernel mode is "require", and an op would fall back to its reference implementation."""


def is_kernel_usable(op: str, create_test: SelfTestFactory, *variant: Hashable) -> bool:
    """Whether to use an op's kernels. Runs `create_test(*variant)` once for each variant.

    That self-test must launch every kernel signature that the variant can launch at any shape: the
    launcher refuses all others.
    """
    if not may_use_kernels(op):
        return False
    key = dialects.get_dialect(), op, create_test, *variant
    if _check_failure(op, failure := _find_failure(*key)):
        return True
    _warn_once(key, f"{op} is using slower MLX ops, as {failure}")
    return False


def may_use_kernels(op: str) -> bool:
    """Whether the mode and the device allow kernels at all."""
    if get_kernel_mode() == "off":
        return False
    return _check_failure(op, None if dialects.has_gpu() else "the default device is the CPU")


def expects_kernels() -> bool:
    """As `may_use_kernels`, but never raises: for a choice that affects only performance."""
    return get_kernel_mode() != "off" and dialects.has_gpu()


def _check_failure(op: str, failure: str | None) -> bool:
    if failure and get_kernel_mode() == "require":
        raise FallbackError(f"{op}: kernels are required, but {failure}")
    return not failure


def create_test_values(shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
    """Deterministic values in (-2, 2), exact in every float dtype. MLX's RNG state is unchanged."""
    eighths = np.random.default_rng(shape).integers(-15, 16, shape)
    return mx.array((eighths / 8).astype(np.float32), dtype)


def compare_with_reference(
    op: Differentiable, inputs: Inputs, constant_indices: Collection[int] = ()
) -> SelfTest:
    """A self-test of an op's results, and of its gradients except at `constant_indices`."""
    run = partial(_compute_gradients_and_results, inputs=inputs, constant_indices=constant_indices)
    return partial(run, op), partial(run, op.reference)


def combine_self_tests(*tests: SelfTest) -> SelfTest:
    """Several self-tests of one op as one. Interleaving their arrays keeps saved arrays last."""

    def run(index: int) -> Arrays:
        results = (test[index]() for test in tests)
        return [array for arrays in zip(*results, strict=True) for array in arrays]

    return partial(run, 0), partial(run, 1)


@lru_cache(CACHE_SIZE)
def _find_failure(
    dialect: dialects.Dialect, op: str, create_test: SelfTestFactory, *variant: Hashable
) -> str | None:
    """The reason that a variant's self-test fails, or None if it passes."""
    # An empty context is outside any other self-test, and any `exportable`, which has no gradients.
    return Context().run(
        call_in_mode, get_kernel_mode(), _run_self_test, dialect, create_test, variant
    )


def _run_self_test(
    dialect: dialects.Dialect, create_test: SelfTestFactory, variant: Sequence[Hashable]
) -> str | None:
    run_kernels, run_reference = create_test(*variant)
    expected = call_in_mode("off", _run_reference, run_reference)
    try:
        with record_launches() as launched:
            actual = _convert_to_numpy(run_kernels())
    except (RuntimeError, ValueError) as error:  # ValueError: too many threads for its registers
        return f"its {dialect.name} kernel failed to build or run: {error}"
    # `actual` may end with arrays saved for the backward pass, which `map` ignores.
    if not all(map(_are_close, actual, expected)):
        return f"its {dialect.name} kernel gave wrong results in its self-test"
    mark_tested(launched)
    return None


def _run_reference(reference: Callable[[], Arrays]) -> list[np.ndarray]:
    """Runs on the CPU, unless other threads exist: they all share MLX's default device."""
    if threading.active_count() > 1:
        return _convert_to_numpy(reference())
    with mx.stream(mx.cpu):
        return _convert_to_numpy(reference())


@lru_cache(CACHE_SIZE)
def _warn_once(key: Hashable, message: str) -> None:
    """Cached apart from the self-test, which may first have run under "require" and raised."""
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _compute_gradients_and_results(
    function: Function, inputs: Inputs, constant_indices: Collection[int]
) -> Arrays:
    """The gradients for a fixed cotangent, then the results."""
    results: Arrays = []

    def compute_loss(primals: dict[int, mx.array]) -> mx.array:
        nonlocal results
        results = function(*(dict(enumerate(inputs)) | primals).values())
        return (results[0] * create_test_values(results[0].shape, mx.float32)).sum()

    primals = {
        i: each for i, each in enumerate(inputs) if each is not None and i not in constant_indices
    }
    gradients = mx.grad(compute_loss)(primals)
    return [*gradients.values(), *results]


def _convert_to_numpy(arrays: Arrays) -> list[np.ndarray]:
    return [np.array(array.astype(mx.float32)) for array in arrays]


def _are_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    return bool(np.abs(actual - expected).max() <= _TOLERANCE * np.abs(expected).max())
