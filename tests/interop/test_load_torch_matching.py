"""The options of `load_torch`, its reports, and its treatment of layouts and shared weights."""

import re
import warnings

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx.utils import tree_flatten

from mlx_modops import load_torch, nhwc, nn
from mlx_modops._interop.checkpoints.report import MAX_LINE_COUNT, Problem, format_problems


def create_weights(value, prefix=""):
    return {f"{prefix}weight": torch.full((1, 1), float(value)), f"{prefix}bias": torch.zeros(1)}


def load_value(source, **options):
    return load_torch(nn.Linear(1, 1), source, **options).weight.item()


def get_error_lines(model, source, **options):
    with pytest.raises(ValueError, match="does not fit the model") as error:
        load_torch(model, source, **options)
    return str(error.value).split("\n  ")[1:]


def list_values(model):
    return {name: array.tolist() for name, array in tree_flatten(model.parameters())}


def test_a_new_head_stays_and_one_warning_lists_the_rest():
    model = nn.Sequential(
        {"body": nn.Linear(1, 1), "head": nn.Linear(1, 2), "new": nn.Embedding(1, 1)}
    )
    weights = create_weights(5, "body.") | create_weights(6, "head.") | {"token": torch.ones(1)}
    expected = list_values(model) | {"body.weight": [[5]], "body.bias": [0]}
    with pytest.warns(UserWarning, match="loaded 2 of the model's 5 arrays") as caught:
        assert load_torch(model, weights, strict=False) is model
    assert [each.filename for each in caught] == [__file__]
    assert str(caught[0].message).split("\n  ")[1:] == [
        "misshapen: head.weight is (1, 1), but must be (2, 1)",
        "misshapen: head.bias is (1,), but must be (2,)",
        "missing: new.weight",
        "extra: token",
    ]
    assert list_values(model) == expected


def test_a_warning_that_is_an_error_leaves_the_model_unchanged():
    model = nn.Linear(1, 1)
    with warnings.catch_warnings(action="error"):
        expected = list_values(load_torch(model, create_weights(5), strict=False))
        with pytest.raises(UserWarning, match="missing: bias"):
            load_torch(model, {"weight": torch.ones(1, 1)}, strict=False)
    assert list_values(model) == expected


@pytest.mark.parametrize(
    "rename",
    [
        {r"^old\.(\w+)$": r"new.\1", re.compile(r"^new\."): "", "token": None},
        lambda name: None if name == "token" else name.removeprefix("old."),
    ],
    ids=["mapping", "function"],
)
def test_rename_changes_and_drops_names(rename):
    assert load_value(create_weights(5, "old.") | {"token": torch.ones(1)}, rename=rename) == 5


@pytest.mark.parametrize(
    ("options", "exception", "message"),
    [
        (dict(rename={"(": ""}), ValueError, r"invalid rule '\('"),
        (dict(rename={"a": r"\2"}), ValueError, "invalid rule 'a'"),
        (dict(rename={"a": 1}), ValueError, "invalid rule 'a'"),
        (dict(rename="a"), TypeError, "rename must be a mapping"),
        (dict(rename=len), TypeError, "must return a str or None, got 6 for 'weight'"),
        (dict(rename={"bias": "weight"}), ValueError, "given twice, as weight and as bias"),
        (dict(layout="nhwc"), ValueError, "layout must be .* got 'nhwc'"),
        (dict(key=0), TypeError, "key must be a str"),
        (dict(key="ema"), ValueError, r"no weights under key='ema'; its keys are \['weight', 'b"),
        (dict(strict="no"), TypeError, "strict must be a bool"),
    ],
)
def test_invalid_options_are_refused(options, exception, message):
    with pytest.raises(exception, match=message):
        load_value(create_weights(5), **options)


