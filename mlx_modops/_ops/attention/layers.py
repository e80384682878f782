"""The multi-head attention layer."""

import math
from functools import reduce
from typing import Any

import mlx.core as mx

from mlx_modops._core.arguments import (
    check_length,
    get_float_dtype,
    parse_flag,
    parse_float,
    parse_int,
)
from mlx_modops._core.modules.attribute_repr import format_attributes
from mlx_modops._core.modules.module import Layer
from mlx_modops._core.modules.weighted import parse_parameter_dtype
from mlx_modops._core.plans import run_cached_plan
from mlx_modops._ops.attention.functional import broadcast_in_float32, check_mask
from mlx_modops._ops.attention.kernels import Attention
from mlx_modops._ops.attention.op import add_seeds, plan_attention
from mlx_modops._ops.attention.reference import compute_weights
from mlx_modops._ops.linear.functional import linear
from mlx_modops._ops.linear.layers import Linear

_LAYER = "MultiheadAttention"


class MultiheadAttention(Layer):
    """Projects queries, keys and values, attends in `num_heads` heads, and projects the result.

    Args:
        embed_dim: The size of queries and results, a multiple of `num_heads`.
        num_heads: The number of heads into which the projections are split.
        dropout: The probability of dropping each attention weight, in training mode.
        bias: Whether the projections have biases.
        add_bias_kv: Whether to append a learned key and value, `bias_k` and `bias_v`.
        add_zero_attn: Whether to append a key and a value of zeros.
        kdim: The size of keys, `embed_dim` by default.
        vdim: The size of values, `embed_dim` by default. If either differs from `embed_dim`,
            `q_proj_weight`, `k_proj_weight` and `v_proj_weight` replace `in_proj_weight`.
        batch_first: Whether inputs are `(N, length, size)`, not `(length, N, size)`.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: None = None,
        dtype: mx.Dtype | None = None,
    ) -> None:
        super().__init__()
        self.embed_dim = size = parse_int(_LAYER, "embed_dim", embed_dim, minimum=1)
        self.num_heads = parse_int(_LAYER, "num_heads", num_heads, minimum=1)
        self.head_dim, remainder = divmod(size, self.num_heads)
        if remainder:
            raise ValueError(f"{_LAYER}: num_heads must divide embed_dim {size}, got {num_heads}")
        self.kdim = size if kdim is None else parse_int(_LAYER, "kdim", kdim, minimum=1)
        self.vdim = size if vdim is None else parse_int(_LAYER, "vdim", vdim, minimum=1)
        self.dropout = parse_float(_LAYER, "dropout", dropout, 0, 1)
        self.add_zero_attn = parse_flag(_LAYER, "add_zero_attn", add_zero_attn)
        self.batch_first = parse_flag(_LAYER, "batch_first", batch_first)
        dtype = parse_parameter_dtype(_LAYER, device, dtype)
        check_length(_LAYER, "3 * embed_dim", 3 * size)

        def sample_xavier_uniform(fan_out: int, fan_in: int) -> mx.array:
            bound = math.sqrt(6 / (fan_out + fan_in))
            return mx.random.uniform(-bound, bound, (fan_out, fan_in)).astype(dtype)

        is_packed = self.kdim == self.vdim == size
        self.in_proj_weight = sample_xavier_uniform(3 * size, size) if is_packed else None
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            None if is_packed else sample_xavier_uniform(size, each)
            for each in (size, self.kdim, self.vdim)
        )
        self.in_proj_bias = mx.zeros(3 * size, dtype) if parse_flag(_LAYER, "bias", bias) else None
        self.out_proj = Linear(size, size, bias, dtype=dtype)
        self.out_proj.bias = mx.zeros(size, dtype) if bias else None
        has_bias_kv = parse_flag(_LAYER, "add_bias_kv", add_bias_kv)
        self.bias_k, self.bias_v = (
            mx.random.normal((1, 1, size), scale=size**-0.5).astype(dtype) if has_bias_kv else None
            for _ in range(2)
        )

    def forward(
        self,
        query: mx.array,
        key: mx.array,
        value: mx.array,
        key_padding_mask: mx.array | None = None,
        need_weights: bool = True,
        attn_mask: mx.array | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[mx.array, mx.array | None]:
        """Attend from `L` queries to `S` keys. For unbatched input, no array has the `N` axis.

        Args:
            key_padding_mask: `(N, S)`. True means *masked out*. Floats are added to the scores.
            need_weights: Whether to return the weights. They are computed only if evaluated.
            attn_mask: `(L, S)` or `(N * num_heads, L, S)`, with the same convention.
            average_attn_weights: Whether weights are `(N, L, S)`, not `(N, num_heads, L, S)`.
            is_causal: A hint that `attn_mask` is the causal mask, which may then be omitted.

        Returns:
            The result, shaped as `query`, and the weights or None.
        """
        averages_weights = parse_flag(_LAYER, "average_attn_weights", average_attn_weights)
        self._check_inputs(query, key, value)
        is_batched = query.ndim == 3
        heads = [self._split_heads(each) for each in self._project_inputs(query, key, value)]
        batch_size, _, query_count, _ = heads[0].shape
        key_count = heads[1].shape[2]
        pair_shape = query_count, key_count
        padding_shape = (batch_size, key_count) if is_batched else (key_count,)
        masks = [
            _validate_mask(
                "attn_mask", attn_mask, pair_shape, (batch_size * self.num_heads, *pair_shape)
            ),
            _validate_mask("key_padding_mask", key_padding_mask, padding_shape),
        ]
        heads[1:] = map(self._append_extra_rows, heads[1:], (self.bias_k, self.bias_v))
        extra_keys = heads[1].shape[2] - key_count

        is_causal = parse_flag(_LAYER, "is_causal", is_causal)
        # As in PyTorch, the hint replaces a given mask only if `need_weights` is False.
        keeps_mask = parse_flag(_LAYER, "need_weights", need_weights) and attn_mask is not None
        if is_causal and (keeps_mask or key_padding_mask is not None or extra_keys):
            is_causal = False
            if attn_mask is None:
                masks[0] = mx.arange(key_count) > mx.arange(query_count)[:, None]
        mask = None if is_causal else self._merge_masks(masks[0], masks[1], batch_size, extra_keys)

        attention = Attention(self.head_dim**-0.5, is_causal, self.dropout * self.training)
        *heads, mask, seeds = add_seeds(_LAYER, attention, *heads, mask)
        attended = run_cached_plan(plan_attention, attention, (*heads, mask, seeds))
        order = (0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3)
        output = self.out_proj(attended.transpose(order).reshape(query.shape))
        if not need_weights:
            return output, None
        weights = compute_weights(attention, heads[0], heads[1], mask, seeds)
        weights = (weights.mean(axis=1) if averages_weights else weights).astype(output.dtype)
        return output, weights if is_batched else weights.squeeze(0)

    def _check_inputs(self, query: mx.array, key: mx.array, value: mx.array) -> None:
        for name, array in (("query", query), ("key", key), ("value", value)):
            get_float_dtype(_LAYER, name, array)
        batch_axis = 0 if self.batch_first else 1
        if not (
            query.ndim == key.ndim in (2, 3)
            and key.shape[:-1] == value.shape[:-1]
            and (query.ndim == 2 or query.shape[batch_axis] == key.shape[batch_axis])
            and (query.shape[-1], key.shape[-1], value.shape[-1])
            == (self.embed_dim, self.kdim, self.vdim)
        ):
            template = "(N, {}, {})" if self.batch_first else "({}, N, {})"
            shapes = ", ".join(map(template.format, "LSS", (self.embed_dim, self.kdim, self.vdim)))
            raise ValueError(
                f"{_LAYER}: with batch_first={self.batch_first}, query, key and value must have "
                f"shapes {shapes}, or all lack N, got {query.shape}, {key.shape}, {value.shape}"
            )

    def _project_inputs(self, *inputs: mx.array) -> list[mx.array]:
        """Three matmuls even for self-attention, so that each projection is contiguous."""
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weights: Any = separate if self.in_proj_weight is None else self.in_proj_weight.split(3)
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.split(3)
        projected = [*map(linear, inputs, weights, biases)]
        dtype = mx.result_type(*projected)
        return [each.astype(dtype) for each in projected]

    def _split_heads(self, array: mx.array) -> mx.array:
        """Reshape to (N, num_heads, length, head_dim)."""
        if array.ndim == 2 or not self.batch_first:
            array = array[None] if array.ndim == 2 else array.swapaxes(0, 1)
        return array.reshape(*array.shape[:2], self.num_heads, self.head_dim).swapaxes(1, 2)

    def _append_extra_rows(self, heads: mx.array, learned: mx.array | None) -> mx.array:
        """Append `learned` (`bias_k` or `bias_v`) and the zeros of `add_zero_attn`."""
        shape = (len(heads), self.num_heads, 1, self.head_dim)
        extras = [] if learned is None else [learned.reshape(shape[1:]).astype(heads.dtype)]
        extras += [mx.array(0, heads.dtype)] * self.add_zero_attn
        return mx.concatenate(
            [heads, *(broadcast_in_float32(each, shape) for each in extras)], axis=2
        )

    def _merge_masks(
        self,
        attn_mask: mx.array | None,
        key_padding_mask: mx.array | None,
        batch_size: int,
        extra_keys: int,
    ) -> mx.array | None:
        """One four-axis mask in the functional convention, with the appended keys unmasked."""
        masks = []
        if attn_mask is not None:
            leading = (batch_size, self.num_heads) if attn_mask.ndim == 3 else (1, 1)
            masks.append(attn_mask.reshape(*leading, *attn_mask.shape[-2:]))
        if key_padding_mask is not None:
            masks.append(key_padding_mask.reshape(batch_size, 1, 1, key_padding_mask.shape[-1]))
        if not masks:
            return None
        float_masks = [each for each in masks if each.dtype != mx.bool_]
        bool_masks = [each for each in masks if each.dtype == mx.bool_]
        mask = reduce(mx.add, float_masks) if float_masks else reduce(mx.logical_or, bool_masks)
        mask = mx.where(bool_masks[0], -math.inf, mask) if float_masks and bool_masks else mask
        mask = mx.pad(mask, [(0, 0)] * 3 + [(0, extra_keys)]) if extra_keys else mask
        return mask if float_masks else mx.logical_not(mask)

    def _extra_repr(self) -> str:
        options = format_attributes(self, "dropout", "batch_first")
        return f"{self.embed_dim}, {self.num_heads}, {options}"


def _validate_mask(name: str, mask: mx.array | None, *shapes: tuple[int, ...]) -> mx.array | None:
    if mask is not None:
        check_mask(_LAYER, name, mask)
        if mask.shape not in shapes:
            expected = " or ".join(map(str, shapes))
            raise ValueError(f"{_LAYER}: {name} must have shape {expected}, got {mask.shape}")
    return mask
