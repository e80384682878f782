"""`Embedding` with the arguments of `mlx.nn`."""

import math
from typing import Any

import mlx.core as mx
import mlx.nn

from mlx_modops._ops.embedding import layers
from mlx_modops._ops.linear.functional import linear


class Embedding(layers.Embedding):
    """Applies `functional.embedding`. As in `mlx.nn`, `weight` has an initial variance of 1/dims.

    Further arguments are those of `mlx_modops.nn.Embedding`.
    """

    to_quantized = mlx.nn.Embedding.to_quantized

    def __init__(self, num_embeddings: int, dims: int, *options: Any, **keywords: Any) -> None:
        super().__init__(num_embeddings, dims, *options, **keywords)

    def _get_initial_std(self) -> float:
        return 1 / math.sqrt(max(self.embedding_dim, 1))

    def as_linear(self, input: mx.array) -> mx.array:
        """Apply `weight` as a linear layer, for an output projection tied to the embedding."""
        return linear(input, self.weight)
