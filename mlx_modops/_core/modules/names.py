"""Decides which attributes MLX trains and saves, whatever their names."""

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import mlx.nn

from mlx_modops._core.frames import get_caller_name

if TYPE_CHECKING:
    from mlx_modops._core.modules.module import Module

_FILTER = "mlx.nn.layers.base.Module.valid_parameter_filter"
_TRAVERSAL = "mlx.nn.layers.base._unwrap"


class AttributeName(str):
    """A key of a module, which answers MLX's test for a leading underscore by PyTorch's rules.

    MLX applies the root module's filter to every key below it, so an override of that filter would
    have no effect under a plain `mlx.nn.Module`.
    """

    def __new__(cls, name: str, module: "Module") -> "AttributeName":
        return super().__new__(cls, name)

    def __init__(self, name: str, module: "Module") -> None:
        self._module = weakref.ref(module)

    def startswith(self, *arguments: Any) -> bool:
        module = self._module()
        if module is None or get_caller_name() != _FILTER:
            return super().startswith(*arguments)
        return not module._is_saved(str(self))

    def __format__(self, specification: str) -> str:
        """MLX filters the items of a list or dict by a path that starts with this name."""
        name = super().__format__(specification)
        return f".{name}" if get_caller_name() == _TRAVERSAL else name

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def holds_children(module: mlx.nn.Module, value: object) -> bool:
    """Whether `value` is or holds modules. A list or dict of `module`'s ancestors holds none."""
    if isinstance(value, mlx.nn.Module):
        return True
    module_ids = {*map(id, iterate_modules(value))}
    return bool(module_ids) and id(module) not in module_ids


def iterate_modules(tree: object) -> Iterator[mlx.nn.Module]:
    """Each module in nested modules, lists and dicts, which may have cycles."""
    stack, visited_ids = [tree], set()
    while stack:
        value = stack.pop()
        if isinstance(value, (dict, list)) and id(value) not in visited_ids:
            visited_ids.add(id(value))
            stack += value.values() if isinstance(value, dict) else value
            if isinstance(value, mlx.nn.Module):
                yield value
