"""The records of the norms."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn
import numpy as np

from mlx_modops._ops._shared import records
from mlx_modops._ops._shared.records import Arguments, GoldenCase, InvalidCall, OpRecord, normal

RUNNING = ("running_mean", "running_var")


def make_affine(*shape: int) -> Arguments:
    return dict(weight=normal(*shape, seed=1), bias=normal(*shape, seed=2))


def make_stats(channels: int) -> Arguments:
    return dict(running_mean=normal(channels, seed=3), running_var=np.abs(normal(channels)) + 0.5)


def make_training(*shape: int) -> Arguments:
    return dict(input=normal(*shape), running_mean=None, running_var=None, training=True)


def _make_golden_case(arguments: Arguments, **expected: Any) -> GoldenCase:
    """Eight equal channels, of mean 3 and deviation 2, reuse the kernel samples' kernels."""
    case = GoldenCase(input=[[[1, 1, 5, 5]] * 8], **arguments)
    expected["input"] = [0.25, -0.25, 0, 0] * 8
    return case.expect([-1, -1, 1, 1] * 8, cotangent=[1, 0, 0, 0] * 8, **expected)


def _make_layer_norm(*shape: int, rank: int = 1) -> Arguments:
    return dict(make_affine(*shape[-rank:]), input=normal(*shape), normalized_shape=shape[-rank:])


def _draw_batch_norm_kernel_samples(rank: int) -> Iterator[Arguments]:
    """With enough rows that the kernels reduce them in partial sums."""
    arguments = dict(AFFINE, input=records.draw_normal(3, 24, 43, 47) + 1)
    for training in (True, False):
        yield dict(arguments, running_mean=[0] * 24, running_var=[1] * 24, training=training)


def _draw_batch_norm_workloads(sizes: records.BenchSizes) -> Iterator[records.Workload]:
    weight, bias = records.draw_normal(2, 64)
    arguments = dict(make_training(), input=sizes.draw_images(), weight=weight, bias=bias)
    stock = mlx.nn.BatchNorm(64, track_running_stats=False)
    yield records.Workload(arguments, "training", records.make_functional(stock, "weight", "bias"))


# Group and instance norm have none: on CUDA, the gradients of MLX's own can crash the process.
def _draw_layer_norm_workloads(sizes: records.BenchSizes) -> Iterator[records.Workload]:
    weight, bias = records.draw_normal(2, 64)
    arguments = dict(input=sizes.draw_images(), weight=weight, bias=bias, normalized_shape=(64,))
    yield records.Workload(arguments, "", partial(mx.fast.layer_norm, eps=1e-5))


AFFINE, IDENTITY = make_affine(24), dict(weight=[1] * 8, bias=[0] * 8)
IMAGES = normal(2, 4, 3, 5) + 1
INVALID_CALLS = [
    InvalidCall(r"input must have shape \(N, C, ...\)", input=normal(4)),
    InvalidCall(r"weight must have shape \(4,\)", weight=normal(3)),
    InvalidCall("channels-last", input=normal(2, 3, 5, 4)),
    InvalidCall("eps must be finite and at least 0, got -1", eps=-1),
]
INVALID_STATS = [*INVALID_CALLS, InvalidCall("must both be given", running_mean=normal(4))]

BATCH_NORM = OpRecord(
    "batch_norm",
    samples={
        "training": make_training(2, 4, 3, 5) | make_affine(4),
        "evaluation": dict(input=IMAGES, eps=0.1) | make_stats(4) | make_affine(4),
        "bare evaluation": dict(input=normal(1, 4)) | make_stats(4),
        "tracking": make_training(7, 4) | make_stats(4) | dict(momentum=0.3, bias=normal(4)),
        "partial sums": make_training(3, 4, 41, 43) | make_affine(4),
        "wide": make_training(5, 204, 2, 3, 4) | make_affine(204),
        "empty batch": make_training(0, 4, 3) | make_affine(4),
    },
    invalid_calls=[
        *INVALID_STATS,
        InvalidCall("must both be given, unless", training=False),
        InvalidCall("more than one value", input=normal(1, 4, 1)),
        InvalidCall("momentum must be a number, got None", TypeError, momentum=None),
    ],
    without_gradient=RUNNING,
    golden_cases=[
        _make_golden_case(
            dict(IDENTITY, running_mean=[0] * 8, running_var=[1] * 8, training=True, momentum=0.75),
            running_mean=[2.25] * 8,
            running_var=[4.25] * 8,
        )
    ],
    kernel_samples=_draw_batch_norm_kernel_samples,
    workloads=_draw_batch_norm_workloads,
    transform_samples=["evaluation"],
)

