"""`load_torch` on each kind of source, tensor and damage."""

import collections
import dataclasses
import datetime
import json
import os
import pickle
import tracemalloc
import zipfile
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import safetensors.torch
import torch

from mlx_modops import load_torch, nn
from mlx_modops._interop.checkpoints import torch_format
from tests.checkpoint_mutations import repack_archive

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
FLOAT8_DTYPES = ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]


def create_model(**arrays):
    model = nn.Module()
    for name, array in arrays.items():
        setattr(model, name, array)
    return model


@pytest.fixture(params=["zip", "legacy"])
def save_file(request, tmp_path):
    def save(content, **options):
        is_zip = request.param == "zip"
        torch.save(content, tmp_path / "c.pt", _use_new_zipfile_serialization=is_zip, **options)
        return tmp_path / "c.pt"

    return save


@pytest.fixture(params=["zip", "legacy", "memory"])
def create_source(request, tmp_path):
    def create(content):
        if request.param == "memory":
            return content
        torch.save(
            content, tmp_path / "c.pt", _use_new_zipfile_serialization=request.param == "zip"
        )
        return tmp_path / "c.pt"

    return create


@dataclasses.dataclass
class Options:
    rate: float


class TaggedTensor(torch.Tensor):
    pass


class AttributeDict(dict):
    pass


@dataclasses.dataclass
class CreatesDirectory:
    path: Path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("is_nested", [False, True])
def test_other_objects_are_inert(is_nested, protocol, save_file, tmp_path):
    cycle = []
    cycle.append((cycle,))
    objects = {
        "path": Path("runs"),
        "version": torch.__version__,
        "array": np.arange(3.0),
        "time": datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC),
        "options": Options(0.1),
        "containers": [{1, 2}, frozenset([3]), collections.deque([4]), bytearray(b"5"), cycle],
        "keys": {(1, 2): 3, None: 4, 2**99: 5, "long" * 999: 6},
        "counts": collections.defaultdict(int, a=1),
        "torch": [torch.float32, torch.Size([1]), torch.device("cpu"), torch.nn.ReLU()],
        "payload": CreatesDirectory(tmp_path / "created"),
    }
    weights = {"w": torch.tensor([1.0, 2.0])}
    content = objects | ({"net": AttributeDict(weights)} if is_nested else weights)
    model = load_torch(create_model(w=mx.zeros(2)), save_file(content, pickle_protocol=protocol))
    assert model.w.tolist() == [1, 2]
    assert not (tmp_path / "created").exists()


def test_views_and_subclasses_have_their_values(create_source):
    base = torch.arange(24.0).reshape(2, 3, 4)
    annotated = torch.nn.Parameter(torch.ones(2))
    annotated.note = "decayed"
    complex_values = torch.tensor([1 + 2j, 3 - 4j])
    tensors = {
        "permuted": base.permute(2, 0, 1),
        "sliced": base[1, ::2, 1:],
        "expanded": base[0, 1].expand(3, 4),
        "scalar": base[1, 1, 1],
        "half_scalar": torch.tensor(1.5, dtype=torch.bfloat16),
        "empty": base[:, :0],
        "parameter": torch.nn.Parameter(base + 1),
        "annotated": annotated,
        "subclass": (base + 2).as_subclass(TaggedTensor),
        "negated": base._neg_view(),
        "plain": complex_values,
        "conjugated": complex_values.conj(),
    }
    dtypes = {False: mx.float32, True: mx.complex64}
    model = create_model(
        **{k: mx.zeros(v.shape, dtypes[v.is_complex()]) for k, v in tensors.items()}
    )
    load_torch(model, create_source(tensors))
    assert {k: model[k].tolist() for k in tensors} == {k: v.tolist() for k, v in tensors.items()}


@pytest.mark.parametrize("name", ["bool", "uint8", "int8", "int16", "uint16", "uint32", "int64"])
def test_integers_and_bools_load(name, create_source):
    source = create_source({"w": torch.tensor([1, 0, 1]).to(getattr(torch, name))})
    for dtype in [mx.bool_, mx.int32, mx.int64] + [mx.float32] * (name == "bool"):
        loaded = load_torch(create_model(w=mx.zeros(3, dtype)), source).w
        assert (loaded.dtype, loaded.tolist()) == (dtype, [1, 0, 1])


@pytest.mark.parametrize("name", FLOAT8_DTYPES)
def test_every_float8_code_is_decoded(name, create_source, tmp_path):
    codes = torch.arange(256, dtype=torch.uint8).view(getattr(torch, f"float8_{name}"))
    sources = [create_source({"w": codes})]
    if name in ("e4m3fn", "e5m2"):
        sources.append(tmp_path / "c.safetensors")
        safetensors.torch.save_file({"w": codes}, sources[-1])
    for source in sources:
        model = load_torch(create_model(w=mx.zeros(256)), source)
        np.testing.assert_array_equal(model.w, codes.float().numpy())


