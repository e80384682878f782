"""Opens each kind of source: mappings, PyTorch modules, files, shard indexes and directories."""

import json
import os
import sys
import zipfile
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any, Protocol

import mlx.core as mx
import mlx.nn
import numpy as np

from mlx_modops._interop.checkpoints.errors import (
    CheckpointError,
    format_names,
    shorten_text,
    translate_parse_errors,
)
from mlx_modops._interop.checkpoints.npz_format import read_npz
from mlx_modops._interop.checkpoints.safetensors_format import read_safetensors
from mlx_modops._interop.checkpoints.tensors import Checkpoint
from mlx_modops._interop.checkpoints.torch_format import (
    find_pickle_record,
    read_legacy_file,
    read_torch_archive,
)


class TorchModule(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...


type Source = Mapping[str, Any] | TorchModule | str | os.PathLike[str]

# Hugging Face's names, in order of preference.
_STANDARD_FILE_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_CHECKPOINT_SUFFIXES = (".safetensors", ".npz", ".pt", ".pth", ".bin", ".ckpt", ".pth.tar")


def describe_source(source: Source) -> str:
    if isinstance(source, (str, os.PathLike)):
        return os.fspath(source)
    return "the state dict" if isinstance(source, Mapping) else f"the {type(source).__name__}"


def open_source(source: Source, open_files: ExitStack) -> Checkpoint:
    """The checkpoint's tensors are readable until `open_files` is closed."""
    if isinstance(source, (str, os.PathLike)):
        return _open_path(Path(source), open_files)
    if isinstance(source, np.lib.npyio.NpzFile):
        if source.zip is None:
            raise CheckpointError("its .npz file is closed")
        with translate_parse_errors():
            return read_npz(source.zip)
    if isinstance(source, Mapping) and not isinstance(source, mlx.nn.Module):
        has_mlx_arrays = any(isinstance(value, mx.array) for value in source.values())
        return Checkpoint(source, has_mlx_arrays=has_mlx_arrays)
    if (torch := sys.modules.get("torch")) and isinstance(source, torch.nn.Module):
        return Checkpoint(source.state_dict(), "torch")
    raise TypeError(
        "load_torch: source must be a state dict, a torch.nn.Module or a path, "
        f"got {type(source).__module__}.{type(source).__name__}"
    )


def _open_path(path: Path, open_files: ExitStack) -> Checkpoint:
    if not path.is_dir():
        return (_open_index if path.suffix.lower() == ".json" else _open_file)(path, open_files)
    file_path = _find_checkpoint_file(path)
    try:
        return _open_path(file_path, open_files)
    except CheckpointError as error:
        raise CheckpointError(f"{file_path.name}: {error}") from error


def _find_checkpoint_file(directory: Path) -> Path:
    names = sorted(
        path.name for path in directory.iterdir() if path.is_file() and path.name[0] != "."
    )
    candidates = (
        [name for name in _STANDARD_FILE_NAMES if name in names][:1]
        or [name for name in names if name.lower().endswith(".index.json")]
        or [name for name in names if name.lower().endswith(_CHECKPOINT_SUFFIXES)]
    )
    if not candidates:
        raise CheckpointError(f"the directory has no checkpoint file among {format_names(names)}")
    if len(candidates) > 1:
        raise CheckpointError(
            f"the directory has the checkpoints {format_names(candidates)}; pass the path of one"
        )
    return directory / candidates[0]


def _open_file(path: Path, open_files: ExitStack) -> Checkpoint:
    """The content decides the format, as files in Hugging Face's cache have no suffix."""
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError("it is a Git LFS pointer; fetch the weights with `git lfs pull`")
    with translate_parse_errors():
        if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            archive = open_files.enter_context(zipfile.ZipFile(path))
            pickle_name = find_pickle_record(archive)
            return read_torch_archive(archive, pickle_name) if pickle_name else read_npz(archive)
        if start[8:9] == b"{":
            return read_safetensors(path)
        # Pickle's protocol marker, or in protocol 1 the magic number as text.
        if start.startswith((b"\x80", b"L")):
            return read_legacy_file(path)
        raise ValueError(f"the file starts with {start!r}")


def _open_index(path: Path, open_files: ExitStack) -> Checkpoint:
    content = path.read_bytes()
    with translate_parse_errors():
        index = json.loads(content)
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not (
        weight_map
        and isinstance(weight_map, dict)
        and all(isinstance(shard_name, str) for shard_name in weight_map.values())
    ):
        raise CheckpointError("it has no weight_map from tensor names to shard files")

    @cache
    def open_shard(shard_name: str) -> Checkpoint:
        try:
            return _open_file(_locate_shard(path.parent, shard_name), open_files)
        except CheckpointError as error:
            raise CheckpointError(f"shard {shorten_text(shard_name, 80)}: {error}") from error

    shards = [open_shard(shard_name) for shard_name in dict.fromkeys(weight_map.values())]
    # The index decides only where several shards have one name.
    entries = {name: value for shard in shards for name, value in shard.root.items()}
    for name, shard_name in weight_map.items():
        if name not in (shard_entries := open_shard(shard_name).root):
            raise CheckpointError(
                f"shard {shorten_text(shard_name, 80)} lacks {shorten_text(name, 80)}, "
                "which the index assigns to it"
            )
        entries[name] = shard_entries[name]
    writers = {shard.writer for shard in shards}
    has_mlx_format = any(shard.has_mlx_format for shard in shards)
    return Checkpoint(entries, writers.pop() if len(writers) == 1 else None, has_mlx_format)


def _locate_shard(directory: Path, shard_name: str) -> Path:
    """Symbolic links are followed, since Hugging Face's cache consists of them."""
    relative_path = PureWindowsPath(shard_name)  # accepts both separators
    if relative_path.anchor or ".." in relative_path.parts:
        raise CheckpointError("its path must be inside the directory of the index")
    path = directory.joinpath(*relative_path.parts)
    if not os.path.isfile(path):
        raise CheckpointError(f"there is no such file in {directory}")
    return path
