"""Random valid calls of every op that has kernels, at sizes too large to evaluate in a test."""

from functools import partial
from typing import NamedTuple

import mlx.core as mx

from mlx_modops._core.layout import CHANNELS_LAST
from mlx_modops._core.op_context import OpContext
from mlx_modops._ops._shared.epilogue import Activation
from mlx_modops._ops.norm import functional as _norm
from mlx_modops.nhwc import functional as F

FLOAT_DTYPES = (mx.float32, mx.float16, mx.bfloat16)
CHANNEL_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 33, 64, 96, 128, 256, 320)


class RandomCall(NamedTuple):
    """`function(*arrays)`. All of `arrays` are differentiable."""

    function: object
    arrays: list


def draw_length(random, maximum):
    """Log-uniform, so that tiny and large lengths are both common."""
    return round(maximum ** random.random())


def draw_images(random, rank, min_length=1, channel_count=None):
    channel_count = channel_count or random.choice(CHANNEL_COUNTS)
    spatial = [
        min_length - 1 + draw_length(random, (20000, 300, 40)[rank - 1]) for _ in range(rank)
    ]
    return mx.zeros((draw_length(random, 16), *spatial, channel_count), random.choice(FLOAT_DTYPES))


def draw_axes(random, rank, minimum, maximum):
    return tuple(random.randint(minimum, maximum) for _ in range(rank))


def draw_operand(random, shape, input):
    """In the dtype of `input`, or in float32."""
    return mx.zeros(shape, random.choice([input.dtype, mx.float32]))


def bind_arrays(function, input, **arrays):
    """A call with those of the keyword `arrays` that are not None."""
    given = {name: array for name, array in arrays.items() if array is not None}
    return RandomCall(
        lambda input, *others: function(input, **dict(zip(given, others, strict=True))),
        [input, *given.values()],
    )


def draw_affine(random, input):
    return {
        name: draw_operand(random, input.shape[-1:], input) if random.random() < 0.7 else None
        for name in ("weight", "bias")
    }


def draw_conv(random):
    rank, groups = random.randint(1, 3), random.choice([1, 1, 2, 3, 8, 32])
    group_in, group_out = (random.choice([1, 1, 2, 3, 4, 8, 12, 16, 33]) for _ in range(2))
    input = draw_images(random, rank, 5, groups * group_in)
    weight = mx.zeros((groups * group_out, *draw_axes(random, rank, 1, 3), group_in), input.dtype)
    function = partial(
        getattr(F, f"{random.choice(['conv', 'conv_transpose'])}{rank}d"),
        stride=draw_axes(random, rank, 1, 2),
        padding=draw_axes(random, rank, 0, 1),
        dilation=draw_axes(random, rank, 1, 2),
        groups=groups,
    )
    bias = random.choice([None, mx.zeros(len(weight), input.dtype)])
    return bind_arrays(function, input, weight=weight, bias=bias)


