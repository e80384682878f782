"""The functions of `mlx_modops.functional`, for channels-last arrays and MLX's weights."""

from typing import cast

from mlx_modops._core.layout import LAST
from mlx_modops._core.op_context import public, ranked
from mlx_modops._ops.attention.functional import scaled_dot_product_attention
from mlx_modops._ops.conv import functional as _conv
from mlx_modops._ops.deform_conv import functional as _deform_conv
from mlx_modops._ops.elementwise import joining as _joining
from mlx_modops._ops.elementwise.activation import functional as _activation
from mlx_modops._ops.elementwise.dropout import functional as _dropout
from mlx_modops._ops.embedding.functional import embedding
from mlx_modops._ops.linear.functional import linear
from mlx_modops._ops.loss import functional as _loss
from mlx_modops._ops.norm import functional as _norm
from mlx_modops._ops.norm.functional import layer_norm
from mlx_modops._ops.pooling import average as _avg_pool
from mlx_modops._ops.pooling.adaptive import functional as _adaptive_pool
from mlx_modops._ops.pooling.max import functional as _max_pool
from mlx_modops._ops.pooling.unpool import functional as _unpool
from mlx_modops._ops.rearrange.pad import functional as _pad
from mlx_modops._ops.rearrange.unfold import functional as _unfold
from mlx_modops._ops.resize import functional as _interpolate
from mlx_modops._ops.sampling.deformable_attention.functional import (
    multi_scale_deformable_attention,
)
from mlx_modops._ops.sampling.grid import functional as _grid
from mlx_modops._ops.sampling.roi_align import functional as _roi_align

relu = public(_activation.relu, LAST)
relu6 = public(_activation.relu6, LAST)
leaky_relu = public(_activation.leaky_relu, LAST)
gelu = public(_activation.gelu, LAST)
silu = public(_activation.silu, LAST)
sigmoid = public(_activation.sigmoid, LAST)
tanh = public(_activation.tanh, LAST)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = ranked(
    _adaptive_pool.adaptive_avg_pool, LAST
)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = cast(
    list[_adaptive_pool.AdaptiveMaxPoolFunction], ranked(_adaptive_pool.adaptive_max_pool, LAST)
)
avg_pool1d, avg_pool2d, avg_pool3d = ranked(_avg_pool.avg_pool, LAST)
conv1d, conv2d, conv3d = ranked(_conv.conv, LAST)
conv_transpose1d, conv_transpose2d, conv_transpose3d = ranked(_conv.conv_transpose, LAST)
deform_conv2d = public(_deform_conv.deform_conv2d, LAST)
dropout = public(_dropout.dropout, LAST)
dropout1d, dropout2d, dropout3d = ranked(_dropout.channel_dropout, LAST, "dropout")
affine_grid = public(_grid.affine_grid, LAST)
grid_sample = public(_grid.grid_sample, LAST)
interpolate = public(_interpolate.interpolate, LAST)
add = public(_joining.add, LAST)
mul = public(_joining.mul, LAST)
cat = public(_joining.cat, LAST)
cross_entropy = public(_loss.cross_entropy, LAST)
nll_loss = public(_loss.nll_loss, LAST)
max_pool1d, max_pool2d, max_pool3d = cast(
    list[_max_pool.MaxPoolFunction], ranked(_max_pool.max_pool, LAST)
)
batch_norm = public(_norm.batch_norm, LAST)
group_norm = public(_norm.group_norm, LAST)
instance_norm = public(_norm.instance_norm, LAST)
pad = public(_pad.pad, LAST)
roi_align = public(_roi_align.roi_align, LAST)
unfold = public(_unfold.unfold, LAST)
fold = public(_unfold.fold, LAST)
pixel_shuffle = public(_unfold.pixel_shuffle, LAST)
pixel_unshuffle = public(_unfold.pixel_unshuffle, LAST)
max_unpool1d, max_unpool2d, max_unpool3d = ranked(_unpool.max_unpool, LAST)

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "add",
    "affine_grid",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "cat",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cross_entropy",
    "deform_conv2d",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "embedding",
    "fold",
    "gelu",
    "grid_sample",
    "group_norm",
    "instance_norm",
    "interpolate",
    "layer_norm",
    "leaky_relu",
    "linear",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
    "mul",
    "multi_scale_deformable_attention",
    "nll_loss",
    "pad",
    "pixel_shuffle",
    "pixel_unshuffle",
    "relu",
    "relu6",
    "roi_align",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "tanh",
    "unfold",
]
