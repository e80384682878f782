"""The base classes of every layer."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Protocol, cast

import mlx.core as mx
import mlx.nn

from mlx_modops._core.arguments import check_array, parse_flag
from mlx_modops._core.layout import CHANNELS_FIRST, CHANNELS_LAST, Layout
from mlx_modops._core.modules import ties as _ties
from mlx_modops._core.modules.names import AttributeName, holds_children, iterate_modules
from mlx_modops._core.modules.slots import iterate_slots
from mlx_modops._core.modules.ties import Tie
from mlx_modops._core.op_context import OpContext
from mlx_modops._core.state.checkpoint import get_checkpointed
from mlx_modops._core.state.guards import ACTIVE_CALL


class _Forwarding[**Arguments, Result](Protocol):
    """Lets a type checker give a call the signature of `forward`."""

    def forward(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result: ...


class Module(mlx.nn.Module):
    """An `mlx.nn.Module` that is written as PyTorch's are.

    It has `forward` and buffers, and its children may have any name. Assigning one module's array
    to an attribute of another, as in `head.weight = embedding.weight`, ties the two.
    """

    _buffers: frozenset[str] = frozenset()
    _non_persistent_buffers: frozenset[str] = frozenset()
    _ties: Mapping[str, Tie] = {}

    def __call__[**Arguments, Result](
        self: _Forwarding[Arguments, Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        if call := ACTIVE_CALL.get():
            call.add_module(cast(Module, self))
        return self.forward(*arguments, **keywords)

    def __getattr__(self, key: str) -> Any:
        value = self.get(key)
        if value is None:
            return super().__getattr__(key)
        if type(value) is mx.array:
            _ties.OWNERS[id(value)] = weakref.ref(self)
            if key in self._ties:
                self._ties[key].restore_identity(value)
        return value

    def __setattr__(self, key: str, val: Any) -> None:
        self._check_checkpoints(key, val)
        owner = _ties.find_owner(val) if isinstance(val, mx.array) else None
        if owner is not None and owner[0] is self and self.get(key) is val:
            return  # as after `self.weight += 1`
        if key in self._ties:
            _ties.untie(self, key)
        super().__setattr__(key, val)
        if owner is not None and self[key] is val:
            _ties.tie_attribute(self, key, *owner)

    def __delattr__(self, name: str) -> None:
        _ties.untie(self, name)
        super().__delattr__(name)

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self._ties:
            _ties.write_tied_array(self, key, value)
        if type(value) is mx.array:
            _ties.OWNERS[id(value)] = weakref.ref(self)
        if key not in self and (key[:1] == "_" or key in self._non_persistent_buffers):
            key = AttributeName(key, self)
        dict.__setitem__(self, key, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a copy's ties. `pickle` has restored the items already, and `copy` has not."""
        items = [*self.items()]
        self.clear()
        vars(self).update(state)
        for name, tie in self._ties.items():
            tie.add_member(self, name)
        for name, value in items:
            self[str(name)] = value

    def __bool__(self) -> bool:
        """MLX's modules are dicts, so `if self.activation:` would be false for one."""
        return True

    def register_buffer(self, name: str, tensor: mx.array | None, persistent: bool = True) -> None:
        """Add an array that is never trained. It is saved and loaded if it is `persistent`."""
        check_name("register_buffer", name)
        if tensor is not None:
            check_array("register_buffer", name, tensor)
        hidden = self._non_persistent_buffers - {name}
        is_persistent = parse_flag("register_buffer", "persistent", persistent)
        self._non_persistent_buffers = hidden if is_persistent else hidden | {name}
        self._buffers = self._buffers | {name}
        setattr(self, name, None)  # an existing key would keep its visibility
        setattr(self, name, tensor)

    def state_dict(self, *, prefix: str = "") -> dict[str, mx.array]:
        """Every parameter and persistent buffer by PyTorch's name, a tied one under each name."""
        return {prefix + name: slot.array for name, slot in iterate_slots(self)}

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, mx.array]]:
        """Every parameter, frozen or not, with PyTorch's name for it. Buffers are left out.

        Args:
            prefix: Precedes each name, with a dot.
            recurse: Whether to include the children's parameters.
            remove_duplicate: Whether a tied or shared parameter appears under its first name only.
        """
        visited = set()
        for name, slot in iterate_slots(self):
            is_duplicate = remove_duplicate and slot.parameter_id in visited
            if not (slot.is_buffer or is_duplicate) and (recurse or slot.layer is self):
                visited.add(slot.parameter_id)
                yield f"{prefix}.{name}" if prefix else name, slot.array

    def filter_and_map(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        """MLX's source of `parameters()` and the like, with inner containers as lists."""
        tree = super().filter_and_map(*arguments, **keywords)
        return {
            key: _convert_containers_to_lists(self[key], branch) for key, branch in tree.items()
        }

    def _is_saved(self, name: str) -> bool:
        if name in self._buffers:
            return name not in self._non_persistent_buffers
        return name[:1] != "_" or holds_children(self, self.get(name))

    def _check_checkpoints(self, name: str, value: object) -> None:
        """Raise if a module is held only through `checkpoint`, whose result is a function."""
        for each in value if isinstance(value, (list, tuple)) else [value]:
            module = get_checkpointed(each)
            if isinstance(module, mlx.nn.Module) and any(iterate_slots(module)):
                others = [item for key, item in self.items() if key != name]
                if not any(child is module for child in iterate_modules(others)):
                    raise TypeError(
                        f"{type(self).__name__}: the parameters of checkpoint(module) would not be "
                        f"trained or saved as {name!r}. Store the module itself, and call "
                        "checkpoint(module)(input) in forward"
                    )

    def _get_list_length(self) -> int | None:
        """The length of this module's trees, if they are lists."""
        return None

    @property
    def _no_grad(self) -> set[str]:
        """MLX's record of frozen parameters. It includes the buffers, even after `unfreeze`."""
        self._frozen.update(self._buffers)
        if not self._ties:
            return self._frozen
        for tie in self._ties.values():
            tie.synchronize_freezing()
        duplicates = _ties.find_duplicate_names(self)
        return self._frozen | duplicates if duplicates else self._frozen

    @_no_grad.setter
    def _no_grad(self, names: set[str]) -> None:
        self._frozen = names


class Layer(Module):
    """Parameters and one call of an op, in the layout and for the rank that the class names."""

    _layout: ClassVar[Layout] = CHANNELS_FIRST
    _rank: ClassVar[int] = 0
    _context: ClassVar[OpContext]

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls._context = OpContext(cls.__name__, cls._layout, cls._rank)


class ChannelsLast(Layer):
    """Puts a layer of `mlx_modops.nn` into MLX's layout."""

    _layout = CHANNELS_LAST

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if ChannelsLast in cls.__bases__ and not cls.__doc__:
            cls.__doc__ = f"`mlx_modops.nn.{cls.__name__}`, for channels-last arrays."


def check_name(op: str, name: object) -> None:
    if not isinstance(name, str) or not name or "." in name:
        raise ValueError(f"{op}: name must be a nonempty string without dots, got {name!r}")


def _convert_containers_to_lists(value: Any, tree: Any) -> Any:
    """The tree of a value, in the form that `tree_unflatten` would give it back.

    That reads numbered names as a list. A restored optimizer, and averaged gradients, fit the
    model's own trees only if these agree.
    """
    if tree is value or not isinstance(value, (dict, list)):
        return tree
    if type(tree) is list:
        return [*map(_convert_containers_to_lists, value, tree)]
    if type(tree) is not dict:
        return tree
    branches = {
        key: _convert_containers_to_lists(value[key], branch) for key, branch in tree.items()
    }
    length = value._get_list_length() if isinstance(value, Module) else None
    if length is None:
        return branches
    return [branches.get(str(number), {}) for number in range(length)]
