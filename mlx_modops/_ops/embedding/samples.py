"""The record of `embedding`."""

import math
from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from mlx_modops._ops._shared import records
from mlx_modops._ops._shared.records import Arguments, GoldenCase, InvalidCall, OpRecord, normal

IDS = np.array([[0, 3, 3], [5, 1, 3]], "i4")
# Word frequencies fall as 1 / rank, so a few runs span many of the kernel's blocks.
TEXT = np.random.default_rng(0).zipf(1.5, 700) % 40


def _make_golden_case(
    ids: list[int], result: list[float], gradient: list[float], dtype: mx.Dtype, **options: int
) -> GoldenCase:
    """Each row repeats one value 8 times, so it reuses the kernel sample's kernels."""
    arguments = dict(input=np.array(ids), weight=[[1] * 8, [2] * 8, [3] * 8], **options)
    rows, gradient_rows = (np.repeat(each, 8).tolist() for each in (result, gradient))
    return GoldenCase(**arguments).expect(rows, dtype=dtype, weight=gradient_rows)


def _draw_kernel_samples(rank: int) -> Iterator[Arguments]:
    """Half of the ids are 0, so that its run spans many blocks."""
    ids = mx.maximum(mx.random.randint(-301, 301, (3, 347)), 0)
    yield dict(input=ids, weight=records.draw_normal(301, 24), padding_idx=1)


def _draw_workloads(sizes: records.BenchSizes) -> Iterator[records.Workload]:
    weight = records.draw_normal(8 * sizes.length, sizes.length // 2)
    ids = mx.random.randint(0, len(weight), (sizes.sequences * sizes.length,))
    yield records.Workload(
        dict(input=ids, weight=weight), f"{len(ids)} ids", lambda table: table[ids]
    )


EMBEDDING = OpRecord(
    "embedding",
    samples={
        "plain": dict(input=IDS, weight=normal(7, 8), sparse=False),
        "padding": dict(input=IDS.astype("u1"), weight=normal(7, 8), padding_idx=-4),
        "text": dict(input=TEXT, weight=normal(50, 24), padding_idx=2),
        "frequencies": dict(input=TEXT, weight=normal(40, 3), scale_grad_by_freq=True),
        "renormalized": dict(input=IDS, weight=normal(7, 8), max_norm=2.5),
        "max_norm, 1-norm": dict(input=IDS, weight=normal(7, 8), max_norm=6, norm_type=1),
        "max_norm, inf norm": dict(input=IDS, weight=normal(7, 8), max_norm=1.5, norm_type=np.inf),
        "one id": dict(input=np.array(2, "i4"), weight=normal(7, 8)),
        "no ids": dict(input=IDS[:0], weight=normal(7, 8)),
    },
    invalid_calls=[
        InvalidCall("must hold integer ids, got .*float32", TypeError, input=normal(3)),
        InvalidCall("must hold integer ids", TypeError, input=IDS > 0),
        InvalidCall("weight must have shape", weight=normal(7)),
        InvalidCall("one of the 7 rows, got 7", padding_idx=7),
        InvalidCall("max_norm must be from 0", max_norm=-1),
        InvalidCall("no sparse gradients", sparse=True),
    ],
    golden_cases=[
        _make_golden_case([0, 1, 1, 2], [1, 2, 2, 3], [0, 2, 1], mx.float32, padding_idx=0),
        # PyTorch raises for ids out of range.
        _make_golden_case([-1, 3], [math.nan] * 2, [0, 0, 0], mx.float32, padding_idx=0),
        # A sum in bfloat16 would saturate at 256.
        _make_golden_case([0] * 4096, [1] * 4096, [4096, 0, 0], mx.bfloat16),
    ],
    kernel_samples=_draw_kernel_samples,
    workloads=_draw_workloads,
)

RECORDS = {"embedding": [EMBEDDING]}
LAYERS = {"Embedding": (dict(num_embeddings=5, embedding_dim=3, max_norm=1), [np.array([[4, 0]])])}
