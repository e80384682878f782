"""Builds lazy tensors from the calls that `torch.save` pickles."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mlx_modops._interop.checkpoints.dtypes import RAW_DTYPES, NumPyArray
from mlx_modops._interop.checkpoints.tensors import (
    META_TENSOR,
    QUANTIZED_TENSOR,
    SPARSE_TENSOR,
    LazyTensor,
    Storage,
    Tensor,
    UnsupportedTensor,
    check_size,
    check_sizes,
    create_view,
)
from mlx_modops._interop.checkpoints.unpickler import Global

# A quantized storage has the dtype of its integers, which gives its size in the file.
_STORAGE_DTYPES = {
    "BFloat16Storage": "bfloat16",
    "BoolStorage": "bool",
    "ByteStorage": "uint8",
    "CharStorage": "int8",
    "ComplexDoubleStorage": "complex128",
    "ComplexFloatStorage": "complex64",
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "QInt32Storage": "int32",
    "QInt8Storage": "int8",
    "QUInt2x4Storage": "uint8",
    "QUInt4x2Storage": "uint8",
    "QUInt8Storage": "uint8",
    "ShortStorage": "int16",
    "UntypedStorage": "uint8",
}
_UNSUPPORTED_TENSORS = {
    "_rebuild_qtensor": QUANTIZED_TENSOR,
    "_rebuild_sparse_tensor": SPARSE_TENSOR,
    "_rebuild_sparse_csr_tensor": SPARSE_TENSOR,
    "_rebuild_nested_tensor": SPARSE_TENSOR,
    "_rebuild_meta_tensor_no_storage": META_TENSOR,
}
# Calls whose first argument is the tensor.
_TENSOR_WRAPPERS = (
    "Parameter",
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_rebuild_device_tensor_from_cpu_tensor",
)
_OPAQUE_TENSOR = UnsupportedTensor("is a tensor subclass or device tensor without a plain storage")


class TypedStorage(NamedTuple):
    storage: Storage
    dtype: str


def parse_storage_id(persistent_id: Any) -> tuple[str, str, int]:
    """Returns the key, dtype and byte count of a storage."""
    match persistent_id:
        case ("storage", Global(name=name), str(key), _, size, *_) if name in _STORAGE_DTYPES:
            dtype = _STORAGE_DTYPES[name]
            return key, dtype, check_size(size, "a storage's size") * RAW_DTYPES[dtype].itemsize
    raise ValueError("a persistent id does not describe a storage of a known type")


def build_tensor(function: Global, arguments: tuple[Any, ...]) -> Tensor | None:
    """Returns None if the call does not create a tensor."""
    if function.module.partition(".")[0] != "torch":
        return None
    name = function.name
    match name, arguments[:8]:
        case (("_rebuild_from_type" | "_rebuild_from_type_v2"), (Global(name=name), _, inner, _)):
            return _build_plain_tensor(name, inner[:8])
    return _build_plain_tensor(name, arguments[:8])


def _build_plain_tensor(name: str, arguments: tuple[Any, ...]) -> Tensor | None:
    if name in _TENSOR_WRAPPERS:
        is_tensor = arguments and isinstance(arguments[0], (LazyTensor, UnsupportedTensor))
        return arguments[0] if is_tensor else _OPAQUE_TENSOR
    if name not in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
        is_tensor = name.startswith("_rebuild_")
        return _UNSUPPORTED_TENSORS.get(name, _OPAQUE_TENSOR) if is_tensor else None

    typed_storage, offset, shape, strides = arguments[:4]
    if not isinstance(typed_storage, TypedStorage):
        raise ValueError(f"the first argument of {name} must be a storage")
    # After requires_grad and the hooks come the dtype (in v3 only) and optional metadata.
    options = list(arguments[6:])
    dtype = options.pop(0).name if name == "_rebuild_tensor_v3" else typed_storage.dtype
    tensor = create_view(
        typed_storage.storage,
        dtype,
        check_size(offset, "a storage offset"),
        check_sizes(shape, "shape"),
        check_sizes(strides, "stride"),
    )
    if isinstance(tensor, LazyTensor) and options and options[0]:
        return _apply_flags(tensor, bool(options[0].get("conj")), bool(options[0].get("neg")))
    return tensor


def _apply_flags(tensor: LazyTensor, is_conjugated: bool, is_negated: bool) -> LazyTensor:
    def read_values() -> NumPyArray:
        values = tensor.read_values()
        values = np.conjugate(values) if is_conjugated else values
        return np.asarray(values * np.int8(-1) if is_negated else values)

    data_id = tensor.data_id, is_conjugated, is_negated
    return replace(tensor, data_id=data_id, read_values=read_values)
