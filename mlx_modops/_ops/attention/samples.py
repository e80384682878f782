"""The records of attention."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_modops._core.window import Shape
from mlx_modops._ops._shared import records
from mlx_modops._ops._shared.records import Arguments, GoldenCase, InvalidCall, OpRecord, normal


def make_qkv(query: Shape, key: Shape, value: Shape = (), **options: Any) -> Arguments:
    options |= dict(key=normal(*key, seed=1), value=normal(*value or key, seed=2))
    return dict(query=normal(*query), **options)


def _draw_kernel_samples(rank: int) -> Iterator[Arguments]:
    """MLX may fuse the first. It has no dropout, so the second takes our kernels both ways."""
    query, key, value = records.draw_normal(3, 2, 2, 131, 64)
    yield dict(query=query, key=key, value=value, is_causal=True)
    key, value = records.draw_normal(2, 2, 1, 77, 64)
    mask = records.draw_normal(131, 77) > -1
    yield dict(query=query, key=key, value=value, attn_mask=mask, dropout_p=0.25, enable_gqa=True)


def _draw_workloads(sizes: records.BenchSizes) -> Iterator[records.Workload]:
    qkv = {name: records.draw_normal(sizes.sequences, 4, sizes.length, 64) for name in UNIFORM}
    stock = partial(mx.fast.scaled_dot_product_attention, scale=64**-0.5, mask="causal")
    yield records.Workload(dict(qkv, is_causal=True), "causal", stock)


UNIFORM = dict(query=[[0], [0]], key=[[0], [2], [4]], value=[[1], [2], [6]])
SMALL = make_qkv((2, 2, 10, 8), (2, 2, 13, 8))
MASK = normal(2, 1, 10, 13) > 0
MASK[0, 0, 3] = False

ATTENTION = OpRecord(
    "scaled_dot_product_attention",
    samples={
        "bias": SMALL | dict(attn_mask=normal(2, 10, 13)),
        "masked by -inf": SMALL | dict(attn_mask=np.where(MASK, 0, -np.inf).astype("f4")),
        "bias of keys": SMALL | dict(attn_mask=normal(13), scale=-0.7),
        "boolean mask": SMALL | dict(attn_mask=MASK, dropout_p=0.0),
        "padding": SMALL | dict(attn_mask=MASK[:, :, :1]),
        "causal, more keys": make_qkv((1, 2, 70, 8), (1, 2, 141, 8), is_causal=True),
        "causal, more queries": make_qkv((1, 2, 75, 8), (1, 1, 35, 8), is_causal=True),
        "GQA": make_qkv((2, 6, 9, 5), (2, 2, 40, 5), (2, 3, 40, 19), enable_gqa=True),
        "wide GQA": make_qkv((1, 4, 19, 72), (1, 2, 21, 72), (1, 2, 21, 128), enable_gqa=True),
        "sliced heads": make_qkv((1, 2, 37, 256), (1, 1, 21, 256), is_causal=True),
        "odd slices": make_qkv(
            (1, 1, 9, 131), (1, 1, 20, 131), (1, 1, 20, 7), attn_mask=normal(20)
        ),
        "head too wide for kernels": make_qkv((1, 1, 9, 260), (1, 1, 4, 260)),
        "windows": make_qkv((2, 3, 2, 10, 8), (3, 2, 5, 8), attn_mask=normal(3, 1, 10, 5)),
        "no heads": make_qkv((10, 8), (13, 8), attn_mask=MASK[0, 0]),
        "one query": make_qkv((2, 1, 1, 64), (2, 3, 7, 64)),
        "no features": make_qkv((2, 9, 0), (2, 5, 0), (2, 5, 3)),
        "no keys": make_qkv((2, 3, 4), (2, 0, 4)),
        "empty batch": make_qkv((0, 2, 3, 4), (0, 2, 5, 4)),
    },
    invalid_calls=[
        InvalidCall("bool, .*got .*int32", TypeError, attn_mask=np.ones((10, 13), "i4")),
        InvalidCall(r"to \(2, 2, 10, 13\)", attn_mask=normal(13, 10)),
        InvalidCall("must broadcast", attn_mask=normal(1, 2, 2, 10, 13)),
        InvalidCall("must be None with is_causal", is_causal=True),
        InvalidCall("must have shapes", key=normal(2, 2, 13, 7)),
        InvalidCall("must have shapes", value=normal(2, 2, 12, 8)),
        InvalidCall("query must have shape", query=normal(8)),
        InvalidCall("need enable_gqa", query=normal(2, 4, 10, 8)),
        InvalidCall("divide", query=normal(2, 3, 10, 8), enable_gqa=True),
        InvalidCall("from 0 to 1, got 2", dropout_p=2),
    ],
    golden_cases=[
        GoldenCase(**UNIFORM, is_causal=True).expect([1, 1.5], query=[0, 0.5], value=[1.5, 0.5, 0]),
        GoldenCase(**UNIFORM, attn_mask=np.array([[1, 1, 0], [0, 0, 0]], bool)).expect(
            [1.5, 0], query=[0.5, 0], value=[0.5, 0.5, 0]
        ),
    ],
    kernel_samples=_draw_kernel_samples,
    workloads=_draw_workloads,
    uses_gemm="always",
)

RECORDS = {"attention": [ATTENTION]}
LAYERS = {"MultiheadAttention": (dict(embed_dim=8, num_heads=2), [records.LAYER_INPUTS[1]] * 3)}
