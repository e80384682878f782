"""Functions on `mx.array`, channels first, as in `torch.nn.functional` and `torchvision.ops`."""

from typing import cast

from mlx_modops._core.layout import CHANNELS_FIRST
from mlx_modops._core.op_context import bind_context, bind_each_rank
from mlx_modops._ops.attention.functional import scaled_dot_product_attention
from mlx_modops._ops.conv import functional as _conv
from mlx_modops._ops.deform_conv import functional as _deform_conv
from mlx_modops._ops.elementwise import functional as _elementwise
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

relu = bind_context(_activation.relu, CHANNELS_FIRST)
relu6 = bind_context(_activation.relu6, CHANNELS_FIRST)
leaky_relu = bind_context(_activation.leaky_relu, CHANNELS_FIRST)
gelu = bind_context(_activation.gelu, CHANNELS_FIRST)
silu = bind_context(_activation.silu, CHANNELS_FIRST)
sigmoid = bind_context(_activation.sigmoid, CHANNELS_FIRST)
tanh = bind_context(_activation.tanh, CHANNELS_FIRST)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = bind_each_rank(
    _adaptive_pool.adaptive_avg_pool, CHANNELS_FIRST
)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = cast(
    list[_adaptive_pool.AdaptiveMaxPoolFunction],
    bind_each_rank(_adaptive_pool.adaptive_max_pool, CHANNELS_FIRST),
)
avg_pool1d, avg_pool2d, avg_pool3d = bind_each_rank(_avg_pool.avg_pool, CHANNELS_FIRST)
conv1d, conv2d, conv3d = bind_each_rank(_conv.conv, CHANNELS_FIRST)
conv_transpose1d, conv_transpose2d, conv_transpose3d = bind_each_rank(
    _conv.conv_transpose, CHANNELS_FIRST
)
deform_conv2d = bind_context(_deform_conv.deform_conv2d, CHANNELS_FIRST)
dropout = bind_context(_dropout.dropout, CHANNELS_FIRST)
dropout1d, dropout2d, dropout3d = bind_each_rank(
    _dropout.channel_dropout, CHANNELS_FIRST, "dropout"
)
affine_grid = bind_context(_grid.affine_grid, CHANNELS_FIRST)
grid_sample = bind_context(_grid.grid_sample, CHANNELS_FIRST)
interpolate = bind_context(_interpolate.interpolate, CHANNELS_FIRST)
add = bind_context(_elementwise.add, CHANNELS_FIRST)
mul = bind_context(_elementwise.mul, CHANNELS_FIRST)
cat = bind_context(_elementwise.cat, CHANNELS_FIRST)
cross_entropy = bind_context(_loss.cross_entropy, CHANNELS_FIRST)
nll_loss = bind_context(_loss.nll_loss, CHANNELS_FIRST)
max_pool1d, max_pool2d, max_pool3d = cast(
    list[_max_pool.MaxPoolFunction], bind_each_rank(_max_pool.max_pool, CHANNELS_FIRST)
)
batch_norm = bind_context(_norm.batch_norm, CHANNELS_FIRST)
group_norm = bind_context(_norm.group_norm, CHANNELS_FIRST)
instance_norm = bind_context(_norm.instance_norm, CHANNELS_FIRST)
pad = bind_context(_pad.pad, CHANNELS_FIRST)
roi_align = bind_context(_roi_align.roi_align, CHANNELS_FIRST)
unfold = bind_context(_unfold.unfold, CHANNELS_FIRST)
fold = bind_context(_unfold.fold, CHANNELS_FIRST)
pixel_shuffle = bind_context(_unfold.pixel_shuffle, CHANNELS_FIRST)
pixel_unshuffle = bind_context(_unfold.pixel_unshuffle, CHANNELS_FIRST)
max_unpool1d, max_unpool2d, max_unpool3d = bind_each_rank(_unpool.max_unpool, CHANNELS_FIRST)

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