def draw_deform_conv(random):
    groups, offset_groups = random.choice([1, 2]), random.choice([1, 2])
    input = draw_images(random, 2, 1, 2 * random.choice(CHANNEL_COUNTS[:12]))
    size, out_channels = random.choice([1, 3]), groups * random.choice(CHANNEL_COUNTS)
    points = offset_groups * size**2
    return bind_arrays(
        partial(F.deform_conv2d, padding=size // 2),
        input,
        offset=draw_operand(random, (*input.shape[:-1], 2 * points), input),
        weight=mx.zeros((out_channels, size, size, input.shape[-1] // groups), input.dtype),
        bias=random.choice([None, mx.zeros(out_channels, input.dtype)]),
        mask=random.choice([None, draw_operand(random, (*input.shape[:-1], points), input)]),
    )


def draw_pool(random):
    rank = random.randint(1, 3)
    size = draw_axes(random, rank, 1, random.choice([3, (300, 18, 7)[rank - 1]]))
    function = partial(
        getattr(F, f"{random.choice(['max', 'avg'])}_pool{rank}d"),
        kernel_size=size,
        stride=random.choice([None, draw_axes(random, rank, 1, 3)]),
        padding=tuple(random.randint(0, each // 2) for each in size),
        ceil_mode=random.random() < 0.5,
    )
    return RandomCall(function, [draw_images(random, rank, max(size))])


def draw_adaptive_pool(random):
    rank = random.randint(1, 3)
    function = getattr(F, f"adaptive_{random.choice(['max', 'avg'])}_pool{rank}d")
    size = random.choice([1, draw_axes(random, rank, 1, 9)])
    return RandomCall(partial(function, output_size=size), [draw_images(random, rank)])


def draw_unpool(random):
    rank = random.randint(1, 3)
    window = draw_axes(random, rank, 1, 3), draw_axes(random, rank, 1, 3)
    pool, unpool = (getattr(F, f"max_{name}{rank}d") for name in ("pool", "unpool"))
    return RandomCall(
        lambda input: unpool(*pool(input, *window, return_indices=True), *window),
        [draw_images(random, rank, 3)],
    )


def draw_resize(random):
    rank = random.randint(1, 3)
    filters = (["linear"], ["bilinear", "bicubic"], ["trilinear"])[rank - 1]
    mode = random.choice(["nearest", "area", *filters])
    function = partial(
        F.interpolate,
        size=draw_images(random, rank).shape[1:-1],
        mode=mode,
        antialias=mode.startswith("bi") and random.random() < 0.5,
    )
    return RandomCall(function, [draw_images(random, rank)])


def draw_affine_grid(random):
    rank = random.randint(2, 3)
    images = draw_images(random, rank, 2)
    theta = mx.zeros((len(images), rank, rank + 1), images.dtype)
    return RandomCall(partial(F.affine_grid, size=images.shape, align_corners=False), [theta])


def draw_grid_sample(random):
    rank = random.randint(2, 3)
    input = draw_images(random, rank)
    function = partial(
        F.grid_sample,
        mode=random.choice(["bilinear", "nearest", "bicubic"][: 5 - rank]),
        padding_mode=random.choice(["zeros", "border", "reflection"]),
        align_corners=random.random() < 0.5,
    )
    grid_shape = (len(input), *draw_images(random, rank).shape[1:-1], rank)
    return RandomCall(function, [input, draw_operand(random, grid_shape, input)])


def draw_roi_align(random):
    function = partial(
        F.roi_align,
        boxes=mx.zeros((draw_length(random, 500), 5)),
        output_size=draw_axes(random, 2, 1, 7),
        sampling_ratio=random.choice([-1, 1, 2]),
    )
    return RandomCall(function, [draw_images(random, 2)])


def draw_deformable_attention(random):
    levels = [draw_axes(random, 2, 1, 40) for _ in range(random.randint(1, 2))]
    batch, heads, points = draw_axes(random, 3, 1, 4)
    shape = (batch, sum(h * w for h, w in levels), heads, random.choice(CHANNEL_COUNTS))
    value = mx.zeros(shape, random.choice(FLOAT_DTYPES))
    samples = (batch, draw_length(random, 900), heads, len(levels), points)
    return RandomCall(
        lambda value, *others: F.multi_scale_deformable_attention(value, levels, *others),
        [value, draw_operand(random, (*samples, 2), value), draw_operand(random, samples, value)],
    )


def draw_rearrangement(random):
    factor, size = random.randint(1, 3), draw_axes(random, 2, 1, 3)
    mode = random.choice(["constant", "reflect", "replicate", "circular"])
    function = random.choice(
        [
            partial(F.unfold, kernel_size=size, stride=factor),
            lambda input: F.fold(F.unfold(input, size), input.shape[1:3], size),
            lambda input: F.pad(input.flatten(1, 2), size[:1] * 2, mode),
            partial(F.pixel_shuffle, upscale_factor=factor),
            partial(F.pad, pad=draw_axes(random, 4, 0, 2), mode=mode),
        ]
    )
    return RandomCall(function, [draw_images(random, 2, 3, factor**2 * random.randint(1, 9))])


def draw_channel_norm(random):
    input = draw_images(random, random.randint(1, 2), 2)
    if random.random() < 0.3:
        input = mx.zeros((random.randint(2000, 40000), 3, input.shape[-1]), input.dtype)
    channel_count = input.shape[-1]
    context = OpContext("norm", CHANNELS_LAST)
    activation = Activation(random.choice(["identity", "relu", "silu"]))
    uses_input_stats = random.random() < 0.7
    spans_batch = not uses_input_stats or random.random() < 0.5
    tracks = not uses_input_stats or random.random() < 0.5
    running = draw_operand(random, channel_count, input) if tracks else None

    def normalize_channels(input, weight=None, bias=None):
        """Batch or instance norm. It discards the new statistics, which vmap would refuse."""
        arrays = input, weight, bias, running, running
        options = spans_batch, uses_input_stats, 0.1, 1e-5, activation
        return _norm.normalize_channels(context, arrays, *options)[0]

    def normalize_groups(input, weight=None, bias=None):
        return _norm.normalize_groups(context, input, groups, weight, bias, 1e-5, activation)

    groups = random.choice([n for n in (1, 2, 3, 8, channel_count) if channel_count % n == 0])
    function = random.choice([normalize_channels, normalize_groups])
    return bind_arrays(function, input, **draw_affine(random, input))


def draw_layer_norm(random):
    length = random.choice([*CHANNEL_COUNTS, draw_length(random, 20000)])
    input = mx.zeros((draw_length(random, 50000), length), random.choice(FLOAT_DTYPES))
    function = partial(F.layer_norm, normalized_shape=length)
    return bind_arrays(function, input, **draw_affine(random, input))


def draw_linear(random):
    input, feature_count = draw_images(random, 1), random.choice(CHANNEL_COUNTS)
    shapes = (feature_count, input.shape[-1]), feature_count
    return RandomCall(F.linear, [input, *(mx.zeros(shape, input.dtype) for shape in shapes)])


def draw_embedding(random):
    ids = mx.zeros(draw_length(random, 50000), random.choice([mx.int32, mx.int64, mx.uint8]))
    shape = draw_length(random, 50000), random.choice(CHANNEL_COUNTS)
    function = partial(F.embedding, ids, scale_grad_by_freq=random.random() < 0.5)
    return RandomCall(function, [mx.zeros(shape, random.choice(FLOAT_DTYPES))])


def draw_loss(random):
    shape = draw_length(random, 5000), draw_length(random, 50000)
    scores = mx.zeros(shape, random.choice(FLOAT_DTYPES))
    options = dict(
        target=mx.zeros(len(scores), random.choice([mx.int32, mx.int64])),
        weight=random.choice([None, draw_operand(random, shape[1], scores)]),
        reduction=random.choice(["none", "mean", "sum"]),
    )
    if random.random() < 0.3:
        return RandomCall(partial(F.nll_loss, **options), [scores])
    if random.random() < 0.3:
        options["target"] = draw_operand(random, shape, scores)
    smoothing = random.choice([0, 0.1])
    return RandomCall(partial(F.cross_entropy, **options, label_smoothing=smoothing), [scores])


def draw_attention(random):
    dtype, (batch, heads) = random.choice(FLOAT_DTYPES), draw_axes(random, 2, 1, 3)
    queries, keys = 8 + draw_length(random, 600), draw_length(random, 600)
    key_size, value_size = (random.choice(CHANNEL_COUNTS[:-1]) for _ in range(2))
    shapes = (queries, key_size), (keys, key_size), (keys, value_size)
    arrays = [mx.zeros((batch, heads, *shape), dtype) for shape in shapes]
    mask_shape = random.choice([1, queries]), keys
    options = random.choice([{}, {"is_causal": True}, {"attn_mask": mx.ones(mask_shape, mx.bool_)}])
    if not options and random.random() < 0.6:
        arrays.append(draw_operand(random, mask_shape, arrays[0]))
    return RandomCall(partial(F.scaled_dot_product_attention, **options), arrays)


def draw_activation(random):
    functions = [F.gelu, partial(F.gelu, approximate="tanh"), F.silu, F.leaky_relu, F.relu6]
    return RandomCall(random.choice(functions), [draw_images(random, random.randint(1, 3))])


def draw_dropout(random):
    input = draw_images(random, 2)
    attend = lambda input: F.scaled_dot_product_attention(input, input, input, dropout_p=0.1)  # noqa: E731
    return RandomCall(random.choice([F.dropout, F.dropout2d, attend]), [input])


# Every function above that takes only the RNG.
DRAWS = {
    name.removeprefix("draw_"): draw
    for name, draw in [*globals().items()]
    if name.startswith("draw_") and draw.__code__.co_argcount == 1
}
