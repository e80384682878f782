"""The flatten layer."""

import math

import mlx.core as mx

from mlx_modops._core.arguments import check_length, get_copyable_dtype, parse_int
from mlx_modops._core.layout import move_channels_first
from mlx_modops._core.limits import INDEX_LIMIT
from mlx_modops._core.modules.attribute_repr import format_attributes
from mlx_modops._core.modules.module import Layer
from mlx_modops._ops.rearrange.flatten.op import flatten


class Flatten(Layer):
    """Flattens axes `start_dim` to `end_dim`, in PyTorch's order: channels vary slowest."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim = parse_int("Flatten", "start_dim", start_dim, minimum=-INDEX_LIMIT)
        self.end_dim = parse_int("Flatten", "end_dim", end_dim, minimum=-INDEX_LIMIT)

    def forward(self, input: mx.array) -> mx.array:
        get_copyable_dtype("Flatten", "input", input)
        rank = max(input.ndim, 1)
        start, end = (axis + rank * (axis < 0) for axis in (self.start_dim, self.end_dim))
        if not 0 <= start <= end < rank:
            raise ValueError(
                f"Flatten: start_dim and end_dim must be axes of input {input.shape}, in order, "
                f"got {self.start_dim} and {self.end_dim}"
            )
        if input.size > INDEX_LIMIT:
            check_length("Flatten", "the joined length", math.prod(input.shape[start : end + 1]))
        if not self._layout.is_channels_last:
            return flatten(input, start, end)
        if (start, end) == (1, rank - 1):
            input = move_channels_first(input)
        return input.flatten(start, end)

    def _extra_repr(self) -> str:
        return format_attributes(self, "start_dim", "end_dim")
