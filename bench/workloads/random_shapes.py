"""The workloads of `sweep` and `overhead`: every op on random shapes, at batch 1 to 320."""

import math
import random
from collections.abc import Callable
from functools import partial
from typing import Any

from bench.workloads import layers, resampling
from bench.workloads.base import Shape, Workload
from bench.workloads.convolution import build_conv, build_deform_conv, build_rearrange

DTYPES = ("float32", "float16", "bfloat16")
_BASE_BATCH = 32
_CHANNELS = (16, 24, 32, 40, 48, 64, 96, 128, 144, 192, 256, 19, 67)
_MODEL = "Random"


class Sampler:
    """`element_count` is the approximate size of an input at batch `_BASE_BATCH`."""

    def __init__(self, seed: str, dtype: str, element_count: int) -> None:
        self.rng, self.dtype, self.element_count = random.Random(seed), dtype, element_count

    def sample_log_uniform(self, low: float, high: float) -> int:
        return max(1, round(math.exp(self.rng.uniform(math.log(low), math.log(high)))))

    def sample_batch(self) -> int:
        return self.sample_log_uniform(1, 10 * _BASE_BATCH)

    def sample_images(self, rank: int = 0, multiple: int = 1, divisor: int = 1) -> Shape:
        """`divisor` shrinks the input of an op whose output or work is larger than it."""
        rank, channels = rank or self.rng.choice((1, 2, 2, 3)), self.rng.choice(_CHANNELS)
        side = (self.element_count / (divisor * _BASE_BATCH * channels)) ** (1 / rank)
        spatial = (max(4, self.sample_log_uniform(side / 1.3, side * 1.3)) for _ in range(rank))
        return self.sample_batch(), channels, *(-(-n // multiple) * multiple for n in spatial)

    def sample_rows(self, low: int, high: int) -> tuple[int, int]:
        length = self.sample_log_uniform(low, high)
        return max(1, self.sample_batch() * self.element_count // (_BASE_BATCH * length)), length

    def sample_image_op(
        self, build: Callable[..., Workload], rank: int = 2, **size: int
    ) -> Workload:
        return build(_MODEL, shape=self.sample_images(rank, **size), dtype=self.dtype)

    def sample_conv(self, kind: str) -> Workload:
        choice, is_grouped = self.rng.choice, kind in ("grouped", "depthwise")
        rank = choice((1, 2, 2)) if is_grouped else 0
        batch, channels, *spatial = self.sample_images(rank, divisor=2)
        groups = {"grouped": choice((2, 4, 8)), "depthwise": channels}.get(kind, 1)
        channels -= channels % groups
        outputs = channels if is_grouped else choice(_CHANNELS)
        kernel = choice({"pointwise": (1,), "transposed": (2, 4)}.get(kind, (3, 3, 5)))
        stride = {"pointwise": 1, "transposed": 2}.get(kind, choice((1, 1, 2)))
        kernel = min(kernel, 3) if len(spatial) == 3 else kernel
        sizes = (batch, channels, *spatial), outputs, kernel
        flags: Any = dict(bias=self.rng.random() < 0.5, transposed=kind == "transposed")
        return build_conv(_MODEL, *sizes, self.dtype, stride=stride, groups=groups, **flags)

    def sample_pool(self, kind: str, is_disjoint: bool) -> Workload:
        window = (2, 2, 0) if is_disjoint else self.rng.choice(((3, 2, 1), (3, 1, 1)))
        return resampling.build_pool(_MODEL, kind, self.sample_images(), window, self.dtype)

    def sample_adaptive_pool(self, kind: str, is_global: bool) -> Workload:
        size = 1 if is_global else self.rng.choice((2, 3, 4))
        build = partial(resampling.build_adaptive_pool, kind=kind, size=size)
        return self.sample_image_op(build, multiple=size)

    def sample_resize(self, modes: dict[int, str]) -> Workload:
        rank = self.rng.choice([*modes])
        scale = 2 if rank == 3 else self.rng.choice((2, 3, 4))
        shape = self.sample_images(rank, divisor=scale**rank)
        return resampling.build_resize(_MODEL, shape, modes[rank], scale, self.dtype)

    def sample_pad(self, mode: str) -> Workload:
        shape = self.sample_images()
        widths = tuple(self.rng.randint(1, 3) for _ in range(2 * len(shape) - 4))
        return build_rearrange(_MODEL, "pad", shape, self.dtype, pad=widths, mode=mode)

    def sample_rearrange(self, op: str) -> Workload:
        is_shuffle = op == "pixel_shuffle"
        if op == "pixel_unshuffle":
            shape = self.sample_images(2, multiple=2)
            return build_rearrange(_MODEL, op, shape, self.dtype, downscale_factor=2)
        batch, channels, *size = shape = self.sample_images(2, divisor=4 if is_shuffle else 9)
        options: Any = dict(upscale_factor=2) if is_shuffle else dict(kernel_size=3, padding=1)
        if is_shuffle:
            shape = batch, 4 * channels, *size
        elif op == "fold":
            shape, options = (batch, 9 * channels, math.prod(size)), {"output_size": size} | options
        return build_rearrange(_MODEL, op, shape, self.dtype, **options)

    def sample_norm(self, kind: str) -> Workload:
        sizes = [*(self.sample_rows(64, 4096) if kind == "layer" else self.sample_images())]
        # On CUDA, the gradient of these norms in MLX can crash unless 8 divides the last axis.
        sizes[-1] += -sizes[-1] % 8
        sizes[1] -= sizes[1] % 8 if kind == "group" else 0
        return layers.build_norm(_MODEL, kind, tuple(sizes), self.dtype, groups=8)

    def sample_embedding(self) -> Workload:
        id_count, width = self.sample_rows(32, 1024)
        rows = self.element_count / width
        table = self.sample_log_uniform(rows / 8, rows * 4), width
        return layers.build_embedding(_MODEL, table, id_count, self.dtype, zipf=True)

    def sample_loss(self, op: str) -> Workload:
        return layers.build_loss(_MODEL, self.sample_rows(10, 50000), self.dtype, op)

    def sample_linear(self) -> Workload:
        shape = self.sample_rows(64, 2048)
        return layers.build_linear(_MODEL, shape, self.rng.choice(_CHANNELS), self.dtype)

    def sample_attention(self, **options: bool) -> Workload:
        size, root = self.rng.choice((32, 64, 128)), self.element_count**0.5
        length = self.sample_log_uniform(0.04 * root, root / 3)
        heads = max(1, self.element_count // (8 * _BASE_BATCH * size * length))
        shape = self.sample_batch(), heads, length, size
        return layers.build_attention(_MODEL, shape, self.dtype, **options)

    def sample_deformable_attention(self) -> Workload:
        side = (self.element_count / (_BASE_BATCH * 1024)) ** 0.5
        size = tuple(self.sample_log_uniform(side, 2 * side) for _ in range(2))
        return resampling.build_deformable_attention(_MODEL, self.sample_batch(), size, self.dtype)

    def sample_roi_align(self) -> Workload:
        batch, channels, *size = self.sample_images(2, divisor=4)
        shape = batch, channels, *(max(n, 29) for n in size)
        boxes, ratio = batch * self.sample_log_uniform(2, 32), self.rng.choice((0, 2))
        return resampling.build_roi_align(_MODEL, shape, boxes, 7, ratio, self.dtype)


def _bind(build: Any, rank: int = 2, divisor: int = 1, **options: Any) -> Callable[..., Workload]:
    return lambda sampler: sampler.sample_image_op(partial(build, **options), rank, divisor=divisor)


_KINDS = ("dense", "pointwise", "grouped", "depthwise", "transposed")
_ACTIVATIONS = ("relu", "relu6", "leaky_relu", "gelu", "silu", "sigmoid", "tanh")
_REARRANGING = ("unfold", "fold", "pixel_shuffle", "pixel_unshuffle")
_PAD_MODES = ("constant", "reflect", "replicate", "circular")
_POOLS = [(kind, flag) for kind in ("max", "avg") for flag in (False, True)]
_RESIZE_MODES = {
    "nearest": dict.fromkeys((1, 2, 3), "nearest"),
    "linear": {1: "linear", 2: "bilinear", 3: "trilinear"},
    "bicubic": {2: "bicubic"},
}
# A key also seeds its op's shapes.
SAMPLERS: dict[str, Callable[[Sampler], Workload]] = {
    **{f"conv, {kind}": partial(Sampler.sample_conv, kind=kind) for kind in _KINDS},
    "deform_conv2d": _bind(build_deform_conv, divisor=8),
    **{
        f"{kind}_pool{', tiles' * flag}": partial(Sampler.sample_pool, kind=kind, is_disjoint=flag)
        for kind, flag in _POOLS
    },
    **{
        f"adaptive_{kind}_pool{', global' * flag}": partial(
            Sampler.sample_adaptive_pool, kind=kind, is_global=flag
        )
        for kind, flag in _POOLS
    },
    "max_unpool": _bind(resampling.build_unpool, divisor=4),
    **{
        f"interpolate, {k}": partial(Sampler.sample_resize, modes=v)
        for k, v in _RESIZE_MODES.items()
    },
    "grid_sample": _bind(resampling.build_grid_sample),
    "affine_grid": _bind(resampling.build_affine_grid),
    "roi_align": Sampler.sample_roi_align,
    "deformable attention": Sampler.sample_deformable_attention,
    **{op: partial(Sampler.sample_rearrange, op=op) for op in _REARRANGING},
    **{f"pad, {mode}": partial(Sampler.sample_pad, mode=mode) for mode in _PAD_MODES},
    "batch_norm": _bind(layers.build_batch_norm, rank=0),
    "batch_norm, frozen": _bind(layers.build_batch_norm, rank=0, training=False),
    **{f"{k}_norm": partial(Sampler.sample_norm, kind=k) for k in ("instance", "group", "layer")},
    "embedding": Sampler.sample_embedding,
    **{op: partial(Sampler.sample_loss, op=op) for op in ("cross_entropy", "nll_loss")},
    "attention": Sampler.sample_attention,
    "attention, causal": partial(Sampler.sample_attention, causal=True),
    "attention, padded": partial(Sampler.sample_attention, padded=True),
    "linear": Sampler.sample_linear,
    **{op: _bind(layers.build_activation, op=op) for op in _ACTIVATIONS},
    **{op: _bind(layers.build_dropout, op=op) for op in ("dropout", "dropout2d")},
    **{op: _bind(layers.build_binary_op, op=op) for op in ("add", "mul", "cat")},
}


def sample_workload(op: str, dtype: str, seed: int, element_count: int) -> Workload:
    return SAMPLERS[op](Sampler(f"{op} {dtype} {seed}", dtype, element_count))
