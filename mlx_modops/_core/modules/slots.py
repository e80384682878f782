"""Lists a model's saved arrays under PyTorch's names."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn

from mlx_modops._core.modules.ties import get_tie

RUNNING_STATISTICS = ("running_mean", "running_var")


class Slot(NamedTuple):
    """An array's location: `holder[key]`, where `holder` is `layer` or a list or dict in it."""

    layer: mlx.nn.Module
    holder: Any
    key: str | int

    @property
    def array(self) -> mx.array:
        array: mx.array = self.holder[self.key]
        return array

    @property
    def parameter_id(self) -> Hashable:
        """Equal for all names of one parameter, whether it is tied or its module is shared."""
        return get_tie(self.holder, self.key) or (id(self.holder), self.key)

    @property
    def is_buffer(self) -> bool:
        if isinstance(self.holder, mlx.nn.BatchNorm):
            return self.key in RUNNING_STATISTICS
        return self.key in getattr(self.holder, "_buffers", ())


def iterate_slots(model: mlx.nn.Module) -> Iterator[tuple[str, Slot]]:
    """Each array that `model` saves. As in PyTorch, a module's own precede its children's."""
    return _iterate_holder(model, model, "")


def _iterate_holder(layer: mlx.nn.Module, holder: Any, prefix: str) -> Iterator[tuple[str, Slot]]:
    items = [
        (key, value)
        for key, value in (holder.items() if isinstance(holder, dict) else enumerate(holder))
        if holder is not layer or layer.valid_parameter_filter(layer, key, value)
    ]
    for key, value in items:
        if isinstance(value, mx.array):
            yield f"{prefix}{key}", Slot(layer, holder, key)
    for key, value in items:
        if isinstance(value, (dict, list)):
            is_unnamed = isinstance(holder, mlx.nn.Sequential) and key == "layers"
            owner = value if isinstance(value, mlx.nn.Module) else layer
            yield from _iterate_holder(owner, value, prefix if is_unnamed else f"{prefix}{key}.")
