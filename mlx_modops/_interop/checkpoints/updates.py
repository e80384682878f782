"""Reads the new array of each parameter, and resolves shared weights, before any is assigned."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field

import mlx.core as mx

from mlx_modops._core.modules.module import Module
from mlx_modops._core.modules.slots import Slot
from mlx_modops._core.modules.ties import untie
from mlx_modops._interop.checkpoints.conversion import convert_dtype
from mlx_modops._interop.checkpoints.layouts import WeightLayout, convert_layout, get_slot_layout
from mlx_modops._interop.checkpoints.report import Problem
from mlx_modops._interop.checkpoints.tensors import LazyTensor, get_mlx_dtype_name


@dataclass
class Update:
    arrays: dict[str, mx.array] = field(default_factory=dict)
    untied_names: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def find_aliases(slots: Mapping[str, Slot], given_names: Collection[str]) -> dict[str, str]:
    """For each omitted name of a shared parameter, a given one: .safetensors keeps only one."""
    by_parameter = {slots[name].parameter_id: name for name in given_names}
    by_array = {id(slots[name].array): name for name in given_names}
    aliases = {}
    for name, slot in slots.items():
        if name in given_names:
            continue
        if slot.parameter_id in by_parameter:
            aliases[name] = by_parameter[slot.parameter_id]
        elif (other := by_array.get(id(slot.array))) and not (
            _records_ties(slot) and _records_ties(slots[other])
        ):
            aliases[name] = other
    return aliases


def _records_ties(slot: Slot) -> bool:
    """Stock layers, lists and dicts can share a parameter only by holding one array."""
    return isinstance(slot.holder, Module)


def prepare_update(
    slots: Mapping[str, Slot],
    tensors: Mapping[str, LazyTensor],
    layouts: Mapping[str, WeightLayout],
    may_untie: bool,
) -> Update:
    """Reads one tensor at a time. `may_untie` allows different values for two tied names."""
    update = Update()
    converted: dict[Hashable, mx.array] = {}
    first_names: dict[Hashable, str] = {}
    for name, tensor in tensors.items():
        slot = slots[name]
        # Parameters that are one array stay one, if the checkpoint has them as one.
        cache_key = tensor.data_id, id(slot.array), get_slot_layout(slot)
        if cache_key not in converted:
            try:
                array = convert_dtype(tensor, slot.array.dtype)
            except OverflowError as error:
                dtype = get_mlx_dtype_name(slot.array.dtype)
                detail = f"has the value {error}, outside the range of the model's {dtype}"
                update.problems.append(Problem("overflow", name, detail))
                continue
            converted[cache_key] = convert_layout(array, layouts[name], slot)
            mx.eval(converted[cache_key])
        array = converted[cache_key]

        # The names of a shared module have one location, which cannot be untied.
        location = id(slot.holder), slot.key
        is_new_location = location not in first_names
        first_name = first_names.setdefault(slot.parameter_id, name)
        first_name = first_name if is_new_location else first_names[location]
        first_names.setdefault(location, name)
        first_array = update.arrays.get(first_name, array)
        if first_array is array or mx.array_equal(first_array, array, equal_nan=True):
            array = first_array
        elif may_untie and is_new_location:
            update.untied_names.append(name)
        else:
            detail = f"differs from {first_name}, but the model shares one weight between them"
            update.problems.append(Problem("conflicting", name, detail))
        update.arrays[name] = array
    return update


def apply_update(update: Update, slots: Mapping[str, Slot], aliases: Mapping[str, str]) -> None:
    for name in update.untied_names:
        untie(slots[name].layer, str(slots[name].key))
    # Aliases come first, so that a given name overrides one that is no longer tied to its source.
    for name, source_name in [*aliases.items(), *((name, name) for name in update.arrays)]:
        slots[name].holder[slots[name].key] = update.arrays[source_name]
