"""Subclasses of `mlx.nn`'s layers that compute the same results with this library's ops.

They need no initialization, so `accelerate` can change a layer's class and nothing else.
"""

import math
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, ClassVar

import mlx.core as mx
import mlx.nn as stock

from mlx_modops._core.arguments import FLOAT_DTYPES
from mlx_modops._core.layout import CHANNELS_LAST, SPATIAL_AXES
from mlx_modops._core.limits import INDEX_LIMIT
from mlx_modops._core.modules.slots import RUNNING_STATISTICS
from mlx_modops._core.op_context import OpContext
from mlx_modops._core.state.guards import Update
from mlx_modops._core.state.transforms import is_tracing
from mlx_modops._gpu.self_test import expects_kernels
from mlx_modops._interop.accelerate.dispatch import SwappedLayer
from mlx_modops._interop.accelerate.supported_shapes import (
    has_excess_output_padding,
    has_excess_pool_padding,
    is_conv_supported,
    is_pool_supported,
    is_resizable,
    needs_broadcast,
)
from mlx_modops._ops._shared.epilogue import IDENTITY, Activation, apply_activation
from mlx_modops._ops._shared.fusion import SupportsEpilogue
from mlx_modops._ops.embedding.functional import check_ids
from mlx_modops._ops.norm.functional import commit_statistics, normalize_channels, normalize_groups
from mlx_modops._ops.norm.nhwc_layers import normalize_interleaved_groups
from mlx_modops._ops.resize.functional import resize_with_options
from mlx_modops._ops.resize.nhwc_layers import parse_upsample_options
from mlx_modops.nhwc import functional

# A private entry of a half-precision `BatchNorm`, which is not saved.
_ROUNDING_ERRORS = "_rounding_errors"

# Below this element count, launch overhead makes our op no faster than MLX's fused op.
_MIN_ELEMENT_COUNT = 2**18


def _promote(x: mx.array, *others: mx.array | None) -> mx.array:
    present = [each for each in others if each is not None]
    return x.astype(mx.result_type(x, *present))


def _get_affine_operands(
    layer: stock.Module, x: mx.array
) -> tuple[mx.array, mx.array | None, mx.array | None]:
    """The input, weight and bias. In MLX, float32 parameters widen half-precision input."""
    weight, bias = layer.get("weight"), layer.get("bias")
    return _promote(x, weight, bias), weight, bias


class _Conv(SwappedLayer):
    _function: ClassVar[Callable[..., mx.array]]

    def _needs_stock(self, x: mx.array) -> bool:
        shape = self["weight"].shape
        return (
            super()._needs_stock(x)
            or needs_broadcast(self.get("bias"), shape[0])
            or not is_conv_supported(type(self).__name__, x.shape, shape, *_get_conv_options(self))
        )

    def _call_own_op(self, x: mx.array) -> mx.array:
        window = self.stride, self.padding, self.dilation
        return self._function(x, self.weight, self.get("bias"), *window, getattr(self, "groups", 1))


class _ConvTranspose(_Conv):
    def _call_own_op(self, x: mx.array) -> mx.array:
        window = self.stride, self.padding, self.output_padding
        return self._function(x, self.weight, self.get("bias"), *window, dilation=self.dilation)

    @staticmethod
    def get_swap_blocker(layer: stock.Module) -> str | None:
        if has_excess_output_padding(layer.output_padding, layer.stride, layer.dilation):
            return "its output_padding is no less than its stride and dilation"
        return None


def _get_conv_options(layer: stock.Module) -> list[Any]:
    """Hashable, and read at each call, as a model may set them for each input."""
    options = map((vars(layer) | layer).get, ("stride", "padding", "dilation", "output_padding"))
    return [tuple(each) if isinstance(each, list) else each for each in options]