def test_key_selects_a_state_dict():
    source = {
        "state_dict": create_weights(1),
        "state_dict_ema": create_weights(2),
        "teacher": {"model": create_weights(3), "shadow": create_weights(4)},
        "flat": create_weights(5, "a.") | create_weights(6, "b."),
        **create_weights(7),
    }
    keys = [None, "state_dict_ema", "teacher", "teacher.shadow", "flat.a", "flat.b", ""]
    assert [load_value(source, key=key) for key in keys] == [1, 2, 3, 4, 5, 6, 7]
    assert load_value(source["flat"], key="b") == 6


def test_without_key_only_one_state_dict_may_have_the_models_names():
    source = {"generator": create_weights(1), "discriminator": create_weights(2, "conv.")}
    assert load_value(source) == 1
    with pytest.raises(
        ValueError, match=r"any of \['generator', 'ema'\]; pass one of them as key="
    ):
        load_value(source | {"ema": create_weights(3, "module.")})


def test_modules_and_averaged_models_load(tmp_path):
    reference = torch.nn.Linear(1, 1)
    averaged = torch.optim.swa_utils.AveragedModel(reference)
    torch.save({"state_dict": averaged.state_dict(), "model": reference}, tmp_path / "swa.pt")
    for source in reference, averaged, tmp_path / "swa.pt":
        assert load_value(source) == reference.weight.item()


@pytest.mark.parametrize("prefix", ["model.", "model.model.", "module.model.model."])
def test_the_model_prefix_may_be_the_models_own(prefix):
    model = nn.Sequential({"model": nn.Linear(1, 1)})
    assert load_torch(model, create_weights(5, prefix)).model.weight.item() == 5


def test_names_with_underscores_load_under_either_spelling():
    model = nn.Module()
    model._stages, model.stages = nn.ModuleList([nn.Linear(1, 1)]), [nn.Linear(1, 1)]
    load_torch(
        model, create_weights(1, "module._stages.0.") | create_weights(2, "module.stages.0.")
    )
    assert (model._stages[0].weight.item(), model.stages[0].weight.item()) == (1, 2)


def test_a_report_groups_keys_and_suggests_a_rule():
    model = nn.Sequential({"blocks": nn.Sequential(*(nn.Linear(1, 1) for _ in range(12)))})
    weights = {k: v for n in range(12) for k, v in create_weights(1, f"net.blocks.{n}.").items()}
    assert get_error_lines(model, weights) == [
        "missing: blocks.{0..11}.weight (12 keys)",
        "missing: blocks.{0..11}.bias (12 keys)",
        "extra: net.blocks.{0..11}.weight (12 keys)",
        "extra: net.blocks.{0..11}.bias (12 keys)",
        r'hint: rename={r"^net\.": ""} would match 24 more names',
    ]
    lines = get_error_lines(nn.Sequential({"net": model}), model.state_dict())
    assert lines[-1] == 'hint: rename={r"^": "net."} would match 24 more names'


@settings(max_examples=30)
@given(st.randoms(use_true_random=True), st.integers(1, 400), st.integers(2, 60))
def test_a_report_fits_one_screen_and_counts_every_key(generator, count, alphabet_size):
    components = [*(f"name{n}" for n in range(alphabet_size)), *"012345", "line\nbreak" * 40]
    names = {
        ".".join(generator.choices(components, k=generator.randint(1, 9))) for _ in range(count)
    }
    kinds = ["missing", "extra", "misshapen", "not floats", "unsupported", "grouped otherwise"]
    lines = format_problems([Problem(generator.choice(kinds), name) for name in sorted(names)])
    assert len(lines) <= MAX_LINE_COUNT
    assert all(len(line) <= 160 and line.isprintable() for line in lines)
    counts = [re.search(r"\((\d+) keys\)$", line) for line in lines]
    assert sum(int(match[1]) if match else 1 for match in counts) == len(names)


