"""Folds the magnitude and direction of `weight_norm` into the weight that they define."""

from collections.abc import Collection
from functools import partial

import numpy as np

from mlx_modops._interop.checkpoints.dtypes import NumPyArray
from mlx_modops._interop.checkpoints.tensors import LazyTensor, Tensor


def list_pair_names(name: str) -> list[tuple[str, str]]:
    """The names in `torch.nn.utils.weight_norm`, and in its parametrization."""
    path, dot, last = name.rpartition(".")
    original = f"{path}{dot}parametrizations.{last}.original"
    return [(f"{name}_g", f"{name}_v"), (f"{original}0", f"{original}1")]


def fold_weight_norm(tensors: dict[str, Tensor], parameter_names: Collection[str]) -> None:
    """Replaces each pair in `tensors`, unless the model has the pair's own names."""
    for name in parameter_names:
        for pair in list_pair_names(name):
            if name in tensors or any(each in parameter_names for each in pair):
                continue
            magnitude, direction = map(tensors.get, pair)
            if not (isinstance(magnitude, LazyTensor) and isinstance(direction, LazyTensor)):
                continue
            shape = magnitude.shape or (1,) * len(direction.shape)
            if len(shape) == len(direction.shape) and all(
                n in (1, m) for n, m in zip(shape, direction.shape, strict=True)
            ):
                axes = tuple(axis for axis, n in enumerate(shape) if n == 1)
                data_id = magnitude.data_id, direction.data_id
                read_values = partial(_compute_weight, magnitude, direction, axes)
                tensors[name] = LazyTensor(direction.shape, direction.dtype, data_id, read_values)
                del tensors[pair[0]], tensors[pair[1]]


def _compute_weight(
    magnitude: LazyTensor, direction: LazyTensor, axes: tuple[int, ...]
) -> NumPyArray:
    values = direction.read_values()
    values = values.astype(np.promote_types(values.dtype, np.float64))
    norms = np.sqrt(np.square(np.abs(values)).sum(axes, keepdims=True))
    return np.asarray(values * (magnitude.read_values() / norms))
