"""Norm layers with the arguments of `mlx.nn`. They accept up to three spatial axes."""

import mlx.core as mx

from mlx_modops._core.arguments import (
    check_addressable,
    get_float_dtype,
    parse_flag,
    parse_float,
    parse_int,
)
from mlx_modops._core.modules.attribute_repr import format_attributes
from mlx_modops._core.modules.module import ChannelsLast
from mlx_modops._core.op_context import OpContext
from mlx_modops._ops._shared.epilogue import Activation
from mlx_modops._ops.norm import layers
from mlx_modops._ops.norm.functional import normalize_channels, normalize_groups
from mlx_modops._ops.norm.layers import BatchNormBase, TrackingNorm


class BatchNorm(ChannelsLast, BatchNormBase):
    """Applies `nhwc.functional.batch_norm` to `(N, ..., C)`. It has no `num_batches_tracked`."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        momentum = parse_float(type(self).__name__, "momentum", momentum)
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.num_batches_tracked = None

    def _get_input_shapes(self) -> dict[int, str]:
        return dict.fromkeys(range(2, 6), "(N | C | ...)")


class InstanceNorm(ChannelsLast, TrackingNorm):
    """Applies `nhwc.functional.instance_norm` to `(N, ..., C)`."""

    def __init__(self, dims: int, eps: float = 1e-5, affine: bool = False) -> None:
        super().__init__(dims, eps, affine=affine, track_running_stats=False)
        self.dims = self.num_features

    def _forward_with_activation(self, input: mx.array, activation: Activation) -> mx.array:
        self._check_input(input, dict.fromkeys(range(3, 6), "(N | C | ...)"), True)
        return self._normalize_batch(input, False, True, 0, activation)[0]

    def _extra_repr(self) -> str:
        return f"{self.dims}, {format_attributes(self, 'eps', 'affine')}"


class GroupNorm(ChannelsLast, layers.GroupNorm):
    """Normalizes each group of channels of each sample of `(N, ..., C)`.

    With `pytorch_compatible`, a group's channels are adjacent. Otherwise, as in `mlx.nn`, they are
    interleaved with a stride of `num_groups`.
    """

    def __init__(
        self,
        num_groups: int,
        dims: int,
        eps: float = 1e-5,
        affine: bool = True,
        pytorch_compatible: bool = False,
    ) -> None:
        super().__init__(num_groups, dims, eps, affine)
        self.dims = self.num_channels
        self.pytorch_compatible = parse_flag(
            self._context.op, "pytorch_compatible", pytorch_compatible
        )

    def _forward_with_activation(self, input: mx.array, activation: Activation) -> mx.array:
        normalize = normalize_groups if self.pytorch_compatible else normalize_interleaved_groups
        return normalize(
            self._context, input, self.num_groups, self.weight, self.bias, self.eps, activation
        )

    def _extra_repr(self) -> str:
        return f"{super()._extra_repr()}, {format_attributes(self, 'pytorch_compatible')}"


class LayerNorm(layers.LayerNorm):
    """Applies `functional.layer_norm` over the last axis."""

    def __init__(
        self, dims: int, eps: float = 1e-5, affine: bool = True, bias: bool = True
    ) -> None:
        super().__init__(parse_int("LayerNorm", "dims", dims, minimum=0), eps, affine, bias)
        self.dims = dims


def normalize_interleaved_groups(
    context: OpContext,
    input: mx.array,
    num_groups: int,
    weight: mx.array | None,
    bias: mx.array | None,
    eps: float,
    activation: Activation,
) -> mx.array:
    """As channels-last `normalize_groups`, but channel `c` is in group `c % num_groups`."""
    get_float_dtype(context.op, "input", input)
    channels = input.shape[-1] if input.ndim > 1 and input.size else num_groups
    if channels % num_groups or num_groups in (1, channels):
        # Interleaved and adjacent groups are then identical, or raise the same error.
        return normalize_groups(context, input, num_groups, weight, bias, eps, activation)
    check_addressable(context.op, input=input.shape)
    grouped = input.reshape(len(input), -1, num_groups)
    if weight is None and bias is None:
        output = normalize_groups(context, grouped, num_groups, None, None, eps, activation)
        return output.reshape(input.shape)
    normalized = normalize_groups(context, grouped, num_groups, None, None, eps)
    # With mean 0, variance 1 and eps 0, batch norm is only the affine transform.
    arrays = normalized.reshape(input.shape), weight, bias, mx.zeros(channels), mx.ones(channels)
    return normalize_channels(context, arrays, True, False, 0, 0, activation)[0]
