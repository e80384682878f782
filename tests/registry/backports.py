"""Features that PyTorch 2.11 lacks, built from those that it has.

Ops compute in float64. test_resize.py and test_sampling.py compare each with
PyTorch's own op, where that exists.
"""

import inspect

import torch
from torch.nn import functional as F

HAS_LANCZOS = hasattr(torch._C._nn, "_upsample_lanczos2d_aa")
HAS_INTER_AREA = hasattr(torch._C._nn, "_upsample_inter_area2d")
HAS_BICUBIC_VOLUMES = torch.__version__ >= "2.16"


def interpolate(input, size=None, scale_factor=None, mode="nearest", **options):
    """`F.interpolate` with every mode, and with the gradient that "inter-area" lacks there."""
    if mode == "inter-area":
        return resize_inter_area(input, size, scale_factor, **options)
    if mode == "lanczos" and not HAS_LANCZOS:
        return resize_lanczos(input, size, scale_factor, **options)
    return F.interpolate(input, size, scale_factor, mode, **options)


def grid_sample(input, grid, mode="bilinear", padding_mode="zeros", align_corners=False):
    """`F.grid_sample` with every mode for volumes."""
    if mode == "bicubic" and input.ndim == 5 and not HAS_BICUBIC_VOLUMES:
        return sample_bicubic_volume(input, grid, padding_mode, align_corners)
    return F.grid_sample(input, grid, mode, padding_mode, align_corners)


def build_layer(layer_class, **options):
    """`layer_class(**options)`, where every norm takes `bias`."""
    if "Norm" not in layer_class.__name__ or "bias" in inspect.signature(layer_class).parameters:
        return layer_class(**options)
    has_bias = options.pop("bias", True)
    layer = layer_class(**options)
    if not has_bias:
        layer.bias = None
    return layer


def resize_inter_area(input, size=None, scale_factor=None, **options):
    mode = "inter-area" if HAS_INTER_AREA else "nearest"
    axes = _resolve_axes(input, size, scale_factor, mode, options)
    if all(input_length == output_length for input_length, output_length, _ in axes):
        return input.clone()
    axes = [(n, m, scale or m / n) for n, m, scale in axes]
    grows = any(scale > 1 for *_, scale in axes)
    build_matrix = _build_two_tap_matrix if grows else _build_overlap_matrix
    return _apply_matrices(input, *(build_matrix(*axis) for axis in axes))


def resize_lanczos(input, size=None, scale_factor=None, **options):
    if options.get("align_corners") or not options.get("antialias"):
        raise ValueError("mode 'lanczos' needs antialias=True and align_corners=False")
    axes = _resolve_axes(input, size, scale_factor, "bicubic", options)
    return _apply_matrices(input, *(_build_lanczos_matrix(*axis, input.dtype) for axis in axes))


def sample_bicubic_volume(input, grid, padding_mode, align_corners):
    """The filter is separable, so bicubic samples of one-hot rows give each axis's weights."""
    options = dict(padding_mode=padding_mode, align_corners=align_corners)
    shape = F.grid_sample(input.detach(), grid.detach(), **options).shape  # checks the arguments
    weights = []
    for coordinate, length in zip(grid.double().unbind(-1), input.shape[:1:-1], strict=True):
        one_hot = torch.eye(length, dtype=torch.float64)[:, None].expand(len(input), -1, -1, -1)
        points = F.pad(coordinate.flatten(1)[:, None, :, None], (0, 1))
        weights.append(F.grid_sample(one_hot, points, "bicubic", **options)[:, :, 0])
    output = torch.einsum("ncdhw,nwp,nhp,ndp->ncp", input.double(), *weights)
    return output.reshape(shape).to(input.dtype)


def _resolve_axes(input, size, scale_factor, mode, options):
    """Each axis's input length, output length, and scale or None. `mode` checks the arguments."""
    output = F.interpolate(input.detach(), size, scale_factor, mode, **options)
    if input.ndim != 4:
        raise NotImplementedError(f"input must have 4 axes, got {input.ndim}")
    scales = [None, None]
    if size is None and not options.get("recompute_scale_factor"):
        scales = torch.tensor(scale_factor, dtype=torch.float64).expand(2).tolist()
    return [*zip(input.shape[2:], output.shape[2:], scales, strict=True)]


def _apply_matrices(input, height_matrix, width_matrix):
    return (height_matrix @ input.double() @ width_matrix.T).to(input.dtype)


def _build_overlap_matrix(input_length, output_length, scale):
    pixels = torch.arange(input_length, dtype=torch.float64)
    starts = torch.arange(output_length, dtype=torch.float64)[:, None] * (1 / scale)
    overlaps = torch.minimum(starts + 1 / scale, pixels + 1) - torch.maximum(starts, pixels)
    return F.threshold(overlaps, 1e-3, 0) * scale


def _build_two_tap_matrix(input_length, output_length, scale):
    outputs = torch.arange(output_length, dtype=torch.float64)
    first = (outputs * (1 / scale)).floor()
    fraction = (outputs + 1 - (first + 1) * scale).float().relu().frac()
    positions = (first + fraction).clamp(max=input_length - 1)
    return (1 - (positions[:, None] - torch.arange(input_length)).abs()).relu()


def _build_lanczos_matrix(input_length, output_length, scale, dtype):
    """PyTorch rounds the step and the centers to the input's `dtype`."""
    if input_length == output_length:
        return torch.eye(input_length, dtype=torch.float64)
    step = torch.tensor(1 / scale if scale else input_length / output_length, dtype=dtype)
    centers = ((torch.arange(output_length, dtype=dtype) + 0.5) * step).double()
    distances = (torch.arange(input_length) + 0.5 - centers[:, None]) / step.clamp(min=1)
    weights = distances.sinc() * (distances / 3).sinc() * (distances.abs() < 3)
    return weights / weights.sum(1, keepdim=True)