INSTANCE_NORM = OpRecord(
    "instance_norm",
    samples={
        "affine": dict(input=IMAGES) | make_affine(4),
        "colors": dict(input=normal(2, 3, 9), eps=0.1),
        "running": dict(input=IMAGES, use_input_stats=False) | make_stats(4) | make_affine(4),
        "tracking": dict(input=IMAGES, momentum=0.3) | make_stats(4) | make_affine(4),
    },
    invalid_calls=[*INVALID_STATS, InvalidCall("more than one value", input=normal(3, 4, 1))],
    without_gradient=RUNNING,
    golden_cases=[_make_golden_case(IDENTITY, weight=[-1] * 8, bias=[1] * 8)],
)

GROUP_NORM = OpRecord(
    "group_norm",
    samples={
        "pairs": dict(input=IMAGES, num_groups=2) | make_affine(4),
        "tens": dict(input=normal(3, 140, 37), num_groups=14, eps=0.1) | make_affine(140),
        "partial sums": dict(input=normal(2, 12, 2500), num_groups=4) | make_affine(12),
        "one group": dict(input=normal(2, 1000, 3), num_groups=1) | make_affine(1000),
        "wider than a threadgroup": dict(input=normal(2, 515, 2), num_groups=1) | make_affine(515),
        "no pixels": dict(input=normal(9, 12), num_groups=2) | make_affine(12),
        "empty batch": dict(input=normal(0, 4, 3), num_groups=2),
    },
    invalid_calls=[*INVALID_CALLS, InvalidCall("divide the 4 channels", num_groups=3)],
    golden_cases=[_make_golden_case(dict(IDENTITY, num_groups=4), weight=[-1] * 8)],
    kernel_samples=lambda rank: [dict(AFFINE, input=records.draw_images(rank), num_groups=4)],
)

LAYER_NORM = OpRecord(
    "layer_norm",
    samples={
        "tokens": dict(input=normal(2, 3, 20) + 1, normalized_shape=(20,)) | make_affine(20),
        "two axes": dict(input=IMAGES, normalized_shape=[3, 5], eps=0.1, weight=normal(3, 5)),
        "bare vector": dict(input=normal(5), normalized_shape=(5,)),
        "several SIMD groups": _make_layer_norm(37, 760),
        "longest": dict(input=normal(2, 8192), normalized_shape=(8192,), bias=normal(8192)),
        "images": _make_layer_norm(2, 6, 40, 41, rank=3),
        "empty batch": _make_layer_norm(0, 5),
    },
    invalid_calls=[
        InvalidCall(r"must end in normalized_shape \(3,\)", normalized_shape=3),
        InvalidCall("at least one axis", normalized_shape=()),
        InvalidCall("bias must have normalized_shape", bias=normal(1, 20)),
    ],
    golden_cases=[_make_golden_case(dict(normalized_shape=(4,)))],
    kernel_samples=lambda rank: [_make_layer_norm(131, 200)],
    workloads=_draw_layer_norm_workloads,
)

RECORDS = {"norms": [BATCH_NORM, INSTANCE_NORM, GROUP_NORM, LAYER_NORM]}

INPUTS, OPTIONS = records.LAYER_INPUTS, dict(num_features=4, eps=0.1)
LAYERS: records.LayerSamples = {
    **{f"BatchNorm{rank}d": (OPTIONS, [x]) for rank, x in INPUTS.items()},
    **{f"InstanceNorm{rank}d": (dict(OPTIONS, affine=True), [x[0]]) for rank, x in INPUTS.items()},
    "BatchNorm": (OPTIONS, [INPUTS[2]]),
    "InstanceNorm": (dict(num_features=4), [INPUTS[2]]),
    "GroupNorm": (dict(num_groups=2, num_channels=4, eps=0.1), [INPUTS[2]]),
    "LayerNorm": (dict(normalized_shape=(7, 8), eps=0.1, bias=False), [INPUTS[2]]),
}
