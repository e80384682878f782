"""Weight tying: one parameter under several attribute names.

A write to one name reaches all, and `trainable_parameters` lists one of them. Both happen in the
layers that hold the names, so they work below any root module.
"""

import warnings
import weakref
from collections.abc import Hashable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mlx.core as mx
import mlx.nn

from mlx_modops._core.frames import find_frame, get_frame_storage
from mlx_modops._core.state.transforms import is_tracing

if TYPE_CHECKING:
    from mlx_modops._core.modules.module import Module

# The module that last stored or returned an array, by the array's `id`. Python reuses those, which
# bounds the size. An entry may be stale, so `find_owner` verifies it.
OWNERS: dict[int, weakref.ref["Module"]] = {}
_LIBRARY_DIRECTORIES = (str(Path(__file__).parents[2]), *mlx.nn.__path__)


class Tie:
    """The attributes that hold one parameter, and whether it is frozen."""

    def __init__(self, is_frozen: bool) -> None:
        self._references: list[tuple[weakref.ref[Module], str]] = []
        self._is_frozen = is_frozen
        # Whether a transform has been given every name, as by `mx.grad` over `parameters()`.
        self._has_duplicate_gradients = False

    def __reduce__(self) -> tuple[type["Tie"], tuple[bool]]:
        """A copy starts empty. Each module that is copied with it adds its own attributes."""
        return Tie, (self._is_frozen,)

    @property
    def members(self) -> list[tuple["Module", str]]:
        modules = ((reference(), name) for reference, name in self._references)
        return [(module, name) for module, name in modules if module is not None]

    def add_member(self, module: "Module", name: str) -> None:
        self._set_members([*self.members, (module, name)])
        vars(module)["_ties"] = {**module._ties, name: self}

    def remove_member(self, module: "Module", name: str) -> None:
        self.synchronize_freezing()
        self._set_members(
            [each for each in self.members if each[0] is not module or each[1] != name]
        )
        vars(module)["_ties"] = {key: tie for key, tie in module._ties.items() if key != name}

    def _set_members(self, members: list[tuple["Module", str]]) -> None:
        self._references = [(weakref.ref(module), name) for module, name in members]

    def write_array(self, array: mx.array) -> None:
        for module, name in self.members:
            if name in module:  # a module that is being copied gets its arrays last
                dict.__setitem__(module, name, array)

    def restore_identity(self, array: mx.array) -> None:
        """Undo `mx.compile`'s split into equal arrays, so that an in-place edit reaches all."""
        if any(module.get(name) is not array for module, name in self.members) and not is_tracing():
            self.write_array(array)

    def synchronize_freezing(self) -> None:
        """Apply the latest `freeze` or `unfreeze` of any member to all."""
        parameters = [each for each in self.members if each[1] not in each[0]._buffers]
        if any((name in module._frozen) != self._is_frozen for module, name in parameters):
            self._is_frozen = not self._is_frozen
            for module, name in parameters:
                _set_frozen(module, name, self._is_frozen)

    def has_conflict(self, module: "Module", name: str, array: mx.array) -> bool:
        """Whether the running `update` has given another member different values to keep."""
        frame = find_frame(mlx.nn.Module.update)
        if frame is None:
            return False
        member = id(module), name
        first_member, first_array = get_frame_storage(frame).setdefault(self, (member, array))
        if first_member == member or first_array is array or find_frame(mlx.nn.Module.apply):
            return False
        if is_tracing():
            # The last name receives the whole gradient, so its updates must win from now on.
            self._has_duplicate_gradients = True
            return False
        if self._has_duplicate_gradients and not find_frame(mlx.nn.Module.load_weights):
            return False
        return not mx.array_equal(first_array, array, equal_nan=True).item()


def find_owner(array: mx.array) -> tuple["Module", str] | None:
    """The attribute from which `array` was read, if any."""
    reference = OWNERS.get(id(array))
    module = None if reference is None else reference()
    if module is None:
        return None
    return next(((module, str(name)) for name, value in module.items() if value is array), None)


def tie_attribute(module: "Module", name: str, owner: "Module", owner_name: str) -> None:
    """Make `module.name` another name of the parameter `owner.owner_name`."""
    if owner_name not in owner._ties:
        Tie(owner_name in owner._frozen).add_member(owner, owner_name)
    tie = owner._ties[owner_name]
    tie.synchronize_freezing()
    _set_frozen(module, name, tie._is_frozen)
    tie.add_member(module, name)


def untie(module: Any, name: str) -> None:
    """Make `module.name` a parameter of its own, if it is tied."""
    if tie := get_tie(module, name):
        tie.remove_member(module, name)


def get_tie(module: Any, name: Hashable) -> Tie | None:
    """`module` may be any holder of arrays."""
    tie: Tie | None = getattr(module, "_ties", {}).get(name)
    return tie


def write_tied_array(module: "Module", name: str, array: mx.array) -> None:
    """Write to every member, unless one `update` gives them different values."""
    tie = module._ties[name]
    if not tie.has_conflict(module, name, array):
        tie.write_array(array)
        return
    tie.remove_member(module, name)
    warnings.warn(
        f"{type(module).__name__}.{name} is no longer tied, as it was given other values than the "
        "weight that it shared. To tie them again, repeat the assignment",
        skip_file_prefixes=_LIBRARY_DIRECTORIES,
    )


def find_duplicate_names(module: "Module") -> set[str]:
    """The trainable names whose parameter the running traversal has met under another name."""
    frame = find_frame(mlx.nn.Module.filter_and_map)
    if frame is None:
        return set()
    first_members = get_frame_storage(frame)
    return {
        name
        for name, tie in module._ties.items()
        if name not in module._frozen
        and module._is_saved(name)
        and first_members.setdefault(tie, (id(module), name)) != (id(module), name)
    }


def _set_frozen(module: "Module", name: str, is_frozen: bool) -> None:
    (module._frozen.add if is_frozen else module._frozen.discard)(name)
