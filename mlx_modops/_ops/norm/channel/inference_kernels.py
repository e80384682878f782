"""Launch plans for inference mode, which normalizes with the running statistics."""

from typing import NamedTuple

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays
from mlx_modops._core.window import Shape
from mlx_modops._gpu.launcher import Launch, fill_optional, get_dummy_array
from mlx_modops._ops.norm.channel.tiles import Norm, Tiles, Variant

# The rank of each kernel input, in parameter order.
_INPUT_RANKS = {"input": 3, "cotangent": 3, "weight": 1, "bias": 1, "mean": 1, "variance": 1}


class Plan(NamedTuple):
    """The launches for one shape. Each takes an input (N, pixels, C), then four (C,) vectors."""

    parameter_dtype: mx.Dtype
    forward_launch: Launch
    backward_launch: Launch
    partial_sums_launch: Launch

    def forward(self, input: mx.array, *vectors: mx.array | None) -> Arrays:
        return self.forward_launch(input, input, *self._fill_vectors(*vectors))

    def compute_input_gradient(
        self, cotangent: mx.array, saved: Arrays, input: mx.array, *vectors: mx.array | None
    ) -> Arrays:
        return self.backward_launch(input, cotangent, *self._fill_vectors(*vectors))

    def sum_parameter_gradients(
        self, cotangent: mx.array, saved: Arrays, input: mx.array, *vectors: mx.array | None
    ) -> Arrays:
        """Partial sums of the weight and bias gradients, in one array."""
        return self.partial_sums_launch(input, cotangent, *self._fill_vectors(*vectors))

    def _fill_vectors(self, *vectors: mx.array | None) -> Arrays:
        dummy = get_dummy_array(self.parameter_dtype)
        return [fill_optional(each, dummy) for each in vectors]


def plan_launches(norm: Norm, variant: Variant, shape: Shape) -> Plan:
    assert variant.running_dtype is not None and norm.reduces_batch  # noqa: PT018
    tiles = Tiles.from_shape(norm, variant, shape)
    constants: dict[str, int | mx.Dtype] = {
        "Parameter": variant.parameter_dtype,
        "RunningStatistic": variant.running_dtype,
        "HAS_WEIGHT": variant.has_weight,
        "HAS_BIAS": variant.has_bias,
        "ACTIVATION": norm.activation.code,
    }

    def plan_launch(name: str, result: tuple[Shape, mx.Dtype], is_gradient: bool) -> Launch:
        inputs, outputs, stream_count = " ".join(_INPUT_RANKS), {"result": result}, 1 + is_gradient
        return tiles.plan_launch(
            name, inputs, outputs, stream_count, _INPUT_RANKS, IS_GRADIENT=is_gradient, **constants
        )

    return Plan(
        variant.parameter_dtype,
        plan_launch("inference_elementwise", (shape, variant.dtype), False),
        plan_launch("inference_elementwise", (shape, variant.dtype), True),
        plan_launch("inference_partial_sums", tiles.partials_spec, True),
    )
