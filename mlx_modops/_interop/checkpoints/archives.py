"""Reads the records of a zip archive, with their sizes and CRCs verified."""

import zipfile
from typing import IO

from mlx_modops._interop.checkpoints.errors import CheckpointError


def open_record(archive: zipfile.ZipFile, record: zipfile.ZipInfo) -> IO[bytes]:
    # zipfile bounds the output of a read for these two methods only.
    if record.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise CheckpointError(
            f"its zip compression method is {record.compress_type}; only stored and deflated "
            "records are supported"
        )
    if record.header_offset + record.compress_size > archive.start_dir:
        raise ValueError(f"the record {record.filename} extends past the end of the archive")
    return archive.open(record)


def read_record(archive: zipfile.ZipFile, record: zipfile.ZipInfo) -> bytes:
    """Reads at most `record.file_size` bytes, which the caller must have checked."""
    with open_record(archive, record) as stream:
        data = stream.read(record.file_size)  # verifies the CRC at the last byte
    if len(data) != record.file_size:
        raise ValueError(f"{record.filename} has {len(data)} of its {record.file_size} bytes")
    return data
