"""Reads the .npz files of NumPy and MLX."""

import io
import math
import zipfile

import numpy as np

from mlx_modops._interop.checkpoints.archives import open_record, read_record
from mlx_modops._interop.checkpoints.dtypes import RAW_DTYPES, get_dtype_name
from mlx_modops._interop.checkpoints.tensors import (
    Checkpoint,
    Storage,
    Tensor,
    check_sizes,
    compute_contiguous_strides,
    create_view,
)

_MAX_HEADER_BYTES = 4096


def read_npz(archive: zipfile.ZipFile) -> Checkpoint:
    """Reads only the headers. Arrays of strings or pickled objects are omitted."""
    tensors: dict[str, Tensor] = {}
    is_from_mlx = False
    for record in archive.infolist():
        if not record.filename.endswith(".npy"):
            continue
        with open_record(archive, record) as stream:
            header = io.BytesIO(stream.read(_MAX_HEADER_BYTES))
        if tensor := _parse_header(archive, record, header):
            tensors[record.filename.removesuffix(".npy")] = tensor
        # NumPy ends the header's dict with "), }".
        is_from_mlx = header.getvalue()[: header.tell()].rstrip().endswith(b")}")
    return Checkpoint(tensors, "mlx" if is_from_mlx else None)


def _parse_header(
    archive: zipfile.ZipFile, record: zipfile.ZipInfo, header: io.BytesIO
) -> Tensor | None:
    npy = np.lib.format
    is_version_1 = npy.read_magic(header) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, is_column_major, numpy_dtype = read_header(header)
    shape, dtype, data_offset = (
        check_sizes(shape, "shape"),
        get_dtype_name(numpy_dtype),
        header.tell(),
    )
    if dtype not in RAW_DTYPES:
        return None
    # This bounds decompression, as a tensor is read only if the model has its shape.
    byte_count = math.prod(shape) * numpy_dtype.itemsize
    if record.file_size != data_offset + byte_count:
        raise ValueError(f"{record.filename} has {record.file_size} bytes for the shape {shape}")

    def read_bytes(start: int, stop: int) -> memoryview:
        return memoryview(read_record(archive, record))[data_offset + start : data_offset + stop]

    storage = Storage(byte_count, read_bytes, ">" if numpy_dtype.byteorder == ">" else "<")
    order = -1 if is_column_major else 1
    return create_view(
        storage, dtype, 0, shape, compute_contiguous_strides(shape[::order])[::order]
    )