class _Pool(SwappedLayer):
    _function: ClassVar[Callable[..., mx.array]]

    def _is_faster(self, x: mx.array) -> bool:
        return expects_kernels() or self._kernel_size != self._stride

    def _needs_stock(self, x: mx.array) -> bool:
        options = (tuple(self[name]) for name in ("_kernel_size", "_stride", "_padding"))
        return super()._needs_stock(x) or not is_pool_supported(x.shape, *options)

    def _call_own_op(self, x: mx.array) -> mx.array:
        return self._function(x, self._kernel_size, self._stride, [low for low, _ in self._padding])

    @staticmethod
    def get_swap_blocker(layer: stock.Module) -> str | None:
        if has_excess_pool_padding(layer._kernel_size, layer._padding):
            return "its padding is uneven, or over half its kernel_size"
        return None


class _MaxPool(_Pool):
    def _accumulates_in_half(self) -> bool:
        """Only the gradient accumulates, and only where windows overlap."""
        return self._kernel_size != self._stride and is_tracing()


class _AvgPool(_Pool):
    def _accumulates_in_half(self) -> bool:
        return True


class _ChannelNorm(SwappedLayer, SupportsEpilogue):
    @property
    def _context(self) -> OpContext:
        return OpContext(type(self).__name__, CHANNELS_LAST)

    def _needs_stock(self, x: mx.array) -> bool:
        # An `eps` or a `momentum` is an entry of the layer only if it is an array.
        if super()._needs_stock(x) or x.ndim < 2 or "eps" in self or "momentum" in self:
            return True
        names = "weight", "bias", *RUNNING_STATISTICS
        return any(needs_broadcast(self.get(name), x.shape[-1]) for name in names)

    def _accumulates_in_half(self) -> bool:
        return True

    def _call_own_op(self, x: mx.array) -> mx.array:
        return self._normalize_input(x, IDENTITY)

    def _forward_with_activation(self, input: mx.array, activation: Activation) -> mx.array:
        if self._uses_own_op(input):
            return self._normalize_input(input, activation)
        return apply_activation(activation, self._call_stock(input))[0]

    def _normalize_input(self, x: mx.array, activation: Activation) -> mx.array:
        raise NotImplementedError


class Conv1d(_Conv, stock.Conv1d):
    _function = staticmethod(functional.conv1d)


class Conv2d(_Conv, stock.Conv2d):
    _function = staticmethod(functional.conv2d)


class Conv3d(_Conv, stock.Conv3d):
    _function = staticmethod(functional.conv3d)


class ConvTranspose1d(_ConvTranspose, stock.ConvTranspose1d):
    _function = staticmethod(functional.conv_transpose1d)


class ConvTranspose2d(_ConvTranspose, stock.ConvTranspose2d):
    _function = staticmethod(functional.conv_transpose2d)


class ConvTranspose3d(_ConvTranspose, stock.ConvTranspose3d):
    _function = staticmethod(functional.conv_transpose3d)


class MaxPool1d(_MaxPool, stock.MaxPool1d):
    _function = staticmethod(functional.max_pool1d)


class MaxPool2d(_MaxPool, stock.MaxPool2d):
    _function = staticmethod(functional.max_pool2d)


class MaxPool3d(_MaxPool, stock.MaxPool3d):
    _function = staticmethod(functional.max_pool3d)


class AvgPool1d(_AvgPool, stock.AvgPool1d):
    _function = staticmethod(functional.avg_pool1d)


class AvgPool2d(_AvgPool, stock.AvgPool2d):
    _function = staticmethod(functional.avg_pool2d)


class AvgPool3d(_AvgPool, stock.AvgPool3d):
    _function = staticmethod(functional.avg_pool3d)

    def _needs_stock(self, x: mx.array) -> bool:
        """PyTorch refuses a window that is larger than the unpadded volume."""
        lengths = zip(x.shape[1:-1], self._kernel_size, strict=False)
        return super()._needs_stock(x) or any(length < size for length, size in lengths)


