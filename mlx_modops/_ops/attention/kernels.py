"""Launch plans for the FlashAttention kernels."""

import math
from typing import NamedTuple

import mlx.core as mx

from mlx_modops._core.autodiff import Arrays
from mlx_modops._core.kernel_mode import allows_tf32
from mlx_modops._core.layout import make_row_major
from mlx_modops._core.rng import compute_drop_threshold, compute_keep_scale
from mlx_modops._core.window import Shape
from mlx_modops._gpu import dialects
from mlx_modops._gpu.launcher import (
    SIMD_WIDTH,
    Launch,
    ceil_div,
    fill_optional,
    get_dummy_array,
    get_vector_width,
)

# The widest register tile of one SIMD group. A wider head is split across two SIMD groups.
_MAX_TILE_COLUMNS = 128
MAX_HEAD_SIZE = 2 * _MAX_TILE_COLUMNS

# SIMD groups per core at the maximum register allocation.
_RESIDENT_SIMD_GROUPS = 8
# Up to this head size, one kernel has the registers for the gradients of both keys and values.
_MAX_NARROW_HEAD_SIZE = 64


class Attention(NamedTuple):
    scale: float
    is_causal: bool
    dropout: float


class Variant(NamedTuple):
    """The compile-time parameters of the kernels."""

    dtype: mx.Dtype
    key_size: int
    value_size: int
    mask_dtype: mx.Dtype | None
    is_causal: bool
    has_dropout: bool
    allows_tf32: bool

    @classmethod
    def from_inputs(
        cls, attention: Attention, query: mx.array, value: mx.array, mask: mx.array | None
    ) -> "Variant":
        return cls(
            query.dtype,
            query.shape[-1],
            value.shape[-1],
            None if mask is None else mask.dtype,
            attention.is_causal,
            attention.dropout > 0,
            query.dtype == mx.float32 and allows_tf32(),
        )

    @property
    def has_additive_mask(self) -> bool:
        return self.mask_dtype is not None and self.mask_dtype != mx.bool_


class Plan(NamedTuple):
    """The launches for fixed shapes. Each pass takes query, key, value, mask and seeds."""

    forward_launch: Launch
    query_gradient_launch: Launch
    mask_gradient_launch: Launch
    key_gradient_launches: list[Launch]

    def forward(self, *inputs: mx.array) -> Arrays:
        """The output, then the arrays saved for backward: the output and the row statistics."""
        output, statistics = self.forward_launch(*_fill_buffers(*inputs))
        return [output, output, statistics]

    def compute_gradients(self, cotangent: mx.array, saved: Arrays, *inputs: mx.array) -> Arrays:
        """The query, key and value gradients."""
        arrays, cotangent = _fill_buffers(*inputs), make_row_major(cotangent)
        saved = saved or self.forward_launch(*arrays)
        query_gradient, statistics = self.query_gradient_launch(*arrays, *saved, cotangent)
        results = [run(*arrays[:4], statistics, cotangent) for run in self.key_gradient_launches]
        return [query_gradient, results[0][0], results[-1][1]]

    def compute_mask_gradient(
        self, cotangent: mx.array, saved: Arrays, *inputs: mx.array
    ) -> Arrays:
        arrays = _fill_buffers(*inputs)
        saved = saved or self.forward_launch(*arrays)
        return self.mask_gradient_launch(*arrays, *saved, cotangent)[1:]


def _fill_buffers(
    query: mx.array, key: mx.array, value: mx.array, mask: mx.array | None, seeds: mx.array | None
) -> Arrays:
    return [
        query,
        key,
        value,
        fill_optional(mask, query),
        fill_optional(seeds, get_dummy_array(mx.uint32)),
    ]


