"""`load_torch` on checkpoints as people save them, whole and damaged."""

import argparse
import sys
from functools import partial
from itertools import product

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
import safetensors.torch
import torch
from mlx.utils import tree_flatten

from mlx_modops import accelerate, load_torch, nhwc, nn
from mlx_modops._ops._shared.records import normal
from tests import oracle

IMAGES = normal(2, 3, 5, 5)


def network(layers):
    """Every axis of its weights has one length, so only a layer's type can say how to transpose."""
    is_last = layers in (mlx.nn, nhwc.nn)
    norm = (layers.BatchNorm if is_last else layers.BatchNorm2d)(3)
    inner = layers.Sequential(layers.ReLU(), layers.ConvTranspose2d(3, 3, 3))
    return layers.Sequential(layers.Conv2d(3, 3, 3), norm, inner).eval()


@pytest.fixture
def reference():
    torch.manual_seed(0)
    model = network(torch.nn)
    model.train()(torch.tensor(IMAGES))
    return model.eval()


def assert_loaded(model, reference, is_last=False):
    images = mx.moveaxis(mx.array(IMAGES), 1, -1 if is_last else 1)
    result = mx.moveaxis(model(images), -1 if is_last else 1, 1)
    oracle.assert_close(result, reference(torch.tensor(IMAGES)))


def snapshot(model):
    return {name: (id(array), array.tolist()) for name, array in tree_flatten(model.parameters())}