class BatchNorm(_ChannelNorm, stock.BatchNorm):
    def _is_faster(self, x: mx.array) -> bool:
        return expects_kernels() or self.training

    def _needs_stock(self, x: mx.array) -> bool:
        if super()._needs_stock(x) or x.ndim > 4:
            return True
        if self.training:
            return False
        if self.track_running_stats:
            # After a parent's `unfreeze`, MLX gives the statistics a gradient, which ours lacks.
            return not self._no_grad.issuperset(RUNNING_STATISTICS)
        return math.prod(x.shape[:-1]) == 1

    def _normalize_input(self, x: mx.array, activation: Activation) -> mx.array:
        tracks_stats = self.track_running_stats
        uses_input_stats = self.training or not tracks_stats
        running = [self[name] if tracks_stats else None for name in RUNNING_STATISTICS]
        if not uses_input_stats:
            x = _promote(x, *running)
        elif tracks_stats:
            running = [_promote(self[name], x) for name in RUNNING_STATISTICS]
            if any(each is not None and each.itemsize == 2 for each in running):
                return self._normalize_with_compensation(x, running, activation)
        return self._commit_statistics(*self._normalize(x, running, uses_input_stats, activation))

    def _normalize(
        self,
        x: mx.array,
        running: Sequence[mx.array | None],
        uses_input_stats: bool,
        activation: Activation,
    ) -> tuple[mx.array, Sequence[mx.array]]:
        arrays = *_get_affine_operands(self, x), *running
        return normalize_channels(
            self._context, arrays, True, uses_input_stats, self.momentum, self.eps, activation
        )

    def _normalize_with_compensation(
        self, x: mx.array, running: Sequence[Any], activation: Activation
    ) -> mx.array:
        """Compensated (Kahan) update, as half precision would round small updates away."""
        errors = self.get(_ROUNDING_ERRORS, mx.zeros((2, x.shape[-1])))
        rounded = mx.stack([*running])
        exact = rounded + errors
        # Discard errors that are stale because other statistics have been loaded.
        exact = mx.where(exact.astype(rounded.dtype) == rounded, exact, rounded)
        output, float32_values = self._normalize(x, [exact[0], exact[1]], True, activation)
        if not float32_values:  # an empty batch
            return output
        values = [new.astype(old.dtype) for new, old in zip(float32_values, running, strict=True)]
        new_errors = mx.stack([*float32_values]) - mx.stack(values)
        update = Update(self, _ROUNDING_ERRORS, errors, new_errors)
        return self._commit_statistics(output, values, update)

    def _call_stock(self, x: Any) -> Any:
        """Runs on a copy, so that the update passes the same transform checks as our op's."""
        if not (self.training and self.track_running_stats):
            return super()._call_stock(x)
        layer = copy(self)
        output = super(BatchNorm, layer)._call_stock(x)
        values = [layer[name] for name in RUNNING_STATISTICS]
        return self._commit_statistics(output, values)

    def _commit_statistics(
        self, output: mx.array, values: Sequence[mx.array], *others: Update
    ) -> mx.array:
        pairs = zip(RUNNING_STATISTICS, values, strict=False)
        updates = [Update(self, name, self[name], value) for name, value in pairs]
        return commit_statistics(self._context, output, [*updates, *others])


class InstanceNorm(_ChannelNorm, stock.InstanceNorm):
    def _needs_stock(self, x: mx.array) -> bool:
        return super()._needs_stock(x) or math.prod(x.shape[1:-1]) == 1

    def _normalize_input(self, x: mx.array, activation: Activation) -> mx.array:
        arrays = *_get_affine_operands(self, x), None, None
        return normalize_channels(self._context, arrays, False, True, 0, self.eps, activation)[0]


class GroupNorm(_ChannelNorm, stock.GroupNorm):
    def _is_faster(self, x: mx.array) -> bool:
        return expects_kernels() or self.pytorch_compatible

    def _needs_stock(self, x: mx.array) -> bool:
        """MLX accepts groups of one value and, without parameters, groups that span pixels."""
        if super()._needs_stock(x) or x.size == self.num_groups:
            return True
        return "weight" not in self and x.shape[-1] % self.num_groups != 0

    def _normalize_input(self, x: mx.array, activation: Activation) -> mx.array:
        x, weight, bias = _get_affine_operands(self, x)
        normalize = normalize_groups if self.pytorch_compatible else normalize_interleaved_groups
        return normalize(self._context, x, self.num_groups, weight, bias, self.eps, activation)


