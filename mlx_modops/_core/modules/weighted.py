"""The base of layers that have a weight and an optional bias."""

import math

import mlx.core as mx

from mlx_modops._core.arguments import FLOAT_DTYPES
from mlx_modops._core.modules.module import Layer


class WeightedLayer(Layer):
    """Initializes both with PyTorch's default: uniform within `1 / sqrt(fan_in)` of zero."""

    weight: mx.array
    bias: mx.array | None

    def __init__(
        self,
        weight_shape: tuple[int, ...],
        bias_size: int | None,
        device: None,
        dtype: mx.Dtype | None,
    ) -> None:
        super().__init__()
        dtype = parse_parameter_dtype(type(self).__name__, device, dtype)
        fan_in = math.prod(weight_shape[1:])
        bound = 1 / math.sqrt(fan_in) if fan_in else 0
        self.weight = mx.random.uniform(-bound, bound, weight_shape).astype(dtype)
        self.bias = None
        if bias_size is not None:
            self.bias = mx.random.uniform(-bound, bound, (bias_size,)).astype(dtype)


def parse_parameter_dtype(layer: str, device: None, dtype: mx.Dtype | None) -> mx.Dtype:
    """Validate a constructor's `device` and `dtype`, and return the parameters' dtype."""
    if device is not None:
        raise ValueError(f"{layer}: device must be None, as MLX arrays have none, got {device!r}")
    dtype = mx.float32 if dtype is None else dtype
    if not isinstance(dtype, mx.Dtype) or dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{layer}: dtype must be mx.float32, mx.float16 or mx.bfloat16, got {dtype!r}"
        )
    return dtype
