"""Converts a checkpoint's values to the dtype of a parameter."""

import mlx.core as mx
import numpy as np

from mlx_modops._interop.checkpoints.dtypes import NumPyArray
from mlx_modops._interop.checkpoints.tensors import LazyTensor, get_mlx_dtype_name


def convert_dtype(tensor: LazyTensor, dtype: mx.Dtype) -> mx.array:
    """Reads `tensor` into a new array of `dtype`.

    Raises:
        OverflowError: With a value that is outside the range of `dtype`.
    """
    values, dtype_name = tensor.read_values(), get_mlx_dtype_name(dtype)
    is_inexact = mx.issubdtype(dtype, mx.inexact)
    if not is_inexact and tensor.dtype != dtype_name and values.size:
        _check_integer_range(values, dtype)
    with np.errstate(over="ignore"):  # reported below
        cast = np.asarray(values, "float32" if dtype == mx.bfloat16 else dtype_name, order="C")
    array = mx.array(cast, dtype)
    is_rounded_by_mlx = dtype == mx.bfloat16 and tensor.dtype != dtype_name
    if is_inexact and (is_rounded_by_mlx or not np.can_cast(values.dtype, cast.dtype)):
        rounded = np.asarray(array.astype(mx.float32)) if dtype == mx.bfloat16 else cast
        if (is_infinite := np.isinf(rounded)).any():
            overflowing = values[is_infinite & np.isfinite(values)]
            if overflowing.size:
                raise OverflowError(f"{overflowing[0]:.6g}")
    return array


def _check_integer_range(values: NumPyArray, dtype: mx.Dtype) -> None:
    low, high = (0, 1) if dtype == mx.bool_ else (mx.iinfo(dtype).min, mx.iinfo(dtype).max)
    for value in values.min().item(), values.max().item():
        if not low <= value <= high:
            raise OverflowError(str(value))
