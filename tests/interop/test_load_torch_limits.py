"""`load_torch` refuses malformed files in bounded time and memory."""

import io
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from mlx_modops import load_torch, nn
from mlx_modops._interop.checkpoints import unpickler
from tests.checkpoint_mutations import MEMORY_CAP_BYTES, repack_archive

MUTATION_COUNT = 400
WEIGHTS = {"weight": torch.arange(6.0).reshape(2, 3), "bias": torch.ones(2, dtype=torch.bfloat16)}


def encode_value(value):
    return pickle.dumps(value, 2)[2:-1]


def encode_weight(offset=0, shape=(2, 3), strides=(3, 1), element_count=6):
    """The pickle of a state dict whose weight views storage 0."""
    storage = b"(U\x07storagectorch\nFloatStorage\nU\x010U\x03cpu" + encode_value(element_count)
    arguments = storage + b"tQ" + b"".join(map(encode_value, (offset, shape, strides)))
    return b"}U\x06weightctorch._utils\n_rebuild_tensor_v2\n(" + arguments + b"\x89NtRs."


# The content of data.pkl, and a part of the error that it must cause.
INVALID_PICKLES = {
    "offset": (encode_weight(offset=1), "exceeds its storage of 24 bytes"),
    "negative_offset": (encode_weight(offset=-1), "offset must be an integer in"),
    "stride": (encode_weight(strides=(2**62, 1)), "exceeds its storage"),
    "negative_stride": (encode_weight(offset=3, strides=(-3, 1)), "stride must be an integer in"),
    "storage_size": (encode_weight(element_count=2**40), "storage 0 has 24 of its"),
    "zero_stride": (encode_weight(shape=(2**20, 2**20), strides=(0, 0)), "misshapen: weight"),
    "rank": (encode_weight(shape=(1,) * 33, strides=(1,) * 33), "at most 32 integers"),
    "memo_index": (b"}r\xff\xff\xff\x7f.", "memo index exceeds the limit"),
    "bytes_length": (b"\x8e" + (2**40).to_bytes(8, "little") + b".", "damaged"),
    "deep_key": (b"}U\x01a})" + b"\x85" * 100_000 + b"Nss.", "no state dict"),
    "exponential_key": (b"}U\x01a})" + b"2\x86" * 200 + b"Nss.", "no state dict"),
    "deep_dicts": (b"}U\x01a" * 30_000 + b"N" + b"s" * 30_000 + b".", "no state dict"),
    "cyclic_dict": (b"}q\x00U\x01ah\x00s.", "no state dict"),
    "deep_persistent_id": (b")" + b"\x85" * 100_000 + b"Q.", "persistent id"),
}
EXPECTED_ERRORS = {name: message for name, (_, message) in INVALID_PICKLES.items()} | {
    "zip_bomb": "over the limit of",
    "bzip2": "only stored and deflated",
    "npy_shape": "bytes for the shape",
    "safetensors_header": "a header of",
    "safetensors_nesting": "damaged",
    "legacy_length": "damaged",
}


def write_valid_files(directory):
    content = {"state_dict": WEIGHTS, "path": Path("runs"), "scores": [0.5, {1}]}
    torch.save(content, directory / "zip.pt")
    torch.save(content, directory / "legacy.pt", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(WEIGHTS, directory / "model.safetensors")
    np.savez_compressed(directory / "model.npz", **{k: v.float() for k, v in WEIGHTS.items()})


def create_invalid_files(archive):
    files = {
        name: repack_archive(archive, {"data.pkl": p}) for name, (p, _) in INVALID_PICKLES.items()
    }
    npz = io.BytesIO()
    with zipfile.ZipFile(npz, "w") as target, target.open("weight.npy", "w") as record:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2**20, 2**20)}
        np.lib.format.write_array_header_1_0(record, header)
    nested_json = b'{"a":' + b"[" * 100_000
    return files | {
        "zip_bomb": repack_archive(archive, {"data/0": bytes(2**26 + 2**22)}, zipfile.ZIP_DEFLATED),
        "bzip2": repack_archive(archive, {}, zipfile.ZIP_BZIP2),
        "npy_shape": npz.getvalue(),
        "safetensors_header": (2**40).to_bytes(8, "little") + b"{}",
        "safetensors_nesting": len(nested_json).to_bytes(8, "little") + nested_json,
        "legacy_length": b"\x80\x04\x8e" + (2**40).to_bytes(8, "little") + b".",
    }


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mutations")
    for name in ("valid", "invalid"):
        (directory / name).mkdir()
    write_valid_files(directory / "valid")
    for name, content in create_invalid_files((directory / "valid/zip.pt").read_bytes()).items():
        (directory / "invalid" / name).write_bytes(content)
    command = [sys.executable, "-m", "tests.checkpoint_mutations", directory, str(MUTATION_COUNT)]
    process = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_crafted_files_are_refused_quickly_and_mutated_files_never_crash(results):
    """One test, so that parallel workers do not each start the process."""
    for name, message in EXPECTED_ERRORS.items():
        assert message in results["outcomes"][name], name
        assert results["seconds"][name] < 5, name
    assert len(results["refusal_counts"]) == 4
    assert min(results["refusal_counts"].values()) > MUTATION_COUNT // 2
    assert results["memory_growth"] < MEMORY_CAP_BYTES // 2


def test_the_operation_count_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(unpickler, "MAX_OPERATION_COUNT", 1000)
    torch.save({"model": WEIGHTS, "losses": [0.5] * 1000}, tmp_path / "c.pt")
    with pytest.raises(ValueError, match="exceeds the limit of 1,000 operations"):
        load_torch(nn.Linear(3, 2), tmp_path / "c.pt")
