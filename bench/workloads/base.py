"""The workload record, and helpers for its builders."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import torch

from mlx_modops import nn
from mlx_modops._ops._shared.records import make_functional
from mlx_modops._ops.conv.geometry import Convolution

type Shape = tuple[int, ...]
type MlxOp = Callable[..., mx.array]

# The standard deviation of sampling offsets, in pixels. Independent offsets defeat caches.
OFFSET_STD = 2.0


@dataclass(frozen=True)
class Workload:
    """One op on one set of channels-first shapes.

    Attributes:
        inputs: The shape and standard deviation of each differentiable input.
        call: `call(library, *arrays)` applies the op from a namespace such as `functional`.
        stock: MLX's own op, on channels-last arrays, or None if it has none.
        layer: Builds the op from a layer of `mlx_modops.nn`, if there is one.
        access_counts: For a bandwidth-bound op, how often forward and backward together must
            read or write each input. The output and its cotangent count once each.
        layout_free: Indices of the arrays without a channel axis to move. -1 is the output.
        prepare: Maps the random inputs to the arguments: the differentiable ones, then the rest.
        weight_index: The index of the input that is a layer's weight.
        stock_weight: Reorders that weight's channel axes for MLX's layout, if they differ.
        geometry: For a convolution, its shapes and whether it is transposed.
    """

    family: str
    name: str
    dtype: str
    inputs: list[tuple[Shape, float]]
    call: Callable[..., Any]
    stock: MlxOp | None = None
    layer: Callable[[], MlxOp] | None = None
    access_counts: tuple[int, ...] = ()
    layout_free: tuple[int, ...] = ()
    prepare: Callable[..., list[torch.Tensor]] | None = None
    weight_index: int | None = None
    stock_weight: MlxOp | None = None
    geometry: tuple[Convolution, bool] | None = None


def bind_op(op: str, **options: Any) -> Callable[..., Any]:
    """The `call` of an op whose arrays are its first arguments."""
    return lambda library, *arrays: getattr(library, op)(*arrays, **options)


def bind_layer(class_name: str, *names: str, **options: Any) -> Callable[[], MlxOp]:
    """The `layer` of a workload whose arrays after the input are the parameters `names`."""
    return lambda: make_functional(getattr(nn, class_name)(**options), *names)


def format_label(model: str, shape: Shape, *details: str) -> str:
    return f"{model}: " + ", ".join(filter(None, ["x".join(map(str, shape)), *details]))
