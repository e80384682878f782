"""PyTorch's function or class for each op and layer: the one of the same name, or an override."""

import inspect
from functools import partial

import numpy as np
import torch
import torchvision
from torch.nn import functional as F

from bench.definitions import deformable_attention
from tests.registry import backports


def get_oracle(name):
    if name in OVERRIDES:
        return OVERRIDES[name]
    module = next(module for module in (F, torchvision.ops, torch) if hasattr(module, name))
    function = getattr(module, name)
    if inspect.isfunction(function) and "inplace" in inspect.signature(function).parameters:
        return lambda input, **options: function(input.clone(), **options)
    return function


def get_oracle_class(name):
    """None for a layer that PyTorch lacks."""
    return getattr(torch.nn, name, None) or getattr(torchvision.ops, name, None)


def scaled_dot_product_attention(attn_mask=None, **arguments):
    """With the math backend, which alone gives every gradient."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(attn_mask=attn_mask, **arguments)


def embedding(input, weight, max_norm=None, norm_type=2.0, **options):
    """PyTorch renormalizes `weight` in place, outside autograd."""
    if max_norm is not None:
        renormalized = torch.embedding_renorm_(weight.detach().clone(), input, max_norm, norm_type)
        weight = renormalized + (weight - weight.detach())
    return F.embedding(input, weight, **options)


def avg_pool1d(input, kernel_size, stride=None, padding=0, **options):
    """PyTorch has `divisor_override` only from two dimensions up."""
    stride = kernel_size if stride is None or not np.size(stride) else stride
    if "divisor_override" not in options:
        return F.avg_pool1d(input, kernel_size, stride, padding, **options)
    window = [np.ravel(value)[0] for value in (kernel_size, stride, padding)]
    pairs = [(first, int(value)) for first, value in zip((1, 1, 0), window, strict=True)]
    return F.avg_pool2d(input.unsqueeze(-2), *pairs, **options).squeeze(-2)


OVERRIDES = {
    "affine_grid": partial(F.affine_grid, align_corners=False),
    "avg_pool1d": avg_pool1d,
    "embedding": embedding,
    "grid_sample": backports.grid_sample,
    "interpolate": backports.interpolate,
    "multi_scale_deformable_attention": deformable_attention,
    "scaled_dot_product_attention": scaled_dot_product_attention,
}
