"""An op of each family, as a function of any number and size of images with 24 channels, last."""

from functools import partial
from typing import NamedTuple

import mlx.core as mx

from mlx_modops.nhwc import functional as F


class Call(NamedTuple):
    """`function(images, *parameters)`, with the shapes of its parameters."""

    function: object
    parameters: tuple = ()
    allows_large: bool = False  # accepts 2**31 elements or more


def get_planes(images, count):
    return mx.stop_gradient(images[..., :count])


def run_deform(images, weight):
    return F.deform_conv2d(images, get_planes(images, 18), weight, padding=1)


def run_unpool(images):
    return F.max_unpool2d(*F.max_pool2d(images, 2, return_indices=True), 2)


def run_roi_align(images):
    corners = mx.broadcast_to(mx.array([1.0, 2, 17, 15]), (len(images), 4))
    return F.roi_align(images, mx.concatenate([mx.arange(len(images))[:, None], corners], 1), 3)


def run_deformable_attention(images):
    value, points = images.flatten(1, 2)[:, :, None], get_planes(images, 2)[:, :, None, None, :4]
    return F.multi_scale_deformable_attention(value, [images.shape[1:3]], points, points[..., 0])


def run_embedding(images):
    return F.embedding(mx.stop_gradient((images[..., 0] > 0).astype(mx.int32)), images[0, 0])


def run_cross_entropy(images):
    return F.cross_entropy(images, (get_planes(images, 1)[..., 0] > 0) * 23, reduction="none")


CALLS = {
    "dense": Call(partial(F.conv2d, padding=1), [(24, 3, 3, 24)]),
    "grouped": Call(partial(F.conv2d, padding=1, groups=3), [(24, 3, 3, 8), (24,)]),
    "depthwise": Call(partial(F.conv2d, padding=1, groups=24), [(24, 3, 3, 1)]),
    "transposed": Call(partial(F.conv_transpose2d, stride=2, groups=3), [(24, 2, 2, 8)]),
    "deform_conv2d": Call(run_deform, [(24, 3, 3, 24)]),
    "max_pool": Call(partial(F.max_pool2d, kernel_size=3, stride=1, padding=1)),
    "avg_pool": Call(partial(F.avg_pool2d, kernel_size=3, stride=2)),
    "adaptive_max_pool": Call(partial(F.adaptive_max_pool2d, output_size=4)),
    "global maximum": Call(partial(F.adaptive_max_pool2d, output_size=1)),
    "global mean": Call(partial(F.adaptive_avg_pool2d, output_size=1)),
    "max_unpool": Call(run_unpool),
    "interpolate": Call(partial(F.interpolate, scale_factor=2, mode="bilinear")),
    "grid_sample": Call(lambda images: F.grid_sample(images, get_planes(images, 2))),
    "roi_align": Call(run_roi_align),
    "deformable attention": Call(run_deformable_attention),
    "unfold": Call(partial(F.unfold, kernel_size=3)),
    "pixel_shuffle": Call(partial(F.pixel_shuffle, upscale_factor=2)),
    "pad": Call(lambda x: F.pad(x, (1, x.shape[2] // 2, 2, 1), "reflect")),
    "batch_norm": Call(lambda x, w: F.batch_norm(x, None, None, w, training=True), [(24,)]),
    "frozen norm": Call(lambda x, w: F.batch_norm(x, mx.ones(24), mx.ones(24), w), [(24,)]),
    "group_norm": Call(lambda x, w: F.group_norm(x, 3, w), [(24,)]),
    "layer_norm": Call(lambda x, w: F.layer_norm(x, 24, w), [(24,)]),
    "embedding": Call(run_embedding),
    "attention": Call(lambda x: F.scaled_dot_product_attention(x, x, x)),
    "cross_entropy": Call(run_cross_entropy, allows_large=True),
    "linear": Call(F.linear, [(24, 24), (24,)], allows_large=True),
    "relu": Call(F.relu, allows_large=True),
    "gelu": Call(F.gelu, allows_large=True),
    "dropout": Call(partial(F.dropout, p=1e-12)),
    "dropout2d": Call(partial(F.dropout2d, p=1e-12), allows_large=True),
    "add": Call(lambda x: F.add(x, x), allows_large=True),
}