def test_float8_is_not_loaded_without_its_scale():
    weights = {
        "0.weight": torch.ones(1, 1).to(torch.float8_e4m3fn),
        "0.weight_scale": torch.ones(1),
    }
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    with pytest.warns(UserWarning, match="not floats: 0.weight is in float8 with a scale"):
        assert load_torch(model, weights, strict=False)[0].weight.item() != 1


def test_float64_keeps_its_precision(save_file):
    with mx.stream(mx.cpu):
        model = create_model(w=mx.zeros(1, mx.float64))
        load_torch(model, save_file({"w": torch.tensor([0.1], dtype=torch.float64)}))
        assert model.w.item() == 0.1


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("create_tensor", "message"),
    [
        (lambda: torch.ones(2).to_sparse(), "unsupported: w is sparse"),
        (lambda: torch.ones(2, device="meta"), "unsupported: w is on the meta device"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8), "w is quantized"),
        (lambda: torch.ones(2, dtype=torch.int8), "not floats: w is quantized"),
        (lambda: torch.ones(2, dtype=torch.complex64), "unsupported: w is complex"),
        (lambda: torch.ones(2, dtype=torch.complex32), "unsupported: w has dtype complex32"),
    ],
    ids=["sparse", "meta", "quantized", "int8", "complex", "complex32"],
)
def test_unsupported_tensors_matter_only_if_needed(create_tensor, message, create_source):
    source = create_source({"w": create_tensor(), "v": torch.ones(1)})
    with pytest.raises(ValueError, match=message):
        load_torch(create_model(w=mx.zeros(2), v=mx.zeros(1)), source)
    assert load_torch(create_model(v=mx.zeros(1)), source, rename={"w": None}).v.item() == 1


def test_big_endian_files_load(tmp_path):
    values = np.array([1.5, -2.25], ">f4")
    path = tmp_path / "c.pt"
    torch.save({"w": torch.zeros(2)}, path)
    replacements = {"byteorder": b"big", "data/0": values.tobytes()}
    path.write_bytes(repack_archive(path.read_bytes(), replacements))
    np.savez(tmp_path / "c.npz", w=values)
    for source in path, tmp_path / "c.npz", {"w": values}:
        assert load_torch(create_model(w=mx.zeros(2)), source).w.tolist() == [1.5, -2.25]


def test_a_python_2_file_with_a_storage_view_loads(tmp_path):
    storage_id = (
        b"(U\x07storagectorch.cuda\nFloatStorage\nU\x011U\x06cuda:0K\x03(U\x012K\x01K\x02ttQ"
    )
    tensor = b"ctorch._utils\n_rebuild_tensor\n(" + storage_id + b"K\x00K\x02\x85K\x01\x85tR"
    root = b"\x80\x02ccollections\nOrderedDict\n]](U\x01w" + tensor + b"ea\x85R."
    header = b"".join(pickle.dumps(each, 2) for each in (0x1950A86A20F9469CFC6C, 1001, {}))
    storage = (3).to_bytes(8, "little") + np.array([1, 2, 3], "<f4").tobytes()
    (tmp_path / "c.pth").write_bytes(header + root + pickle.dumps(["1"], 2) + storage)
    assert load_torch(create_model(w=mx.zeros(2)), tmp_path / "c.pth").w.tolist() == [2, 3]


def test_an_open_npz_file_loads(tmp_path):
    arrays = {f"w{n}": np.asfortranarray(np.arange(6.0).reshape(2, 3) + n) for n in range(5)}
    np.savez(tmp_path / "c.npz", **arrays, note="text", options={"rate": 0.1})
    model = create_model(**{name: mx.zeros((2, 3)) for name in arrays})
    with np.load(tmp_path / "c.npz") as source:
        load_torch(model, source)
    assert [model[name].tolist() for name in arrays] == [each.tolist() for each in arrays.values()]
    with pytest.raises(ValueError, match="is closed"):
        load_torch(model, source)


@pytest.mark.parametrize("name", ["c.pt", "c.npz"])
def test_a_failed_crc_is_an_error(name, tmp_path):
    path, values = tmp_path / name, np.arange(4096, dtype=np.float32)
    if name == "c.pt":
        torch.save({"v": torch.ones(1), "w": torch.tensor(values)}, path)
    else:
        np.savez(path, v=np.ones(1), w=values)
    content = bytearray(path.read_bytes())
    content[content.index(values.tobytes()) + 9000] ^= 1
    path.write_bytes(content)
    model = create_model(v=mx.zeros(1), w=mx.zeros(4096))
    with pytest.raises(ValueError, match=f"{name}: .*Bad CRC-32"):
        load_torch(model, path, strict=False)
    assert model.v.item() == 0


def test_an_archive_saved_without_crcs_loads(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.ones(2)}, tmp_path / "c.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert load_torch(create_model(w=mx.zeros(2)), tmp_path / "c.pt").w.tolist() == [1, 1]


