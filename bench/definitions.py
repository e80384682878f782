"""The PyTorch equivalent of each op. The tests use `deformable_attention` as an oracle too."""

from collections.abc import Sequence
from types import SimpleNamespace

import torch
import torchvision


def deformable_attention(
    value: torch.Tensor,
    value_spatial_shapes: Sequence[Sequence[int]],
    sampling_locations: torch.Tensor,
    attention_weights: torch.Tensor,
) -> torch.Tensor:
    """Each head of each sample is an image for `grid_sample`, one level at a time."""
    batch, _, heads, channels = value.shape
    maps = value.permute(0, 2, 3, 1).split([h * w for h, w in value_spatial_shapes], dim=-1)
    grids = (2 * sampling_locations - 1).transpose(1, 2).flatten(0, 1).unbind(2)
    weights = attention_weights.transpose(1, 2).flatten(0, 1).unbind(2)
    level_sums = []
    for pixels, shape, grid, weight in zip(maps, value_spatial_shapes, grids, weights, strict=True):
        images = pixels.reshape(batch * heads, channels, *shape)
        samples = torch.nn.functional.grid_sample(images, grid, align_corners=False)
        level_sums.append((samples * weight[:, None]).sum(-1))
    return (
        sum(level_sums[1:], level_sums[0])
        .reshape(batch, heads * channels, sampling_locations.shape[1])
        .transpose(1, 2)
    )


PYTORCH = SimpleNamespace(
    **vars(torch.nn.functional),
    add=torch.add,
    mul=torch.mul,
    cat=torch.cat,
    deform_conv2d=torchvision.ops.deform_conv2d,
    roi_align=torchvision.ops.roi_align,
    multi_scale_deformable_attention=deformable_attention,
)
