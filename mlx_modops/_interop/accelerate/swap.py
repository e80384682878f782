"""Swaps the stock layers of an existing model for subclasses that run this library's ops."""

from collections import Counter
from dataclasses import dataclass

import mlx.nn

from mlx_modops._interop.accelerate.dispatch import SwappedLayer
from mlx_modops._interop.accelerate.layers import REPLACEMENTS
from mlx_modops._ops._shared.fusion import get_fusable_activation
from mlx_modops.nhwc.nn import Sequential


@dataclass(frozen=True)
class Report:
    """What `accelerate` did, by each layer's name in the model. Print it for a summary.

    Attributes:
        swapped: The class of each layer that now runs on this library.
        left: For each other convolution, pool, norm, `Upsample` and `Embedding`, the reason.
    """

    swapped: dict[str, str]
    left: dict[str, str]

    def __str__(self) -> str:
        counts = ", ".join(f"{n} {name}" for name, n in Counter(self.swapped.values()).items())
        lines = [f"Left {name or 'the model'}: {reason}." for name, reason in self.left.items()]
        return "\n".join([f"Swapped {counts or 'nothing'}.", *lines])


def accelerate(model: mlx.nn.Module) -> Report:
    """Makes a model's stock convolutions, pools, norms, `Upsample`s and `Embedding`s faster.

    Each such layer stays the same object, with the same arrays and settings, and becomes an
    instance of a subclass. Results and gradients stay the same up to rounding, except that the
    first of a window's tied maxima may take the whole gradient, and that sums of
    half-precision values run in float32. A `Sequential` is swapped if it has a norm and then a
    `ReLU`, `ReLU6` or `SiLU`, which then run as one op.

    Call this before `mx.compile`. Afterwards, `mx.export_function` needs `exportable(model)`, and
    shapeless compilation refuses the model.
    """
    if not isinstance(model, mlx.nn.Module):
        raise TypeError(f"accelerate: model must be an mlx.nn.Module, got {type(model).__name__}")
    report = Report({}, {})
    layers = sorted(model.named_modules(), key=lambda named: named[0])
    for name, layer in layers:
        if not issubclass(type(layer), (*REPLACEMENTS, mlx.nn.RMSNorm)):
            continue
        if reason := _get_skip_reason(layer):
            report.left[name] = reason
        else:
            layer.__class__ = REPLACEMENTS.get(type(layer), type(layer))
            report.swapped[name] = type(layer).__name__
    for name, layer in layers:
        is_sequential = type(layer) in (mlx.nn.Sequential, Sequential)
        if is_sequential and any(map(get_fusable_activation, layer.layers, layer.layers[1:])):
            layer.__class__ = Sequential
            report.swapped[name] = Sequential.__name__
    return report


def _get_skip_reason(layer: mlx.nn.Module) -> str | None:
    layer_class = type(layer)
    if isinstance(layer, SwappedLayer):
        return None
    if isinstance(layer, mlx.nn.RMSNorm):
        return "this library has no RMSNorm"
    if layer_class not in REPLACEMENTS:
        return f"{layer_class.__name__} is a subclass, which may compute something else"
    return REPLACEMENTS[layer_class].get_swap_blocker(layer)