def test_unneeded_storages_are_not_read(save_file):
    state = {"state": {0: {"exp_avg": torch.zeros(2**21)}}, "param_groups": []}
    path = save_file({"model": {"w": torch.ones(2)}, "optimizer": state})
    model = load_torch(create_model(w=mx.zeros(2)), path)
    tracemalloc.start()
    try:
        load_torch(model, path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2**20


def test_a_storage_of_many_tensors_is_read_once(tmp_path, monkeypatch):
    tensors = {f"w{n}": row for n, row in enumerate(torch.arange(20.0).reshape(10, 2))}
    torch.save(tensors, tmp_path / "c.pt")
    read_record, record_names = torch_format.read_record, []

    def record_read(archive, record):
        record_names.append(record.filename)
        return read_record(archive, record)

    monkeypatch.setattr(torch_format, "read_record", record_read)
    model = load_torch(create_model(**{name: mx.zeros(2) for name in tensors}), tmp_path / "c.pt")
    assert (model.w9.tolist(), record_names.count("c/data/0")) == ([18, 19], 1)


def test_other_files_name_the_cause(tmp_path, save_file):
    path, model = tmp_path / "other.bin", nn.Linear(1, 1)
    for content, message in [
        (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        (b"<!DOCTYPE html>", "starts with b'<!DOCTYPE html>'"),
        (pickle.dumps({"weight": 1}), "a pickle that torch.save did not write"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            load_torch(model, path)
    for content, message in [
        (torch.ones(1), "it holds a Tensor, not a state dict"),
        (Options(0.1), "Options, not a state dict"),
        ({"model": torch.nn.Linear(1, 1), "loss": torch.ones(1)}, "Linear, a whole module"),
        ({"weight": np.ones((1, 1))}, r"\['weight'\] are not tensors"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_torch(model, save_file(content))


def test_a_torchscript_archive_names_the_remedy(tmp_path):
    with zipfile.ZipFile(tmp_path / "c.pt", "w") as archive:
        for name in ("data.pkl", "constants.pkl"):
            archive.writestr(f"c/{name}", pickle.dumps(()))
    with pytest.raises(ValueError, match=r"TorchScript archive.*torch\.jit\.load"):
        load_torch(nn.Linear(1, 1), tmp_path / "c.pt")


def write_shards(directory, save, weight_map, index_name="model.safetensors.index.json"):
    for value, (name, shard_name) in enumerate(weight_map.items(), 1):
        (directory / shard_name).parent.mkdir(exist_ok=True)
        save({name: torch.tensor([float(value)])}, directory / shard_name)
    (directory / index_name).write_text(json.dumps({"weight_map": weight_map}), "utf-8-sig")
    return directory / index_name


@pytest.mark.parametrize("save", [safetensors.torch.save_file, torch.save])
def test_shards_load_by_index_or_directory(save, tmp_path):
    index_path = write_shards(tmp_path, save, {"v": "part 1 é.bin", "w": "shards/2"})
    (tmp_path / "shards/2").rename(tmp_path / "blob")
    (tmp_path / "shards/2").symlink_to("../blob")
    for source in index_path, tmp_path:
        model = load_torch(create_model(v=mx.zeros(1), w=mx.zeros(1)), source)
        assert (model.v.item(), model.w.item()) == (1, 2)


@pytest.mark.parametrize(
    ("shard_name", "message"),
    [
        ("../outside", "must be inside the directory"),
        ("..\\outside", "must be inside the directory"),
        ("{parent}/outside", "must be inside the directory"),
        ("absent", "shard absent: there is no such file"),
        ("", "no such file"),
        ("null\0byte", "no such file"),
        ("long" * 999, "no such file"),
        ("first", "shard first lacks w"),
        ("model.safetensors.index.json", "shard model.*not a checkpoint"),
        (7, "no weight_map"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_invalid_shard_names_are_refused(shard_name, message, tmp_path):
    safetensors.torch.save_file({"w": torch.ones(1)}, tmp_path / "outside")
    index_path = write_shards(tmp_path / "model", safetensors.torch.save_file, {"v": "first"})
    if isinstance(shard_name, str):
        shard_name = shard_name.format(parent=tmp_path)
    index_path.write_text(json.dumps({"weight_map": {"v": "first", "w": shard_name}}))
    with pytest.raises(ValueError, match=message):
        load_torch(create_model(v=mx.zeros(1), w=mx.zeros(1)), index_path)


def test_a_directory_needs_one_checkpoint_or_a_standard_name(tmp_path):
    model = create_model(w=mx.zeros(1))
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "._best.pth").write_text("macOS metadata")
    with pytest.raises(ValueError, match=r"no checkpoint file among \['config.json'\]"):
        load_torch(model, tmp_path)
    torch.save({"w": torch.tensor([1.0])}, tmp_path / "best.PTH")
    assert load_torch(model, tmp_path).w.item() == 1
    torch.save({"w": torch.tensor([2.0])}, tmp_path / "last.pth")
    with pytest.raises(ValueError, match=r"\['best.PTH', 'last.pth'\]; pass the path of one"):
        load_torch(model, tmp_path)
    safetensors.torch.save_file({"w": torch.tensor([3.0])}, tmp_path / "model.safetensors")
    assert load_torch(model, tmp_path).w.item() == 3
    (tmp_path / "model.safetensors").write_bytes(b"")
    with pytest.raises(ValueError, match=r"model\.safetensors: it is cut short"):
        load_torch(model, tmp_path)