def plan_launches(
    attention: Attention, variant: Variant, query_shape: Shape, key_shape: Shape, mask_shape: Shape
) -> Plan:
    register_tile_rows = dialects.get_dialect().register_tile_rows
    dtype, head_size = variant.dtype, max(variant.key_size, variant.value_size)
    is_narrow = head_size <= _MAX_NARROW_HEAD_SIZE
    slice_count = ceil_div(head_size, _MAX_TILE_COLUMNS)
    # Panels of wide heads take longer to load, so more SIMD groups reuse each.
    simd_group_count = _RESIDENT_SIMD_GROUPS // (1 + is_narrow)
    strides = {
        f"mask_{name}_stride": math.prod(mask_shape[axis + 1 :]) * (mask_shape[axis] > 1)
        for axis, name in enumerate(("sample", "head", "query", "key"))
    }

    def plan_launch(
        name: str,
        inputs: str,
        tiled_shape: Shape,
        outputs: dict[str, tuple[Shape, mx.Dtype]],
        **constants: bool,
    ) -> Launch:
        tile_count = ceil_div(tiled_shape[2], simd_group_count // slice_count * register_tile_rows)
        return Launch.plan(
            f"attention_{name}",
            inputs=f"query key value mask {inputs}".split(),
            outputs=outputs,
            constants={
                "T": dtype,
                "Mask": variant.mask_dtype or dtype,
                "KEY_SIZE": variant.key_size,
                "VALUE_SIZE": variant.value_size,
                "WIDTH": get_vector_width(dtype, variant.key_size, variant.value_size),
                "REGISTER_TILE_ROWS": register_tile_rows,
                "PANEL_BYTES": 128 if is_narrow else 64 // slice_count,
                "SLICES": slice_count,
                "HAS_MASK": variant.mask_dtype is not None,
                "HAS_ADDITIVE_MASK": variant.has_additive_mask,
                "IS_CAUSAL": variant.is_causal,
                "HAS_DROPOUT": variant.has_dropout,
                "ALLOWS_TF32": variant.allows_tf32,
                **constants,
            },
            sizes={
                "query_count": query_shape[2],
                "key_count": key_shape[2],
                "head_count": query_shape[1],
                "heads_per_key": query_shape[1] // key_shape[1],
                "tile_count": tile_count,
                "drop_threshold": compute_drop_threshold(attention.dropout),
                **strides,
            },
            scalars={"scale": attention.scale, "keep_scale": compute_keep_scale(attention.dropout)},
            thread_count=tiled_shape[0]
            * tiled_shape[1]
            * tile_count
            * simd_group_count
            * SIMD_WIDTH,
            group_size=simd_group_count * SIMD_WIDTH,
            resident_groups=_RESIDENT_SIMD_GROUPS // simd_group_count,
            zero_outputs=constants.get("FOR_MASK", False),
        )

    def plan_query_gradient(for_mask: bool) -> Launch:
        gradient_shape = (1,) if for_mask else query_shape
        auxiliary_shape = mask_shape if for_mask else (*query_shape[:3], 4)
        outputs = {"gradient": (gradient_shape, dtype), "auxiliary": (auxiliary_shape, mx.float32)}
        inputs = "seeds output saved cotangent"
        return plan_launch("query_gradient", inputs, query_shape, outputs, FOR_MASK=for_mask)

    def plan_key_gradient(for_keys: bool, for_values: bool) -> Launch:
        outputs = {
            "key_gradient": (key_shape if for_keys else (1,), dtype),
            "value_gradient": ((*key_shape[:3], variant.value_size) if for_values else (1,), dtype),
        }
        flags = {"FOR_KEYS": for_keys, "FOR_VALUES": for_values}
        return plan_launch("key_gradient", "statistics cotangent", key_shape, outputs, **flags)

    forward_outputs = {
        "output": ((*query_shape[:3], variant.value_size), dtype),
        "saved": ((*query_shape[:3], 2), mx.float32),
    }
    key_passes = [(True, True)] if is_narrow else [(True, False), (False, True)]
    return Plan(
        plan_launch("forward", "seeds", query_shape, forward_outputs),
        plan_query_gradient(for_mask=False),
        plan_query_gradient(for_mask=True),
        [plan_key_gradient(*flags) for flags in key_passes],
    )
