"""Selects the route (algorithm) for each pass of a convolution."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import mlx.core as mx

from mlx_modops._core.kernel_mode import allows_tf32
from mlx_modops._core.limits import CACHE_SIZE
from mlx_modops._core.sliding_windows import is_sparse
from mlx_modops._gpu import dialects
from mlx_modops._gpu.launcher import get_vector_width
from mlx_modops._gpu.self_test import SelfTest, create_test_values, is_kernel_usable
from mlx_modops._ops._shared.row_sums import create_sum_self_test
from mlx_modops._ops.conv.geometry import Convolution, Filter, Pass, Role
from mlx_modops._ops.conv.routes import (
    direct_kernels,
    gemm_kernels,
    im2col,
    library,
    matmul,
    per_tap,
)
from mlx_modops._ops.conv.routes.backends import prefers_library


class Route(NamedTuple):
    """A convolution algorithm. `is_kernel` is whether it launches custom kernels."""

    name: str
    plan_pass: Callable[[Convolution, Role, bool], Pass]
    is_kernel: bool = False


DIRECT = Route("direct", direct_kernels.plan_pass, is_kernel=True)
IMPLICIT_GEMM = Route("implicit GEMM", gemm_kernels.plan_pass, is_kernel=True)
LIBRARY = Route("library", library.plan_pass)
MATMUL = Route("matmul", matmul.plan_pass)
IM2COL = Route("im2col", im2col.plan_pass)
PER_TAP = Route("per-tap", per_tap.plan_pass)


@lru_cache(CACHE_SIZE)
def list_routes(conv: Convolution, role: Role, backend: str) -> tuple[Route, ...]:
    """The routes for a pass, in order of preference. The last one needs no custom kernel.

    Args:
        backend: "cpu", "cuda" or "metal".
    """
    filter = conv.filter
    use_library = prefers_library(conv, role, backend)
    fallback = LIBRARY if use_library else _select_reference_route(conv)
    if direct_kernels.supports_filter(filter):
        return DIRECT, fallback
    # On CUDA, cuDNN is as fast for this case, and MLX allocates a large workspace per matmul.
    if matmul.is_pointwise(filter) and backend != "cuda":
        return (MATMUL,)
    if backend == "cpu":
        return (fallback,)
    # Few input channels underfill a GEMM tile. Only MLX's Metal fprop has a kernel for that case.
    has_small_channel_kernel = use_library and backend == "metal" and role == Role.OUTPUT
    if matmul.is_stem(filter) and not has_small_channel_kernel:
        return (MATMUL,)
    return (fallback,) if use_library else (IMPLICIT_GEMM, fallback)


def _select_reference_route(conv: Convolution) -> Route:
    return PER_TAP if is_sparse(conv.filter.window, conv.spatial) else IM2COL


def get_backend() -> str:
    return dialects.get_dialect().name if dialects.has_gpu() else "cpu"


def plan_best_pass(conv: Convolution, role: Role, has_bias: bool) -> Pass:
    """Plan the pass on the first route that the kernel mode and the kernel self-test allow."""
    route = next(
        route
        for route in list_routes(conv, role, get_backend())
        if not route.is_kernel or _is_route_usable(route, conv.filter, role, has_bias)
    )
    return route.plan_pass(conv, role, has_bias)


def _is_route_usable(route: Route, filter: Filter, role: Role, has_bias: bool) -> bool:
    if role == Role.WEIGHT:
        # The pass's self-test is too small to use split-K, so test the reduction separately.
        window, groups, group_in, group_out, dtype = filter
        width = get_vector_width(mx.float32, groups * group_out * window.tap_count * group_in)
        if not is_kernel_usable("convolution", create_sum_self_test, mx.float32, dtype, width):
            return False
    return is_kernel_usable(
        "convolution", _create_self_test, route, filter, role, has_bias, allows_tf32()
    )


def _create_self_test(
    route: Route, filter: Filter, role: Role, has_bias: bool, tf32: bool
) -> SelfTest:
    conv = Convolution(filter, 2, tuple(axis.get_test_length() for axis in filter.window.axes))
    shapes = [*map(conv.get_shape, role.operand_roles), conv.get_shape(role)[-1:]][: 2 + has_bias]
    operands = [create_test_values(shape, filter.dtype) for shape in shapes]
    return (
        lambda: [route.plan_pass(conv, role, has_bias)(*operands)],
        lambda: [_select_reference_route(conv).plan_pass(conv, role, has_bias)(*operands)],
    )
