"""Reads the files of `torch.save`: zip archives, and the format of PyTorch before 1.6."""

import io
import mmap
import zipfile
from functools import cache
from pathlib import Path
from typing import Any

from mlx_modops._interop.checkpoints.archives import read_record
from mlx_modops._interop.checkpoints.dtypes import RAW_DTYPES, ByteOrder
from mlx_modops._interop.checkpoints.errors import CheckpointError
from mlx_modops._interop.checkpoints.tensors import Checkpoint, Storage, check_size, read_file_range
from mlx_modops._interop.checkpoints.torch_objects import (
    TypedStorage,
    build_tensor,
    parse_storage_id,
)
from mlx_modops._interop.checkpoints.unpickler import Unpickler

# torch.save does not compress, so only a repacked archive expands at all.
MAX_EXPANSION_RATIO = 16
EXPANSION_ALLOWANCE_BYTES = 64 * 2**20

_BYTE_ORDERS: dict[bytes, ByteOrder] = {b"little": "<", b"big": ">"}
_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_LEGACY_SIZE_BYTES = 8


def find_pickle_record(archive: zipfile.ZipFile) -> str | None:
    names = (name for name in archive.namelist() if name.partition("/")[2] == "data.pkl")
    return next(names, None)


def read_torch_archive(archive: zipfile.ZipFile, pickle_name: str) -> Checkpoint:
    """Reads only the pickle."""
    directory = pickle_name.removesuffix("data.pkl")
    records = {record.filename.removeprefix(directory): record for record in archive.infolist()}
    if "constants.pkl" in records:
        raise CheckpointError(
            "it is a TorchScript archive. If you trust the file, pass torch.jit.load(path)"
        )
    expanded_size = sum(record.file_size for record in records.values())
    if expanded_size > (
        limit := EXPANSION_ALLOWANCE_BYTES + MAX_EXPANSION_RATIO * archive.start_dir
    ):
        raise CheckpointError(f"it expands to {expanded_size:,} bytes, over the limit of {limit:,}")
    if not any(record.CRC for record in records.values()):
        # Saved under set_crc32_options(False). zipfile verifies only a record that has a CRC.
        for record in records.values():
            del record.CRC
    byte_order: ByteOrder = "<"
    if "byteorder" in records:
        byte_order = _BYTE_ORDERS[read_record(archive, records["byteorder"])[:16]]

    @cache
    def create_storage(key: str) -> Storage:
        return _create_record_storage(archive, records[f"data/{key}"], byte_order)

    def load_storage(persistent_id: Any) -> TypedStorage:
        key, dtype, byte_count = parse_storage_id(persistent_id)
        storage = create_storage(key)
        if byte_count > storage.byte_count:
            raise ValueError(f"storage {key} has {storage.byte_count} of its {byte_count} bytes")
        return TypedStorage(storage, dtype)

    stream = io.BytesIO(read_record(archive, records["data.pkl"]))
    return _create_checkpoint(Unpickler(build_tensor, load_storage).load(stream))


def _create_record_storage(
    archive: zipfile.ZipFile, record: zipfile.ZipInfo, byte_order: ByteOrder
) -> Storage:
    """The CRC covers a whole record, so one that several tensors partition is read only once."""

    @cache
    def read_shared_record() -> memoryview:
        return memoryview(read_record(archive, record))

    def read_bytes(start: int, stop: int) -> bytes | memoryview:
        is_whole = stop - start == record.file_size
        return read_record(archive, record) if is_whole else read_shared_record()[start:stop]

    return Storage(record.file_size, read_bytes, byte_order)


def read_legacy_file(path: Path) -> Checkpoint:
    """Reads only the five pickles. Each storage follows them, after its element count."""
    sizes: dict[str, tuple[int, int]] = {}  # element count and byte count
    offsets: dict[str, int] = {}

    @cache
    def create_storage(key: str, view_start: int, byte_count: int) -> Storage:
        def read_bytes(start: int, stop: int) -> bytes:
            return read_file_range(path, offsets[key] + view_start, start, stop)

        return Storage(byte_count, read_bytes)

    def load_storage(persistent_id: Any) -> object:
        if persistent_id[0] == "module":  # a module's class, with its source code
            return persistent_id[1]
        key, dtype, byte_count = parse_storage_id(persistent_id)
        item_size = RAW_DTYPES[dtype].itemsize
        _, stored_byte_count = sizes.setdefault(key, (byte_count // item_size, byte_count))
        view_start = 0
        if (view := persistent_id[5]) is not None:
            view_start, byte_count = (check_size(n, "a view's range") * item_size for n in view[1:])
        if view_start + byte_count > stored_byte_count:
            raise ValueError(f"a view exceeds storage {key} of {stored_byte_count} bytes")
        return TypedStorage(create_storage(key, view_start, byte_count), dtype)

    unpickler = Unpickler(build_tensor, load_storage)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stream:
        if unpickler.load(stream) != _LEGACY_MAGIC_NUMBER:
            raise ValueError("it is a pickle that torch.save did not write")
        _version, _system_info, root, keys = (unpickler.load(stream) for _ in range(4))
        offset = stream.tell()
        for key in keys:
            if not isinstance(key, str):
                raise ValueError("the key of a storage must be a string")
            element_count, byte_count = sizes[key]
            offsets[key] = start = offset + _LEGACY_SIZE_BYTES
            if start + byte_count > len(stream):
                raise ValueError(
                    f"storage {key} ends at byte {start + byte_count} of {len(stream)}"
                )
            if int.from_bytes(stream[offset:start], "little") != element_count:
                raise ValueError(f"storage {key} does not have its {element_count} elements")
            offset = start + byte_count
    if len(offsets) != len(sizes):
        raise ValueError(f"the file has {len(offsets)} of its {len(sizes)} storages")
    return _create_checkpoint(root)


def _create_checkpoint(root: object) -> Checkpoint:
    if not isinstance(root, dict):
        kind = type(root).__name__.removeprefix("Lazy").removeprefix("Unsupported")
        raise CheckpointError(f"it holds a {kind}, not a state dict")
    return Checkpoint(root, "torch")
