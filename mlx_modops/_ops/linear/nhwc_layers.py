"""`Linear` with the arguments of `mlx.nn`."""

import mlx.nn

from mlx_modops._ops.linear import layers


class Linear(layers.Linear):
    """Applies `functional.linear`, with `weight` `(output_dims, input_dims)` and `bias`."""

    to_quantized = mlx.nn.Linear.to_quantized

    def __init__(self, input_dims: int, output_dims: int, bias: bool = True) -> None:
        super().__init__(input_dims, output_dims, bias)
