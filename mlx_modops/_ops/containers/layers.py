"""Containers whose children have PyTorch's names: "0", "1" and so on."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import mlx.nn

from mlx_modops._core.frames import get_caller_name
from mlx_modops._core.modules.module import Module, check_name
from mlx_modops._ops._shared.fusion import run_sequential

type Child = mlx.nn.Module | Callable[..., Any] | None

_INDEX_PATTERN = re.compile("0|[1-9][0-9]*")


class Identity(Module):
    """Returns its input. It accepts any constructor arguments, so it can replace any layer."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class _IndexedContainer(Module):
    """A module that is also a list of its children.

    Users index it by position. MLX parses numeric parameter names as a list, and loads that through
    `len` and indexing, so an index from MLX is a child's name.
    """

    def add_module(self, name: str, module: Child) -> None:
        """Add or replace a child."""
        class_name = type(self).__name__
        check_name(class_name, name)
        if not _is_child(module):
            raise TypeError(
                f"{class_name}: a child must be a module or a function, got {type(module).__name__}"
            )
        self._check_checkpoints(name, module)
        super().__setitem__(name, module)

    def append(self, module: Child) -> Self:
        self.add_module(str(max(len(self), self._get_next_index())), module)
        return self

    def extend(self, modules: Iterable[Child]) -> Self:
        for module in list(modules):
            self.append(module)
        return self

    def insert(self, index: int, module: Child) -> Self:
        children = self._list_children()
        children.insert(index, ("0", module))
        return self._replace_children(children)

    def pop(self, index: int | str, *default: Any) -> Any:
        if isinstance(index, str):
            return super().pop(index, *default)
        child = self[index]
        del self[index]
        return child

    def __getitem__(self, index: int | slice | str) -> Any:
        if isinstance(index, str):
            return super().__getitem__(index)
        if isinstance(index, slice):
            container = Sequential() if isinstance(self, Sequential) else ModuleList()
            container._set_training_mode(self.training)
            return container._replace_children(self._list_children()[index])
        if get_caller_name().startswith("mlx."):
            return self.get(str(index), {})
        return super().__getitem__(self._get_child_name(index))

    def __setitem__(self, index: int | str, value: Any) -> None:
        if not isinstance(index, str):
            is_mlx_caller = get_caller_name().startswith("mlx.")
            self.add_module(str(index) if is_mlx_caller else self._get_child_name(index), value)
        elif isinstance(value, mlx.nn.Module):
            self.add_module(index, value)
        else:
            super().__setitem__(index, value)

    def __setattr__(self, key: str, val: Any) -> None:
        if _is_child(val) and (key.isdecimal() or _is_child(self.get(key, ()))):
            self.add_module(key, val)  # MLX would not register a function or None as a child
        else:
            super().__setattr__(key, val)

    def __delitem__(self, index: int | slice | str) -> None:
        if isinstance(index, str) and not index.isdecimal():
            super().__delitem__(index)
            return
        children = self._list_children()
        if isinstance(index, slice):
            del children[index]
        else:
            name = index if isinstance(index, str) else self._get_child_name(index)
            del children[[each for each, _ in children].index(name)]
        self._replace_children(children)

    def __iter__(self) -> Iterator[Any]:
        return filter(_is_child, [*self.values()])

    def __reversed__(self) -> Iterator[Any]:
        return iter([*self][::-1])

    def __len__(self) -> int:
        if get_caller_name().startswith("mlx."):
            return self._get_next_index()
        return sum(map(_is_child, self.values()))

    def __bool__(self) -> bool:
        return len(self) > 0

    def __contains__(self, item: object) -> bool:
        if isinstance(item, str):
            return super().__contains__(item)
        return any(item is child for child in self)

    def __add__(self, other: Iterable[Child]) -> Any:
        return self[:].extend(other)

    def __iadd__(self, other: Iterable[Child]) -> Self:
        return self.extend(other)

    def _get_list_length(self) -> int | None:
        has_index_names = all(map(_INDEX_PATTERN.fullmatch, self.keys()))
        is_list = has_index_names and all(map(_is_child, self.values()))
        return self._get_next_index() if is_list else None

    def _get_next_index(self) -> int:
        """The largest numeric child name plus one."""
        return max(map(int, filter(str.isdecimal, self.keys())), default=-1) + 1

    def _list_children(self) -> list[tuple[str, Child]]:
        return [(name, value) for name, value in self.items() if _is_child(value)]

    def _get_child_name(self, index: int) -> str:
        names: list[str] = [name for name, value in self.items() if _is_child(value)]
        if not -len(names) <= operator.index(index) < len(names):
            raise IndexError(f"{type(self).__name__}: no index {index} in {len(names)} children")
        return names[index]

    def _replace_children(self, children: list[tuple[str, Child]]) -> Self:
        """Replace the children, renumbering those with numeric names."""
        staged = _IndexedContainer()
        for position, (name, child) in enumerate(children):
            staged.add_module(str(position) if name.isdecimal() else name, child)
        for name, _ in self._list_children():
            dict.__delitem__(self, name)
        for name, child in staged.items():
            self.add_module(str(name), child)
        return self


class Sequential(_IndexedContainer):
    """Calls its children in order. It accepts modules or functions, or one dict of named ones.

    A batch, instance or group norm fuses with a following `ReLU`, `ReLU6`, `LeakyReLU` or `SiLU`.
    """

    def __init__(self, *modules: Child | Mapping[str, Child]) -> None:
        super().__init__()
        is_named = (
            len(modules) == 1 and isinstance(modules[0], Mapping) and not _is_child(modules[0])
        )
        by_name: Any = modules[0] if is_named else {str(i): each for i, each in enumerate(modules)}
        for name, module in by_name.items():
            self.add_module(name, module)

    def forward(self, input: Any) -> Any:
        return run_sequential([*self], input)


class ModuleList(_IndexedContainer):
    """A list of modules, with a module's methods."""

    def __init__(self, modules: Iterable[Child] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)


def _is_child(value: object) -> bool:
    return value is None or callable(value) or isinstance(value, mlx.nn.Module)