def prefixed(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


def save_npz(weights, path):
    with path.open("wb") as file:  # given a path, NumPy would append ".npz"
        np.savez(file, **weights)


SAVERS = {
    "model.safetensors": safetensors.torch.save_file,
    "blob.bin": safetensors.torch.save_file,
    "model.npz": lambda weights, path: np.savez_compressed(path, **weights),
    "model.pt": torch.save,
    "old.pth": lambda weights, path: torch.save(
        weights, path, _use_new_zipfile_serialization=False
    ),
    "pytorch_model.bin": lambda weights, path: torch.save(prefixed("module.", weights), path),
    "best.pth.tar": lambda weights, path: torch.save(
        {
            "state_dict": prefixed("_orig_mod.module.", weights),
            "model": {"depth": 18},
            "optimizer": {"state": {}},
            "args": argparse.Namespace(rate=0.1),
            "best": np.float64(0.9),
        },
        path,
    ),
    "MODEL.NPZ": save_npz,
    "protocol1.pt": partial(torch.save, pickle_protocol=1),
    "protocol4.pt": partial(torch.save, pickle_protocol=4),
    "old_protocol5.pt": partial(
        torch.save, pickle_protocol=5, _use_new_zipfile_serialization=False
    ),
    "lightning.ckpt": lambda weights, path: torch.save(
        {"state_dict": prefixed("model._orig_mod.", weights), "hyper_parameters": {}}, path
    ),
    "sole_key.pth": lambda weights, path: torch.save({"params_ema": weights}, path),
    "with_optimizer.pth": lambda weights, path: torch.save(
        {
            "net": weights,
            "loss": torch.tensor(0.5),
            "rng": {"cpu": torch.get_rng_state()},
            "optimizer": {"state": {0: weights}, "param_groups": []},
        },
        path,
    ),
    "last.ckpt": lambda weights, path: torch.save({"model": weights, "epoch": 3}, path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_file_loads(name, reference, tmp_path):
    SAVERS[name](reference.state_dict(), tmp_path / name)
    model = network(nn)
    assert load_torch(model, str(tmp_path / name)) is model
    (tmp_path / name).write_bytes(b"")
    assert_loaded(model, reference)
    assert model[1].num_batches_tracked.item() == 1


@pytest.mark.parametrize("name", ["model.safetensors", "model.npz", "model.pt", "old.pth"])
def test_a_file_that_is_cut_short_is_named(name, reference, tmp_path):
    path, model = tmp_path / name, network(nn)
    SAVERS[name](reference.state_dict(), path)
    whole, before = path.read_bytes(), snapshot(model)
    for length in (0, 5, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=f"cannot load .*{name}: it is cut short, damaged"):
            load_torch(model, path)
    assert snapshot(model) == before


@pytest.mark.parametrize("kind", ["nhwc", "stock", "accelerated"])
def test_channels_last_layers_are_filled(kind, reference):
    model = network(nhwc.nn if kind == "nhwc" else mlx.nn)
    if kind == "accelerated":
        accelerate(model)
    assert_loaded(load_torch(model, reference.state_dict()), reference, is_last=True)


@pytest.mark.parametrize("name", ["Conv1d", "Conv3d", "ConvTranspose1d", "ConvTranspose3d"])
def test_stock_layers_of_other_ranks(name):
    reference = getattr(torch.nn, name)(2, 3, 2)
    layer = load_torch(getattr(mlx.nn, name)(2, 3, 2), reference.state_dict())
    input = normal(1, 2, *[3] * int(name[-2]))
    result = layer(mx.moveaxis(mx.array(input), 1, -1))
    oracle.assert_close(mx.moveaxis(result, -1, 1), reference(torch.tensor(input)))


def test_a_stock_bilinear():
    reference, inputs = torch.nn.Bilinear(3, 3, 3), [normal(2, 3), normal(2, 3, seed=1)]
    layer = load_torch(mlx.nn.Bilinear(3, 3, 3), reference.state_dict())
    oracle.assert_close(layer(*map(mx.array, inputs)), reference(*map(torch.tensor, inputs)))


@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        *product([torch.float16, torch.bfloat16, torch.float64], ["model.safetensors", "model.pt"]),
    ],
)
def test_parameters_keep_their_dtype(dtype, name, reference, tmp_path):
    SAVERS[name](reference.to(dtype).state_dict(), tmp_path / name)
    model = load_torch(network(nn), tmp_path / name)
    assert_loaded(model, reference.float())
    assert {v.dtype for _, v in tree_flatten(model.parameters())} == {mx.float32, mx.int64}
    model.set_dtype(mx.bfloat16)
    assert load_torch(model, tmp_path / name)[0].weight.dtype == mx.bfloat16


def test_the_model_shares_no_memory_with_the_source(reference):
    model = load_torch(
        network(nn), reference.to(memory_format=torch.channels_last).state_dict(keep_vars=True)
    )
    assert_loaded(model, reference)
    before = snapshot(model)
    for tensor in reference.state_dict().values():
        tensor.zero_()
    assert snapshot(model) == before


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("dim", [0, 1, None])
@pytest.mark.parametrize("utilities", [torch.nn.utils, torch.nn.utils.parametrizations])
def test_weight_norm_is_folded(utilities, dim, reference):
    for layer in (reference[0], reference[2][1]):
        utilities.weight_norm(layer, dim=dim)
    for parameter in reference.parameters():
        parameter.data += 0.1
    assert_loaded(load_torch(network(mlx.nn), reference.state_dict()), reference, is_last=True)


def test_a_wrappers_name_may_be_the_models_own():
    model = nn.Sequential({"module": nn.Linear(1, 1, False), "inner": nn.Linear(1, 1, False)})
    model.weight = mx.zeros(1)
    values = {"module.weight": [[1.0]], "inner._orig_mod.weight": [[2.0]], "weight": [3.0]}
    for prefix in ("", "module."):
        model.apply(mx.zeros_like)
        load_torch(model, prefixed(prefix, {k: np.array(v) for k, v in values.items()}))
        assert [v.item() for _, v in tree_flatten(model.parameters())] == [1, 2, 3]


def test_shared_weights_need_one_name_and_stay_shared():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    table = torch.ones(3, 2)
    for weights in {"1.weight": 2 * table}, {"0.weight": table.detach(), "1.weight": table}:
        load_torch(model, weights)
        assert model[0].weight is model[1].weight
        oracle.assert_close(model[0].weight, weights["1.weight"])


def test_names_lose_their_leading_underscores():
    model = nn.Sequential({"stem": nn.Linear(1, 1, False)})
    assert load_torch(model, {"_stem.weight": torch.ones(1, 1)}).stem.weight.item() == 1


def test_old_checkpoints_have_no_count(reference):
    weights = {k: v for k, v in reference.state_dict().items() if "num_batches" not in k}
    assert_loaded(load_torch(network(nn), weights), reference)


def test_a_mismatch_lists_every_key_and_changes_nothing(reference):
    weights, model = reference.state_dict(), network(mlx.nn)
    del weights["0.bias"], weights["1.running_var"]
    weights |= {
        "2.1.weight": torch.ones(3, 4, 3, 3),
        "fc.weight": torch.ones(1),
        "0.weight_g": torch.ones(1),
    }
    before = snapshot(model)
    with pytest.raises(ValueError, match="does not fit the model") as error:
        load_torch(model, weights)
    assert str(error.value).split("\n  ")[1:] == [
        "missing: 0.bias",
        "missing: 1.running_var",
        "misshapen: 2.1.weight is (3, 4, 3, 3), but must be (3, 3, 3, 3)",
        "extra: fc.weight",
        "extra: 0.weight_g",
    ]
    assert snapshot(model) == before


@pytest.mark.parametrize("layers", [mlx.nn, nhwc.nn])
def test_a_group_norm_that_groups_otherwise_is_refused(layers):
    weights = torch.nn.GroupNorm(2, 4).state_dict()
    with pytest.raises(ValueError, match="needs pytorch_compatible=True"):
        load_torch(layers.GroupNorm(2, 4), weights)
    assert load_torch(layers.GroupNorm(1, 4), weights).weight.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("source", "exception", "pattern"),
    [
        (
            {name: {"bias": np.ones(1)} for name in ("model", "state_dict")},
            ValueError,
            "may be in any of",
        ),
        ({"generator": {}, "epoch": 1}, ValueError, r"\['generator', 'epoch'\] are not"),
        ({"bias": np.ones(1), "module.bias": np.ones(1)}, ValueError, "bias is given twice"),
        (nn.Linear(1, 1), TypeError, r"a torch.nn.Module or a path, got mlx_modops\..*Linear"),
        ("nowhere.pt", FileNotFoundError, "nowhere.pt"),
    ],
    ids=["two", "unknown", "twice", "our module", "absent"],
)
def test_other_sources_are_refused(source, exception, pattern):
    with pytest.raises(exception, match=pattern):
        load_torch(nn.Linear(1, 1), source)


def test_pickled_objects_are_not_loaded(reference, tmp_path):
    torch.save(reference, tmp_path / "whole.pt")
    with pytest.raises(ValueError, match=r"whole\.pt: it holds a torch\..*Sequential.*state_dict"):
        load_torch(network(nn), tmp_path / "whole.pt")


@pytest.mark.parametrize("name", SAVERS)
def test_no_file_needs_pytorch(name, reference, tmp_path, monkeypatch):
    SAVERS[name](reference.state_dict(), tmp_path / name)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", None)
        model = load_torch(network(nn), tmp_path / name)
    assert_loaded(model, reference)
