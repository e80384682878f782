"""Normalization layers. `weight` is initialized to ones, and `bias` to zeros."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import mlx.nn

from mlx_modops._core.arguments import PerAxis, get_float_dtype, parse_flag, parse_float, parse_int
from mlx_modops._core.frames import find_frame
from mlx_modops._core.layout import Layout
from mlx_modops._core.modules.attribute_repr import format_attributes
from mlx_modops._core.modules.module import Layer
from mlx_modops._core.modules.slots import RUNNING_STATISTICS
from mlx_modops._core.modules.weighted import parse_parameter_dtype
from mlx_modops._core.state.guards import Update
from mlx_modops._core.window import Shape
from mlx_modops._ops._shared.epilogue import IDENTITY, Activation
from mlx_modops._ops._shared.fusion import SupportsEpilogue
from mlx_modops._ops.norm.functional import (
    commit_statistics,
    layer_norm,
    normalize_channels,
    normalize_groups,
    parse_normalized_shape,
)

_BATCH_COUNT_KEY = "num_batches_tracked"


class _Norm(Layer):
    _buffers = frozenset({*RUNNING_STATISTICS, _BATCH_COUNT_KEY})

    def __init__(self, shape: Shape, eps: float, affine: bool, bias: bool, dtype: mx.Dtype) -> None:
        super().__init__()
        layer_name = type(self).__name__
        self.eps = parse_float(layer_name, "eps", eps, minimum=0)
        self.weight = mx.ones(shape, dtype) if affine else None
        self.bias = (
            mx.zeros(shape, dtype) if parse_flag(layer_name, "bias", bias) and affine else None
        )


class LayerNorm(_Norm):
    """Applies `functional.layer_norm`, with `weight` and `bias` of `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: PerAxis,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: None = None,
        dtype: mx.Dtype | None = None,
    ) -> None:
        layer_name = type(self).__name__
        shape = parse_normalized_shape(layer_name, normalized_shape)
        affine = parse_flag(layer_name, "elementwise_affine", elementwise_affine)
        super().__init__(shape, eps, affine, bias, parse_parameter_dtype(layer_name, device, dtype))
        self.normalized_shape = shape
        self.elementwise_affine = affine

    def forward(self, input: mx.array) -> mx.array:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def _extra_repr(self) -> str:
        return f"{self.normalized_shape}, {format_attributes(self, 'eps', 'elementwise_affine')}"


class _ChannelNorm(_Norm, SupportsEpilogue):
    def forward(self, input: mx.array) -> mx.array:
        return self._forward_with_activation(input, IDENTITY)


class GroupNorm(_ChannelNorm):
    """Applies `functional.group_norm`, with `weight` and `bias` `(num_channels,)`."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: None = None,
        dtype: mx.Dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        layer_name = type(self).__name__
        group_count = parse_int(layer_name, "num_groups", num_groups, minimum=1)
        channel_count = parse_int(layer_name, "num_channels", num_channels, minimum=0)
        if channel_count % group_count:
            raise ValueError(
                f"{layer_name}: num_groups must divide {channel_count} channels, got {group_count}"
            )
        affine = parse_flag(layer_name, "affine", affine)
        super().__init__(
            (channel_count,), eps, affine, bias, parse_parameter_dtype(layer_name, device, dtype)
        )
        self.num_groups, self.num_channels, self.affine = group_count, channel_count, affine

    def _forward_with_activation(self, input: mx.array, activation: Activation) -> mx.array:
        return normalize_groups(
            self._context, input, self.num_groups, self.weight, self.bias, self.eps, activation
        )

    def _extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, {format_attributes(self, 'eps', 'affine')}"


class TrackingNorm(_ChannelNorm):
    """A per-channel norm with optional running statistics."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: None = None,
        dtype: mx.Dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        layer_name = type(self).__name__
        shape = (parse_int(layer_name, "num_features", num_features, minimum=0),)
        dtype = parse_parameter_dtype(layer_name, device, dtype)
        affine = parse_flag(layer_name, "affine", affine)
        super().__init__(shape, eps, affine, bias, dtype)
        self.num_features, self.affine = shape[0], affine
        self.momentum = None if momentum is None else parse_float(layer_name, "momentum", momentum)
        self.track_running_stats = tracks_stats = parse_flag(
            layer_name, "track_running_stats", track_running_stats
        )
        self.running_mean = mx.zeros(shape) if tracks_stats else None
        self.running_var = mx.ones(shape) if tracks_stats else None
        self.num_batches_tracked = mx.array(0, mx.int64) if tracks_stats else None

    def __setitem__(self, key: str, value: Any) -> None:
        """Running statistics stay in float32, because half precision rounds small updates away."""
        if key in RUNNING_STATISTICS and getattr(value, "itemsize", None) == 2:
            if find_frame(mlx.nn.Module.set_dtype):
                return
            value = value.astype(mx.float32)
        super().__setitem__(key, value)

    def reset_running_stats(self) -> None:
        """Reset the running statistics and the batch count to their initial values."""
        if self.running_mean is not None:
            self.running_var = mx.ones_like(self.running_mean)
            self.running_mean = mx.zeros_like(self.running_mean)
        if self.num_batches_tracked is not None:
            self.num_batches_tracked = mx.array(0, mx.int64)

    def _check_input(self, input: mx.array, shapes: Mapping[int, str], is_batched: bool) -> None:
        """`shapes` maps each accepted rank to its shape pattern for the error message."""
        context = self._context
        layer_name, layout = context.op, context.layout
        get_float_dtype(layer_name, "input", input)

        def matches_layout(layout: Layout) -> bool:
            axis = -1 if layout.is_channels_last else int(is_batched)
            return input.ndim in shapes and input.shape[axis] == self.num_features

        if not matches_layout(layout):
            expected = context.format_shapes(" or ".join(dict.fromkeys(shapes.values())))
            raise ValueError(
                f"{layer_name}: input must have shape {expected} with "
                f"C = {self.num_features}, got {input.shape}"
                + layout.format_hint("input", matches_layout(layout.opposite))
            )

    def _normalize_batch(
        self,
        input: mx.array,
        reduces_batch: bool,
        uses_input_stats: bool,
        momentum: float,
        activation: Activation,
    ) -> tuple[mx.array, list[Update]]:
        """The channels-last output, and the updates of the running statistics."""
        uses_running_stats = self.track_running_stats or not uses_input_stats
        running = (self.running_mean, self.running_var) if uses_running_stats else (None, None)
        arrays = input, self.weight, self.bias, *running
        output, values = normalize_channels(
            self._context, arrays, reduces_batch, uses_input_stats, momentum, self.eps, activation
        )
        pairs = zip(RUNNING_STATISTICS, values, strict=False)
        return output, [Update(self, name, self[name], value) for name, value in pairs]

    def _extra_repr(self) -> str:
        options = format_attributes(self, "affine", "track_running_stats")
        return f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, {options}"


class BatchNormBase(TrackingNorm):
    def _get_input_shapes(self) -> dict[int, str]:
        shapes = {self._rank + 2: "(N | C | {spatial})"}
        return {2: "(N, C)", **shapes} if self._rank == 1 else shapes

    def _forward_with_activation(self, input: mx.array, activation: Activation) -> mx.array:
        self._check_input(input, self._get_input_shapes(), True)
        uses_input_stats = self.training or self.running_mean is None
        count = self.num_batches_tracked
        is_cumulative = self.momentum is None and count is not None
        momentum = 1 if is_cumulative else self.momentum or 0
        output, updates = self._normalize_batch(input, True, uses_input_stats, momentum, activation)
        if self.training and self.track_running_stats and count is not None:
            new_count = count + 1
            if is_cumulative:
                # A lazy op cannot read `count`, so compute the cumulative average outside the op.
                updates = [u._replace(new=u.old + (u.new - u.old) / new_count) for u in updates]
            updates.append(Update(self, _BATCH_COUNT_KEY, count, new_count))
        return commit_statistics(self._context, output, updates)


class _InstanceNorm(TrackingNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: None = None,
        dtype: mx.Dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias
        )

    def _forward_with_activation(self, input: mx.array, activation: Activation) -> mx.array:
        batched_rank = self._rank + 2
        is_batched = getattr(input, "ndim", 0) == batched_rank
        shapes = {batched_rank: "(N | C | {spatial})", batched_rank - 1: "(| C | {spatial})"}
        self._check_input(input, shapes, is_batched)
        uses_input_stats = self.training or not self.track_running_stats
        batch = input if is_batched else input[None]
        # As in PyTorch, batches are not counted, so `momentum=None` freezes the statistics.
        output, updates = self._normalize_batch(
            batch, not uses_input_stats, uses_input_stats, self.momentum or 0, activation
        )
        output = commit_statistics(self._context, output, updates)
        return output if batch is input else output.squeeze(0)


class BatchNorm1d(BatchNormBase):
    """Applies `functional.batch_norm` to `(N, C, L)` or `(N, C)`."""

    _rank = 1


class BatchNorm2d(BatchNormBase):
    """Applies `functional.batch_norm` to `(N, C, H, W)`."""

    _rank = 2


class BatchNorm3d(BatchNormBase):
    """Applies `functional.batch_norm` to `(N, C, D, H, W)`."""

    _rank = 3


class InstanceNorm1d(_InstanceNorm):
    """Applies `functional.instance_norm` to `(N, C, L)` or `(C, L)`."""

    _rank = 1


class InstanceNorm2d(_InstanceNorm):
    """Applies `functional.instance_norm` to `(N, C, H, W)` or `(C, H, W)`."""

    _rank = 2


class InstanceNorm3d(_InstanceNorm):
    """Applies `functional.instance_norm` to `(N, C, D, H, W)` or `(C, D, H, W)`."""

    _rank = 3
