"""The embedding layer."""

from copy import copy
from typing import Any

import mlx.core as mx

from mlx_modops._core.arguments import check_shape, get_float_dtype, parse_flag, parse_int
from mlx_modops._core.modules.attribute_repr import format_attributes
from mlx_modops._core.modules.module import Layer
from mlx_modops._core.modules.weighted import parse_parameter_dtype
from mlx_modops._core.state.guards import Update, guard_stale_array
from mlx_modops._core.state.trace_exit import call_after_trace
from mlx_modops._core.state.transforms import is_tracing
from mlx_modops._ops.embedding.functional import (
    TABLE_UPDATE,
    can_renormalize,
    commit_table,
    look_up_rows,
    parse_lookup_options,
)
from mlx_modops._ops.embedding.op import renormalize_rows


class Embedding(Layer):
    """Applies `functional.embedding`, with `weight` `(num_embeddings, embedding_dim)`.

    `weight` is initialized from N(0, 1), with zeros in row `padding_idx`. With `max_norm`, a call
    first rescales the rows of `weight` that it reads, so a compiled function must have the layer's
    state in its `inputs` and `outputs`. In evaluation mode, that is required only if the function
    also uses `weight` elsewhere.
    """

    # Whether the active trace rescaled only an output, because it could not update the weight.
    _is_weight_stale = False

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: mx.array | None = None,
        _freeze: bool = False,
        device: None = None,
        dtype: mx.Dtype | None = None,
    ) -> None:
        super().__init__()
        layer_name = type(self).__name__
        self.num_embeddings = parse_int(layer_name, "num_embeddings", num_embeddings, minimum=0)
        self.embedding_dim = parse_int(layer_name, "embedding_dim", embedding_dim, minimum=0)
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        padding_index, self.scale_grad_by_freq = parse_lookup_options(
            layer_name, self.num_embeddings, *options
        )
        self.padding_idx = None if padding_idx is None else padding_index
        self.max_norm, self.norm_type = max_norm, norm_type

        shape = self.num_embeddings, self.embedding_dim
        weight_dtype = parse_parameter_dtype(layer_name, device, dtype)
        if _weight is None:
            self.weight = mx.random.normal(shape, scale=self._get_initial_std()).astype(
                weight_dtype
            )
            if self.padding_idx is not None:
                self.weight[self.padding_idx] = 0
        else:
            get_float_dtype(layer_name, "_weight", _weight)
            check_shape(layer_name, "_weight", _weight, shape, "num_embeddings, embedding_dim")
            self.weight = copy(_weight) if dtype is None else _weight.astype(weight_dtype)
        if parse_flag(layer_name, "_freeze", _freeze):
            self.freeze()

    def _get_initial_std(self) -> float:
        return 1

    @classmethod
    def from_pretrained(
        cls,
        embeddings: mx.array,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> "Embedding":
        """A layer whose weight is `embeddings`, frozen unless `freeze` is False."""
        get_float_dtype(cls.__name__, "embeddings", embeddings)
        if embeddings.ndim != 2:
            raise ValueError(f"{cls.__name__}: embeddings must be a matrix, got {embeddings.shape}")
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        return cls(len(embeddings), embeddings.shape[1], *options, embeddings, freeze)

    def __getattr__(self, key: str) -> Any:
        if key == "weight" and self._is_weight_stale and is_tracing():
            return guard_stale_array(type(self).__name__, *TABLE_UPDATE, self["weight"])
        return super().__getattr__(key)

    def forward(self, input: mx.array) -> mx.array:
        layer_name, weight = type(self).__name__, self["weight"]
        options = self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq
        output = look_up_rows(input, weight, *options, False)
        if self.max_norm is None:
            return output
        if self.training or "weight" in self._ties or can_renormalize(weight, input):
            renormalized = renormalize_rows(
                weight, float(self.max_norm), float(self.norm_type), input
            )
            # The first update rebinds tied names, and the second overwrites the old array in place.
            update = Update(self, "weight", weight, renormalized)
            updates = [update, update._replace(holder=weight, key=...)]
            return commit_table(layer_name, output, updates)
        self._is_weight_stale = True
        call_after_trace(lambda: vars(self).pop("_is_weight_stale", None))
        return output

    def _extra_repr(self) -> str:
        sizes = f"{self.num_embeddings}, {self.embedding_dim}"
        return ", ".join(filter(None, [sizes, format_attributes(self, "padding_idx", "max_norm")]))
