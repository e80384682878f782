"""Fills a model from a PyTorch checkpoint."""

import warnings
from contextlib import ExitStack

import mlx.nn

from mlx_modops._core.modules.slots import Slot, iterate_slots
from mlx_modops._interop.checkpoints import mismatches
from mlx_modops._interop.checkpoints.errors import CheckpointError, shorten_text
from mlx_modops._interop.checkpoints.layouts import LAYOUTS, WeightLayout, infer_layouts
from mlx_modops._interop.checkpoints.names import (
    BATCH_COUNT,
    MatchedTensors,
    NameMatcher,
    Rename,
    compile_rename,
)
from mlx_modops._interop.checkpoints.report import Problem, format_problems
from mlx_modops._interop.checkpoints.sources import Source, describe_source, open_source
from mlx_modops._interop.checkpoints.state_dicts import select_state_dict
from mlx_modops._interop.checkpoints.tensors import LazyTensor
from mlx_modops._interop.checkpoints.updates import apply_update, find_aliases, prepare_update


def load_torch[Model: mlx.nn.Module](
    model: Model,
    source: Source,
    *,
    strict: bool = True,
    rename: Rename | None = None,
    key: str | None = None,
    layout: WeightLayout | None = None,
) -> Model:
    """Loads a PyTorch checkpoint into `model`, whose parameters keep their dtypes.

    The model may mix layers of `mlx_modops.nn`, `mlx_modops.nhwc.nn` and `mlx.nn`. Reading a file
    needs no PyTorch, and runs no code from the file.

    Args:
        model: The module to fill, which is also the result.
        source: A state dict, a `torch.nn.Module`, or the path of a file from `torch.save`, a
            .safetensors or .npz file, an index of shards, or a directory with one of these.
        strict: If False, loads the tensors that match and lists the rest in one warning.
        rename: Changes the checkpoint's names: a function, or a mapping from regular expressions
            to replacements, applied in order. A result or replacement of None drops the tensor.
        key: The dotted path of the state dict in a checkpoint that has several.
        layout: The layout of the checkpoint's convolution weights: "torch" (channels first) or
            "mlx" (channels last). By default the source and its shapes decide.

    Raises:
        ValueError: If the source is damaged or ambiguous, if a value does not fit its parameter,
            or under `strict` if a tensor is missing, extra or misshapen. The model is then
            unchanged.
    """
    _check_arguments(model, strict, key, layout)
    slots = _collect_slots(model)
    matcher = NameMatcher(model, slots, compile_rename(rename))
    description = describe_source(source)
    try:
        with ExitStack() as open_files:
            checkpoint = open_source(source, open_files)
            state_dict = select_state_dict(checkpoint.root, key, matcher.has_model_name)
            if state_dict.path:
                description += f" (key={shorten_text(state_dict.key, 80)!r})"
            matched = matcher.match_tensors(state_dict.tensors)
            layouts = dict.fromkeys(slots, layout or "torch")
            if layout is None:
                layouts |= infer_layouts(checkpoint, matched, slots)
            tensors, aliases, problems = _compare_with_model(matched, slots, layouts)
            fatal_problems = [*problems] if strict else []
            is_from_mlx = checkpoint.writer == "mlx"
            # Weights of a channels-last MLX model may have been trained with MLX's grouping.
            if not (is_from_mlx and "mlx" in layouts.values()):
                fatal_problems += mismatches.find_incompatible_group_norms(model)
            _raise_problems(description, fatal_problems)
            update = prepare_update(slots, tensors, layouts, may_untie=is_from_mlx)
            _raise_problems(description, update.problems)
    except CheckpointError as error:
        raise ValueError(f"load_torch: cannot load {description}: {error}") from error
    problems += [
        Problem("untied", name, "is no longer tied, as the file gives it values of its own")
        for name in update.untied_names
    ]
    if problems:
        loaded_count = len(tensors) + len(aliases)
        heading = f"loaded {loaded_count} of the model's {len(slots)} arrays from {description}:"
        warnings.warn(_format_report(heading, problems), stacklevel=2)
    apply_update(update, slots, aliases)
    return model


def _check_arguments(model: object, strict: object, key: object, layout: object) -> None:
    if not isinstance(model, mlx.nn.Module):
        raise TypeError(f"load_torch: model must be an mlx.nn.Module, got {type(model).__name__}")
    if not isinstance(strict, bool):
        raise TypeError(f"load_torch: strict must be a bool, got {strict!r}")
    if not isinstance(key, str | None):
        raise TypeError(f"load_torch: key must be a str or None, got {key!r}")
    if layout not in (None, *LAYOUTS):
        raise ValueError(f'load_torch: layout must be "torch", "mlx" or None, got {layout!r}')


def _collect_slots(model: mlx.nn.Module) -> dict[str, Slot]:
    slots: dict[str, Slot] = {}
    for name, slot in iterate_slots(model):
        if slots.setdefault(name, slot) is not slot:
            raise ValueError(f"load_torch: in PyTorch, two of the parameters would be named {name}")
    return slots


def _compare_with_model(
    matched: MatchedTensors, slots: dict[str, Slot], layouts: dict[str, WeightLayout]
) -> tuple[dict[str, LazyTensor], dict[str, str], list[Problem]]:
    """Returns the tensors that fit, the omitted names that share one of them, and the problems."""
    scaled_layers = mismatches.find_scaled_layers(matched.extra_names, slots)
    tensors: dict[str, LazyTensor] = {}
    problems: dict[str, Problem] = {}
    for name, slot in slots.items():
        if (tensor := matched.tensors.get(name)) is None:
            if slot.key != BATCH_COUNT:  # which old checkpoints lack
                problems[name] = Problem("missing", name)
        elif problem := mismatches.find_mismatch(name, tensor, layouts[name], slot, scaled_layers):
            problems[name] = problem
        elif isinstance(tensor, LazyTensor):
            tensors[name] = tensor
    aliases = {
        name: source_name
        for name, source_name in find_aliases(slots, tensors).items()
        if name not in matched.tensors
    }
    unresolved = [problem for name, problem in problems.items() if name not in aliases]
    return tensors, aliases, unresolved + [Problem("extra", name) for name in matched.extra_names]


def _raise_problems(description: str, problems: list[Problem]) -> None:
    if problems:
        heading = f"{description} does not fit the model, which is unchanged:"
        raise ValueError(_format_report(heading, problems))


def _format_report(heading: str, problems: list[Problem]) -> str:
    lines = format_problems(problems)
    if suggestion := mismatches.suggest_rename(problems):
        lines.append(f"hint: {suggestion}")
    return "\n  ".join([f"load_torch: {heading}", *lines])
