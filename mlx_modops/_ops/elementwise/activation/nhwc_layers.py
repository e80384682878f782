"""`GELU` with the arguments of `mlx.nn`."""

import mlx.core as mx

from mlx_modops._core.arguments import get_float_dtype, parse_choice
from mlx_modops._core.modules.attribute_repr import format_attributes
from mlx_modops._core.modules.module import ChannelsLast
from mlx_modops._ops.elementwise.activation import layers
from mlx_modops._ops.elementwise.activation.functional import APPROXIMATIONS, silu

# MLX's "fast" GELU is x * sigmoid(_SIGMOID_SCALE * x).
_SIGMOID_SCALE = 1.702


class GELU(ChannelsLast, layers.GELU):
    """Applies `functional.gelu`. `approx` is `"none"`, `"tanh"` (or `"precise"`) or `"fast"`."""

    def __init__(self, approx: str = "none") -> None:
        parse_choice("GELU", "approx", approx, (*APPROXIMATIONS, "precise", "fast"))
        super().__init__("tanh" if approx in ("tanh", "precise") else "none")
        self.approx = approx

    def forward(self, input: mx.array) -> mx.array:
        if self.approx == "fast":
            dtype = get_float_dtype("GELU", "input", input)
            scaled = silu(self._context, _SIGMOID_SCALE * input.astype(mx.float32))
            return (scaled / _SIGMOID_SCALE).astype(dtype)
        return super().forward(input)

    def _extra_repr(self) -> str:
        return format_attributes(self, "approx")
