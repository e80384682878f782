"""Imports and includes point down the layers, and no family uses another's internals."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "mlx_modops"
# Lowest first. The first pattern that matches a path decides its layer.
LAYERS = [
    "_core",
    "_gpu",
    "_ops/_shared",
    "_ops",
    "functional|nn|nhwc",
    "_interop",
    "__init__",
    "_cli",
    "__main__",
]
INTERFACE_MODULES = ("functional", "layers", "samples")


def get_layer(path):
    relative = path.relative_to(PACKAGE).as_posix()
    return next(index for index, layer in enumerate(LAYERS) if re.match(layer, relative))


def get_family(path):
    return path.relative_to(PACKAGE).parts[1] if get_layer(path) == LAYERS.index("_ops") else None


def resolve_module(name):
    stem = PACKAGE.parent.joinpath(*name.split("."))
    return next((p for p in (stem.with_suffix(".py"), stem / "__init__.py") if p.exists()), None)


def iterate_dependencies(path):
    text = path.read_text()
    if path.suffix == ".h":
        for name in re.findall(r'#include "(?:dialect/)?(.+)"', text):
            yield next(PACKAGE.rglob(name))
        return
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(PACKAGE.name):
            for alias in node.names:
                yield resolve_module(f"{node.module}.{alias.name}") or resolve_module(node.module)


@pytest.fixture(scope="module")
def edges():
    paths = [path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".h")]
    return [(path, target) for path in paths for target in iterate_dependencies(path)]


def test_dependencies_point_down(edges):
    assert len(edges) > 500
    assert [edge for edge in edges if get_layer(edge[0]) < get_layer(edge[1])] == []


def test_families_use_only_each_others_interfaces_and_form_no_cycle(edges):
    sorter, private_edges = TopologicalSorter(), []
    for path, target in edges:
        families = get_family(path), get_family(target)
        if all(families) and families[0] != families[1]:
            sorter.add(*families)
            if target.stem not in INTERFACE_MODULES:
                private_edges.append((path, target))
    assert private_edges == []
    sorter.prepare()


def test_kernel_sources_have_distinct_names():
    """The launcher finds a source by its name alone."""
    names = [
        path.name for path in PACKAGE.rglob("*.h") if path.parent.name not in ("metal", "cuda")
    ]
    assert len(names) == len({*names})
