"""Reads .safetensors files.

`mx.load` refuses float64, returns float8 as uint8, and hides which library wrote the file.
"""

import json
import math
from functools import partial
from pathlib import Path

from mlx_modops._interop.checkpoints.dtypes import RAW_DTYPES
from mlx_modops._interop.checkpoints.tensors import (
    Checkpoint,
    Storage,
    Tensor,
    check_sizes,
    compute_contiguous_strides,
    create_view,
    read_file_range,
)

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_LENGTH_BYTES = 8
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bit_count}": f"float{bit_count}" for bit_count in (16, 32, 64)},
    **{f"I{bit_count}": f"int{bit_count}" for bit_count in (8, 16, 32, 64)},
    **{f"U{bit_count}": f"uint{bit_count}" for bit_count in (8, 16, 32, 64)},
}


def read_safetensors(path: Path) -> Checkpoint:
    """Reads only the header."""
    file_size = path.stat().st_size
    header_size = int.from_bytes(read_file_range(path, 0, 0, _LENGTH_BYTES), "little")
    data_offset = _LENGTH_BYTES + header_size
    if header_size > MAX_HEADER_BYTES or data_offset > file_size:
        raise ValueError(f"a header of {header_size} bytes in a file of {file_size} bytes")
    header = json.loads(read_file_range(path, _LENGTH_BYTES, 0, header_size))
    metadata = header.pop("__metadata__", {})

    tensors: dict[str, Tensor] = {}
    for name, entry in header.items():
        shape = check_sizes(entry["shape"], "shape")
        start, stop = check_sizes(entry["data_offsets"], "byte range")
        dtype = _DTYPES.get(entry["dtype"], str(entry["dtype"]))
        if data_offset + stop > file_size:
            raise ValueError(f"{name} ends at byte {data_offset + stop} of {file_size}")
        if dtype in RAW_DTYPES and stop - start != math.prod(shape) * RAW_DTYPES[dtype].itemsize:
            raise ValueError(f"{name} has {stop - start} bytes for {dtype} of shape {shape}")
        storage = Storage(stop - start, partial(read_file_range, path, data_offset + start))
        tensors[name] = create_view(storage, dtype, 0, shape, compute_contiguous_strides(shape))

    # Without metadata, MLX writes null where the safetensors library omits the entry.
    has_mlx_format = metadata is not None and metadata.get("format") == "mlx"
    return Checkpoint(
        tensors, "mlx" if has_mlx_format or metadata is None else None, has_mlx_format
    )
