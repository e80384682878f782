"""The linear (fully connected) layer."""

import mlx.core as mx

from mlx_modops._core.arguments import parse_int, parse_optional_flag
from mlx_modops._core.modules.weighted import WeightedLayer
from mlx_modops._ops.linear.functional import linear


class Linear(WeightedLayer):
    """Applies `functional.linear`, with `weight` `(out_features, in_features)` and `bias`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: None = None,
        dtype: mx.Dtype | None = None,
    ) -> None:
        in_features = parse_int("Linear", "in_features", in_features, minimum=0)
        out_features = parse_int("Linear", "out_features", out_features, minimum=0)
        bias_size = out_features if parse_optional_flag("Linear", "bias", bias) else None
        super().__init__((out_features, in_features), bias_size, device, dtype)
        self.in_features = in_features
        self.out_features = out_features

    def forward(self, input: mx.array) -> mx.array:
        return linear(input, self.weight, self.bias)

    def _extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"
