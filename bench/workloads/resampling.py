"""Builds workloads of pooling, resizing and sampling."""

import math
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn
import torch

from bench.workloads import base
from bench.workloads.base import MlxOp, Shape, Workload, bind_layer, bind_op, format_label
from mlx_modops import nhwc


def build_pool(
    model: str, kind: str, shape: Shape, window: Shape, dtype: str = "float32"
) -> Workload:
    """`window` is the kernel size, the stride and any padding."""
    options: Any = dict(zip(("kernel_size", "stride", "padding"), (*window, 0), strict=False))
    name = format_label(model, shape, f"{kind} {window[0]}/{window[1]}")
    call = bind_op(f"{kind}_pool{len(shape) - 2}d", **options)
    class_name = f"{kind.title()}Pool{len(shape) - 2}d"
    stock, layer = getattr(mlx.nn, class_name)(**options), bind_layer(class_name, **options)
    return Workload("pooling", name, dtype, [(shape, 1.0)], call, stock, layer, access_counts=(2,))


def build_adaptive_pool(
    model: str, kind: str, shape: Shape, size: int, dtype: str = "float32"
) -> Workload:
    """MLX's own op is a reduction for size 1, and a plain pool where the size divides evenly."""
    name = format_label(model, shape, f"adaptive {kind} to {size}")
    call = bind_op(f"adaptive_{kind}_pool2d", output_size=size)
    layer = bind_layer(f"Adaptive{kind.title()}Pool2d", output_size=size)
    stock: MlxOp | None = None
    if size == 1:
        stock = partial(mx.mean if kind == "avg" else mx.max, axis=(1, 2), keepdims=True)
    elif not any(n % size for n in shape[2:]):
        stock = getattr(mlx.nn, f"{kind.title()}Pool2d")([n // size for n in shape[2:]])
    access_count = 1 if (kind, size) == ("avg", 1) else 2  # a global mean's gradient is a view
    return Workload("pooling", name, dtype, [(shape, 1.0)], call, stock, layer, (access_count,))


def build_unpool(model: str, shape: Shape, dtype: str = "float32") -> Workload:
    def add_indices(input: torch.Tensor) -> list[torch.Tensor]:
        unpooled = torch.randn_like(torch.nn.functional.interpolate(input, scale_factor=2))
        return [input, torch.nn.functional.max_pool2d(unpooled, 2, return_indices=True)[1]]

    name = format_label(model, shape, "unpool 2/2")
    ops = bind_op("max_unpool2d", kernel_size=2), None, bind_layer("MaxUnpool2d", kernel_size=2)
    fields: Any = dict(access_counts=(2, 2), prepare=add_indices)
    return Workload("pooling", name, dtype, [(shape, 1.0)], *ops, **fields)


def build_resize(
    model: str, shape: Shape, mode: str, scale: Any = None, dtype: str = "float32", **options: Any
) -> Workload:
    size = options.get("size", 0)
    sizes = size if isinstance(size, tuple) else (size,) * (len(shape) - 2)
    # 1e-6 is added because MLX rounds the output size down.
    factors = scale or tuple((m + 1e-6) / n for n, m in zip(shape[2:], sizes, strict=True))
    flags = {key: value for key, value in options.items() if key != "size"}
    stock_mode: Any = mode.removeprefix("bi").removeprefix("tri")
    target = f"x{scale}" if scale else f"to {sizes[0]}"
    name = format_label(model, shape, f"{mode} {target}", *flags)
    options |= dict(scale_factor=scale, mode=mode)
    call, stock = bind_op("interpolate", **options), mlx.nn.Upsample(factors, stock_mode, **flags)
    layer = None if "antialias" in options else bind_layer("Upsample", **options)
    return Workload("resizing", name, dtype, [(shape, 1.0)], call, stock, layer, access_counts=(2,))


def _get_centers(shape: Shape, like: torch.Tensor) -> torch.Tensor:
    """(*shape, x y z): pixel centers, where each axis spans 0 to 1."""
    lines = [(torch.arange(n, device=like.device) + 0.5) / n for n in shape]
    return torch.stack(torch.meshgrid(*lines, indexing="ij")[::-1], -1)


def build_grid_sample(model: str, shape: Shape, dtype: str = "float32", **options: str) -> Workload:
    """The grid is the identity plus an independent normal offset for each pixel."""
    size = shape[2:]

    def build_grid(input: torch.Tensor, flow: torch.Tensor) -> list[torch.Tensor]:
        return [input, 2 * (_get_centers(size, flow) + flow / flow.new_tensor(size[::-1])) - 1]

    name = format_label(model, shape, "grid_sample", *options.values())
    inputs = [(shape, 1.0), ((shape[0], *size, len(size)), base.OFFSET_STD)]
    call = bind_op("grid_sample", align_corners=False, **options)
    fields: Any = dict(access_counts=(3, 3), layout_free=(1,), prepare=build_grid)
    return Workload("sampling", name, dtype, inputs, call, **fields)


def build_affine_grid(model: str, shape: Shape, dtype: str = "float32") -> Workload:
    def call(library: Any, theta: Any) -> Any:
        size = (shape[0], *shape[2:], shape[1]) if library is nhwc.functional else shape
        return library.affine_grid(theta, size, align_corners=False)

    name, inputs = format_label(model, shape, "affine_grid"), [((shape[0], 2, 3), 1.0)]
    return Workload(
        "sampling", name, dtype, [*inputs], call, access_counts=(2,), layout_free=(0, -1)
    )


def build_roi_align(
    model: str, shape: Shape, boxes: int, bins: int, ratio: int, dtype: str = "float32"
) -> Workload:
    """Boxes are 14 to 28 pixels on a side, as on one level of a feature pyramid."""

    def add_boxes(input: torch.Tensor) -> list[torch.Tensor]:
        image, corner, side = torch.rand(boxes, 5, device=input.device).split([1, 2, 2], dim=1)
        side = 14 * (1 + side)
        corner = corner * (input.new_tensor(shape[:1:-1]) - side)
        return [input, torch.cat([(image * len(input)).floor(), corner, corner + side], dim=1)]

    options: Any = dict(output_size=bins, spatial_scale=1.0, sampling_ratio=ratio, aligned=True)
    name = format_label(model, shape, f"roi_align of {boxes} to {bins}", f"ratio {ratio}")
    ops = bind_op("roi_align", **options), None, bind_layer("RoIAlign", **options)
    fields: Any = dict(access_counts=(2, 2), prepare=add_boxes)
    return Workload("sampling", name, dtype, [(shape, 1.0)], *ops, **fields)


def build_deformable_attention(
    model: str, batch: int, finest: Shape, dtype: str = "float32", queries: int | None = None
) -> Workload:
    """8 heads of 32 channels, with 4 points on 4 levels. `queries` defaults to all pixels."""
    levels = [tuple(math.ceil(n / 2**level) for n in finest) for level in range(4)]
    pixels = sum(map(math.prod, levels))
    points = (batch, queries or pixels, 8, 4, 4)

    def build_locations(value: Any, offsets: Any, logits: Any) -> list[torch.Tensor]:
        anchors = torch.cat([_get_centers(level, value).flatten(0, 1) for level in levels])
        anchors = anchors[torch.randperm(pixels)[:queries]] if queries else anchors
        sizes = value.new_tensor([[level[::-1]] for level in levels])
        weights = logits.flatten(-2).softmax(-1).reshape(logits.shape)
        return [value, anchors[:, None, None, None] + offsets / sizes, weights]

    def call(library: Any, value: Any, locations: Any, weights: Any) -> Any:
        return library.multi_scale_deformable_attention(value, levels, locations, weights)

    name = format_label(model, (batch, pixels, 256), f"{points[1]} queries")
    inputs = [((batch, pixels, 8, 32), 1.0), ((*points, 2), base.OFFSET_STD), (points, 1.0)]
    fields: Any = dict(access_counts=(3, 3, 3), layout_free=(0, 1, 2, -1), prepare=build_locations)
    return Workload("sampling", name, dtype, inputs, call, **fields)
