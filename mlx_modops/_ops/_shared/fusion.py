"""Runs a sequence of layers, fusing each activation into the preceding norm as its epilogue."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn

from mlx_modops._gpu.self_test import expects_kernels
from mlx_modops._ops._shared.epilogue import Activation

_STOCK_ACTIVATIONS: dict[type, Activation] = {
    mlx.nn.ReLU: Activation("relu"),
    mlx.nn.ReLU6: Activation("relu6"),
    mlx.nn.SiLU: Activation("silu"),
}


class SupportsEpilogue:
    """A norm layer whose kernels support an activation epilogue."""

    def _forward_with_activation(self, input: mx.array, activation: Activation) -> mx.array:
        raise NotImplementedError


def run_sequential(modules: Sequence[Any], input: Any) -> Any:
    activation, can_fuse = None, expects_kernels()  # fusion only speeds up kernels
    for module, next_module in zip(modules, [*modules[1:], None], strict=False):
        if activation is not None:
            activation = None  # already applied by the preceding norm
        elif can_fuse and (activation := get_fusable_activation(module, next_module)) is not None:
            input = module._forward_with_activation(input, activation)
        else:
            input = module(input)
    return input


def get_fusable_activation(module: object, next_module: object) -> Activation | None:
    """The activation of `next_module`, if it can be fused into `module`."""
    if not (isinstance(module, SupportsEpilogue) and _is_unmodified(module)):
        return None
    if _is_unmodified(next_module):
        return getattr(next_module, "_activation", None)
    return _STOCK_ACTIVATIONS.get(type(next_module))


def _is_unmodified(module: object) -> bool:
    """Whether `module` is a layer of this library, neither subclassed nor patched by the user."""
    return type(module).__module__.startswith("mlx_modops.") and "forward" not in vars(module)
