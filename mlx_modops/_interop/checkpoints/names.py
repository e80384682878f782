"""Maps the names of a state dict to those of a model."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import mlx.nn

from mlx_modops._interop.checkpoints.errors import CheckpointError, shorten_text
from mlx_modops._interop.checkpoints.tensors import LazyTensor, Tensor
from mlx_modops._interop.checkpoints.weight_norm import fold_weight_norm, list_pair_names

type RenameFunction = Callable[[str], str | None]
type Rename = Mapping[str, str | None] | Mapping[re.Pattern[str], str | None] | RenameFunction

BATCH_COUNT = "num_batches_tracked"
# What DataParallel, DistributedDataParallel, AveragedModel and torch.compile add to names.
_WRAPPERS = ("module", "_orig_mod")
_PREFIXES = (*(f"{wrapper}." for wrapper in _WRAPPERS), "model.")  # the last is Lightning's
_MAX_PREFIX_COUNT = 4


class MatchedTensors(NamedTuple):
    tensors: dict[str, Tensor]  # by the model's names
    extra_names: list[str]
    has_mlx_names: bool  # whether a name has the `layers.` of one of the model's containers


def compile_rename(rename: Rename | None) -> RenameFunction:
    """A mapping's patterns are substituted in order, each in the result of the last."""
    if callable(rename):
        return rename
    if rename is not None and not isinstance(rename, Mapping):
        raise TypeError(
            "load_torch: rename must be a mapping of regular expressions or a function, "
            f"got {type(rename).__name__}"
        )
    rules: list[tuple[re.Pattern[str], str | None]] = []
    for pattern, replacement in (rename or {}).items():
        try:
            re.sub(pattern, "" if replacement is None else replacement, "")
        except (re.error, IndexError, TypeError) as error:
            raise ValueError(
                f"load_torch: rename has the invalid rule {pattern!r}: {replacement!r} ({error})"
            ) from error
        rules.append((re.compile(pattern), replacement))

    def apply_rules(name: str) -> str | None:
        for pattern, replacement in rules:
            if replacement is not None:
                name = pattern.sub(replacement, name)
            elif pattern.search(name):
                return None
        return name

    return apply_rules


class NameMatcher:
    """Applies `rename`, then removes whatever wrappers added to the model's names."""

    def __init__(
        self, model: mlx.nn.Module, parameter_names: Collection[str], rename: RenameFunction
    ) -> None:
        self._parameter_names = parameter_names
        self._rename = rename
        paths = [
            path for path, layer in model.named_modules() if isinstance(layer, mlx.nn.Sequential)
        ]
        self._sequential_paths = sorted(paths, key=len, reverse=True)  # inner before outer
        # mlx.nn.BatchNorm has no batch count, so the checkpoint's is dropped.
        self._batch_counts = {
            name.removesuffix("running_mean") + BATCH_COUNT
            for name in parameter_names
            if name.endswith("running_mean")
        }
        pair_names = (
            each for name in parameter_names for pair in list_pair_names(name) for each in pair
        )
        self._targets: dict[str, list[str]] = defaultdict(list)
        for name in dict.fromkeys([*parameter_names, *self._batch_counts, *pair_names]):
            self._targets[_normalize_name(name)].append(name)

    def has_model_name(self, names: Collection[str]) -> bool:
        return any(self._find_targets(self._rename_all(names).values()).values())

    def match_tensors(self, tensors: Mapping[str, Tensor]) -> MatchedTensors:
        new_names = self._rename_all(tensors)
        targets = self._find_targets(new_names.values())
        is_averaged_model = any(name.startswith("module.") for name in tensors)
        original_names: dict[str, str] = {}
        extra_names = []
        for name, new_name in new_names.items():
            if (target := targets[new_name]) is None:
                if not (is_averaged_model and name == "n_averaged"):
                    extra_names.append(new_name)
                continue
            first_name = original_names.setdefault(target, name)
            if first_name != name and not _is_same_data(tensors[first_name], tensors[name]):
                raise CheckpointError(
                    f"{target} is given twice, as {shorten_text(first_name, 80)} and as "
                    f"{shorten_text(name, 80)}"
                )
        matched = {target: tensors[name] for target, name in original_names.items()}
        fold_weight_norm(matched, self._parameter_names)
        for target in [name for name in matched if name not in self._parameter_names]:
            del matched[target]
            if target not in self._batch_counts:
                extra_names.append(new_names[original_names[target]])
        has_mlx_names = any(
            self._remove_sequential_layers(name) == target != name
            for name, target in targets.items()
        )
        return MatchedTensors(matched, extra_names, has_mlx_names)

    def _rename_all(self, names: Collection[str]) -> dict[str, str]:
        new_names = {}
        for name in names:
            new_name = self._rename(name)
            if isinstance(new_name, str):
                new_names[name] = new_name
            elif new_name is not None:
                raise TypeError(
                    f"load_torch: rename must return a str or None, got {new_name!r} for {name!r}"
                )
        return new_names

    def _find_targets(self, names: Collection[str]) -> dict[str, str | None]:
        """Removes the fewest prefixes that match the most names: a prefix may be the model's."""
        stripped = list(names)
        alternatives = [[*map(self._find_target, stripped)]]
        for _ in range(_MAX_PREFIX_COUNT):
            prefix = max(_PREFIXES, key=lambda each: sum(n.startswith(each) for n in stripped))
            if not any(name.startswith(prefix) for name in stripped):
                break
            stripped = [name.removeprefix(prefix) for name in stripped]
            alternatives.append([*map(self._find_target, stripped)])
        best = max(alternatives, key=lambda targets: len(set(targets) - {None}))
        return dict(zip(names, best, strict=True))

    def _find_target(self, name: str) -> str | None:
        if name in self._parameter_names:
            return name
        name = self._remove_sequential_layers(name)
        candidates = self._targets.get(_normalize_name(name), [])
        suffixes = [each for each in candidates if f".{name}".endswith(f".{each}")]
        return max(suffixes or candidates, key=len, default=None)

    def _remove_sequential_layers(self, name: str) -> str:
        """MLX saves the children of its `Sequential` under `layers`."""
        for path in self._sequential_paths:
            prefix = f"{path}." if path else ""
            if name.startswith(f"{prefix}layers."):
                name = prefix + name.removeprefix(f"{prefix}layers.")
        return name


def _normalize_name(name: str) -> str:
    """Removes wrappers, and leading underscores, which `mlx.nn.Module` forbids in saved names."""
    *path, last = name.split(".")
    parts = [*(part for part in path if part not in _WRAPPERS), last]
    return ".".join(part.lstrip("_") for part in parts)


def _is_same_data(first: Tensor, second: Tensor) -> bool:
    return (
        isinstance(first, LazyTensor)
        and isinstance(second, LazyTensor)
        and first.data_id == second.data_id
    )
