"""Decides whether a checkpoint's weights are in PyTorch's layout or MLX's, and converts them."""

from collections.abc import Mapping
from typing import Literal

import mlx.core as mx
import mlx.nn

from mlx_modops._core.modules.slots import Slot
from mlx_modops._interop.checkpoints.errors import CheckpointError
from mlx_modops._interop.checkpoints.names import MatchedTensors
from mlx_modops._interop.checkpoints.tensors import Checkpoint, LazyTensor
from mlx_modops._ops.conv.functional import swap_weight_channels
from mlx_modops._ops.conv.layers import ConvBase

type WeightLayout = Literal["torch", "mlx"]
LAYOUTS: tuple[WeightLayout, ...] = ("torch", "mlx")

_STOCK_TRANSPOSED = (mlx.nn.ConvTranspose1d, mlx.nn.ConvTranspose2d, mlx.nn.ConvTranspose3d)
_STOCK_LAYERS = (mlx.nn.Conv1d, mlx.nn.Conv2d, mlx.nn.Conv3d, mlx.nn.Bilinear, *_STOCK_TRANSPOSED)


def get_slot_layout(slot: Slot) -> WeightLayout | None:
    """None for an array that is the same in both layouts."""
    if slot.key != "weight" or slot.holder is not slot.layer:
        return None
    if isinstance(slot.layer, ConvBase):
        return "mlx" if slot.layer._layout.is_channels_last else "torch"
    return "mlx" if isinstance(slot.layer, _STOCK_LAYERS) else None


def compute_shape(slot: Slot, layout: WeightLayout) -> tuple[int, ...]:
    """The shape of the slot's array in `layout`."""
    if get_slot_layout(slot) in (None, layout):
        return slot.array.shape
    return _transpose_weight(slot.layer, slot.array, layout).shape


def convert_layout(array: mx.array, layout: WeightLayout, slot: Slot) -> mx.array:
    """Converts `array` from `layout` to the slot's."""
    slot_layout = get_slot_layout(slot)
    if slot_layout is None or slot_layout == layout:
        return array
    return mx.contiguous(_transpose_weight(slot.layer, array, slot_layout))


def _transpose_weight(layer: mlx.nn.Module, weight: mx.array, target: WeightLayout) -> mx.array:
    if target == "mlx":
        weight = mx.moveaxis(weight, 1, -1)
    if isinstance(layer, _STOCK_TRANSPOSED) or (isinstance(layer, ConvBase) and layer.transposed):
        weight = swap_weight_channels(weight, getattr(layer, "groups", 1))
    return weight if target == "mlx" else mx.moveaxis(weight, -1, 1)


def infer_layouts(
    checkpoint: Checkpoint, matched: MatchedTensors, slots: Mapping[str, Slot]
) -> dict[str, WeightLayout]:
    """The layout in the checkpoint of each weight that has one: that which fits the most shapes."""
    if checkpoint.writer == "torch":
        return {}
    shapes = {
        name: tensor.shape
        for name, tensor in matched.tensors.items()
        if isinstance(tensor, LazyTensor)
    }
    own_layouts = {name: layout for name in shapes if (layout := get_slot_layout(slots[name]))}
    hypotheses = [dict.fromkeys(own_layouts, layout) for layout in LAYOUTS]
    is_from_mlx = checkpoint.writer == "mlx" or checkpoint.has_mlx_arrays
    if is_from_mlx:  # `save_weights` and `state_dict` keep each layer's own layout
        hypotheses.insert(0, own_layouts)
    fitting_names = [
        {
            name
            for name, layout in each.items()
            if compute_shape(slots[name], layout) == shapes[name]
        }
        for each in hypotheses
    ]
    max_count = max(map(len, fitting_names))
    (best, names), *ties = [
        pair for pair in zip(hypotheses, fitting_names, strict=True) if len(pair[1]) == max_count
    ]
    # Only `save_weights` of a model with these containers writes MLX's names without metadata.
    is_from_same_model = matched.has_mlx_names and not checkpoint.has_mlx_format
    if not is_from_mlx or (is_from_same_model and best is own_layouts):
        return best
    for name in best:
        is_ambiguous = any(
            name in names & others and best[name] != tie[name] for tie, others in ties
        )
        # Without metadata, a channels-first layer's weight is what that layer's class saves.
        is_marked = checkpoint.has_mlx_format or own_layouts[name] == "mlx"
        if is_ambiguous and is_marked and max(shapes[name][1:]) > 1:
            raise CheckpointError(
                f"it is from MLX, and the shape {shapes[name]} of {name} fits both layouts. Pass "
                'layout="mlx" if its weights are channels last, or layout="torch" if channels first'
                ". If this model's save_weights wrote it, model.load_weights also reads it"
            )
    return best
