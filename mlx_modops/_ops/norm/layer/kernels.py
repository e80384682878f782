"""Launch plans for layer norm."""

import math
from typing import NamedTuple

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays
from mlx_modops._core.window import Shape
from mlx_modops._gpu import dialects
from mlx_modops._gpu.launcher import Launch, ceil_div, fill_optional, get_vector_width
from mlx_modops._gpu.subgroups import Subgroups

_GROUP_SIZE = 256
# Row elements that a thread holds in registers, and the resulting threads per core.
_VALUES_PER_THREAD = 16
_RESIDENT_THREADS = 512
MAX_LENGTH = _VALUES_PER_THREAD * _RESIDENT_THREADS
# The minimum rows per thread group in the backward pass, which amortizes its partial sums.
_MIN_GROUP_ROWS = 16


class Variant(NamedTuple):
    """The compile-time parameters of the kernels."""

    dtype: mx.Dtype
    length: int
    parameter_dtype: mx.Dtype
    has_weight: bool
    has_bias: bool

    @classmethod
    def from_inputs(
        cls, input: mx.array, weight: mx.array | None, bias: mx.array | None
    ) -> "Variant":
        dtype = fill_optional(weight, fill_optional(bias, input)).dtype
        return cls(input.dtype, input.shape[-1], dtype, weight is not None, bias is not None)


class Plan(NamedTuple):
    """The launches for one shape. Each pass takes the input, the weight and the bias."""

    forward_launch: Launch
    backward_launch: Launch

    def forward(self, input: mx.array, weight: mx.array | None, bias: mx.array | None) -> Arrays:
        dummy = fill_optional(weight, fill_optional(bias, input))
        return self.forward_launch(input, dummy, fill_optional(bias, dummy))

    def compute_gradients(
        self,
        cotangent: mx.array,
        saved: Arrays,
        input: mx.array,
        weight: mx.array | None,
        bias: mx.array | None,
    ) -> Arrays:
        """The input gradient, then the partial sums of the weight and bias gradients."""
        weight = fill_optional(weight, fill_optional(bias, input))
        return self.backward_launch(input, cotangent, weight)


def count_group_rows(length: int) -> int:
    """The largest row count for which the backward pass uses a single thread group."""
    return max(_MIN_GROUP_ROWS, _plan_subgroups(length).count_per_group)


def _plan_subgroups(length: int) -> Subgroups:
    return Subgroups.from_min_size(ceil_div(length, _VALUES_PER_THREAD), _GROUP_SIZE)


def plan_launches(eps: float, variant: Variant, shape: Shape) -> Plan:
    row_count, length = math.prod(shape[:-1]), variant.length
    width = get_vector_width(variant.dtype, length)
    subgroups = _plan_subgroups(length)
    resident_groups = _RESIDENT_THREADS // subgroups.group_size

    def plan_launch(
        name: str, inputs: str, group_count: int, **outputs: tuple[Shape, mx.Dtype]
    ) -> Launch:
        return Launch.plan(
            f"layer_norm_{name}",
            inputs=inputs.split(),
            outputs=outputs,
            constants={
                "T": variant.dtype,
                "Parameter": variant.parameter_dtype,
                "LENGTH": length,
                "WIDTH": width,
                "SUBGROUP_SIZE": subgroups.size,
                "PACKS": ceil_div(length // width, subgroups.size),
                "HAS_WEIGHT": variant.has_weight,
                "HAS_BIAS": variant.has_bias,
            },
            sizes={"row_count": row_count, "stride": group_count * subgroups.count_per_group},
            scalars={"eps": eps},
            thread_count=group_count * subgroups.group_size,
            group_size=subgroups.group_size,
            resident_groups=resident_groups,
        )

    output_spec = (shape, variant.dtype)
    group_limit = dialects.get_dialect().core_count * resident_groups
    forward_groups = subgroups.count_groups(row_count, group_limit)
    backward_limit = min(group_limit, ceil_div(row_count, _MIN_GROUP_ROWS))
    backward_groups = subgroups.count_groups(row_count, backward_limit)
    partial_sums_spec = (1, backward_groups, 2 * length), mx.float32
    gradient_outputs = {"gradient": output_spec, "partial_sums": partial_sums_spec}
    return Plan(
        plan_launch("forward", "input weight bias", forward_groups, output=output_spec),
        plan_launch("backward", "input cotangent weight", backward_groups, **gradient_outputs),
    )
