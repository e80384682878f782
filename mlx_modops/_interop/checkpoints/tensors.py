"""Tensors whose shape and dtype are known, and whose values are read on demand."""

import math
import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_modops._interop.checkpoints.dtypes import (
    RAW_DTYPES,
    ByteOrder,
    NumPyArray,
    decode_elements,
    get_dtype_name,
    is_numpy_dtype,
)
from mlx_modops._interop.checkpoints.errors import translate_parse_errors

MAX_RANK = 32


@dataclass(frozen=True, eq=False)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: str
    data_id: Hashable  # equal for tensors that view the same elements
    read_values: Callable[[], NumPyArray]


@dataclass(frozen=True)
class UnsupportedTensor:
    """Is an error only if the model has a parameter of its name."""

    reason: str


type Tensor = LazyTensor | UnsupportedTensor

QUANTIZED_TENSOR = UnsupportedTensor("is quantized; save it in 16 or 32 bits")
SPARSE_TENSOR = UnsupportedTensor("is sparse or nested; save it as a dense tensor")
META_TENSOR = UnsupportedTensor("is on the meta device, so it has no values")


class Checkpoint(NamedTuple):
    """The content of a source.

    Attributes:
        root: Tensors and other entries, in mappings of any depth.
        writer: The library that saved it, where the source shows that.
        has_mlx_format: Whether its metadata says `format=mlx`.
        has_mlx_arrays: Whether it is a dict of MLX arrays, as from `state_dict` or `mx.load`.
    """

    root: Mapping[Any, Any]
    writer: Literal["torch", "mlx"] | None = None
    has_mlx_format: bool = False
    has_mlx_arrays: bool = False


class Storage(NamedTuple):
    """Bytes in a file. `read_bytes(start, stop)` returns a range of them."""

    byte_count: int
    read_bytes: Callable[[int, int], bytes | memoryview]
    byte_order: ByteOrder = "<"


def read_file_range(path: Path, offset: int, start: int, stop: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset + start)
        return file.read(stop - start)


def check_size(value: object, description: str) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{description} must be an integer in [0, 2**63)")
    return value


def check_sizes(values: object, description: str) -> tuple[int, ...]:
    if not isinstance(values, (tuple, list)) or len(values) > MAX_RANK:
        raise ValueError(f"a {description} must be a sequence of at most {MAX_RANK} integers")
    return tuple(check_size(value, f"each element of a {description}") for value in values)


def compute_contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def create_unsupported_dtype(dtype: str) -> UnsupportedTensor:
    return UnsupportedTensor(f"has dtype {dtype:.40}; save it in 16 or 32 bits")


def create_view(
    storage: Storage, dtype: str, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Tensor:
    """Checks a strided view against its storage. `offset` and `strides` count elements."""
    if dtype not in RAW_DTYPES:
        return create_unsupported_dtype(dtype)
    raw_dtype = RAW_DTYPES[dtype].newbyteorder(storage.byte_order)
    item_size = raw_dtype.itemsize
    last_index = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    start, stop = (0, 0) if 0 in shape else (offset * item_size, (last_index + 1) * item_size)
    if stop > storage.byte_count:
        raise ValueError(
            f"a {dtype} tensor of shape {shape}, strides {strides} and offset {offset} exceeds "
            f"its storage of {storage.byte_count} bytes"
        )

    def read_values() -> NumPyArray:
        with translate_parse_errors():
            byte_strides = [(n > 1) * s * item_size for n, s in zip(shape, strides, strict=True)]
            raw = np.ndarray(shape, raw_dtype, storage.read_bytes(start, stop), 0, byte_strides)
        return decode_elements(raw, dtype)

    return LazyTensor(shape, dtype, (storage, dtype, offset, shape, strides), read_values)


def wrap_tensor(value: Any) -> Tensor | None:
    """Wraps an array of MLX, NumPy or PyTorch. Returns None for any other value."""
    if isinstance(value, (LazyTensor, UnsupportedTensor)):
        return value
    if isinstance(value, mx.array):
        dtype = get_mlx_dtype_name(value.dtype)
        return LazyTensor(value.shape, dtype, id(value), partial(_read_mlx_array, value))
    if isinstance(value, (np.ndarray, np.generic)):
        dtype = get_dtype_name(value.dtype)
        if dtype not in RAW_DTYPES:
            return None
        return LazyTensor(value.shape, dtype, id(value), partial(_read_numpy_array, value, dtype))
    # A PyTorch tensor can exist only if the program has imported PyTorch.
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return _wrap_torch_tensor(value)
    return None


def get_mlx_dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).removeprefix("mlx.core.")


def _read_mlx_array(array: mx.array) -> NumPyArray:
    return np.asarray(array.astype(mx.float32) if array.dtype == mx.bfloat16 else array)


def _read_numpy_array(array: Any, dtype: str) -> NumPyArray:
    raw = np.asarray(array)
    return decode_elements(raw if is_numpy_dtype(dtype) else raw.view(RAW_DTYPES[dtype]), dtype)


def _wrap_torch_tensor(tensor: Any) -> Tensor:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if tensor.is_quantized:
        return QUANTIZED_TENSOR
    if tensor.is_nested or str(tensor.layout) != "torch.strided":
        return SPARSE_TENSOR
    if tensor.is_meta:
        return META_TENSOR
    if dtype not in RAW_DTYPES:
        return create_unsupported_dtype(dtype)

    def read_values() -> NumPyArray:
        return np.asarray((tensor if is_numpy_dtype(dtype) else tensor.float()).numpy(force=True))

    shape, flags = tuple(tensor.shape), (tensor.is_conj(), tensor.is_neg())
    data_id = tensor.device, tensor.data_ptr() or id(tensor), dtype, shape, tensor.stride(), flags
    return LazyTensor(shape, dtype, data_id, read_values)