@pytest.mark.parametrize(
    ("values", "dtype", "text"),
    [
        (torch.tensor([1, 7e4]), mx.float16, "70000"),
        (torch.tensor([1, -1e5], dtype=torch.bfloat16), mx.float16, "-99840"),
        (torch.tensor([1, 3.4e38]), mx.bfloat16, "3.4e+38"),
        (np.array([np.inf, 1e300]), mx.float32, "1e+300"),
        (torch.tensor([1, 2**31]), mx.int32, "2147483648"),
        (torch.tensor([1, -1]), mx.uint8, "-1"),
        (torch.tensor([1, np.nan]), mx.int32, "nan"),
        (torch.tensor([1, 2]), mx.bool_, "2"),
    ],
)
def test_an_overflow_is_an_error(values, dtype, text):
    model = nn.Module()
    model.first, model.second = mx.zeros(1), mx.zeros(2, dtype)
    (line,) = get_error_lines(model, {"first": torch.ones(1), "second": values}, strict=False)
    assert line.startswith(f"overflow: second has the value {text}, outside the range")
    assert model.first.item() == 0


def test_non_finite_values_are_no_overflow():
    model, values = nn.Module(), [-np.inf, np.nan, 65504]
    model.mask = mx.zeros(3, mx.float16)
    np.testing.assert_array_equal(load_torch(model, {"mask": torch.tensor(values)}).mask, values)


def create_tied_model():
    model = nn.Sequential(nn.Embedding(1, 1), nn.Linear(1, 1, bias=False))
    model[1].weight = model[0].weight
    return model


def test_two_values_for_a_shared_weight_are_an_error(tmp_path):
    weights = {"0.weight": torch.ones(1, 1), "1.weight": torch.zeros(1, 1)}
    torch.save(weights, tmp_path / "c.pt")
    safetensors.torch.save_file(weights, tmp_path / "c.safetensors")
    np.savez(tmp_path / "c.npz", **weights)
    layer = nn.Linear(1, 1, bias=False)
    for model in create_tied_model(), nn.Sequential(layer, layer):
        expected = list_values(model)
        for source in weights, *tmp_path.iterdir():
            assert get_error_lines(model, source, strict=False) == [
                "conflicting: 1.weight differs from 0.weight, but the model shares one weight "
                "between them"
            ]
        assert list_values(model) == expected


def test_two_values_from_mlx_untie_the_weight_but_not_a_shared_module(tmp_path):
    mx.savez(tmp_path / "c.npz", **{"0.weight": mx.ones((1, 1)), "1.weight": mx.zeros((1, 1))})
    with pytest.warns(UserWarning, match="untied: 1.weight is no longer tied"):
        model = load_torch(create_tied_model(), tmp_path / "c.npz")
    assert [array.item() for _, array in model.named_parameters()] == [1, 0]
    (line,) = get_error_lines(nn.Sequential(model[1], model[1]), tmp_path / "c.npz")
    assert line.startswith("conflicting: 1.weight")


def test_equal_values_keep_the_tie(tmp_path):
    create_tied_model().save_weights(str(tmp_path / "c.npz"))
    for source in tmp_path / "c.npz", {f"{n}.weight": torch.full((1, 1), np.nan) for n in (0, 1)}:
        model = load_torch(create_tied_model(), source)
        assert len(dict(model.named_parameters())) == 1


def test_identical_arrays_are_shared_only_in_stock_layers():
    both_weights = {"0.weight": torch.ones(1, 1), "1.weight": torch.zeros(1, 1)}
    models = [nn.Sequential(*(each.Linear(1, 1, False) for _ in "01")) for each in (nn, mlx.nn)]
    for model in models:
        model[1].update(model[0].parameters())
    assert get_error_lines(models[0], {"0.weight": torch.ones(1, 1)}) == ["missing: 1.weight"]
    assert load_torch(models[1], {"0.weight": torch.ones(1, 1)})[1].weight.item() == 1
    for model in models:
        assert [layer.weight.item() for layer in load_torch(model, both_weights)] == [1, 0]


def build_channels_last_model():
    decoder = mlx.nn.Sequential(nhwc.nn.ConvTranspose2d(4, 2, 3), nhwc.nn.GroupNorm(2, 4))
    return nhwc.nn.Sequential(nhwc.nn.Conv2d(3, 4, 3), nhwc.nn.BatchNorm(4), decoder)


