"""Counts the multiply-adds and scratch memory of a convolution on Metal, for a 40-core GPU.

Nothing is run. Stock MLX's figures follow the dispatch in its `backend/metal/conv.cpp`, and the
gradients in its `primitives.cpp`. Inserted zeros count. Padded tiles, copies of the weight or of a
padded input, and the Winograd transform do not.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from bench.results import Result
from bench.workloads.base import Workload
from mlx_modops._gpu.dialects import METAL
from mlx_modops._ops.conv.geometry import Convolution, Role
from mlx_modops._ops.conv.routes import backends, direct_kernels, gemm_kernels, matmul, selection


class Cost(NamedTuple):
    multiply_adds: int
    scratch_bytes: int


def count_costs(workload: Workload) -> Iterator[Result]:
    """For each pass, the cost of its route, which is the provider, and of stock MLX."""
    assert workload.geometry is not None
    conv, transposed = workload.geometry
    roles = [*[Role.OUTPUT, Role.INPUT][:: -1 if transposed else 1], Role.WEIGHT]
    for name, role in zip(("forward", "input gradient", "weight gradient"), roles, strict=True):
        route = selection.list_routes(conv, role, "metal")[0]
        costs = {route.name: _count_route(conv, role, route)}
        if workload.stock is not None:
            costs["stock"] = _count_stock(conv, role, transposed)
        for provider, cost in costs.items():
            metrics = {"gmacs": cost.multiply_adds / 1e9, "scratch_mb": cost.scratch_bytes / 1e6}
            yield Result(workload.family, workload.name, workload.dtype, provider, name, metrics)


def _count_route(conv: Convolution, role: Role, route: selection.Route) -> Cost:
    weights, scratch = math.prod(conv.get_shape(Role.WEIGHT)), 0
    if route is selection.MATMUL and not matmul.is_pointwise(conv.filter):
        scratch = _count_im2col_bytes(conv)
    elif role == Role.WEIGHT and route is selection.DIRECT:
        scratch = (
            4 * weights * direct_kernels.plan_weight_gradient(conv, METAL.core_count).split_count
        )
    elif role == Role.WEIGHT and route is selection.IMPLICIT_GEMM:
        scratch = 4 * weights * gemm_kernels.plan_weight_gradient(conv, METAL, False).split_count
    return Cost(conv.window_count * weights, scratch)


def _count_stock(conv: Convolution, role: Role, transposed: bool) -> Cost:
    window, groups, group_in, group_out, dtype = conv.filter
    inputs, dilation = math.prod(conv.spatial), math.prod(axis.stride for axis in window.axes)
    if role == Role.OUTPUT:
        return _count_conv_general(
            conv, group_in, group_out, conv.window_count, window.tap_count, 1
        )
    if role == Role.INPUT:
        return _count_conv_general(
            conv, group_out, group_in, conv.batch * inputs, window.tap_count, dilation
        )
    if groups == 1 and not transposed and all(axis.dilation == 1 for axis in window.axes):
        scratch = 0 if matmul.is_pointwise(conv.filter) else _count_im2col_bytes(conv)
        return Cost(conv.window_count * math.prod(conv.get_shape(Role.WEIGHT)), scratch)
    # The batch becomes the channels, in copies of both arrays, and the cotangent the window.
    if transposed:
        cost = _count_conv_general(
            conv, conv.batch, group_in, group_out * window.tap_count, inputs, dilation
        )
    else:
        outputs = math.prod(conv.out_spatial)
        cost = _count_conv_general(
            conv, conv.batch, group_out, group_in * window.tap_count, outputs, 1
        )
    copies = math.prod(conv.get_shape(Role.INPUT)) + math.prod(conv.get_shape(Role.OUTPUT))
    return cost._replace(scratch_bytes=cost.scratch_bytes + copies * dtype.size)


def _count_conv_general(
    conv: Convolution, in_count: int, out_count: int, pixels: int, taps: int, dilation: int
) -> Cost:
    """One call with `in_count` and `out_count` channels per group, and input `dilation`."""
    rank, groups = len(conv.spatial), conv.filter.groups
    im2col_size = pixels * taps * groups * in_count
    if rank == 1 or groups > 1:
        uses_im2col = dilation > 1 or not backends.fits_metal_tiles(in_count, out_count)
    else:
        uses_im2col = rank == 3 and dilation > 1
    if uses_im2col:
        return Cost(im2col_size * out_count, im2col_size * conv.filter.dtype.size)
    return Cost(im2col_size * out_count // dilation, 0)


def _count_im2col_bytes(conv: Convolution) -> int:
    window, groups, group_in, _, dtype = conv.filter
    return conv.window_count * window.tap_count * groups * group_in * dtype.size
