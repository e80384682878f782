"""Finds what does not fit between a state dict and a model, without reading any values."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

import mlx.core as mx
import mlx.nn

from mlx_modops import nhwc
from mlx_modops._core.modules.slots import Slot
from mlx_modops._interop.checkpoints.errors import shorten_text
from mlx_modops._interop.checkpoints.layouts import LAYOUTS, WeightLayout, compute_shape
from mlx_modops._interop.checkpoints.report import Problem
from mlx_modops._interop.checkpoints.tensors import Tensor, UnsupportedTensor


def find_mismatch(
    name: str, tensor: Tensor, layout: WeightLayout, slot: Slot, scaled_layers: Collection[str]
) -> Problem | None:
    """`scaled_layers` is the result of `find_scaled_layers`."""
    if isinstance(tensor, UnsupportedTensor):
        return Problem("unsupported", name, tensor.reason)
    if tensor.shape != (expected_shape := compute_shape(slot, layout)):
        detail = f"is {tensor.shape}, but must be {expected_shape}"
        for other in LAYOUTS:
            if compute_shape(slot, other) == tensor.shape:
                detail += f' unless layout="{other}"'
        return Problem("misshapen", name, detail)
    if "int" in tensor.dtype and mx.issubdtype(slot.array.dtype, mx.inexact):
        return Problem("not floats", name, f"is quantized ({tensor.dtype}); save it as floats")
    if tensor.dtype.startswith("float8") and name.rpartition(".")[0] in scaled_layers:
        return Problem("not floats", name, "is in float8 with a scale; save it in 16 or 32 bits")
    if "complex" in tensor.dtype and slot.array.dtype != mx.complex64:
        return Problem("unsupported", name, "is complex, but the model's is real")
    return None


def find_scaled_layers(extra_names: Collection[str], parameter_names: Collection[str]) -> set[str]:
    """The layers for which the checkpoint has a quantization scale that the model lacks."""
    layers = {name.rpartition(".")[0] for name in parameter_names}
    paths = (name.rpartition(".") for name in extra_names)
    return {
        suffix
        for path, _, last in paths
        if "scale" in last
        for suffix in [*_list_suffixes(path), ""]
        if suffix in layers
    }


def find_incompatible_group_norms(model: mlx.nn.Module) -> Iterator[Problem]:
    for name, layer in model.named_modules():
        if isinstance(layer, (mlx.nn.GroupNorm, nhwc.nn.GroupNorm)) and not (
            layer.pytorch_compatible or layer.num_groups in (1, layer.dims)
        ):
            yield Problem("grouped otherwise", name or "the model", "needs pytorch_compatible=True")


def suggest_rename(problems: Collection[Problem]) -> str | None:
    """A rule that removes or adds one prefix, if it turns extra names into missing ones."""
    extra, missing = (
        dict.fromkeys(each.name for each in problems if each.kind == kind)
        for kind in ("extra", "missing")
    )
    rules: Counter[tuple[str, str]] = Counter()
    for prefix in _iterate_prefixes(extra, missing):
        rules["^" + prefix.replace(".", r"\."), ""] += 1
    for prefix in _iterate_prefixes(missing, extra):
        rules["^", prefix] += 1
    for (pattern, replacement), count in rules.most_common(1):
        if count > 1 and 2 * count >= min(len(extra), len(missing)):
            rule = shorten_text(f'r"{pattern}": "{replacement}"', 120)
            return f"rename={{{rule}}} would match {count} more names"
    return None


def _iterate_prefixes(names: Collection[str], suffixes: Mapping[str, None]) -> Iterator[str]:
    for name in names:
        yield from (name.removesuffix(each) for each in _list_suffixes(name) if each in suffixes)


def _list_suffixes(name: str) -> list[str]:
    parts = name.split(".", 8)
    return [".".join(parts[start:]) for start in range(len(parts))]
