"""The records of the losses."""

import math
from collections.abc import Iterator
from functools import partial

import mlx.core as mx
import mlx.nn
import numpy as np

from mlx_modops._ops._shared import records
from mlx_modops._ops._shared.records import Arguments, GoldenCase, InvalidCall, OpRecord, normal

CLASSES = np.array([0, 3, 2, 3, 1], "i4")
MAPS = np.arange(12).reshape(2, 2, 3) % 4
WEIGHT = np.array([1, 3, 0.5, 2], "f4")
WEIGHTED_MAPS = dict(input=normal(2, 4, 2, 3), target=MAPS, weight=WEIGHT, ignore_index=1)
PROBABILITIES = np.abs(normal(2, 4, 3))


def _draw_kernel_samples(rank: int) -> Iterator[Arguments]:
    classes = mx.random.randint(0, 1003, (131,))
    target = mx.where(classes % 7, classes, -100)
    yield dict(input=2 * records.draw_normal(131, 1003), target=target, label_smoothing=0.1)


def _draw_workloads(sizes: records.BenchSizes) -> Iterator[records.Workload]:
    logits = records.draw_normal(sizes.length, 8 * sizes.length)
    target = mx.random.randint(0, logits.shape[1], (len(logits),))
    stock = partial(mlx.nn.losses.cross_entropy, targets=target, reduction="mean")
    yield records.Workload(dict(input=logits, target=target), "", stock)


CROSS_ENTROPY = OpRecord(
    "cross_entropy",
    samples={
        "classes": dict(input=normal(5, 4), target=CLASSES, size_average=None, reduce=None),
        "bytes": dict(input=normal(5, 4), target=CLASSES.astype("u1"), reduction="sum"),
        "weighted": dict(input=normal(5, 4), target=CLASSES, weight=WEIGHT, ignore_index=3),
        "smoothed": dict(WEIGHTED_MAPS, label_smoothing=0.2),
        "maps": dict(input=normal(2, 4, 2, 3), target=np.where(MAPS, MAPS, -100), reduction="none"),
        "probabilities": dict(
            input=normal(2, 4, 3, seed=1), target=PROBABILITIES, weight=WEIGHT, label_smoothing=0.1
        ),
        "unbatched": dict(input=normal(4), target=np.array(2)),
        "blocks": dict(input=normal(3, 4, 700), target=np.arange(2100).reshape(3, 700) % 4),
        "ragged": dict(input=normal(5, 77, scale=3), target=CLASSES * 25),
        "vocabulary": dict(input=normal(5, 8203, scale=3), target=CLASSES * 2734)
        | dict(weight=np.abs(normal(8203)), label_smoothing=0.1),
        "long probabilities": dict(
            input=normal(3, 531), target=np.abs(normal(3, 531, scale=0.01)), reduction="none"
        ),
        "masked class": dict(input=np.array([[1, -np.inf, 2]], "f4"), target=np.array([0])),
        "all ignored": dict(input=normal(2, 4), target=np.array([-100, -100])),
        "empty batch": dict(input=normal(0, 4), target=np.zeros(0, "i4"), reduction="sum"),
    },
    invalid_calls=[
        InvalidCall(r"must have shape \(5,\)", target=CLASSES[:4]),
        InvalidCall("integer classes or float", TypeError, target=CLASSES > 0),
        InvalidCall("class indices must be integers", target=normal(5)),
        InvalidCall("channels-last", input=normal(2, 2, 3, 4), target=MAPS),
        InvalidCall(r"weight must have shape \(4,\)", weight=normal(5)),
        InvalidCall("'none', got 'max'", reduction="max"),
        InvalidCall("reduction must be", reduction=normal(2)),
        InvalidCall("from 0 to 1, got 1.5", label_smoothing=1.5),
        InvalidCall("use reduction", size_average=True),
        InvalidCall("needs a target of class indices", target=normal(5, 4), ignore_index=1),
    ],
    without_gradient=("weight",),
    golden_cases=[
        GoldenCase(input=[[1e8, 1e8], [4, 9]], target=np.array([0, -100])).expect(
            [math.log(2)], input=[-0.5, 0.5, 0, 0]
        )
    ],
    kernel_samples=_draw_kernel_samples,
    workloads=_draw_workloads,
    transform_samples=["smoothed"],
)

NLL_LOSS = OpRecord(
    "nll_loss",
    samples={
        "classes": dict(input=normal(5, 4), target=CLASSES, size_average=None, reduce=None),
        "maps": WEIGHTED_MAPS,
        "ragged": dict(input=normal(5, 77), target=CLASSES * 25, reduction="none"),
        "impossible class": dict(input=np.array([[-1, -np.inf]], "f4"), target=np.array([0])),
        "unbatched": dict(input=normal(4), target=np.array(2)),
        "all ignored": dict(input=normal(2, 4), target=np.array([-100, -100])),
    },
    invalid_calls=[
        InvalidCall("must be integer classes", TypeError, target=normal(5, 4)),
        InvalidCall(r"must have shape \(5,\)", target=CLASSES[:4]),
    ],
    without_gradient=("weight",),
    golden_cases=[
        GoldenCase(input=[[-1, -2], [-4, -5]], target=np.array([0, 1]), weight=[1, 3]).expect(
            [4], input=[-0.25, 0, 0, -0.75]
        )
    ],
)

RECORDS = {"losses": [CROSS_ENTROPY, NLL_LOSS]}

OPTIONS = dict(weight=np.array([1, 2, 3], "f4"), ignore_index=1, reduction="sum")
INPUTS = [normal(4, 3), np.array([0, 1, 2, 2])]
LAYERS = {
    "CrossEntropyLoss": (dict(OPTIONS, label_smoothing=0.1), INPUTS),
    "NLLLoss": (OPTIONS, INPUTS),
}
