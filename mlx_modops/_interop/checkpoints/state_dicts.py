"""Selects the state dict among the entries of a checkpoint."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from mlx_modops._interop.checkpoints.errors import CheckpointError, format_names, shorten_text
from mlx_modops._interop.checkpoints.tensors import Tensor, wrap_tensor
from mlx_modops._interop.checkpoints.unpickler import Placeholder

MAX_SEARCH_DEPTH = 8
_STANDARD_KEYS = ("state_dict", "model", "model_state_dict")


class StateDict(NamedTuple):
    """The tensors directly in one mapping, its path from the root, and all of its entries."""

    path: tuple[str, ...]
    tensors: dict[str, Tensor]
    entries: Mapping[Any, Any]

    @property
    def key(self) -> str:
        return ".".join(self.path)


def select_state_dict(
    root: Mapping[Any, Any], key: str | None, has_model_name: Callable[[Collection[str]], bool]
) -> StateDict:
    """Selects by `key`, else by a standard key, else the only one that has a name of the model."""
    candidates = [
        each for each in _iterate_mappings(root) if each.tensors or _is_pickled_module(each)
    ]
    if not candidates:
        _check_is_empty_state_dict(root)
        candidates = [StateDict((), {}, root)]
    depth = 0
    if key is not None:
        candidates, depth = _filter_by_key(candidates, key)
    while standard := [
        each for each in candidates if len(each.path) > depth and each.path[depth] in _STANDARD_KEYS
    ]:
        standard = [each for each in standard if each.tensors] or standard
        if len({each.path[depth] for each in standard}) > 1:
            raise _create_ambiguity_error(standard)
        candidates, depth = standard, depth + 1
    if len(candidates) > 1:
        matching = [each for each in candidates if has_model_name(each.tensors)]
        if len(matching) != 1:
            raise _create_ambiguity_error(matching or candidates)
        candidates = matching
    selected = candidates[0]
    if isinstance(selected.entries, Placeholder) and _is_pickled_module(selected):
        raise CheckpointError(
            f"it holds a {shorten_text(selected.entries.class_name, 160)}, a whole module whose "
            "weights only its code can list. Save model.state_dict() or, if you trust the file, "
            "pass the module from torch.load(path, weights_only=False)"
        )
    return selected


def _iterate_mappings(root: Mapping[Any, Any]) -> Iterator[StateDict]:
    """Breadth first, each mapping once, and without the state of optimizers."""
    queue: deque[tuple[tuple[str, ...], Mapping[Any, Any]]] = deque([((), root)])
    visited = {id(root): root}  # the references keep each id unique
    while queue:
        path, entries = queue.popleft()
        tensors = {}
        for name, value in entries.items():
            if tensor := wrap_tensor(value):
                tensors[str(name)] = tensor
            elif (
                isinstance(value, Mapping)
                and (value or isinstance(value, Placeholder))
                and "param_groups" not in value
                and id(value) not in visited
                and len(path) < MAX_SEARCH_DEPTH
            ):
                visited[id(value)] = value
                queue.append(((*path, str(name)), value))
        yield StateDict(path, tensors, entries)


def _check_is_empty_state_dict(root: Mapping[Any, Any]) -> None:
    if root:
        keys = format_names([str(name) for name in root])
        raise CheckpointError(f"it holds no state dict: {keys} are not tensors or dicts of them")
    if isinstance(root, Placeholder) and root.class_name != "collections.OrderedDict":
        raise CheckpointError(f"it holds a {shorten_text(root.class_name, 160)}, not a state dict")


def _filter_by_key(candidates: list[StateDict], key: str) -> tuple[list[StateDict], int]:
    """Returns the state dicts at or under the dotted path `key`, and the depth of that path."""
    if exact := [each for each in candidates if each.key == key]:
        return exact, len(exact[0].path)
    if nested := [each for each in candidates if each.key.startswith(f"{key}.")]:
        return nested, key.count(".") + 1
    # The end of the path may be a prefix of names, as in a flat .safetensors file.
    for candidate in candidates:
        parent = f"{candidate.key}." if candidate.path else ""
        prefix = f"{key.removeprefix(parent)}."
        if key.startswith(parent) and (
            tensors := {
                name.removeprefix(prefix): tensor
                for name, tensor in candidate.tensors.items()
                if name.startswith(prefix)
            }
        ):
            return [StateDict((key,), tensors, candidate.entries)], 1
    keys = [each.key for each in candidates if each.path] or [
        *dict.fromkeys(name.partition(".")[0] for name in candidates[0].tensors)
    ]
    raise CheckpointError(f"it has no weights under key={key!r}; its keys are {format_names(keys)}")


def _is_pickled_module(state_dict: StateDict) -> bool:
    return isinstance(state_dict.entries, Placeholder) and state_dict.entries.is_torch_module


def _create_ambiguity_error(candidates: list[StateDict]) -> CheckpointError:
    keys = format_names([each.key for each in candidates])
    return CheckpointError(f"the weights may be in any of {keys}; pass one of them as key=")
