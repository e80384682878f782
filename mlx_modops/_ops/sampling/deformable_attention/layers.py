"""Deformable DETR's attention layer."""

import math

import mlx.core as mx

from mlx_modops._core.arguments import (
    check_array,
    check_length,
    check_shape,
    get_float_dtype,
    parse_int,
)
from mlx_modops._core.modules.attribute_repr import format_attributes
from mlx_modops._core.modules.module import Layer
from mlx_modops._core.modules.weighted import parse_parameter_dtype
from mlx_modops._ops.linear.layers import Linear
from mlx_modops._ops.sampling.deformable_attention.functional import (
    SpatialShapes,
    multi_scale_deformable_attention,
    parse_levels,
)

_LAYER = "MultiScaleDeformableAttention"


class MultiScaleDeformableAttention(Layer):
    """Attention to a few points of several feature maps, at offsets predicted from each query.

    Its parameters and their initialization are those of Deformable DETR's `MSDeformAttn`.

    Args:
        d_model: Channels of the queries, the maps and the result.
        n_levels: The number of maps.
        n_heads: The number of heads, which must divide `d_model`.
        n_points: Points that each head samples on each map.
        dtype: The dtype of the parameters; by default, float32.
    """

    def __init__(
        self,
        d_model: int = 256,
        n_levels: int = 4,
        n_heads: int = 8,
        n_points: int = 4,
        *,
        dtype: mx.Dtype | None = None,
    ) -> None:
        super().__init__()
        self.d_model = parse_int(_LAYER, "d_model", d_model, minimum=1)
        self.n_levels = parse_int(_LAYER, "n_levels", n_levels, minimum=1)
        self.n_heads = parse_int(_LAYER, "n_heads", n_heads, minimum=1)
        self.n_points = parse_int(_LAYER, "n_points", n_points, minimum=1)
        d_model, dtype = self.d_model, parse_parameter_dtype(_LAYER, None, dtype)
        if d_model % self.n_heads:
            raise ValueError(f"{_LAYER}: n_heads must divide d_model {d_model}, got {n_heads}")
        point_count = self.n_heads * self.n_levels * self.n_points
        check_length(_LAYER, "2 * n_heads * n_levels * n_points", 2 * point_count)
        self.sampling_offsets = Linear(d_model, 2 * point_count, dtype=dtype)
        self.attention_weights = Linear(d_model, point_count, dtype=dtype)
        self.value_proj = Linear(d_model, d_model, dtype=dtype)
        self.output_proj = Linear(d_model, d_model, dtype=dtype)

        self.apply(mx.zeros_like)
        bound = math.sqrt(3 / d_model)
        for projection in (self.value_proj, self.output_proj):
            projection.weight = mx.random.uniform(-bound, bound, (d_model, d_model)).astype(dtype)
        # Each head has one direction. Its point k is at Chebyshev distance k, in pixels.
        angles = mx.arange(self.n_heads) * (2 * math.pi / self.n_heads)
        directions = mx.stack([mx.cos(angles), mx.sin(angles)], -1).reshape(-1, 1, 1, 2)
        directions /= mx.abs(directions).max(-1, keepdims=True)
        offsets = directions * mx.arange(1, self.n_points + 1)[:, None]
        self.sampling_offsets.bias = mx.repeat(offsets, self.n_levels, 1).flatten().astype(dtype)

    def forward(
        self,
        query: mx.array,
        reference_points: mx.array,
        input_flatten: mx.array,
        input_spatial_shapes: SpatialShapes,
        input_padding_mask: mx.array | None = None,
    ) -> mx.array:
        """Compute the attention output, of shape `(N, queries, d_model)`.

        Args:
            query: `(N, queries, d_model)`.
            reference_points: `(N, queries, n_levels, 2)`: x and y, where a map spans 0 to 1. Or
                boxes, with a width and a height as well. Its batch or level axis may have size 1.
            input_flatten: `(N, pixels, d_model)`: the concatenated maps, in row-major order.
            input_spatial_shapes: Each map's height and width, as ints.
            input_padding_mask: `(N, pixels)`, true for pixels to ignore.
        """
        levels = parse_levels(_LAYER, "input_spatial_shapes", input_spatial_shapes)
        self._validate_inputs(query, reference_points, input_flatten, levels, input_padding_mask)
        value = self.value_proj(input_flatten)
        if input_padding_mask is not None:
            value = mx.where(input_padding_mask[..., None], 0, value)
        shape = (*query.shape[:2], self.n_heads, self.n_levels, self.n_points)
        logits = self.attention_weights(query).reshape(*shape[:3], self.n_levels * self.n_points)
        weights = mx.softmax(logits, axis=-1, precise=True).reshape(shape)
        offsets = self.sampling_offsets(query).reshape(*shape, 2)
        anchors = reference_points.astype(mx.float32)[:, :, None, :, None]
        if anchors.shape[-1] == 2:
            normalized_offsets = offsets / mx.array([[level[::-1]] for level in levels], mx.float32)
        else:
            normalized_offsets = offsets * (anchors[..., 2:] / (2 * self.n_points))
        output = multi_scale_deformable_attention(
            mx.unflatten(value, -1, (self.n_heads, self.d_model // self.n_heads)),
            levels,
            anchors[..., :2] + normalized_offsets,
            weights,
        )
        return self.output_proj(output)

    def _validate_inputs(
        self,
        query: mx.array,
        reference_points: mx.array,
        input_flatten: mx.array,
        levels: tuple[tuple[int, ...], ...],
        mask: mx.array | None,
    ) -> None:
        for name, array in (
            ("query", query),
            ("reference_points", reference_points),
            ("input_flatten", input_flatten),
        ):
            get_float_dtype(_LAYER, name, array)
        if query.ndim != 3 or query.shape[-1] != self.d_model:
            raise ValueError(
                f"{_LAYER}: query must have shape (N, queries, {self.d_model}), got {query.shape}"
            )
        if len(levels) != self.n_levels:
            raise ValueError(
                f"{_LAYER}: input_spatial_shapes must hold {self.n_levels} levels, got {levels}"
            )
        batch, query_count = query.shape[:2]
        mask_shape = (batch, sum(height * width for height, width in levels))
        expected_shape = (*mask_shape, self.d_model)
        check_shape(_LAYER, "input_flatten", input_flatten, expected_shape, "N, pixels, d_model")
        valid_sizes = [(1, batch), (query_count,), (1, self.n_levels), (2, 4)]
        if reference_points.ndim != 4 or not all(
            map(tuple.__contains__, valid_sizes, reference_points.shape)
        ):
            raise ValueError(
                f"{_LAYER}: reference_points must have shape ({batch}, {query_count}, "
                f"{self.n_levels}, 2 or 4), got {reference_points.shape}"
            )
        if mask is not None:
            check_array(_LAYER, "input_padding_mask", mask)
            check_shape(_LAYER, "input_padding_mask", mask, mask_shape, "N, pixels")
            if mask.dtype != mx.bool_:
                raise TypeError(f"{_LAYER}: input_padding_mask must be bool, got {mask.dtype}")

    def _extra_repr(self) -> str:
        return format_attributes(self, "d_model", "n_levels", "n_heads", "n_points")