SAVED_MODELS = {
    "channels_first": lambda: nn.Conv2d(3, 4, 3),
    "channels_last": build_channels_last_model,
    "mixed": lambda: nn.Sequential(nn.Conv2d(2, 4, 3), mlx.nn.Conv2d(4, 2, 3)),
    "stock_sequential": lambda: mlx.nn.Sequential(mlx.nn.Conv2d(3, 4, 3)),
}


@pytest.mark.parametrize("file_name", ["c.safetensors", "c.npz"])
@pytest.mark.parametrize("name", SAVED_MODELS)
def test_a_file_from_save_weights_loads(name, file_name, tmp_path):
    saved, model = SAVED_MODELS[name](), SAVED_MODELS[name]()
    saved.save_weights(str(tmp_path / file_name))
    assert list_values(load_torch(model, tmp_path / file_name)) == list_values(saved)


@pytest.mark.parametrize("layers", [nn, nhwc.nn, mlx.nn])
@pytest.mark.parametrize("metadata", [{"format": "mlx"}, {"format": "pt"}, None])
@pytest.mark.parametrize("file_layout", ["torch", "mlx"])
def test_the_shapes_decide_the_layout(file_layout, metadata, layers, tmp_path):
    def build_model(layers):  # the first weight fits both layouts
        return nn.Sequential(layers.Conv2d(3, 4, 3), layers.ConvTranspose2d(4, 2, 3))

    weights = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ConvTranspose2d(4, 2, 3))
    saved = load_torch(build_model(nn if file_layout == "torch" else mlx.nn), weights)
    mx.save_safetensors(tmp_path / "c.safetensors", saved.state_dict(), metadata)
    model = load_torch(build_model(layers), tmp_path / "c.safetensors")
    assert list_values(model) == list_values(load_torch(build_model(layers), weights))


@pytest.mark.parametrize(
    ("layers", "metadata"),
    [
        (nn, {"format": "mlx"}),
        (nhwc.nn, {"format": "mlx"}),
        (mlx.nn, {"format": "mlx"}),
        (mlx.nn, None),
    ],
)
def test_an_ambiguous_file_from_mlx_needs_layout(layers, metadata, tmp_path):
    path, weight = tmp_path / "c.safetensors", mx.arange(108.0).reshape(4, 3, 3, 3)
    mx.save_safetensors(path, {"weight": weight}, metadata)
    model = layers.Conv2d(3, 4, 3, bias=False)
    with pytest.raises(ValueError, match=r'\(4, 3, 3, 3\) of weight fits both.*layout="mlx"'):
        load_torch(model, path)
    for layout, channel_axis in ("torch", 1), ("mlx", -1):
        expected = mx.moveaxis(weight, channel_axis, 1 if layers is nn else -1)
        assert load_torch(model, path, layout=layout).weight.tolist() == expected.tolist()


def test_a_weight_that_is_equal_in_both_layouts_needs_no_layout(tmp_path):
    path = tmp_path / "c.safetensors"
    mx.save_safetensors(path, {"weight": mx.ones((4, 1, 1, 1))}, {"format": "mlx"})
    assert load_torch(mlx.nn.Conv2d(1, 4, 1, bias=False), path).weight.sum().item() == 4


def test_a_pytorch_source_is_channels_first_unless_layout_says_otherwise():
    model, source = nn.Conv1d(2, 4, 3, bias=False), torch.nn.Conv1d(3, 4, 2, bias=False)
    assert get_error_lines(model, source) == [
        'misshapen: weight is (4, 3, 2), but must be (4, 2, 3) unless layout="mlx"'
    ]
    assert load_torch(model, source, layout="mlx").weight.tolist() == source.weight.mT.tolist()


def test_a_dict_of_mlx_arrays_that_fits_both_layouts_needs_one_named():
    source, model = (nhwc.nn.Conv2d(3, 4, 3) for _ in range(2))
    with pytest.raises(ValueError, match="fits both layouts"):
        load_torch(model, source.state_dict())
    assert mx.array_equal(
        load_torch(model, source.state_dict(), layout="mlx").weight, source.weight
    )
