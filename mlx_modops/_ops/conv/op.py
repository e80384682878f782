"""The vjp, jvp and vmap rules of convolution, each expressed with its three passes."""

import mlx.core as mx

from mlx_modops._core.arguments import check_addressable
from mlx_modops._core.autodiff import Arrays, Axes, Function, Inputs, attach_rules
from mlx_modops._core.kernel_mode import allows_tf32
from mlx_modops._core.layout import make_row_major
from mlx_modops._core.plans import Executor, plan_zeros, run_cached_plan
from mlx_modops._ops._shared.bias import sum_per_channel
from mlx_modops._ops.conv.geometry import Convolution, Role
from mlx_modops._ops.conv.routes.selection import plan_best_pass


def plan_convolution(conv: Convolution, role: Role, has_bias: bool) -> Executor:
    """Plan the pass for `role`. It takes the two operands in `Role` order, then any bias."""
    function = _create_differentiable(conv, role, has_bias)
    # Two passes read each operand, so any copy to channels-last memory is made once, here.
    return lambda first, second, *bias: function(
        [make_row_major(first), make_row_major(second), *bias]
    )[0]


def _convolve(conv: Convolution, role: Role, first: mx.array, second: mx.array) -> mx.array:
    return run_cached_plan(_plan_without_bias, (conv, role), (first, second))


def _plan_without_bias(key: tuple[Convolution, Role], *operands: mx.array) -> Executor:
    return plan_convolution(*key, has_bias=False)


def _create_differentiable(conv: Convolution, role: Role, has_bias: bool) -> Function:
    shapes = {role.name.lower(): conv.get_shape(role) for role in Role}
    check_addressable("convolution", **shapes)
    is_empty = any(0 in shape for shape in shapes.values())
    compute = (
        plan_zeros(conv.get_shape(role), conv.filter.dtype)
        if is_empty
        else plan_best_pass(conv, role, has_bias)
    )
    # Planned lazily, so that inference runs no self-test of a backward kernel. Keyed by the TF32
    # setting, which may have changed by then.
    backward_by_tf32: dict[bool, dict[Role, Function]] = {}

    def vjp(primals: Arrays, cotangents: Arrays, results: Arrays) -> Arrays:
        if (backward := backward_by_tf32.get(tf32 := allows_tf32())) is None:
            backward = backward_by_tf32[tf32] = {
                other: _create_differentiable(conv, other, False) for other in role.operand_roles
            }
        cotangent = make_row_major(cotangents[0].astype(conv.filter.dtype))
        arrays = [*primals[:2]]
        arrays.insert(role, cotangent)
        gradients = [function(arrays[:i] + arrays[i + 1 :])[0] for i, function in backward.items()]
        return gradients + [sum_per_channel(cotangent) for _ in primals[2:]]

    def jvp(primals: Arrays, tangents: Inputs) -> Arrays:
        tangents = [t if t is None else t.astype(conv.filter.dtype) for t in tangents]
        terms = [
            _convolve(conv, role, first, second)
            for first, second in ((tangents[0], primals[1]), (primals[0], tangents[1]))
            if first is not None and second is not None
        ]
        terms += [mx.broadcast_to(t, conv.get_shape(role)) for t in tangents[2:] if t is not None]
        return [sum(terms[1:], terms[0])]

    def vmap(primals: Arrays, axes: Axes) -> Arrays:
        arrays = [
            array if axis is None else mx.moveaxis(array, axis, 0)
            for array, axis in zip(primals, axes, strict=True)
        ]
        result = _convolve_mapped(conv, role, arrays[:2], [axis is not None for axis in axes[:2]])
        for bias in arrays[2:]:
            # Under an outer vmap, MLX's `expand_dims` of several axes is wrong.
            ones = [1] * (1 + len(conv.spatial))
            result = result + bias.reshape(*bias.shape[:-1], *ones, bias.shape[-1])
        return [result]

    return attach_rules(lambda *operands: [compute(*operands)], vjp, jvp, vmap)


# vmap merges its axis into the dimension that the mapped operands and the result have in common.
# Each entry is (axis, whether that axis includes the groups, which then stay outermost).
_MERGE_AXES = {
    "batch": {Role.INPUT: (0, False), Role.OUTPUT: (0, False)},
    "group_in": {Role.INPUT: (-1, True), Role.WEIGHT: (-1, False)},
    "group_out": {Role.OUTPUT: (-1, True), Role.WEIGHT: (0, True)},
    "groups": {Role.INPUT: (-1, False), Role.OUTPUT: (-1, False), Role.WEIGHT: (0, False)},
}


def _convolve_mapped(
    conv: Convolution, role: Role, operands: Arrays, is_mapped: list[bool]
) -> mx.array:
    """Run a vmapped pass as one larger pass. The mapped axis is axis 0, also in the result."""
    arrays = dict(zip(role.operand_roles, operands, strict=True))
    mapped = [operand for operand, flag in zip(role.operand_roles, is_mapped, strict=True) if flag]
    if not mapped:
        return _convolve(conv, role, *operands)
    map_size = arrays[mapped[0]].shape[0]
    field, axes = next(item for item in _MERGE_AXES.items() if item[1].keys() == {role, *mapped})
    if field == "batch":
        merged = conv._replace(batch=map_size * conv.batch)
    else:
        update = {field: map_size * getattr(conv.filter, field)}
        merged = conv._replace(filter=conv.filter._replace(**update))

    def split_axis(array_role: Role) -> tuple[int, int, int]:
        """An array's merge axis, and its factors outside and inside the mapped axis."""
        shape, (axis, is_grouped) = conv.get_shape(array_role), axes[array_role]
        outer = conv.filter.groups if is_grouped else 1
        return axis % len(shape), outer, shape[axis] // outer

    for operand in mapped:
        (axis, outer, inner), shape = split_axis(operand), conv.get_shape(operand)
        array = arrays[operand].reshape(map_size, *shape[:axis], outer, inner, *shape[axis + 1 :])
        arrays[operand] = mx.moveaxis(array, 0, axis + 1).reshape(merged.get_shape(operand))
    (axis, outer, inner), shape = split_axis(role), conv.get_shape(role)
    result = _convolve(merged, role, *arrays.values())
    result = result.reshape(*shape[:axis], outer, map_size, inner, *shape[axis + 1 :])
    return mx.moveaxis(result, axis + 1, 0).reshape(map_size, *shape)
