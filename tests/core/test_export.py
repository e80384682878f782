"""Whole models through `mx.export_function`. test_transforms.py exports each op."""

import mlx.core as mx
import mlx.nn
import pytest

import mlx_modops
from mlx_modops import exportable, functional, nn
from mlx_modops._gpu import self_test
from mlx_modops._ops._shared.records import normal
from tests.oracle import assert_close


def create_ported_model():
    layers = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout()
    head = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.GELU(), nn.Flatten(), nn.Linear(8, 3)
    return nn.Sequential(*layers, *head)


def create_accelerated_model():
    layers = (
        mlx.nn.Conv2d(4, 8, 3),
        mlx.nn.BatchNorm(8),
        mlx.nn.ReLU(),
        mlx.nn.Upsample(2, "linear"),
    )
    model = mlx.nn.Sequential(*layers, mlx.nn.MaxPool2d(3, 2))
    mlx_modops.accelerate(model)
    return model


@pytest.mark.parametrize("create_model", [create_ported_model, create_accelerated_model])
def test_a_model_exports_and_still_trains(create_model, tmp_path):
    model, file_path = create_model().eval(), str(tmp_path / "model.mlxfn")
    mx.eval(model.parameters())
    example, images = (mx.array(normal(2, 4, 4, 4, seed=seed)) for seed in (0, 1))
    mx.export_function(file_path, exportable(model), example)
    assert_close(mx.import_function(file_path)(images)[0], model(images))
    assert mx.grad(lambda images: model(images).square().sum())(images).any()


def test_a_kernel_passes_its_self_test_inside_an_export(kernel_path):
    self_test._find_failure.cache_clear()
    pooled = exportable(functional.max_pool1d)(mx.array([[1.0, 3, 2, 0]]), 2)
    assert pooled.tolist() == [[3, 2]]


def test_gradients_and_other_shapes_raise(tmp_path):
    """Without its custom vjp, max pooling would split the gradient among tied maxima."""
    pool, row = exportable(lambda row: functional.max_pool1d(row, 2).sum()), mx.ones((1, 4))
    with pytest.raises(ValueError, match="vjp"):
        mx.grad(pool)(row)
    file_path = str(tmp_path / "pool.mlxfn")
    mx.export_function(file_path, pool, row, shapeless=True)
    with pytest.raises(ValueError, match="shapes"):
        mx.import_function(file_path)(mx.ones((2, 2)))  # the same size, so a reshape would succeed
    with pytest.raises(TypeError, match=r"^exportable: function must be callable, got int"):
        exportable(1)
