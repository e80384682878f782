"""Launch plans for batch, instance and group norm with statistics computed from the input."""

from typing import NamedTuple

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays
from mlx_modops._core.layout import make_row_major
from mlx_modops._core.window import Shape
from mlx_modops._gpu.launcher import Launch, fill_optional, get_dummy_array
from mlx_modops._ops.norm.channel.tiles import Norm, Tiles, Variant


class Plan(NamedTuple):
    """The launches for one shape. The partial reductions run first if `partition_count` > 1.

    Each pass takes the input, weight, bias, running mean and running variance.
    """

    variant: Variant
    partition_count: int
    partial_moments_launch: Launch
    forward_launch: Launch
    partial_sums_launch: Launch
    backward_launch: Launch

    def forward(self, input: mx.array, *vectors: mx.array | None) -> Arrays:
        """The output, any updated running statistics per sample, then the saved statistics."""
        variant, dummy = self.variant, get_dummy_array(self.variant.parameter_dtype)
        partials = self._reduce_partitions(self.partial_moments_launch, input)
        buffers = map(fill_optional, vectors, (dummy, dummy, input, input))
        output, saved, *updated = self.forward_launch(input, partials, *buffers)
        return [output, *updated, saved] if variant.updates_running else [output, saved]

    def compute_gradients(
        self, cotangent: mx.array, saved: Arrays, input: mx.array, *vectors: mx.array | None
    ) -> Arrays:
        """The input gradient, then the partial sums of the weight and bias gradients."""
        arrays, dtype = (input, make_row_major(cotangent), saved[-1]), self.variant.parameter_dtype
        partials = self._reduce_partitions(self.partial_sums_launch, *arrays)
        weight = fill_optional(vectors[0], get_dummy_array(dtype))
        return self.backward_launch(*arrays, partials, weight)

    def _reduce_partitions(self, launch: Launch, *arrays: mx.array) -> mx.array:
        return launch(*arrays)[0] if self.partition_count > 1 else get_dummy_array(mx.float32)


def plan_launches(norm: Norm, variant: Variant, shape: Shape) -> Plan:
    tiles = Tiles.from_shape(norm, variant, shape)
    plan_launch, sample_count, channel_count = tiles.plan_launch, tiles.sample_count, shape[-1]
    output_spec = shape, variant.dtype
    partials = {"partials": tiles.partials_spec}
    updates_running = variant.updates_running
    running_dtype = variant.running_dtype or variant.dtype
    running_shape: Shape = (sample_count, channel_count) if updates_running else (1,)
    gradients_spec: tuple[Shape, mx.Dtype] = (1, sample_count, 2 * channel_count), mx.float32
    if norm.reduces_batch:
        running_shape = (channel_count,)
        gradients_spec = (2 * channel_count,), variant.parameter_dtype
    running_spec, activation = (running_shape, running_dtype), norm.activation.code
    return Plan(
        variant,
        tiles.partition_count,
        plan_launch("partial_moments", "input", partials, 1),
        plan_launch(
            "forward",
            "input partials weight bias running_mean running_var",
            {"output": output_spec, "saved": ((sample_count, 5, channel_count), mx.float32)}
            | {"new_mean": running_spec, "new_var": running_spec},
            1,
            Parameter=variant.parameter_dtype,
            RunningStatistic=running_dtype,
            HAS_WEIGHT=variant.has_weight,
            HAS_BIAS=variant.has_bias,
            UPDATES_RUNNING=updates_running,
            ACTIVATION=activation,
        ),
        plan_launch("partial_sums", "input cotangent saved", partials, 2, ACTIVATION=activation),
        plan_launch(
            "backward",
            "input cotangent saved partials weight",
            {"gradient": output_spec, "parameter_gradients": gradients_spec},
            2,
            Parameter=variant.parameter_dtype,
            ParameterGradient=gradients_spec[1],
            ACTIVATION=activation,
            HAS_WEIGHT=variant.has_weight,
        ),
    )