class LayerNorm(SwappedLayer, stock.LayerNorm):
    def _is_faster(self, x: mx.array) -> bool:
        return expects_kernels() and x.size >= _MIN_ELEMENT_COUNT

    def _needs_stock(self, x: mx.array) -> bool:
        return super()._needs_stock(x) or x.ndim == 0 or "eps" in self

    def _accumulates_in_half(self) -> bool:
        """Only the gradients accumulate in half precision."""
        return is_tracing()

    def _call_own_op(self, x: mx.array) -> mx.array:
        x, weight, bias = _get_affine_operands(self, x)
        return functional.layer_norm(x, x.shape[-1:], weight, bias, self.eps)


class Upsample(SwappedLayer, stock.Upsample):
    def _is_faster(self, x: mx.array) -> bool:
        return expects_kernels() or self.mode != "nearest"

    def _needs_stock(self, x: mx.array) -> bool:
        """A model may set the scale for each input."""
        if super()._needs_stock(x) or x.ndim - 2 not in SPATIAL_AXES or self.get_swap_blocker(self):
            return True
        axes = zip(x.shape[1:-1], _get_scales(self, x.ndim - 2), strict=False)
        return not is_resizable(x.shape, [int(length * scale) for length, scale in axes])

    def _accumulates_in_half(self) -> bool:
        """Only the gradient accumulates in half precision."""
        return is_tracing()

    def _call_own_op(self, x: mx.array) -> mx.array:
        if self.mode == "nearest":
            # Sampling at pixel centers, a rounding error never selects an adjacent pixel.
            options = "nearest-exact", False, False
        else:
            options = self.mode, self.align_corners, self.antialias
            x = x.astype(mx.result_type(x, mx.float32))  # as MLX's filters have float32 weights
        return resize_with_options(
            OpContext("Upsample", CHANNELS_LAST),
            x,
            parse_upsample_options,
            self.scale_factor,
            *options,
        )

    @staticmethod
    def get_swap_blocker(layer: stock.Module) -> str | None:
        is_aligned = layer.align_corners and layer.mode != "nearest"
        if not is_aligned and any(scale % 1 for scale in _get_scales(layer, 1)):
            return "at a fractional scale, MLX samples other positions than PyTorch does"
        return None


def _get_scales(layer: stock.Module, rank: int) -> Sequence[float]:
    scale = layer.scale_factor
    return scale if isinstance(scale, tuple | list) else (scale,) * rank


class Embedding(SwappedLayer, stock.Embedding):
    def __call__(self, x: Any) -> Any:
        """MLX indexes by a list as by an array, so its ids can repeat too."""
        return super().__call__(mx.array(x) if isinstance(x, list) else x)

    def _is_faster(self, x: mx.array) -> bool:
        return expects_kernels() and x.size * self.weight.shape[-1] >= _MIN_ELEMENT_COUNT

    def _needs_stock(self, x: mx.array) -> bool:
        weight = self.weight
        if weight.ndim != 2 or weight.dtype not in FLOAT_DTYPES:
            return True
        return max(weight.size, x.size * weight.shape[1]) > INDEX_LIMIT

    def _accumulates_in_half(self) -> bool:
        """Only the gradient accumulates in half precision."""
        return is_tracing()

    def _call_stock(self, x: Any) -> Any:
        """Never in float32, which would copy the whole table for each lookup."""
        return stock.Embedding.__call__(self, x)

    def _call_own_op(self, x: mx.array) -> mx.array:
        check_ids("Embedding", x)
        if mx.issubdtype(x.dtype, mx.signedinteger):
            # In MLX, a negative id counts from the end.
            x = mx.where(x < 0, x + mx.array(len(self.weight), mx.int32), x)
        return functional.embedding(x, self.weight)


# Maps each stock class to its replacement, whose last base class it is.
REPLACEMENTS: dict[type, type[SwappedLayer]] = {
    each.__bases__[-1]: each
    for each in (
        *(Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d),
        *(MaxPool1d, MaxPool2d, MaxPool3d, AvgPool1d, AvgPool2d, AvgPool3d),
        *(BatchNorm, InstanceNorm, GroupNorm, LayerNorm, Upsample, Embedding),
    )
}
